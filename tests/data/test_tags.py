"""Splitting by columns of a log that are no features, which a store keeps as tags."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.cli.convert import convert as convert_command
from offrl.cli.data import split as split_command
from offrl.data import open as opening
from offrl.data.dataset import store_of
from offrl.data.schema import limits

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")
DAYS = [7, 3, 9, 1, 5, 6]  # of January, on which each episode starts
CUSTOMERS = ["ann", "ann", "bo", "bo", "cy", "cy"]
SITES = ["x", "y", "z", "x", "y", "z"]
EARLIER_AND_LATER = [[1, 3, 4], [0, 2, 5]]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def log():
    """Episodes of 3 daily steps, each step of which earns its episode's number."""
    rows = [
        {
            "customer_id": CUSTOMERS[number],
            "session": number % 2,
            "timestamp": f"2024-01-{DAYS[number] + step:02} 10:00:00",
            "site": SITES[number],
            "obs": step + 0.5,
            "action": step % 2,
            "reward": number,
            "terminated": step == 2,
        }
        for number in range(6)
        for step in range(3)
    ]
    return pd.DataFrame(rows)


def convert(log, name="all.h5", **options):
    return offrl.convert(log, name, obs="obs", progress=False, **options)


def sides(data, fraction=0.5, **options):
    """Split, and give the numbers of each side's episodes."""
    parts = offrl.split(data, "a.h5", "b.h5", fraction=fraction, overwrite=True, **options)
    return [sorted((part.episodes["return"] / part.episodes["length"]).tolist()) for part in parts]


def tags(data):
    store = store_of(data)
    return {tag.name: store.read(tag.array).tolist() for tag in store.header.tags}


@pytest.mark.parametrize("way", ["buffered", "streamed", "shuffled"])
def test_a_csv_is_split_by_its_time_and_its_customers_with_no_option_to_convert(way, log, monkeypatch):
    if way == "streamed":
        monkeypatch.setattr(opening, "LARGE_LOG_BYTES", 0)
    log = log.sample(frac=1, random_state=0) if way == "shuffled" else log
    log.drop(columns="site").to_csv("log.csv", index=False)
    output = CliRunner().invoke(convert_command, ["log.csv", "all.h5"]).output
    assert "can take --by timestamp, --group customer_id, --group session" in output

    result = CliRunner().invoke(split_command, ["all.h5", "a.h5", "b.h5", "--by", "timestamp", "--fraction", "0.5"])
    assert result.exit_code == 0, result.output
    assert sorted(offrl.open_dataset("a.h5").episodes["return"]) == [3, 9, 12]
    assert sides("all.h5", 0.3, by="timestamp", group="customer_id") == [[2, 3], [0, 1, 4, 5]]
    held_out = {tuple(sides("all.h5", 0.7, group="Customer ID", seed=seed)[1]) for seed in range(4)}
    assert len(held_out) > 1 and held_out <= {(0, 1), (2, 3), (4, 5)}


def test_tags_have_the_documented_values_and_leave_the_fingerprint_alone(log):
    data = convert(log)
    new_year = 1_704_067_200
    assert tags(data)["timestamp"] == [(new_year + (day - 1) * 86_400 + 36_000) * 10**9 for day in DAYS]
    assert tags(data)["customer_id"][0] == -3242823647693640502  # "ann". Groups in merged stores rely on it
    plain = convert(log, "plain.h5", time="none", group="none")
    assert (tags(plain), plain.fingerprint) == ({}, data.fingerprint)
    assert store_of(data).header.to_json()["format_version"] == 1


def test_other_columns_are_kept_on_request_across_blocks_and_gaps(log, monkeypatch):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 16)
    log = log.assign(step=np.tile(range(3), 6), signed=log["timestamp"].str[8:10] + "/01/2024")
    log = log.loc[log.index.repeat(3)].assign(step=np.tile(range(9), 6)).reset_index(drop=True)
    log["terminated"] = log["step"] == 8
    log.loc[[0, 17, 22], ["site", "signed"]] = None
    data = convert(log, group="site", time="signed", date_format="%d/%m/%Y")
    assert sides(data, by="signed") == EARLIER_AND_LATER
    assert sides(data, 0.3, by="signed", group="site") == [[0, 3], [1, 2, 4, 5]]

    log.loc[52, "site"] = "x"
    with pytest.raises(OffrlError, match=r'row (4[5-9]|5\d): column "site" changes within'):
        convert(log, "other.h5", group="site")


