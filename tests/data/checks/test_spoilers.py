"""Each thing that spoils a log is found where it was planted, and nowhere else."""

import numpy as np
import pandas as pd
import pytest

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


def test_the_command_gives_the_code_the_remedy_and_what_it_cannot_see(tmp_path, capsys):
    data = offrl.convert(make_log("possible_leak"), tmp_path / "d.h5", progress=False)
    main(["check", str(data.path)])
    said = capsys.readouterr().out
    assert all(part in said for part in ['"other" alone', "--ignore", "(possible_leak)", "No check can rule out"])
