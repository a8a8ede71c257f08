"""Splitting in the order of a feature, and by groups."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.cli.data import split as split_command
from offrl.data.schema import limits

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")
DAYS = [7, 3, 9, 1, 5, 5, 8, 2]  # on which each episode starts
SITES = ["b", "a", "d", "a", "c", "b", "d", "c"]


@pytest.fixture
def log():
    """Episodes of 3 daily steps, whose return is 3 x their number."""
    rows = [
        {
            "episode": number,
            "Day": day + step,
            "site": site,
            "action": step % 2,
            "reward": number,
            "terminated": step == 2,
        }
        for number, (day, site) in enumerate(zip(DAYS, SITES, strict=True))
        for step in range(3)
    ]
    return pd.DataFrame(rows)


@pytest.fixture
def sides(tmp_path, monkeypatch):
    """Converts a log and splits it, and gives the numbers of each side's episodes."""

    def split(log, **options):
        data = offrl.convert(log, tmp_path / "all.h5", obs="Day,site", overwrite=True, progress=False)
        with monkeypatch.context() as patch:
            patch.setattr(limits, "BLOCK_BYTES", 16)  # blocks end inside episodes
            parts = offrl.split(data, tmp_path / "a.h5", tmp_path / "b.h5", overwrite=True, **options)
        return [(part.episodes["return"] / 3).tolist() for part in parts]

    return split


def test_earlier_episodes_go_first_and_equal_starts_stay_together(log, sides):
    assert sides(log, by="day", fraction=0.75) == [[0, 1, 3, 4, 5, 7], [2, 6]]
    assert sides(log, by="Day", fraction=0.55) == [[1, 3, 4, 5, 7], [0, 2, 6]]


def test_a_group_stays_on_one_side(log, sides):
    held_out = set()
    for seed in range(4):
        first, second = ({SITES[int(n)] for n in side} for side in sides(log, group="site", fraction=0.75, seed=seed))
        assert (len(first), len(second), first & second) == (3, 1, set())
        held_out |= second
    assert len(held_out) > 1


def test_groups_go_by_their_earliest_episode(log, sides):
    assert sides(log, by="Day", group="site", fraction=0.5) == [[1, 3, 4, 7], [0, 2, 5, 6]]


def test_a_gap_does_not_move_an_episode_out_of_its_group(log, sides):
    log.loc[[3, 21], "site"] = None
    log.loc[log["site"] == "d", "site"] = None
    with pytest.warns(OffrlWarning, match='2 episodes have no "site"'):
        assert sides(log, by="Day", group="site", fraction=0.5) == [[1, 3, 4, 7], [0, 2, 5, 6]]


def test_a_fraction_that_groups_cannot_give_is_pointed_out(log, sides):
    with pytest.warns(OffrlWarning, match="has 75% of the episodes. No cut comes nearer to 95%"):
        sides(log, group="site", fraction=0.95)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group": "Day"}, '"Day" changes within episode 0'),
        ({"by": "site"}, "labels, which have no order"),
        ({"group": "customer"}, "`offrl convert` with --group customer and .*has site, Day"),
    ],
)
def test_an_unfit_feature_is_refused(options, message, log, sides, tmp_path):
    with pytest.raises(OffrlError, match=message):
        sides(log, **options)
    assert not (tmp_path / "a.h5").exists()


def test_large_ids_are_told_apart_on_the_command_line(tmp_path):
    ids = 2**60 + np.array([[1], [0], [1], [1]])
    offrl.from_arrays(tmp_path / "all.h5", obs=ids, action=[0, 1, 0, 1], reward=[1, 2, 3, 4], terminated=[1] * 4)
    paths = [str(tmp_path / name) for name in ("all.h5", "a.h5", "b.h5")]
    result = CliRunner().invoke(split_command, [*paths, "--group", "obs[0]", "--by", "obs[0]", "--fraction", "0.3"])
    assert result.exit_code == 0, result.output
    assert offrl.open_dataset(paths[1]).episodes["return"].tolist() == [2]
