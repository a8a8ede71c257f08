"""Each thing that spoils a log is found where it was planted, and nowhere else."""

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box

import offrl
from offrl.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")
ROWS = 12_000


def make_log(flaw, seed=0):
    rng = np.random.default_rng(seed)
    episode = np.arange(ROWS) // 6
    x, hidden = rng.normal(size=ROWS), rng.normal(size=ROWS // 6)[episode]
    chance = 1 / (1 + np.exp(-x - 2 * hidden * (flaw == "unlogged_influence")))
    if flaw == "poor_overlap":
        chance = (x > 0) * 1.0
    offered = rng.random(ROWS) < chance
    reward = 0.5 * x + offered * x + hidden + rng.normal(size=ROWS) + 2 * (flaw == "drift") * episode / episode.max()
    log = pd.DataFrame({"episode": episode, "x": x, "other": rng.normal(size=ROWS), "reward": reward})
    log["action"] = np.where(offered, "offer", "wait")
    log["propensity"] = chance.clip(1e-3) if flaw == "wrong_propensities" else np.where(offered, chance, 1 - chance)
    if flaw == "possible_leak":
        log["other"] = reward + rng.normal(0, 0.2, ROWS)
    return log.assign(terminated=np.arange(ROWS) % 6 == 5)


@pytest.mark.parametrize("has_propensities", [True, False])
@pytest.mark.parametrize(
    "flaw", [None, "poor_overlap", "wrong_propensities", "possible_leak", "drift", "unlogged_influence"]
)
def test_a_flaw_is_found(tmp_path, flaw, has_propensities):
    log = make_log(flaw).drop(columns=[] if has_propensities else "propensity")
    found = offrl.check(offrl.convert(log, tmp_path / "d.h5", progress=False))["warnings"]
    is_there = flaw and (has_propensities or flaw != "wrong_propensities")
    assert [warning["code"] for warning in found] == ([flaw] if is_there else [])


def test_an_unlogged_influence_that_works_both_ways_is_found(tmp_path):
    """It makes an offer as much likelier as it makes waiting rarer, so it has no link to the propensity as a whole."""
    rng = np.random.default_rng(0)
    is_angry = rng.random(ROWS) < 0.5
    chance = np.where(is_angry, 0.8, 0.2)
    offered = rng.random(ROWS) < chance
    log = pd.DataFrame({"x": rng.normal(size=ROWS), "action": np.where(offered, "offer", "wait")})
    log["reward"] = log["x"] - is_angry + rng.normal(size=ROWS)
    log["propensity"] = np.where(offered, chance, 1 - chance)
    assert codes(log, tmp_path, one_step=True) == ["unlogged_influence"]


def test_the_command_gives_the_code_the_remedy_and_what_it_cannot_see(tmp_path, capsys):
    data = offrl.convert(make_log("possible_leak"), tmp_path / "d.h5", progress=False)
    main(["check", str(data.path)])
    said = capsys.readouterr().out
    assert all(part in said for part in ['"other"', "--ignore", "(possible_leak)", "No check can rule out"])


def codes(log, folder, **options):
    data = offrl.convert(log, folder / "d.h5", progress=False, **options)
    return [warning["code"] for warning in offrl.check(data)["warnings"]]


def test_a_log_is_checked_even_if_it_names_an_environment(tmp_path):
    log = make_log("possible_leak").assign(a=0.1, b=0.2, action=lambda log: (log["action"] == "offer") * 1)
    assert "possible_leak" in codes(log, tmp_path, env="CartPole-v1")


@pytest.mark.parametrize(("choices", "expected"), [(1, ["poor_overlap"]), (2, [])])
def test_many_actions_of_which_each_segment_gets_few(tmp_path, choices, expected):
    rng = np.random.default_rng(0)
    segment = rng.integers(12, size=ROWS)
    action = choices * segment + rng.integers(choices, size=ROWS)
    log = pd.DataFrame({"x": segment, "action": action, "propensity": 1 / choices, "reward": rng.random(ROWS)})
    assert codes(log, tmp_path, one_step=True, actions="discrete") == expected


def test_propensities_under_a_mask_are_right(tmp_path):
    rng = np.random.default_rng(0)
    masks = rng.random((ROWS, 4)).argsort(axis=1) < 2
    log = pd.DataFrame(masks * 1).add_prefix("mask_").assign(x=rng.random(ROWS), reward=rng.random(ROWS))
    log = log.assign(action=(masks * rng.random((ROWS, 4))).argmax(axis=1), propensity=0.5)
    assert codes(log, tmp_path, one_step=True) == []


def test_a_strong_feature_is_no_leak_if_the_action_adds_to_it(tmp_path):
    size, noise, coin = np.random.default_rng(0).normal(size=(3, ROWS))
    log = pd.DataFrame({"size": size, "action": (coin > 0) * 1, "reward": 5 * size + (coin > 0) + noise})
    assert codes(log, tmp_path, one_step=True) == []


@pytest.mark.parametrize("space", [Box(0, 255, (3, 20, 20), np.uint8), Box(0, 255, (1200,))])
def test_wide_rows_are_passed_over_and_that_is_said(tmp_path, monkeypatch, space):
    monkeypatch.setattr("offrl.data.schema.limits.BLOCK_BYTES", 1 << 15)
    rows = {"obs": np.zeros((1000, *space.shape), space.dtype), "action": np.arange(1000) % 2, "reward": np.ones(1000)}
    data = offrl.from_arrays(tmp_path / "d.h5", **rows, terminated=np.ones(1000, bool), observation_space=space)
    assert "checked for leaks" in offrl.check(data)["unseen"]


def test_a_copy_of_the_reward_is_a_leak_even_if_the_other_features_foretell_it(tmp_path):
    size, noise, coin = np.random.default_rng(0).normal(size=(3, ROWS))
    log = pd.DataFrame({"size": size, "action": (coin > 0) * 1, "reward": 9 * size + noise})
    assert codes(log.assign(cash=1.2 * log["reward"]), tmp_path, one_step=True) == ["possible_leak"]
