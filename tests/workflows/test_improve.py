"""From a log to a verdict, in a world where the answer is known."""

import json
import shlex

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.cli import main
from offrl.workflows.improve import verdict

pytestmark = [
    pytest.mark.filterwarnings("ignore::offrl.OffrlWarning"),
    pytest.mark.xdist_group("improve"),
    pytest.mark.usefixtures("brief_improve"),
]
OPTIONS = {"action": "offer", "reward": "spend", "one_step": True, "workers": 1, "progress": False}


def make_log(rows=3000):
    """A coupon earns 2 more from <new> customers, and 2 less from others. So the best policy gains 1 over a coin."""
    rng = np.random.default_rng(0)
    kind, offer = rng.choice(["<new>", "old"], rows), rng.choice(["coupon", "none"], rows)
    spend = 10 + 2 * (offer == "coupon") * np.where(kind == "<new>", 1, -1) + rng.normal(size=rows)
    return pd.DataFrame({"kind": kind, "age": rng.integers(20, 70, rows), "offer": offer, "spend": spend})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("improve")
    make_log().to_csv(folder / "log.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def result(folder, brief_improve):
    return offrl.improve(folder / "log.csv", out=folder / "out", **OPTIONS)


def test_it_finds_the_best_policy_and_its_lift(result):
    assert (result["verdict"], result["warnings"][0]["code"]) == ("better", "fitted_propensities")
    assert result["lift_low"] < 1 < result["lift_high"] < result["lift_low"] + 0.4
    assert [result["value"], result["logged"]] == pytest.approx([11, 10], abs=0.15)
    decided = offrl.predict(result["run"], pd.DataFrame({"kind": ["<new>", "old"], "age": 40}))
    assert decided["action"].tolist() == ["coupon", "none"]


def test_the_policy_is_judged_on_episodes_that_it_never_met(result, folder):
    learned, judged = (
        set(offrl.open_dataset(folder / "out" / name).episodes["return"]) for name in ("train.h5", "test.h5")
    )
    assert len(learned & judged) < 3 and len(judged) == result["episodes"]["judging"] == 1200  # a few floats repeat
    assert json.loads((folder / result["run"] / "run.json").read_text())["data"]["path"].endswith("train.h5")


def test_the_page_opens_with_the_verdict_and_speaks_in_the_log_s_names(result, folder):
    page = (folder / "out/report.html").read_text()
    assert "<h1>The new policy is better than today" in page
    assert "&lt;new&gt;" in page and "<new>" not in page and "coupon 100%" in page


def test_the_printed_command_gives_the_same_lift(result, capsys):
    main([*shlex.split(result["commands"][-1])[1:], "--json"])
    assert json.loads(capsys.readouterr().out)["estimates"][0]["lift"] == result["lift"]


def test_it_goes_on_without_training_again_but_not_with_other_data(result, folder):
    weights = {path: path.stat().st_mtime_ns for path in folder.rglob("weights.safetensors")}
    assert offrl.improve(folder / "log.csv", out=folder / "out", **OPTIONS) == result
    assert weights and weights == {path: path.stat().st_mtime_ns for path in weights}
    with pytest.raises(offrl.OffrlError, match="another dataset"):
        offrl.improve(make_log(200), out=folder / "out", **OPTIONS)
    with pytest.raises(offrl.OffrlError, match="not a folder of"):
        offrl.improve(make_log(200), out=folder, overwrite=True, **OPTIONS)


def test_a_log_that_never_tried_anything_else_cannot_tell(tmp_path):
    log = make_log(1500)
    log["offer"] = np.where(log["kind"] == "old", "coupon", "none")
    found = offrl.improve(log, out=tmp_path / "out", **OPTIONS)
    assert (found["verdict"], found["warnings"][0]["code"]) == ("cannot-tell", "poor_overlap")


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(0.1, 5, "better"), (-1, 5, "unclear"), (-5, 0.5, "not-better"), (None, None, "cannot-tell")],
)
def test_the_verdict_follows_the_interval(low, high, expected):
    entry = {"lift_low": low, "lift_high": high, "estimators": {}}
    assert verdict.decide(entry, logged=-100, has_obstacles=False) == expected


@pytest.mark.parametrize(("is_trusted", "expected"), [(True, "unclear"), (False, "better")])
def test_a_trusted_estimator_that_finds_a_loss_casts_doubt_on_a_gain(is_trusted, expected):
    gain = {"lift_low": 1, "lift_high": 2, "trusted": True}
    estimators = {"dr": gain, "fqe": {"lift_low": -2, "lift_high": -1, "trusted": is_trusted}}
    assert verdict.decide(gain | {"estimators": estimators}, logged=10, has_obstacles=False) == expected


def test_the_groups_of_a_store_stay_together_and_are_what_counts(tmp_path):
    log = make_log(600).assign(site=np.arange(600) % 10)
    roles = {"obs": "kind,age", "action": "offer", "reward": "spend", "one_step": True}
    data = offrl.convert(log, tmp_path / "d.h5", **roles, group="site", progress=False)
    found = offrl.improve(data, out=tmp_path / "out", workers=1, progress=False)
    assert found["verdict"] == "cannot-tell" and "30 groups of episodes to judge on, and has 4" in found["summary"]
    assert "not_checked" in [warning["code"] for warning in found["warnings"]]


def test_a_mistake_loses_nothing(result, folder):
    (folder / "mapping.toml").write_text("mine")
    with pytest.raises(offrl.OffrlError, match="spnd"):
        offrl.improve(folder / "log.csv", out=folder / "out", overwrite=True, **OPTIONS | {"reward": "spnd"})
    with pytest.raises(offrl.OffrlError, match="mapping.toml exists"):
        offrl.improve(folder / "log.csv", out=folder / "other", save_mapping=folder / "mapping.toml", **OPTIONS)
    assert offrl.open_run(result["run"]).summary()["finished"] and (folder / "out/report.html").exists()


def test_the_size_of_an_ab_test_is_the_textbook_s():
    assert verdict.episodes_to_confirm(0.2, {"std": 1, "beyond_cuts": 0}) == pytest.approx(393, abs=1)


def test_what_cannot_be_answered_is_refused_before_any_training(tmp_path):
    log = make_log(400).assign(episode=np.arange(400) // 4)
    options = {"out": tmp_path / "out", "action": "offer", "episode_end": "truncated", "progress": False}
    with pytest.raises(offrl.OffrlError, match="--reward"):
        offrl.improve(log, **options)
    with pytest.raises(offrl.OffrlError, match="--horizon"):
        offrl.improve(log, reward="spend", gamma=1, **options)
    assert "request" not in (tmp_path / "out/improve.json").read_text()