@pytest.mark.parametrize(
    "spell",
    [
        lambda times: times,
        lambda times: times + "+02:00",
        pd.to_datetime,
        lambda times: 1_700_000_000 + times.str[8:10].astype(int),
        lambda times: 1_700_000_000 * 10**9 + times.str[8:10].astype(int),  # floats would make these equal
    ],
)
def test_a_time_is_kept_where_it_is_not_the_order(spell, log):
    log["timestamp"] = spell(log["timestamp"])
    assert sides(convert(log[::3], one_step=True), by="timestamp") == EARLIER_AND_LATER
    assert sides(convert(log.assign(step=np.tile(range(3), 6)), "steps.h5"), by="timestamp") == EARLIER_AND_LATER


def test_a_bad_time_that_nobody_asked_for_stops_only_the_split(log):
    log = log.loc[log.index.repeat(700)].reset_index(drop=True)
    log.loc[12_000, "timestamp"] = "soon"
    with pytest.raises(OffrlError, match="Convert the log with --time timestamp"):
        sides(convert(log, one_step=True), by="timestamp")
    with pytest.raises(OffrlError, match='column "timestamp" is "soon"'):
        convert(log, "other.h5", one_step=True, time="timestamp")


def test_an_episode_with_no_time_is_refused_and_those_with_no_group_are_one(log):
    log.loc[[3, 15], ["timestamp", "site"]] = None
    data = convert(log[::3], one_step=True, group="site", time="reward,timestamp", ignore="session")
    with pytest.raises(OffrlError, match='Episode 1 of all.h5 has no "timestamp"'):
        sides(data, by="timestamp")
    with pytest.warns(OffrlWarning, match='2 episodes have no "site"'):
        assert sides(data, 0.6, by="reward", group="site") == [[0, 1, 3, 5], [2, 4]]


def test_a_column_that_was_not_kept_gets_the_option_that_keeps_it(log):
    data = convert(log, one_step=True, ignore="timestamp")
    with pytest.raises(OffrlError, match="run `offrl convert` with --time timestamp"):
        sides(data, by="timestamp")
    with pytest.raises(OffrlError, match="with --group site .* ready for --by timestamp, --group customer_id"):
        sides(convert(log, "other.h5"), group="site")


def test_edits_carry_tags_with_their_episodes(log):
    data = offrl.convert(convert(log), "copy.zarr", compress=True)
    data = offrl.relabel(data, "relabelled.h5", lambda rows: rows["reward"])
    data = offrl.filter(data, "filtered.h5", min_return=3)
    data, _ = offrl.split(data, "early.h5", "late.h5", by="timestamp", fraction=0.8)
    assert offrl.check(data)["episodes"] == 4
    assert sides(data, by="timestamp") == [[1, 3], [4, 5]]


def test_a_merge_keeps_the_tags_that_all_sources_have(log):
    parts = [convert(log[:9], "one.h5", group="site"), convert(log[9:], "two.h5")]
    with pytest.warns(OffrlWarning, match="cannot be split with --group site,"):
        merged = offrl.merge(parts, "merged.h5")
    assert tags(merged) == tags(convert(log))


@pytest.mark.parametrize("name", ["all.h5", "all.zarr"])
def test_an_append_drops_the_tags(name, log):
    convert(log, name)
    with pytest.warns(OffrlWarning, match="can no longer be split with --by timestamp"):
        data = offrl.from_arrays(name, obs=[[1.0]], action=[1], reward=[0], terminated=[True], append=True)
    assert (tags(data), offrl.check(data)["episodes"]) == ({}, 7)


def test_a_damaged_tag_is_found(log, tmp_path):
    tag, *_ = store_of(convert(log, "all.zarr")).header.tags
    chunk = tmp_path / "all.zarr" / tag.array / "c.0"
    chunk.write_bytes(b"\1" + chunk.read_bytes()[1:])
    with pytest.raises(OffrlError, match="damaged"):
        offrl.check("all.zarr")
