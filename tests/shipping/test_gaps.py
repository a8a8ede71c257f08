"""Logs with gaps, new labels, many labels or no reward, from training to an export."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import offrl
from offrl.engines.capturable import Capturable
from offrl.models.acting.policy import model_of
from offrl.models.trial_inputs import example_inputs
from offrl.runs.checkpoints import Checkpoints

QUICK = {"hidden": (32,), "batch_size": 64, "lr": 0.01, "engine": "tape", "eval_every": 0, "progress": False}
FEATURES = ["ward", "shop", "dose", "age"]


def make_log(rows=4000, seed=0, blank=0.1):
    """Someone measures if the dose is missing, and asks if the ward is. Otherwise they go by the shop."""
    rng = np.random.default_rng(seed)
    shop = rng.integers(300, size=rows)
    features = {"ward": rng.choice(["east", "west"], rows), "shop": np.char.add("s", shop.astype(str))}
    features |= {"dose": rng.normal(5, 1, rows).round(2), "age": rng.integers(20, 80, rows)}
    log = pd.DataFrame(features).mask(rng.random((rows, 4)) < blank)
    action = np.select([log["dose"].isna(), log["ward"].isna(), shop % 2 == 0], ["measure", "ask", "stay"], "go")
    steps = {"episode": np.arange(rows) // 5, "terminated": np.arange(rows) % 5 == 4}
    return log.assign(action=action, reward=rng.random(rows).round(2), **steps)


@pytest.fixture(scope="module")
def gappy_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gaps")
    make_log().to_csv(folder / "log.csv", index=False)
    return offrl.convert(folder / "log.csv", folder / "data.h5", progress=False)


@pytest.fixture(scope="module")
def gappy_run(gappy_data):
    return offrl.train("bc", data=gappy_data, out=gappy_data.path.with_name("run"), updates=600, **QUICK)


def test_a_policy_learns_from_missingness_itself_and_from_many_labels(gappy_run):
    log = make_log(seed=1).dropna(subset="shop")
    is_right = offrl.load_policy(gappy_run).act(log[FEATURES]) == log["action"]
    assert is_right.groupby(log["action"]).mean().min() > 0.9
    assert json.loads((gappy_run.path / "run.json").read_text())["format_version"] == 2


def test_a_log_with_blank_cells_goes_to_exports_that_agree_with_predict(gappy_run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    today = make_log(200, seed=2, blank=0.2)[FEATURES].dropna(how="all").reset_index(drop=True)
    today.loc[::7, "ward"] = "north"
    today.loc[::9, "shop"] = "opened today"
    today.to_csv(tmp_path / "today.csv", index=False)
    with pytest.warns(offrl.OffrlWarning, match='row 2: column "ward" is "north".* takes it as missing'):
        predicted = offrl.predict(gappy_run, tmp_path / "today.csv")
    offrl.export(gappy_run, tmp_path / "out")

    # As a server would, from the metadata alone.
    session = onnxruntime.InferenceSession(tmp_path / "out/policy.onnx")
    about = json.loads(session.get_modelmeta().custom_metadata_map["offrl"])
    assert about["missing"] == {"obs.labels": -1, "obs.numbers": "NaN"}
    ids = []
    is_new = np.zeros(len(today), bool)
    for field in about["encoding"]["features"][:2]:
        known = today[field["name"]].map({label: index for index, label in enumerate(field["labels"])})
        is_new |= known.isna() & today[field["name"]].notna()
        ids.append(known.fillna(about["new_label"]))
    inputs = {"obs.labels": np.int64(ids).T.copy(), "obs.numbers": today[["dose", "age"]].to_numpy(np.float32)}
    program = torch.export.load(tmp_path / "out/policy.pt2").module()

    choices = [choice for (choice,) in about["encoding"]["choices"]]
    for action, probabilities in [session.run(None, inputs), program(*map(torch.tensor, inputs.values()))]:
        assert [choices[index] for index in action] == list(predicted["action"])
        np.testing.assert_allclose(probabilities, predicted.filter(like="probability_"), atol=1e-5)
    assert list(predicted["unfamiliar"]) == list(is_new)  # the gaps are familiar


def test_every_spelling_of_a_gap_gives_one_answer_and_no_warning(gappy_run, recwarn):
    policy = offrl.load_policy(gappy_run)
    shop = make_log()["shop"].dropna().iloc[0]
    for gap in (None, np.nan, "", " ", pd.NA):
        row = {"ward": "east", "shop": shop, "dose": 5, "age": 30}
        assert policy.act(row | {"dose": gap}) == "measure"
        assert list(policy.act([row | {"ward": gap}, row | {"dose": gap}])) == ["ask", "measure"]
    for label, number in [(-1, np.nan), (None, None)]:
        assert policy.act({"labels": [label, 0], "numbers": [5, number]}) == "ask"
    assert not recwarn


def test_a_gap_that_training_never_had_is_the_mean_and_is_flagged(log_data, log, train, tmp_path, monkeypatch):
    run = train("dqn", log_data, tmp_path / "run", normalize_obs=False, holdout=0)
    rows = log[:3].assign(
        ward=["east", "east", "north"], height=[np.nan, log["height"].mean(), 170], weight=log["weight"].mean()
    )
    with pytest.warns(offrl.OffrlWarning, match='"height" is empty, which it never was in training.* 2 rows'):
        result = offrl.predict(run, rows)
    assert list(result["unfamiliar_feature"].fillna("")) == ["height", "", "ward"]
    assert result["q_low"][0] == pytest.approx(result["q_low"][1], rel=1e-5)

    policy = offrl.load_policy(run)
    for obs, message in [(rows.iloc[2], '"ward" is "north"'), ({"labels": [0], "numbers": [None, 3]}, '"height" is')]:
        with pytest.warns(offrl.OffrlWarning, match=message):
            policy.act(obs)
    for obs in [{"labels": [2], "numbers": [170, 3]}, {"labels": [0], "numbers": [np.inf, 3]}]:
        with pytest.raises(offrl.OffrlError, match="must be"):
            policy.act(obs)

    # An earlier release saved no stand-ins, but the ranges have the means.
    early = {name: part for name, part in Checkpoints(run.path).weights(3).items() if "preprocess" not in name}
    monkeypatch.setattr(Checkpoints, "weights", lambda self, number: early)
    with pytest.warns(offrl.OffrlWarning):
        np.testing.assert_allclose(offrl.predict(run, rows[:2])["q_low"], result["q_low"][:2], rtol=1e-5)


def test_stacked_frames_with_gaps_train_on_the_tape_and_need_no_host(gappy_data, tmp_path):
    run = offrl.train("dqn", data=gappy_data, out=tmp_path / "run", updates=20, frame_stack=2, **QUICK)
    policy = offrl.load_policy(run)
    assert np.isfinite(policy.q_values(make_log()[FEATURES][:2].assign(dose=np.nan))).all()

    model = model_of(policy).train()
    inputs = {name: torch.tensor(part[0]) for name, part in example_inputs(model).items()}
    with Capturable(torch.device("cpu")):
        assert model.batch(inputs).obs["numbers"].shape == (64, 2, 4)


def test_own_modules_get_one_hot_labels_however_many(gappy_data, train, tmp_path):
    class Joined(torch.nn.Module):
        def forward(self, obs):
            return torch.cat([obs["labels"], obs["numbers"]], dim=1)

    run = train("bc", gappy_data, tmp_path / "run", encoder=Joined())
    width = 3 + make_log()["shop"].nunique() + 1
    assert model_of(offrl.load_policy(run)).learner.task.example_obs["labels"].shape == (2, width)


def test_data_with_no_reward_trains_bc_and_nothing_that_needs_one(train, tmp_path):
    data = offrl.convert(make_log(100).drop(columns="reward"), tmp_path / "data.h5", progress=False)
    run = train("bc", data, tmp_path / "run", sampler="prioritized")
    for attempt, purpose in [
        (lambda: train("iql", data, tmp_path / "other"), "iql"),
        (lambda: train("bc", data, tmp_path / "other", best_by="estimate"), "estimating a value"),
        (lambda: offrl.estimate(run, data, progress=False), "estimating a value"),
    ]:
        with pytest.raises(offrl.OffrlError, match=f"data.h5 has no reward, which {purpose} needs.* with bc"):
            attempt()
    assert not (tmp_path / "other").exists()
