import json
import re
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.cli import main
from offrl.workflows.sweep_grid import find_learners, grid_points
from offrl.workflows.sweep_job import finish_run
from offrl.workflows.sweep_table import rank_points
from tests.toys import weights_of
from tests.workflows.marked import ENV

OPTIONS = {"updates": 60, "hidden": [8], "batch_size": 16, "gamma": 0.5, "progress": False}

DYING = """
import os, pathlib, signal
import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv

class Dying(CartPoleEnv):
    steps = 0

    def step(self, action):
        print("chatter")
        Dying.steps += 1
        if Dying.steps == 150 and pathlib.Path("armed").exists():
            pathlib.Path("armed").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)

gym.register("Dying-v0", Dying, max_episode_steps=20)
"""


def test_a_sweep_ranks_by_estimate_outlives_a_failure_and_finishes_only_what_is_missing(tmp_path):
    action = np.random.default_rng(0).integers(3, size=1200)
    data = offrl.from_arrays(tmp_path / "d.h5", obs=[0, 1] * 600, action=action, reward=action, terminated=[0, 1] * 600)
    options = OPTIONS | {"data": data, "out": tmp_path / "grid", "grid": {"lr": [1e30, 0, 0.05]}, "workers": 1}
    with pytest.warns(offrl.OffrlWarning) as notes:
        result = offrl.sweep("dqn", seeds=2, **options)
    told = "\n".join(str(note.message) for note in notes)
    assert re.search("2 of 6 runs failed.*diverged", told) and "4 of 6 estimates have warnings" in told
    with pytest.raises(offrl.OffrlError, match="is a sweep. Name one of the runs"):
        offrl.open_run(result)
    assert [run["status"] for run in result.runs] == ["failed", "finished", "finished"] * 2
    assert result.table[["lr", "scored", "by"]].iloc[0].tolist() == [0.05, 2, "estimate"]
    assert result.table["score"][0] == pytest.approx(3, abs=0.1)
    assert result.table["logged"][0] == pytest.approx(1.5, abs=0.3)  # a mean reward of 1, and half of that
    saved = pd.read_csv(tmp_path / "grid" / "results.csv")
    assert saved["missing"].tolist() == [0, 0, 2] and saved["failure"][2].startswith("Seed 0: Training diverged")
    assert saved["warned"].tolist() == [2, 2, 0] and len(list(result.path.glob(saved["runs"][0]))) == 2
    alone = offrl.train("dqn", data=data, out=tmp_path / "alone", lr=0.05, seed=1, **OPTIONS)
    assert weights_of(alone) == weights_of(offrl.open_run(result.runs[5]["path"]))

    times = {path: path.stat().st_mtime_ns for path in (tmp_path / "grid").glob("lr=0.05*/*")}
    assert len(offrl.sweep("dqn", seeds=3, **options | {"grid": {"lr": [0.05]}, "workers": 2}).runs) == 3
    assert times and times == {path: path.stat().st_mtime_ns for path in times}
    with pytest.raises(offrl.OffrlError, match="was swept with another updates"):
        offrl.sweep("dqn", **options | {"updates": 61})
    offrl.from_arrays(data.path, obs=[0], action=[0], reward=[0], terminated=[1], append=True)
    with pytest.raises(offrl.OffrlError, match="was swept with another data"):
        offrl.sweep("dqn", **options | {"data": data.path, "device": "cpu"})


