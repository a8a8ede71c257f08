"""Off-policy estimates, against values worked out by hand or by solving the MDP."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import offrl
from offrl.cli import main
from offrl.estimators.intervals import bootstrap
from offrl.estimators.logged import Logged
from offrl.estimators.registry import ESTIMATORS, Estimator

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")
QUICK = {"refits": 3, "progress": False, "fqe": {"hidden": [16], "batch_size": 32}}


class Fixed(torch.nn.Module):
    """An actor that gives these outputs everywhere."""

    def __init__(self, *outputs):
        super().__init__()
        self.outputs = torch.nn.Parameter(torch.tensor(outputs, dtype=torch.float32))

    def forward(self, obs):
        return self.outputs.expand(len(obs["numbers"] if isinstance(obs, dict) else obs), -1)


@pytest.fixture
def always(tmp_path):
    """A run whose policy has fixed scores, or a fixed action before its tanh."""

    def make(data, *outputs, **options):
        usual = {"updates": 1, "lr": 0, "gamma": 0.9, "eval_every": 0, "engine": "eager", "progress": False}
        return offrl.train("bc", data=data, out=tmp_path / str(outputs), actor=Fixed(*outputs), **usual | options)

    return make


def estimate(runs, data, **options):
    return offrl.estimate(runs, data, **{"checkpoint": "last"} | QUICK | options)


def chain(path, episodes=400, vectors=False, seed=0, **columns):
    """Two steps, 0 then 1. Action 1 earns 1 and then 2; action 0 nothing. So always taking 1 is worth 2.8."""
    rng, state = np.random.default_rng(seed), np.tile([0, 1], episodes)
    action = rng.integers(2, size=len(state))
    rows = {"obs": np.float32(state[:, None]) if vectors else state, "action": action, "terminated": state}
    rows |= {"reward": action * (1 + state) + rng.normal(0, 0.1, len(state)), "propensity": np.full(len(state), 0.5)}
    return offrl.from_arrays(path, **rows | columns)


@pytest.mark.parametrize(("vectors", "headline"), [(False, "fqe"), (True, "dr")])
def test_every_estimator_finds_the_value_and_policies_are_ranked(always, tmp_path, vectors, headline):
    data, other = chain(tmp_path / "a.h5", 800, vectors), chain(tmp_path / "b.h5", 20, vectors, seed=1)
    good, bad = always(other, 0, 1), always(other, 1, 0)
    result = estimate([bad, "random", good], data)
    assert [entry["run"] for entry in result["estimates"]] == [str(good.path), "random", str(bad.path)]
    for entry, truth in zip(result["estimates"], [2.8, 1.4, 0], strict=True):
        assert (entry["estimator"], entry["warnings"], entry["usable"]) == (headline, [], True)
        assert entry["low"] < truth < entry["high"] < entry["low"] + 0.2
        assert [figure["value"] for figure in entry["estimators"].values()] == pytest.approx([truth] * 4, abs=0.08)
    assert result["behaviour"]["value"] == pytest.approx(1.4, abs=0.08)
    assert (
        json.loads((good.path / "estimates.json").read_text())["estimates"][0]["value"]
        == result["estimates"][0]["value"]
    )


@pytest.mark.parametrize("obs", [np.zeros(100, int), np.zeros((100, 1))])
def test_a_time_limit_is_no_ending(tmp_path, obs):
    rows = {"action": np.arange(100) % 2, "reward": np.ones(100), "terminated": np.zeros(100, bool)}
    data = offrl.from_arrays(tmp_path / "d.h5", obs=obs, next_obs=obs, truncated=np.arange(100) % 5 == 4, **rows)
    result = estimate("random", data, gamma=0.9)
    assert [figure["value"] for figure in result["estimates"][0]["estimators"].values()] == pytest.approx(
        [10] * 4, rel=0.01
    )
    assert (result["behaviour"]["value"], result["behaviour"]["continued"]["value"]) == pytest.approx(
        (4.0951, 10), rel=0.01
    )
    assert "59% of the horizon" in str(result["behaviour"]["warnings"])


def test_a_masked_action_is_not_scored(always, tmp_path):
    state = np.tile([0, 1], 400)
    action = np.random.default_rng(0).integers(2, size=800) * (1 - state)
    masks = np.stack([np.ones(800), 1 - state], axis=1)
    data = chain(tmp_path / "d.h5", action=action, reward=action, action_mask=masks, propensity=0.5 + state / 2)
    values = [entry["value"] for entry in estimate([always(data, 0, 1), "random"], data)["estimates"]]
    assert values == pytest.approx([1, 0.5], abs=0.01)


def test_continuous_actions_are_scored_in_their_own_units_and_support_is_checked(always, tmp_path):
    action = np.random.default_rng(0).uniform(300, 450, (600, 1))
    rows = {"obs": np.zeros((600, 1)), "action": action, "reward": action[:, 0] / 100, "terminated": np.ones(600)}
    data = offrl.from_arrays(tmp_path / "d.h5", **rows, action_space=Box(300, 500, (1,), np.float64))
    inside, outside = estimate([always(data, 0), always(data, 3)], data)["estimates"]
    assert (inside["value"], inside["unsupported"], outside["unsupported"]) == (pytest.approx(4, abs=0.05), 0, 1)
    assert not outside["usable"], "it ran up to the best reward, yet must not rank first"
    assert "does not support" in str(outside["warnings"])


def warnings_of(*arguments, **options):
    return " ".join(estimate(*arguments, **options)["estimates"][0]["warnings"])


def test_warnings_say_what_is_doubtful(always, tmp_path):
    small = chain(tmp_path / "small.h5", 30, propensity=None)
    run, twin = always(small, 0, 1), always(small, 0, 2)
    said = warnings_of([run, twin], small)
    for part in [
        "effective sample size is low",
        "evidence is thin",
        "fitted logging policy",
        "trained on",
        "told apart",
    ]:
        assert part in said
    assert "trained on" in warnings_of(run, offrl.split(small, tmp_path / "a.h5", tmp_path / "b.h5")[0])
    never = chain(tmp_path / "never.h5", action=np.zeros(800, int), action_space=Discrete(2))
    assert "does not support the policy's action in 100%" in warnings_of(run, never)


def test_a_hidden_state_makes_the_estimators_disagree(always, tmp_path):
    """The second reward follows the first action, which the state does not show."""
    action = np.random.default_rng(0).integers(2, size=2000)
    data = chain(tmp_path / "d.h5", 1000, action=action, reward=np.roll(action, 1) * np.tile([0, 1], 1000))
    assert "estimators disagree" in warnings_of(always(data, 0, 1), data)


def test_one_entry_adds_an_estimator_to_the_results_and_to_the_cross_check(always, tmp_path, monkeypatch):
    def logged_return(evidence):
        logged = evidence.logged
        return bootstrap(logged, evidence.seed, lambda counts: np.average(logged.returns, weights=counts))

    monkeypatch.setitem(ESTIMATORS, "logged", Estimator("the logged return", logged_return))
    data = chain(tmp_path / "d.h5", 800)
    (entry,) = estimate(always(data, 0, 1), data)["estimates"]
    assert entry["estimators"]["logged"]["value"] == pytest.approx(1.4, abs=0.08)
    assert "the logged return gives 1." in str(entry["warnings"])


def test_an_impossible_or_unsettled_estimate_never_ranks_first(always, tmp_path, monkeypatch):
    data = chain(tmp_path / "d.h5", 30, vectors=True)
    good, bad = always(data, 0, 1), always(data, 1, 0)
    monkeypatch.setattr(Logged, "is_impossible", lambda self, value: value > 2)
    first, second = estimate([good, bad], data)["estimates"]
    assert (first["run"], second["usable"], "impossible" in second["warnings"][0]) == (str(bad.path), False, True)
    monkeypatch.setattr("offrl.estimators.network.DRIFT", -1)
    assert "did not converge" in warnings_of(bad, data)


def test_another_log_s_labels_are_put_into_the_policy_s_terms(always, tmp_path):
    def log(name, actions):
        frame = pd.DataFrame({"x": 0.5, "action": actions * 30})
        return offrl.convert(
            frame.assign(reward=frame["action"] == "c"), tmp_path / name, one_step=True, progress=False
        )

    run = always(log("all.h5", ["a", "b", "c"]), 0, 0, 1)
    assert estimate(run, log("some.h5", ["b", "c"]))["estimates"][0]["value"] == pytest.approx(1, abs=0.05)
    older = always(log("old.h5", ["a", "b"]), 0, 1)
    found = estimate([older, run], log("more.h5", ["b", "c", "d"]))["estimates"]
    assert {entry["run"]: round(entry["value"], 1) for entry in found} == {str(run.path): 1, str(older.path): 0}


@pytest.mark.parametrize(("sites", "x"), [(["b", "c"], [0.5, 1]), (["b", None], [0.5, None]), (["c", "d"], [1, None])])
def test_a_later_log_may_have_gaps_and_new_labels(always, tmp_path, recwarn, sites, x):
    def log(name, sites, x):
        frame = pd.DataFrame({"site": sites * 40, "x": x * 40, "action": ["no", "no", "yes", "yes"] * 20})
        frame["reward"] = frame["action"] == "yes"
        return offrl.convert(frame, tmp_path / name, one_step=True, progress=False)

    run = always(log("old.h5", ["a", "b"], [0.5, 1]), 0, 1, holdout=0)
    assert estimate(run, log("new.h5", sites, x))["estimates"][0]["value"] == pytest.approx(1, abs=0.1)
    new_rows = 40 * len({"c", "d"} & set(sites))
    said = [str(warning.message) for warning in recwarn if "never trained on" in str(warning.message)]
    assert [f'in {new_rows} of 80 rows, "site"' in message for message in said] == [True] * (new_rows > 0)


def test_the_command_ranks_all_checkpoints_of_one_run(tmp_path, capsys):
    data = chain(tmp_path / "d.h5")
    run = offrl.train(
        "dqn", data=data, out=tmp_path / "run", updates=200, checkpoint_every=100, hidden=[8], progress=False
    )
    main(["estimate", str(run.path), "--data", str(data.path), "--held-out", "--json"])
    result = json.loads(capsys.readouterr().out)
    assert (sorted(entry["checkpoint"] for entry in result["estimates"]), result["episodes"]) == ([0, 100, 200], 40)
    assert "trained on" not in str(result)
    offrl.train("dqn", data=data, out=run.path, updates=1, overwrite=True, progress=False)
    assert not (run.path / "estimates.json").exists()


def test_the_open_bandit_log_gives_thin_evidence_that_agrees_with_the_random_log(samples, tmp_path):
    options = {"action": "item_id", "reward": "click", "one_step": True, "obs": "position,user_feature_*"}
    data = offrl.convert(samples / "public/open_bandit/bts_men.csv", tmp_path / "d.h5", progress=False, **options)
    (entry,) = estimate("random", data)["estimates"]
    assert entry["low"] < 0.0046 < entry["high"]
    assert (entry["estimator"], "evidence is thin" in str(entry["warnings"])) == ("dr", True)


def test_a_log_of_episodes_that_were_cut_short_rests_on_the_fit(tmp_path):
    rng, obs = np.random.default_rng(0), np.zeros((800, 1))
    rows = {"action": rng.integers(2, size=800), "reward": rng.normal(size=800), "propensity": np.full(800, 0.5)}
    data = offrl.from_arrays(
        tmp_path / "d.h5", obs=obs, next_obs=obs, terminated=[0] * 800, truncated=[0, 1] * 400, **rows
    )
    (entry,) = estimate("random", data, gamma=0.9)["estimates"]
    assert entry["estimator"] == "mdr"
    assert entry["estimators"]["dr"]["high"] - entry["estimators"]["dr"]["low"] > 0.4
