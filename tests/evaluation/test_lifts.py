"""Lifts, horizons, rules and logs that were cut off, against values worked out by hand."""

import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")
QUICK = {"refits": 3, "progress": False, "fqe": {"hidden": [16], "batch_size": 64}}


def churn_log(path, customers=6000, bonus=0.0):
    """Three months, in each of which a tenth churn whatever is done. A month pays 1, and `bonus` more for "b"."""
    rng, alive, months = np.random.default_rng(0), np.ones(customers, bool), []
    for month in range(3):
        action, churned = rng.choice(["a", "b"], customers), rng.random(customers) < 0.1
        rows = {"episode": np.arange(customers), "step": month, "x": rng.normal(size=customers), "action": action}
        rows |= {"propensity": 0.5, "reward": 1 + bonus * (action == "b"), "terminated": churned}
        months.append(pd.DataFrame(rows)[alive])
        alive &= ~churned
    return offrl.convert(pd.concat(months), path, progress=False)


def always_b(rows):
    return ["b"] * len(rows)


def test_a_log_cut_at_a_date_shows_no_gain_where_there_is_none_and_so_does_a_part_of_it(tmp_path):
    part, _ = offrl.split(churn_log(tmp_path / "d.h5"), tmp_path / "a.h5", tmp_path / "b.h5", fraction=0.9)
    result = offrl.estimate(always_b, part, gamma=0.9, **QUICK)
    (entry,) = result["estimates"]
    assert [entry["value"], result["logged"]["value"]] == pytest.approx([1 / (1 - 0.9 * 0.9)] * 2, rel=0.05)
    assert entry["lift_low"] < 0 < entry["lift_high"]


def test_a_horizon_gives_the_total_over_so_many_decisions_even_past_the_log(tmp_path):
    result = offrl.estimate(always_b, churn_log(tmp_path / "d.h5", bonus=1), horizon=5, **QUICK)
    (entry,) = result["estimates"]
    months = sum(0.9**month for month in range(5))
    assert [entry["value"], result["logged"]["value"]] == pytest.approx([2 * months, 1.5 * months], rel=0.04)
    assert 0 < entry["lift_low"] < 0.5 * months < entry["lift_high"]
    assert entry["run"] == "always_b"


@pytest.mark.parametrize(("outlook", "truth"), [({"gamma": 0.9}, 4.0951), ({"horizon": 3}, 3), ({"horizon": 9}, 5)])
def test_the_table_is_exact_where_nothing_is_random(tmp_path, outlook, truth):
    step, action = np.tile(np.arange(5), 30), np.random.default_rng(0).integers(2, size=150)
    data = offrl.from_arrays(
        tmp_path / "d.h5", obs=step, action=action, reward=action == step % 2, terminated=step == 4
    )
    (entry,) = offrl.estimate(lambda rows: rows["obs"] % 2, data, progress=False, **outlook)["estimates"]
    assert [entry["low"], entry["value"], entry["high"]] == pytest.approx([truth] * 3)


def test_continuous_actions_get_a_second_estimator(tmp_path):
    """The logged doses miss by 1 in the mean square, and the rule does not miss."""
    rng = np.random.default_rng(0)
    need = rng.uniform(4, 6, 4000)
    log = pd.DataFrame({"need": need, "action": need + rng.normal(size=4000)})
    data = offrl.convert(log.assign(reward=-((log["action"] - need) ** 2)), tmp_path / "d.h5", one_step=True)
    (entry,) = offrl.estimate(lambda rows: rows["need"], data, **QUICK)["estimates"]
    assert list(entry["estimators"]) == ["fqe", "mdr"]
    assert entry["estimators"]["mdr"]["lift"] == pytest.approx(1, abs=0.07)


def test_a_rule_gets_the_rows_as_they_were_logged(tmp_path):
    log = pd.DataFrame({"town": ["Oslo", None] * 20, "price": [0.45, None] * 20, "is_new": [True, False] * 20})
    data = offrl.convert(log.assign(action=["a", "a", "b", "b"] * 10, reward=1), tmp_path / "d.h5", one_step=True)
    seen = []
    offrl.estimate(lambda rows: seen.append(rows) or always_b(rows), data, **QUICK)
    assert seen[0].iloc[0].tolist() == ["Oslo", 0.45, True] and seen[0]["is_new"].dtype == bool
    assert seen[0].iloc[1].isna().tolist() == [True, True, False]


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (lambda rows: ["c"] * len(rows), {}, "no action of"),
        (lambda rows: ["a"], {}, "an action for each"),
        (always_b, {"gamma": 0.9, "horizon": 3}, "only one"),
        (always_b, {"horizon": 5000}, "at most 1,000"),
        ("json:nothing", {}, "no function called"),
    ],
)
def test_mistakes_are_named(tmp_path, rule, options, message):
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.estimate(rule, churn_log(tmp_path / "d.h5", 20), **options, **QUICK)


def test_the_command_takes_a_rule_from_a_file_and_shows_every_estimator(tmp_path, capsys):
    (tmp_path / "rules.py").write_text("def today(rows):\n    return ['a'] * len(rows)\n")
    data = churn_log(tmp_path / "d.h5", 200)
    main(["estimate", f"{tmp_path}/rules.py:today", "--data", str(data.path), "--horizon", "2", "--refits", "3"])
    words = capsys.readouterr().out.split()
    assert {"today", "lift", "fqe", "is", "dr", "mdr"} <= set(words)


def test_a_rule_sees_the_mask_and_must_heed_it(tmp_path):
    log = pd.DataFrame({"x": 1.5, "mask_a": 1, "mask_b": [0, 1, 1] * 20, "action": ["a", "a", "b"] * 20})
    data = offrl.convert(log.assign(reward=log["action"] == "b"), tmp_path / "d.h5", one_step=True)
    (entry,) = offrl.estimate(lambda rows: np.where(rows["mask_b"], "b", "a"), data, **QUICK)["estimates"]
    assert entry["value"] == pytest.approx(2 / 3, abs=0.15)
    with pytest.raises(offrl.OffrlError, match="the mask forbids"):
        offrl.estimate(always_b, data, **QUICK)


def test_episodes_of_one_group_count_as_one_piece_of_evidence(tmp_path):
    """What "b" brings varies by site with a deviation of 1, so the lift over a coin has an error of 0.5 / sqrt(40)."""
    site, action = np.arange(4000) // 100, np.tile(["a", "b"], 2000)
    reward = (action == "b") * np.where(site % 2, 1.0, -1.0)
    log = pd.DataFrame({"site": site, "x": 1.5, "action": action, "propensity": 0.5, "reward": reward})
    data = offrl.convert(log, tmp_path / "d.h5", one_step=True, obs="x", group="site")
    (entry,) = offrl.estimate(always_b, data, group="site", **QUICK)["estimates"]
    assert entry["lift_high"] - entry["lift_low"] == pytest.approx(2 * 1.96 * 0.5 / 40**0.5, rel=0.2)


def test_a_network_s_value_is_set_against_a_table_s(tmp_path):
    step = np.tile([0, 1], 50)
    data = offrl.from_arrays(tmp_path / "d.h5", obs=step, action=step, reward=np.ones(100), terminated=step)
    run = offrl.train("bc", data=data, out=tmp_path / "run", frame_stack=2, updates=1, engine="eager", progress=False)
    (entry,) = offrl.estimate(run, data, checkpoint="last", fqe=QUICK["fqe"], progress=False)["estimates"]
    assert entry["lift_low"] <= entry["lift"] <= entry["lift_high"]
