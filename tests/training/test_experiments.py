"""Fractions of the data, untrained policies, going on offline, and moving a run to another device."""

import json
import signal

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import offrl
from offrl.learners.bc import BC
from offrl.reports.history import read_history
from offrl.runs.run import open_folder
from tests.toys import SMALL, Drift, Walk, drift_data, metrics_of, one_step_data, weights_of

QUICK = {"engine": "eager", "progress": False, "checkpoint_every": 0}


def stop_at(clock):
    return lambda row: signal.raise_signal(signal.SIGINT) if row["clock"] == clock else None


def test_fractions_are_nested_whole_episodes_outside_one_hold_out(tmp_path):
    """Each episode's reward is its number, by which a learner notes what it is shown."""
    numbers = np.arange(40).repeat(2)
    columns = {"obs": numbers * 1.0, "action": numbers % 2, "reward": numbers, "terminated": [0, 1] * 40}
    data = offrl.from_arrays(tmp_path / "d.h5", **columns)

    def episodes(seed, fraction):
        shown = []

        class Noting(BC):
            def update(self, batch, inputs, variant):
                shown.extend(batch.reward.tolist())
                return super().update(batch, inputs, variant)

        options = SMALL | QUICK | {"holdout": 0.25, "eval_every": 0, "data_fraction": fraction, "seed": seed}
        run = offrl.train(Noting, data=data, out=tmp_path / f"{seed}-{fraction}", updates=8, **options)
        assert len(shown) == 64
        return set(shown), set(np.flatnonzero(open_folder(run).record.held_out(40)))

    (few, half, every, other), held_out = zip(*map(episodes, [1, 1, 1, 2], [0.2, 0.5, 1, 0.5]), strict=True)
    assert [len(few), len(half), len(every)] == [6, 15, 30]
    assert few < half < every and other < every and other != half
    assert all(each == set(range(40)) - every for each in held_out)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"data_fraction": 0}, "above 0"), ({"data_fraction": 0.5, "steps": 5, "env": Walk}, "for offline training")],
)
def test_a_fraction_that_cannot_apply_is_refused(train, data, options, message):
    with pytest.raises(offrl.OffrlError, match=message):
        train(data=data, **options)


@pytest.mark.parametrize(("env", "metric"), [(Walk, "eval_return"), (None, "val_loss")])
def test_no_updates_give_the_policy_that_training_starts_from(train, data, env, metric):
    untrained = train("untrained", "cql", data=data, env=env, updates=0, **QUICK)
    trained = train("trained", "cql", data=data, env=env, updates=1, **QUICK)
    assert weights_of(untrained) == (trained.path / "checkpoints/0/weights.safetensors").read_bytes()
    assert [untrained.summary()[name] for name in ("updates", "finished")] == [0, True]
    assert untrained.metrics[metric].notna().tolist() == [True]
    weights = safetensors.torch.load(weights_of(untrained))
    (mean,) = (tensor for name, tensor in weights.items() if name.endswith(".mean"))
    assert mean.tolist() == pytest.approx(data.transitions()["obs"].mean(axis=0), rel=1e-4)


def test_bc_goes_on_offline_and_imitates_the_other_data(train, tmp_path):
    first, other = (one_step_data(tmp_path / f"{action}.h5", action=np.full(100, action)) for action in (0, 2))
    source = train("source", "bc", data=first, updates=20, lr=0.05, **QUICK)
    tuned = offrl.finetune(source, data=other, updates=60, out=tmp_path / "tuned", **QUICK)
    assert [tuned.summary()[name] for name in ("algo", "mode", "updates", "steps")] == ["bc", "offline", 60, 0]
    assert [offrl.load_policy(tuned, at).act([50, 50, 50]) for at in (0, "last")] == [0, 2]
    assert read_history(tuned).boundary is None


def test_going_on_with_the_same_data_keeps_the_run_s_episodes(train, data, tmp_path):
    source = train(data=data, updates=1, holdout=0, data_fraction=0.5, **QUICK)
    tuned = offrl.finetune(source, updates=1, out=tmp_path / "tuned", **QUICK)
    assert (tuned.settings["holdout"], tuned.settings["data_fraction"]) == (0, 0.5)