def test_a_lost_worker_s_run_resumes_to_the_same_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dying.py").write_text(DYING)
    (tmp_path / "armed").touch()
    (tmp_path / "random.py").write_text("raise SystemExit('a worker must not import this')")
    shared = (
        "dqn --env dying:Dying-v0 --steps 200 --set warmup=50 --set eval_every=0 --set checkpoint_every=100 --quiet"
    )
    main(f"sweep {shared} --out grid --grid hidden=8x8 --seeds 1 --json".split())
    printed = capsys.readouterr()
    (run,) = json.loads(printed.out)["runs"]
    assert "was ended by SIGKILL. A new one goes on" in printed.err
    assert (run["status"], run["settings"], (tmp_path / "armed").exists()) == ("finished", {"hidden": [8, 8]}, False)
    main(f"train {shared} --out alone --set hidden=8,8".split())
    assert weights_of(offrl.open_run("alone")) == weights_of(offrl.open_run(run["path"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"rl": [1]}}, 'Unknown setting "rl"'),
        ({"grid": {"lr": 1}}, "list of values"),
        ({"env": len}, "plain values"),
        ({"env_args": {"a": {1: 2}}}, "keys are not all text"),
        ({"lr": 1, "grid": {"lr": [1]}}, "both in the grid and"),
        ({"seed": 1}, "seed cannot"),
        ({"grid": {"algo": ["bc"]}}, "Name them all"),
        ({"grid": {"eval_every": [0, 5]}}, "no return to be ranked by"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_begins(tmp_path, options, message):
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.sweep("dqn", out=tmp_path / "grid", steps=9, **options)
    assert not any(tmp_path.iterdir())


def test_a_setting_goes_to_the_learners_that_have_it_and_must_suit_one():
    learners = find_learners(["bc", "cql"])
    points = grid_points(learners, {"cql_alpha": [1, 2], "n_step": [3]}, names_learner=True)
    assert points == [{"algo": "bc"}, *({"algo": "cql", "cql_alpha": alpha, "n_step": 3} for alpha in (1, 2))]
    with pytest.raises(offrl.OffrlError, match='Unknown setting "bc_weight"'):
        grid_points(learners, {"bc_weight": [1]}, names_learner=True)


def test_intervals_are_student_s_and_a_setting_with_a_missing_seed_ranks_last():
    scores = {0.1: [1, 2, 3], 0.2: [9, 9, None], 0.3: [4, 4, 4]}
    runs = [{"settings": {"lr": lr}, "score": score, "by": "return"} for lr in scores for score in scores[lr]]
    usual = {"seed": 0, "logged": None, "warnings": [], "error": None}
    table = rank_points([{"lr": lr} for lr in scores], [run | usual for run in runs])
    assert table["lr"].tolist() == [0.3, 0.1, 0.2]
    assert table.loc[1, ["low", "high"]].tolist() == pytest.approx([2 - 4.303 / 3**0.5, 2 + 4.303 / 3**0.5], abs=1e-3)


def test_a_worker_starts_without_the_slowest_imports(tmp_path):
    data = offrl.collect("CartPole-v1", tmp_path / "d.h5", 50, progress=False)
    code = "import sys, offrl.workflows.sweep_job; offrl.train('cql', data=sys.argv[1], out=sys.argv[2], updates=1)"
    command = [sys.executable, "-c", f"{code}; print(*sys.modules)", data.path, tmp_path / "run"]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "torch" in loaded and not loaded & {"sympy", "scipy.signal", "scipy.stats", "ray", "s3fs"}


def test_a_run_that_finds_other_data_than_the_sweep_s_fails(tmp_path):
    data = offrl.collect("CartPole-v1", tmp_path / "d.h5", 50, progress=False)
    job = {"algo": "bc", "path": tmp_path / "run", "env_args": "{}", "fingerprint": "older", "by": "return"}
    job["options"] = {"data": data.path, "updates": 1, "eval_every": 0}
    with pytest.raises(offrl.OffrlError, match="found other data"):
        finish_run(job)
    assert not (tmp_path / "run").exists()
    assert finish_run(job | {"fingerprint": data.fingerprint})["by"] == "return"
    with pytest.raises(offrl.OffrlError, match="found other data"):
        finish_run(job)


@pytest.mark.parametrize(
    ("options", "note"),
    [
        ({"data": "d.h5"}, "ranked by estimate. For returns, start anew with --env tests.workflows.marked:Marked-v0"),
        ({"data": "d.h5", "by": "return"}, "will have no score"),
        ({"env": "CartPole-v1", "steps": 9, "by": "estimate"}, "an estimate needs --data"),
    ],
)
def test_a_ranking_that_will_not_be_as_expected_is_told_before_any_training(tmp_path, monkeypatch, options, note):
    monkeypatch.chdir(tmp_path)
    offrl.collect(ENV, "d.h5", 10, progress=False)
    monkeypatch.delitem(gym.registry, "Marked-v0")
    with pytest.warns(offrl.OffrlWarning, match=note), pytest.raises(offrl.OffrlError, match="workers must be"):
        offrl.sweep("dqn", out="grid", workers=0, **options)
