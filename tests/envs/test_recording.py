import gc
import os
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import offrl
from offrl import OffrlError
from offrl.data.dataset import store_of
from offrl.envs import recorder
from offrl.envs.recording import RecordDataset
from tests.counting import LEAVES, Counting, Sampling, rows_of


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "d.h5"


def play(env, steps):
    ended = True
    for step in range(steps):
        if ended:
            env.reset()
        ended = any(env.step(step % 3)[2:4])


def episodes(path):
    return list(offrl.open_dataset(path).episodes[["length", "terminated"]].itertuples(index=False, name=None))


@pytest.mark.parametrize("buffer_bytes", [1, 1 << 20])
def test_the_store_holds_what_the_loop_saw_though_arrays_are_reused(store_path, monkeypatch, buffer_bytes):
    monkeypatch.setattr(recorder, "BUFFER_BYTES", buffer_bytes)
    seen = []
    with RecordDataset(Counting(11, "terminated", masked=True), store_path) as env:
        for length in (11, 0, 8, 1, 11, 10):
            obs, info = env.reset()
            for step in range(length):
                row = {"obs": obs.tolist(), "action": step % 2, "action_mask": info["action_mask"].tolist()}
                obs, reward, terminated, _, info = env.step(step % 2, propensity=1 / (step + 1))
                row |= {"next_obs": obs.tolist(), "next_action_mask": info["action_mask"].tolist(), "reward": reward}
                row |= {"terminated": terminated, "truncated": step == length - 1 and not terminated}
                seen.append(row | {"propensity": 1 / (step + 1)})
    rows = offrl.open_dataset(store_path).transitions()
    assert {name: part.tolist() for name, part in rows.items()} == {key: [row[key] for row in seen] for key in seen[0]}


def test_every_kind_of_space_is_recorded(path):
    actions = Tuple([leaf for leaf in LEAVES if leaf.shape or isinstance(leaf, Discrete)])
    inner = Sampling(Dict({"a/b": Tuple(LEAVES)}), actions)
    with RecordDataset(inner, path) as env:
        env.reset()
        for _ in range(3):
            env.step(actions.sample())
    rows = offrl.open_dataset(path).transitions()
    for row in range(3):
        np.testing.assert_equal(rows_of(rows["next_obs"], row), inner.shown[row])
        np.testing.assert_equal(rows_of(rows["action"], row), inner.actions[row])


def test_an_action_is_recorded_as_given_though_the_environment_changes_it(path):
    inner = gym.wrappers.TransformAction(Counting(), lambda action: np.negative(action, out=action), Box(-1, 1, (1,)))
    with RecordDataset(inner, path) as env:
        env.reset()
        env.step(np.float32([0.5]))
    assert offrl.open_dataset(path).transitions()["action"].tolist() == [[0.5]]


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_in_the_environment_commits_at_once_and_a_reset_goes_on(store_path, failure):
    def fail(env):
        if env.steps == 8:
            raise failure

    with RecordDataset(Counting(3, "terminated", hook=fail), store_path) as env:
        with pytest.raises(failure):
            play(env, 100)
        assert episodes(store_path) == [(3, True), (3, True), (1, False)]
        with pytest.raises(OffrlError, match="Call reset"):
            env.step(0)
        play(env, 3)
    assert episodes(store_path) == [(3, True), (3, True), (1, False), (3, True)]


def test_ctrl_c_during_a_commit_waits_for_it(path, monkeypatch):
    monkeypatch.setattr(recorder, "SECONDS_BETWEEN_COMMITS", 0)
    with RecordDataset(Counting(), path) as env:
        play(env, 3)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "fsync", lambda descriptor: signal.raise_signal(signal.SIGINT))
            play(env, 100)
        assert episodes(path) == [(3, False)] * 2
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_wrapper_that_is_dropped_keeps_its_steps_and_frees_the_store(path):
    for _ in range(2):
        play(RecordDataset(Counting(3, "terminated"), path, append=True), 4)
        gc.collect(0)
    assert episodes(path) == [(3, True), (1, False)] * 2


def test_a_script_that_is_interrupted_and_never_closes_keeps_its_steps(tmp_path):
    script = """
import signal, sys
from offrl.envs.recording import RecordDataset
from tests.counting import Counting

envs = [RecordDataset(Counting(3, "terminated"), path) for path in sys.argv[1:]]
for env in envs:
    for length in (3, 3, 2):
        env.reset()
        for _ in range(length):
            env.step(0)
signal.default_int_handler(signal.SIGINT, None)
"""
    paths = [tmp_path / "d.h5", tmp_path / "d.zarr"]
    done = subprocess.run([sys.executable, "-c", script, *paths], cwd=Path(__file__).parents[2], capture_output=True)
    assert done.stderr.endswith(b"KeyboardInterrupt\n")
    assert [episodes(path) for path in paths] == [[(3, True), (3, True), (2, False)]] * 2


def test_a_bad_number_ends_the_recording_and_earlier_episodes_stay(path, monkeypatch):
    monkeypatch.setattr(recorder, "ROWS_BETWEEN_FLUSHES", 9)
    with RecordDataset(Counting(hook=lambda env: env.steps == 8 and setattr(env, "reward", np.nan)), path) as env:
        with pytest.raises(OffrlError, match='Row 7: "reward" is nan.*6 rows of earlier episodes are kept'):
            play(env, 100)
        with pytest.raises(OffrlError, match="has ended"):
            env.reset()
    assert episodes(path) == [(3, False)] * 2


def test_the_environment_is_named_only_if_its_id_makes_the_same_one(path):
    def record(env):
        with RecordDataset(env, path, overwrite=True) as wrapped:
            play(wrapped, 2)
        return store_of(offrl.open_dataset(path)).header.env

    named = record(gym.make("CartPole-v1", max_episode_steps=7))
    assert (named.id, named.args) == ("CartPole-v1", {"max_episode_steps": 7})
    assert record(gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 0.5)) is record(Counting()) is None


def test_misuse_gets_a_message_and_spoils_nothing(path):
    with pytest.raises(OffrlError, match="not a vector one"):
        RecordDataset(gym.make_vec("CartPole-v1", 2), path)
    with RecordDataset(Counting(1), path) as env:
        with pytest.raises(OffrlError, match="Call reset"):
            env.step(0)
        play(env, 1)
        with pytest.raises(OffrlError, match="Call reset"):
            env.step(0)
        env.reset()
        for arguments, message in [
            *[((action,), r"must be in Discrete\(3\)") for action in (3, 1.5, [0, 1], None)],
            ((0, 0.0), "above 0"),
            ((0, 0.5), "its first step gave none"),
        ]:
            with pytest.raises(OffrlError, match=message):
                env.step(*arguments)
        env.step(2)
    assert offrl.open_dataset(path).transitions()["action"].tolist() == [0, 2]
    with pytest.raises(OffrlError, match="exists"):
        RecordDataset(Counting(), path)
    RecordDataset(Counting(), path, overwrite=True).close()  # no step, so nothing to replace it with
    assert len(offrl.open_dataset(path)) == 2