@pytest.mark.parametrize("clock", [4, 14])
def test_fine_tuning_offline_and_then_online_resumes_exactly(train, data, tmp_path, clock):
    source = train(data=drift_data(tmp_path / "first.h5"), updates=3, **QUICK)
    other = offrl.collect(Drift, tmp_path / "other.h5", 40, seed=1, progress=False)
    options = QUICK | {"data": other, "env": Drift, "updates": 8, "steps": 12, "eval_every": 6}
    twin = offrl.finetune(source, out=tmp_path / "twin", **options)
    with pytest.raises(KeyboardInterrupt):
        offrl.finetune(source, out=tmp_path / "stopped", callback=stop_at(clock), **options)
    resumed = offrl.resume(tmp_path / "stopped", env=Drift, progress=False)
    assert (weights_of(resumed), metrics_of(resumed)) == (weights_of(twin), metrics_of(twin))
    assert twin.metrics["phase"].value_counts().to_dict() == {"offline": 9, "online": 12}
    assert read_history(twin).boundary == 3 + 8


def write_log(path, offers):
    """Writes one-step episodes, in which each city always gets its offer."""
    rows = [
        {"city": city, "age": age, "action": offer} for age in np.arange(10) + 0.5 for city, offer in offers.items()
    ]
    pd.DataFrame(rows).assign(reward=1.0, terminated=True).to_csv(path, index=False)
    return path


@pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")
def test_another_log_is_put_into_the_run_s_labels_also_on_resuming(train, tmp_path):
    first = write_log(tmp_path / "first.csv", {"Bern": "call", "Oslo": "mail", "Rome": "visit"})
    other = write_log(tmp_path / "other.csv", {"Oslo": "visit", "Rome": "mail", "Wien": "mail"})
    pd.read_csv(other).replace(0.5, np.nan).to_csv(other, index=False)
    source = train("source", "bc", data=first, updates=1, lr=0.05, **QUICK)
    options = {"data": other, "updates": 100, "progress": False, "checkpoint_every": 0, "log_every": 50}
    with pytest.warns(offrl.OffrlWarning, match='no input for, such as "Wien"'):
        tuned = offrl.finetune(source, out=tmp_path / "tuned", **options)
    rows = [{"city": city, "age": 3.5} for city in ("Oslo", "Rome")]
    assert offrl.load_policy(tuned).act(rows).tolist() == ["visit", "mail"]

    with pytest.raises(KeyboardInterrupt):
        offrl.finetune(source, out=tmp_path / "stopped", callback=stop_at(50), **options)
    assert weights_of(offrl.resume(tmp_path / "stopped", progress=False)) == weights_of(tuned)

    unknown = write_log(tmp_path / "unknown.csv", {"Oslo": "fax", "Rome": "mail"})
    with pytest.raises(offrl.OffrlError, match="the action fax, which the policy has never seen"):
        offrl.finetune(source, data=unknown, updates=1, out=tmp_path / "refused")


def test_fine_tuning_offline_refuses_what_does_not_fit(train, data, tmp_path):
    source = train("source", "bc", data=data, updates=0, **QUICK)
    for options, message in [
        ({}, "Say how to go on"),
        ({"updates": 1, "steps": 1}, "ppo learns only from its own actions. Leave out --updates"),
        ({"updates": 1, "data": drift_data(tmp_path / "drift.h5")}, "its observations are"),
    ]:
        with pytest.raises(offrl.OffrlError, match=message):
            offrl.finetune(source, out=tmp_path / "tuned", **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the record must name a device that is not here")
@pytest.mark.parametrize(("asked", "on_gpu", "on_cpu"), [("auto", "cuda-graph", "tape"), ("eager", "eager", "eager")])
def test_a_run_of_a_gpu_resumes_on_the_cpu(train, data, tmp_path, asked, on_gpu, on_cpu):
    options = {"data": data, "updates": 6, "engine": asked, "holdout": 0}
    with pytest.raises(KeyboardInterrupt):
        train(callback=stop_at(3), **options)
    path = tmp_path / "run" / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"device": "cuda:0", "engine": on_gpu}))
    with pytest.raises(offrl.OffrlError, match="Use --device cpu"):
        offrl.resume(path.parent, progress=False)

    resumed = offrl.resume(path.parent, device="cpu", progress=False)
    assert [resumed.summary()[name] for name in ("device", "engine")] == ["cpu", on_cpu]
    assert weights_of(resumed) == weights_of(train("twin", **options))
