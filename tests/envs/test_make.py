import sys

import gymnasium as gym
import pytest

from offrl import OffrlError
from offrl.data.schema.schema import EnvRecord
from offrl.envs.choice import EnvChoice
from offrl.envs.make import Envs
from tests.counting import Counting


@pytest.mark.parametrize(
    ("env", "record"),
    [
        ("CartPole", EnvRecord("CartPole-v1")),
        ("gymnasium:CartPole-v1", EnvRecord("CartPole-v1", {}, "gymnasium")),
        (lambda: gym.make("Pendulum-v1", g=3.0), EnvRecord("Pendulum-v1", {"g": 3.0})),
        (lambda: gym.make("CartPole-v1", max_episode_steps=9), EnvRecord("CartPole-v1", {"max_episode_steps": 9})),
        (lambda: gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 0.5), None),
        (Counting, None),
    ],
)
def test_an_environment_is_recorded_only_if_the_record_would_make_it_again(env, record):
    with Envs(EnvChoice(env)) as envs:
        assert envs.record == record


def test_a_vector_of_wrapped_environments_is_not_recorded_as_the_plain_one():
    vector = gym.make_vec("CartPole-v1", 2, "sync", wrappers=[lambda env: gym.wrappers.ClipReward(env, 0, 0.5)])
    assert Envs(EnvChoice(vector)).record is None


def test_a_record_never_gets_code_imported(tmp_path, monkeypatch):
    (tmp_path / "named_in_a_file.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for record in (EnvRecord("Maze-v0", {}, "named_in_a_file"), EnvRecord("named_in_a_file:Maze-v0")):
        with pytest.raises(OffrlError, match="not registered. Pass --env"):
            Envs.chosen(EnvChoice(None), record, "data.h5")
    assert "named_in_a_file" not in sys.modules


def test_only_the_instances_made_here_are_closed(monkeypatch):
    closed, given = [], Counting()
    monkeypatch.setattr(Counting, "close", lambda env: closed.append(env))
    with Envs(EnvChoice(given)) as envs:
        first, second = envs.take(2)
    assert (first, closed) == (given, [second])
