"""The answer is always a twin run that was never stopped."""

import itertools
import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial

import gymnasium as gym
import pytest
import torch
from torch import nn

import offrl
from offrl import files
from offrl.training.phases import Offline, Online
from tests.counting import assert_same
from tests.toys import SMALL, Drift, drift_data, metrics_of, one_step_data, snapshot, weights_of

LOOP = SMALL | {"log_every": 7, "eval_every": 20, "checkpoint_every": 20, "eval_episodes": 1, "engine": "eager"}
OFFLINE = {"updates": 40}
ONLINE = {"steps": 40, "warmup": 10, "updates_per_step": 0.7, "train_every": 3}
BOTH = ONLINE | {"updates": 20, "steps": 20}
PPO = {"steps": 40, "num_envs": 3, "rollout_steps": 4, "rollout_epochs": 2}


class Crash(Exception):
    pass


def crash():
    raise Crash


ctrl_c, sigterm = partial(signal.raise_signal, signal.SIGINT), partial(signal.raise_signal, signal.SIGTERM)


@contextmanager
def stopped(how, at, start=0):
    """Calls `how` when the clock has gone from `start` to `at`, and expects that to end the run."""
    clock = start

    def counting(original):
        def round(phase, limit):
            nonlocal clock
            before = phase.done
            original(phase, min(limit, at - clock))
            clock += phase.done - before
            if clock >= at:
                how()

        return round

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash if how is crash else KeyboardInterrupt):
        for phase in (Offline, Online):
            patch.setattr(phase, "round", counting(phase.round))
        yield


def assert_twins(run, twin):
    assert weights_of(run) == weights_of(twin)
    assert metrics_of(run) == metrics_of(twin)
    assert run.checkpoints == twin.checkpoints
    assert run.summary() | {"run": ""} == twin.summary() | {"run": ""}


@pytest.fixture
def check(tmp_path):
    """Stops a run by Ctrl-C at 13, and then by a crash at 33, and compares it with its twin."""

    def check(start, env, **parts):
        twin = start(out=tmp_path / "twin", env=env, **parts)
        with stopped(ctrl_c, 13):
            start(out=tmp_path / "run", env=env, **parts)
        resume = partial(offrl.resume, tmp_path / "run", env=env, progress=False, **parts)
        with stopped(crash, 33, start=13):
            resume()
        assert_twins(resume(), twin)

    return check


@pytest.fixture
def starter(tmp_path):
    def starter(algo, continuous=False, **options):
        data = drift_data(tmp_path / "d.h5", continuous) if "updates" in options else None
        return partial(offrl.train, algo, data=data, **LOOP | options)

    return starter


EXPLORERS = [
    ("dqn", False),
    ("cql", False),
    ("bcq", False),
    ("iql", False),
    ("td3", True),
    ("td3bc", True),
    ("iql", True),
]
MODES = {"offline": OFFLINE, "online": ONLINE, "both": BOTH, "rollouts": PPO}


@pytest.mark.parametrize(
    ("algo", "continuous", "mode"),
    [(*learner, mode) for learner in EXPLORERS for mode in ("offline", "online", "both")]
    + [(algo, kind, mode) for algo, mode in [("bc", "offline"), ("ppo", "rollouts")] for kind in (False, True)],
)
def test_every_learner_resumes_exactly_in_every_mode(check, starter, algo, continuous, mode):
    check(starter(algo, continuous, **MODES[mode]), partial(Drift, continuous))


@pytest.mark.parametrize(
    ("algo", "options"),
    [
        ("dqn", BOTH | {"sampler": "prioritized", "buffer_size": 9, "n_step": 3}),
        ("dqn", ONLINE | {"sampler": "shuffle", "steps": 130, "buffer_size": 9, "normalize_obs": True}),
        ("dqn", ONLINE | {"frame_stack": 3, "n_step": 2, "buffer_size": 9}),
        ("dqn", ONLINE | {"exploration": "parameter_noise", "engine": "tape"}),
        ("td3", BOTH | {"engine": "tape"}),
        ("ppo", PPO | {"frame_stack": 2, "engine": "tape"}),
    ],
)
def test_samplers_buffers_frames_noise_and_the_tape_resume_exactly(check, starter, algo, options):
    check(starter(algo, algo == "td3", **options), partial(Drift, algo == "td3"))


