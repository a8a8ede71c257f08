import json
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import psutil
import pytest

import offrl
from offrl import files
from offrl.workers.jobs import decode_env_args, encode_env_args
from tests.workflows.marked import ENV, finished_marks, marks_of


def collect(out, steps, **options):
    return offrl.collect(ENV, out, steps, **{"workers": 2, "progress": False} | options)


def test_workers_fill_one_store_with_episodes_of_their_own(store_path):
    data = collect(store_path, 103, workers=3, policy="tests.workflows.marked:second")
    assert data.episodes["length"].tolist() == [5] * 7 + ([5] * 6 + [4]) * 2  # shares of 35, 34 and 34
    assert offrl.info(data)["reward_sum"] == 103 and offrl.info(data)["has_propensity"]
    first = marks_of(data)
    assert marks_of(collect(store_path, 103, workers=3, overwrite=True)) == first
    more = marks_of(collect(store_path, 20, append=True))
    assert more[:21] == first and len(set(more)) == 25
    assert list(store_path.parent.iterdir()) == [store_path]


def test_a_killed_worker_s_episodes_are_kept_and_none_comes_twice(store_path, tmp_path):
    (tmp_path / "trap").write_text("kill")
    data = collect(store_path, 200, env_args={"folder": tmp_path, "at": 53})
    assert (tmp_path / "sprung").exists() and len(data) == 200
    assert sorted(marks_of(data)) == sorted(set(finished_marks(tmp_path))) == sorted(finished_marks(tmp_path))


def test_a_worker_s_error_is_told_and_costs_no_episode(tmp_path):
    (tmp_path / "trap").write_text("raise")
    with pytest.raises(
        offrl.OffrlError, match="1 of 2 shares of the steps failed: .*simulator broke.* keeps the 62 transitions"
    ):
        collect(tmp_path / "d.h5", 100, env_args={"folder": tmp_path, "at": 13})
    assert set(finished_marks(tmp_path)) < set(marks_of(offrl.open_dataset(tmp_path / "d.h5")))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_command_stops_its_workers_and_loses_nothing(tmp_path, wait_until, number):
    out, options = tmp_path / "d.h5", {"workers": 2, "env_args": {"folder": str(tmp_path), "pause": 0.02}}
    script = f"import offrl; offrl.collect({ENV!r}, {str(out)!r}, 300, **{options})"
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) as command:
        wait_until(lambda: len(finished_marks(tmp_path)) >= 4)
        workers = psutil.Process(command.pid).children()
        os.kill(command.pid, number)
    assert len(workers) == 2
    wait_until(lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in workers))
    if number == signal.SIGKILL:
        with pytest.raises(offrl.OffrlError, match="unfinished collection with steps=300. Repeat that command"):
            collect(out, 301, **options)
        with pytest.raises(offrl.OffrlError, match="does not exist yet: its collection is unfinished"):
            offrl.info(out)
        collect(out, 300, **options)
    data = offrl.open_dataset(out)
    assert (len(data) == 300) == (number == signal.SIGKILL) and not (tmp_path / "d.h5.parts").exists()
    assert set(finished_marks(tmp_path)) <= set(marks_of(data)) and len(set(marks_of(data))) == len(data.episodes)


def test_parts_that_were_joined_just_before_a_crash_are_not_joined_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(files, "discard", lambda path: 1 / 0)
        collect(tmp_path / "d.zarr", 20, append=True)
    assert json.loads((tmp_path / "d.zarr.parts" / "collect.json").read_text())["request"]["steps"] == 20
    assert len(set(marks_of(collect(tmp_path / "d.zarr", 20, append=True)))) == 8


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (gym.make("CartPole-v1"), {}, "env holds a TimeLimit"),
        (ENV, {"policy": lambda obs: 0}, "policy holds a function"),
        (ENV, {"policy": "s3://key:secret@my-bucket/run"}, "^A URL must not hold credentials"),
        (ENV, {"workers": 0}, "workers must be a whole number"),
        ("CartPol-v1", {}, 'Did you mean "CartPole-v1"'),
        ("CartPole-v1", {"append": True, "overwrite": False}, "Cannot append"),
    ],
)
def test_a_bad_request_leaves_the_store_as_it_was(tmp_path, env, options, message):
    before = collect(tmp_path / "d.h5", 10, workers=1).fingerprint
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.collect(env, tmp_path / "d.h5", 10**5, **{"workers": 2, "overwrite": True} | options)
    assert offrl.open_dataset(tmp_path / "d.h5").fingerprint == before and len(list(tmp_path.iterdir())) == 1


def test_arguments_reach_the_workers_environments_unchanged(tmp_path):
    data = collect(tmp_path / "d.h5", 20, env_args={"rewards": {(0, 0): 7, (0, 1): 7}})
    assert offrl.info(data)["reward_sum"] == 140
    assert decode_env_args(encode_env_args({"a": {1: (2, None)}})) == {"a": {1: (2, None)}}
    assert decode_env_args(encode_env_args({"a": Path("b"), "c": math.inf})) == {"a": "b", "c": math.inf}
    with pytest.raises(offrl.OffrlError, match="keys that are not text"):
        encode_env_args({"a": {1: math.inf}})


def test_an_environment_whose_arguments_json_would_change_is_not_recorded(tmp_path):
    for rewards, recorded in [({"1": 1}, "Marked-v0"), ({1: 1}, None)]:
        data = collect(tmp_path / "d.h5", 5, workers=1, env_args={"rewards": rewards}, overwrite=True)
        assert offrl.info(data)["env"] == recorded


def test_a_finished_part_that_does_not_show_yet_is_not_deleted(tmp_path, monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.raises(offrl.OffrlError, match="does not see all .* repeat the command"),
    ):
        patch.setattr(files, "SECONDS_TO_APPEAR", 0)
        patch.setattr(Path, "exists", lambda path: path.name != "1.h5" and os.path.exists(path))
        collect(tmp_path / "d.h5", 20)
    assert len(set(marks_of(collect(tmp_path / "d.h5", 20)))) == 4


@pytest.mark.filterwarnings("error::offrl.OffrlWarning")
def test_a_policy_s_shared_generator_is_seeded_for_each_worker_and_a_copied_one_is_told(tmp_path):
    def lake(policy):
        options = {"env_args": {"is_slippery": False}, "workers": 2, "overwrite": True, "progress": False}
        return offrl.collect(
            "FrozenLake-v1", tmp_path / "d.h5", 200, policy=f"tests.workflows.marked:{policy}", **options
        )

    assert lake("by_numpy").fingerprint == lake("by_numpy").fingerprint
    with pytest.warns(offrl.OffrlWarning, match="began with the same 100 transitions"):
        lake("by_own_generator")


def test_someone_else_s_folder_is_not_taken_for_parts(tmp_path):
    (tmp_path / "d.h5.parts").mkdir()
    with pytest.raises(offrl.OffrlError, match="something else has that name"):
        collect(tmp_path / "d.h5", 10)
    assert (tmp_path / "d.h5.parts").exists()
