"""The runs that write_runs.py made with release 8b0aec9 open, act, resume and fine-tune as they did then."""

import json
import shutil
from pathlib import Path

import pytest

import offrl
from offrl.learners.registry import ALGORITHMS
from offrl.models.settings import known_settings, recorded_settings
from tests.promises.write_runs import LOG_ROWS, QUIET, SWEEP, answer
from tests.toys import weights_of

RUNS = Path(__file__).parent / "v1" / "runs"
ANSWERS = json.loads((RUNS / "answers.json").read_text())
FINISHED = [name for name in ANSWERS if name.startswith("finished/")]
STOPPED = [name for name in ANSWERS if name.startswith("stopped/")]


@pytest.fixture
def runs(tmp_path):
    return shutil.copytree(RUNS, tmp_path / "runs")


def assert_answers_as_released(run, name):
    """Another processor may round differently."""
    found = answer(run)
    for kind, values in ANSWERS[name].items():
        are_labels = isinstance(values, list) and isinstance(values[0], str)
        assert found[kind] == (values if are_labels else pytest.approx(values, rel=1e-3, abs=1e-5)), kind


@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_acts_as_it_did(name):
    run = offrl.open_run(RUNS / name)
    assert run.summary()["finished"]
    assert_answers_as_released(run, name)


@pytest.mark.parametrize("name", STOPPED)
def test_a_stopped_run_ends_as_it_would_have(runs, name):
    assert not offrl.open_run(runs / name).summary()["finished"]
    run = offrl.resume(runs / name, progress=False)
    assert run.summary()["finished"]
    assert_answers_as_released(run, name)


@pytest.mark.parametrize("name", [name for name in FINISHED if not name.endswith("offers")])
@pytest.mark.filterwarnings("ignore:.*starts them afresh")
def test_fine_tuning_starts_from_the_released_policy_and_moves_on(runs, name):
    env = "CartPole-v1" if name.endswith("cartpole") else "Pendulum-v1"
    run = offrl.finetune(runs / name, env=env, out=runs / "tuned", steps=24, eval_every=0, **QUIET)
    obs = [[0.3, -0.5, 0.1, 0.7][: offrl.load_policy(run).observation_space.shape[0]]]
    assert offrl.load_policy(run, 0).act(obs) == offrl.load_policy(runs / name).act(obs)
    assert run.summary()["updates"] > 0
    assert weights_of(run) != (run.path / "checkpoints" / "0" / "weights.safetensors").read_bytes()


def test_a_converted_log_keeps_its_labels_and_trains(tmp_path):
    data = offrl.open_dataset(RUNS / "offers.h5")
    assert offrl.info(data)["columns"]["choices"] == (("10% off",), ("call",), ("none",))
    run = offrl.train("cql", data=data, out=tmp_path / "run", updates=300, hidden="16", gamma=0, progress=False)
    assert offrl.load_policy(run).act(LOG_ROWS[1]) == "call"  # only a call to Oslo earns anything


def test_a_sweep_finishes_its_stopped_run_and_leaves_the_other(runs):
    finished = offrl.open_run(next((runs / "sweep").glob("lr=0.01*")))
    written = (finished.path / "metrics.csv").read_bytes()
    sweep = offrl.sweep("cql", data=runs / "cartpole.h5", out=runs / "sweep", **SWEEP)
    assert [run["score"] for run in sweep.runs] == ANSWERS["sweep"]
    assert (finished.path / "metrics.csv").read_bytes() == written
    assert json.loads((sweep.path / "sweep.json").read_text())["holdout_seed"] is None  # each run's own, as before


@pytest.mark.parametrize("name", FINISHED)
def test_a_released_run_leaves_no_setting_to_todays_default(name):
    """If this fails, give the new setting an entry in offrl/runs/migration.py."""
    run = offrl.open_run(RUNS / name)
    algorithm = ALGORITHMS[run.summary()["algo"]]
    assert recorded_settings(algorithm, run.settings).keys() == known_settings(algorithm).keys()