def test_a_wrapped_ring_and_running_normalisers_resume_exactly(starter, tmp_path):
    options = {"steps": 210, "buffer_size": 9, "normalize_obs": True, "n_step": 3, "sampler": "prioritized"}
    start = starter("dqn", env=Drift, **ONLINE | options, eval_every=0, checkpoint_every=0)
    with stopped(ctrl_c, 157):
        start(out=tmp_path / "run")
    assert_twins(offrl.resume(tmp_path / "run", env=Drift, progress=False), start(out=tmp_path / "twin"))


def test_dropout_and_a_torch_optimiser_resume_exactly(check, starter):
    network = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.5), nn.Linear(8, 3))
    check(starter("dqn", **BOTH), Drift, network=network, optimizer=torch.optim.AdamW)


@pytest.mark.parametrize(("algo", "to"), [("cql", "dqn"), ("td3bc", "td3"), ("iql", "td3"), ("bc", "ppo")])
def test_fine_tuning_resumes_exactly(check, starter, tmp_path, algo, to):
    env = partial(Drift, algo != "cql")
    source = starter(algo, algo != "cql", updates=5)(out=tmp_path / "source")
    check(partial(offrl.finetune, source, algo=to, **LOOP | (PPO if to == "ppo" else ONLINE)), env)


@pytest.mark.parametrize(("algo", "options"), [("dqn", ONLINE), ("ppo", PPO)])
def test_discrete_observations_and_masks_resume_exactly(check, starter, algo, options):
    taxi = next(name for name in gym.registry if name.startswith("Taxi"))
    check(starter(algo, **options, preset=False, eval_every=0), lambda: gym.make(taxi, max_episode_steps=9))


def test_a_box2d_episode_is_replayed_to_its_state(check, starter):
    pytest.importorskip("Box2D")
    check(starter("dqn", **ONLINE, preset=False, eval_every=0), "LunarLander-v3")


@pytest.mark.parametrize(
    ("how", "at"), [(sigterm, 1), (ctrl_c, 20), (crash, 20), (sigterm, 21), (ctrl_c, 39), (crash, 9)]
)
def test_any_moment_will_do_including_the_change_of_phase(starter, tmp_path, how, at):
    start = starter("dqn", env=Drift, **BOTH)
    with stopped(how, at):
        start(out=tmp_path / "run")
    assert_twins(offrl.resume(tmp_path / "run", env=Drift, progress=False), start(out=tmp_path / "twin"))


def test_a_run_killed_before_its_first_checkpoint_starts_again(starter, tmp_path):
    twin = starter("dqn", env=Drift, **BOTH)(out=tmp_path / "twin")
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_bytes((twin.path / "run.json").read_bytes())
    assert_twins(offrl.resume(tmp_path / "run", env=Drift, progress=False), twin)


@pytest.mark.parametrize(("algo", "options"), [("dqn", ONLINE), ("ppo", PPO)])
def test_saved_data_equals_that_of_an_unstopped_run(check, starter, tmp_path, store_path, algo, options):
    start = starter(algo, **options)
    check(lambda out, env: start(out=out, env=env, save_data=out / store_path.name), Drift)
    found, expected = (offrl.open_dataset(tmp_path / name / store_path.name) for name in ("run", "twin"))
    assert len(found) == 40
    assert_same(found.transitions(), expected.transitions())


def test_a_crash_at_any_write_of_a_checkpoint_loses_nothing(starter, tmp_path, monkeypatch):
    start, sync = starter("dqn", env=Drift, **ONLINE | {"steps": 14, "checkpoint_every": 12}), files.sync
    twin = start(out=tmp_path / "twin")
    for fatal in itertools.count():
        writes = itertools.count()

        def arm(row, writes=writes, fatal=fatal):
            if row["clock"] == 7:
                monkeypatch.setattr(files, "sync", lambda path: crash() if next(writes) == fatal else sync(path))

        with suppress(Crash):
            start(out=tmp_path / str(fatal), callback=arm)
        monkeypatch.setattr(files, "sync", sync)
        if offrl.open_run(tmp_path / str(fatal)).summary()["finished"]:
            break
        assert_twins(offrl.resume(tmp_path / str(fatal), env=Drift, progress=False), twin)
    assert fatal > 15


