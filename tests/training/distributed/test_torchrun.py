"""Two ranks under torchrun. Starting them is slow, so one launch of parallel_script.py runs nearly every case."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest
import torch

import offrl
from offrl.runs.checkpoints import Checkpoints
from tests.toys import drift_data, one_step_data, weights_of
from tests.training.distributed.script import MATCHED, RESUMED, train

pytestmark = pytest.mark.xdist_group("torchrun")  # they share one launch

ROOT = Path(__file__).parents[3]


def torchrun(folder, *arguments):
    command = [sys.executable, "-m", "tests.torchrun", *arguments]
    env = os.environ | {"PYTHONPATH": str(ROOT), "OFFRL_CACHE": str(folder / "cache")}
    with subprocess.Popen(
        command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            out, err = job.communicate(timeout=240)
        finally:
            job.terminate()  # it passes that on to the ranks
    return subprocess.CompletedProcess(command, job.returncode, out, err)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFFRL_CACHE", str(folder / "cache"))
        drift_data("discrete.h5"), drift_data("continuous.h5", continuous=True), one_step_data("other.h5")
        with pytest.raises(KeyboardInterrupt):
            train("begun-alone", **RESUMED, engine="tape", callback=lambda row: signal.raise_signal(signal.SIGTERM))
        done = torchrun(folder, "-m", "tests.training.distributed.script")
        assert done.returncode and (folder / "1.json").exists(), done.stderr  # it ends by killing rank 0
        shutil.copytree("killed", "killed-copy")
        yield folder


@pytest.fixture(scope="module")
def outcomes(folder):
    """For each case, what happened on rank 0 and on rank 1."""
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1))
    return {name: (first[name], second[name]) for name in first}


def assert_close(one, other):
    weights = [Checkpoints(run.path).weights(run.checkpoints[-1]) for run in (one, other)]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=2e-6)
    metrics = [run.metrics.filter(regex="^(?!.*(second|memory))") for run in (one, other)]
    pd.testing.assert_frame_equal(*metrics, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", MATCHED)
def test_two_ranks_match_one_process_on_the_joined_batch(outcomes, name):
    alone, shared = train(f"{name}-alone", **MATCHED[name], engine="eager"), offrl.open_run(name)
    assert_close(shared, alone)
    first, second = (outcome["result"] for outcome in outcomes[name])
    assert first == shared.summary() | {"callbacks": len(alone.metrics)}
    assert second == shared.summary() | {"callbacks": 0}
    assert first["finished"] and json.loads((shared.path / "run.json").read_text())["ranks"] == 2


def test_only_rank_0_gives_notes(outcomes):
    first, second = (outcome["notes"] for outcome in outcomes["dqn"])
    assert len(first) == 1 and "exchanges gradients" in first[0] and not second


def test_ranks_draw_disjoint_rows_and_end_with_the_same_weights_and_buffers(outcomes):
    first, second = (outcome["result"] for outcome in outcomes["watched"])
    rows = [row for batch in first["rows"] + second["rows"] for row in batch]
    assert len(rows) == len(set(rows)) == 7 * 8  # within one epoch of 60
    assert {len(batch) for batch in first["rows"] + second["rows"]} == {4}
    assert first["state"] == second["state"]


def test_a_signal_to_one_rank_stops_both_and_resuming_is_exact_even_with_dropout(outcomes):
    for stopped, resumed in zip(outcomes["signal"], outcomes["signal resumed"], strict=True):
        assert stopped["error"].startswith("KeyboardInterrupt: Go on from checkpoint 5")
        assert resumed["result"]["finished"]
    assert weights_of(offrl.open_run("signal")) == weights_of(offrl.open_run("watched"))


def test_the_command_resumes_a_killed_run_exactly_and_prints_once(folder):
    assert offrl.open_run("killed").summary()["updates"] == 3
    done = torchrun(folder, "-m", "offrl", "resume", "killed", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["updates"] == 8 and done.stderr.count("Preparing cql") == 1
    assert weights_of(offrl.open_run("killed")) == weights_of(offrl.open_run("whole"))
    assert_close(offrl.open_run("killed"), offrl.open_run("whole"))


def test_a_run_resumes_with_another_number_of_ranks(outcomes):
    with pytest.warns(offrl.OffrlWarning, match="was 2 when killed-copy began and is now 1"):
        assert_close(offrl.resume("killed-copy", progress=False), offrl.open_run("whole"))
    assert all(outcome["result"]["finished"] for outcome in outcomes["begun alone"])
    assert_close(offrl.open_run("begun-alone"), offrl.open_run("whole"))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("batch", "batch_size=7 is the batch of all ranks together, and does not divide among 2. Use 8"),
        ("settings", "differ in lr: 0.1 on rank 0, and 0.2 on rank 1"),
        ("data", "differ in the dataset's fingerprint"),
        ("missing data", "missing.h5"),
        ("tape", "The tape engine cannot run this, because it exchanges gradients"),
        ("online", "Only offline training"),
        ("finetune", "Only offline training"),
        ("exists", "dqn exists"),
        ("disk", "OSError: No space left on device"),
        ("update", "ZeroDivisionError"),
        ("diverged", "DivergedError"),
        ("drifting", '"learner.actor.1.0.weight" differs between the ranks'),
        ("unshared", "Rank 1 does not see the unshared of rank 0"),
    ],
)
def test_an_error_on_any_rank_is_raised_on_all(outcomes, case, message):
    for outcome in outcomes[case]:
        assert message in outcome["error"]
    assert not Path("refused").exists()


def test_the_command_fails_on_all_ranks_and_says_why_once(outcomes):
    first, second = (outcome["result"] for outcome in outcomes["command"])
    assert first["status"] == second["status"] == 1
    assert (first["err"] + second["err"]).count("Error: dqn exists") == 1


def test_ranks_with_their_own_folders_train_independently(outcomes):
    assert [outcome["result"]["run"] for outcome in outcomes["apart"]] == ["apart-0", "apart-1"]
    assert weights_of(offrl.open_run("apart-1")) == weights_of(train("seed-1", seed=1, engine="eager"))


def test_a_rank_that_nobody_joins_trains_alone(outcomes):
    assert "only 1 of torchrun's 2 ranks came" in outcomes["solo"][0]["notes"][0]
    assert weights_of(offrl.open_run("solo")) == weights_of(offrl.open_run("apart-0"))


def test_a_rank_that_missed_the_others_does_not_replace_their_run(outcomes):
    late, first = outcomes["out of step"]
    assert first["result"]["finished"] and "Rank 1 has taken" in late["error"]


def test_ranks_whose_machines_each_have_that_folder_train_alone(outcomes):
    for outcome in outcomes["own disks"]:
        assert outcome["result"] == 1 and "not the same folder for all ranks" in outcome["notes"][0]


def test_a_process_group_of_the_script_is_left_working(outcomes):
    assert [outcome["result"]["finished"] for outcome in outcomes["own group"]] == [True, True]
    assert [outcome["result"] for outcome in outcomes["own group works"]] == [2, 2]


@pytest.mark.parametrize(
    "more",
    [
        {"_OFFRL_RANK_PID": str(os.getpid())},
        {"TORCHELASTIC_RUN_ID": "a", "_OFFRL_RANK_PID": str(os.getppid())},
        {"TORCHELASTIC_RUN_ID": "a", "_OFFRL_RANK_PID": str(os.getpid()), "OFFRL_RANK_WAIT": "0"},
    ],
    ids=["another launcher", "the child of a rank", "told not to wait"],
)
def test_a_process_that_only_has_the_variables_of_a_rank_trains_alone(folder, tmp_path, monkeypatch, more):
    usual = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "none: connecting would raise"}
    for name, value in (usual | more).items():
        monkeypatch.setenv(name, value)
    assert weights_of(train(tmp_path / "run", engine="eager")) == weights_of(offrl.open_run("apart-0"))