def test_sigkill_of_the_command_line_loses_nothing(tmp_path):
    settings = {"hidden": 8, "warmup": 50, "eval_every": 0, "checkpoint_every": 100, "updates_per_step": 0.5}
    words = f"train dqn --env CartPole-v1 --steps 900 --no-preset --engine eager --quiet --out {tmp_path / 'run'}"
    command = [sys.executable, "-m", "offrl", *words.split(), *(f"--set={k}={v}" for k, v in settings.items())]
    index = tmp_path / "run/checkpoints/index.json"
    with subprocess.Popen(command) as process:
        while process.poll() is None and not (index.exists() and json.loads(index.read_text())["last"] >= 100):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    options = {"env": "CartPole-v1", "steps": 900, "preset": False, "engine": "eager", "progress": False}
    twin = offrl.train("dqn", out=tmp_path / "twin", **options, **settings)
    assert_twins(offrl.resume(tmp_path / "run", progress=False), twin)


class Unseeded(Drift):
    seeds = itertools.count()

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=next(self.seeds))


@pytest.mark.parametrize(
    ("algo", "options", "env", "again"),
    [
        ("dqn", ONLINE, Unseeded, Unseeded),
        ("ppo", PPO, Unseeded, Unseeded),
        ("ppo", PPO, gym.make_vec("CartPole-v1", 2, "sync"), None),
    ],
)
def test_an_environment_that_cannot_be_replayed_says_so_and_goes_on(starter, tmp_path, algo, options, env, again):
    with stopped(ctrl_c, 13):
        starter(algo, **options, preset=False)(out=tmp_path / "run", env=env, save_data=tmp_path / "seen.h5")
    with pytest.warns(offrl.OffrlWarning, match="could not be replayed"):
        run = offrl.resume(tmp_path / "run", env=again, progress=False)
    assert run.summary().items() >= {"finished": True, "steps": 40}.items()
    assert 25 <= len(offrl.open_dataset(tmp_path / "seen.h5")) <= 40  # only episodes open at the stop are lost


def test_changed_data_is_refused(train, data, tmp_path):
    with stopped(ctrl_c, 5):
        train(data=data, updates=10, engine="eager")
    data.path.rename(tmp_path / "moved.h5")
    one_step_data(data.path, rows=99)
    with pytest.raises(offrl.OffrlError, match="not the data"):
        offrl.resume(tmp_path / "run")
    assert offrl.resume(tmp_path / "run", data=tmp_path / "moved.h5", progress=False).summary()["finished"]


def test_a_finished_run_is_left_as_it_is(train, data, tmp_path):
    run = train(data=data, updates=2, engine="eager")
    before = snapshot(tmp_path)
    with pytest.warns(offrl.OffrlWarning, match="finished already"):
        offrl.resume(run)
    assert snapshot(tmp_path) == before


def test_a_run_that_is_going_cannot_be_resumed_a_second_time(train, data, tmp_path):
    def intrude(row):
        if row["clock"] == 7:
            with pytest.raises(offrl.OffrlError, match="another writer"):
                offrl.resume(tmp_path / "run")
            refused.append(row)

    refused = []
    with stopped(ctrl_c, 5):
        train(data=data, updates=10, engine="eager")
    assert offrl.resume(tmp_path / "run", callback=intrude, progress=False).summary()["finished"] and refused


def test_checkpoints_stay_few_and_only_the_last_can_be_resumed(starter, tmp_path):
    def look(row):
        kept.append(len(list(folder.iterdir())))
        assert {path.parent.name for path in folder.glob("*/resume.*")} == {str(row["clock"])} - {"40"}

    folder, kept = tmp_path / "run/checkpoints", []
    options = {"eval_every": 0, "checkpoint_every": 4, "log_every": 4, "keep_checkpoints": 2}
    with stopped(ctrl_c, 13):
        starter("dqn", **ONLINE, **options)(out=tmp_path / "run", env=Drift, callback=look)
    (folder / ".14.draft").mkdir()  # as a kill would leave it
    assert offrl.resume(tmp_path / "run", env=Drift, callback=look, progress=False).checkpoints == [36, 40]
    assert max(kept) == 3  # with the index


def test_the_advice_after_ctrl_c_is_a_command_that_works(tmp_path):
    env, out = "tests.workflows.marked:Marked-v0", tmp_path / "my run"
    options = {"steps": 20, "warmup": 10, "hidden": [4], "eval_every": 0, "log_every": 5, "engine": "eager"}
    with pytest.raises(KeyboardInterrupt) as stopped:
        offrl.train("dqn", env=env, out=out, callback=lambda row: signal.raise_signal(signal.SIGINT), **options)
    assert f"`offrl resume '{out}' --env {env}`" in str(stopped.value)
