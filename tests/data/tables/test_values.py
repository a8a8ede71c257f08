"""A value means the same whatever its neighbours are, and whatever format it came in."""

import datetime
import io
import json
import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import offrl
from offrl.data.ingest.incoming import Reading, ReadOptions
from offrl.data.tables.readers.open import read_table

FORMATS = ["jsonl", "xlsx", "frame"]


def table(kind, **columns):
    """Return the source and its name, for columns of Python values with an action and a reward."""
    count = len(next(iter(columns.values())))
    columns |= {"action": [index % 2 for index in range(count)], "reward": [1] * count}
    rows = list(zip(*columns.values(), strict=True))
    if kind == "frame":
        return pd.DataFrame(rows, columns=list(columns), dtype=object), ""
    if kind == "parquet":
        return pd.DataFrame(columns).to_parquet(), "log.parquet"
    if kind == "csv":
        return pd.DataFrame(columns).to_csv(index=False), "log.csv"
    if kind == "jsonl":
        return "\n".join(json.dumps(dict(zip(columns, row, strict=True))) for row in rows), "log.jsonl"
    book = openpyxl.Workbook()
    for row in [list(columns), *rows]:
        book.active.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue(), "log.xlsx"


def features(data):
    return data.transitions()["obs"].ravel().tolist()


def labels(data):
    return offrl.info(data)["columns"]["features"][0]["labels"]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_true_number_keeps_its_value_beside_text_with_a_decimal_comma(convert, kind):
    data = convert(*table(kind, x=[1.234, "2,5", 3, -0.001, "1.000,5"]), one_step=True)
    assert features(data) == [1.234, 2.5, 3, -0.001, 1000.5]
    with pytest.raises(offrl.OffrlError, match="may be a fraction or thousands"):  # 0.5 says nothing of the text
        convert(*table(kind, x=[0.5, "1,234"]), one_step=True)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_label_is_the_same_as_an_integer_a_float_or_text(convert, kind):
    data = convert(*table(kind, x=[3, 3.0, "3", "3.0", 1.25, "1.25", "a"]), one_step=True, categorical="x")
    assert labels(data) == ("1.25", "3", "a")


@pytest.mark.parametrize("kind", [*FORMATS, "csv", "parquet"])
def test_ids_keep_every_digit_that_a_float_has_and_are_refused_beyond(convert, kind):
    ids = [1234567890123456.0, 1234567890123457.0]
    assert labels(convert(*table(kind, x=ids), one_step=True, categorical="x")) == (str(int(ids[0])), str(int(ids[1])))
    with pytest.raises(offrl.OffrlError, match='column "episode" .* has lost digits'):
        convert(*table(kind, episode=[float(2**60 + 1), float(2**60 + 2)], x=[1, 2]), episode_end="terminated")


def test_ids_in_float32_or_as_excel_abbreviates_them_are_refused(convert):
    narrow = pd.DataFrame({"episode": np.float32([20000000, 20000001]), "x": 1, "action": 0, "reward": 1})
    for source in (narrow, "episode,x,action,reward\n1.23457E+15,1,0,1\n"):
        with pytest.raises(offrl.OffrlError, match="has lost digits"):
            convert(source, episode_end="terminated")


@pytest.mark.parametrize("kind", ["jsonl", "frame", "csv", "parquet"])
def test_long_integer_ids_stay_apart(convert, kind):
    data = convert(*table(kind, episode=[2**63 + 1, 2**63 + 2], x=[1, 2]), episode_end="terminated")
    assert len(data.episodes) == 2


@pytest.mark.parametrize("kind", [*FORMATS, "csv", "parquet"])
@pytest.mark.parametrize(("written", "asked"), [("e\u0301", "\u00e9"), ("\u00e9", "e\u0301")])
def test_both_unicode_forms_are_one_name_and_one_label(convert, kind, written, asked):
    data = convert(*table(kind, **{f"caf{written}": [written, asked]}), one_step=True, obs=f"Caf{asked}*")
    assert labels(data) == ("\u00e9",)


def test_a_key_may_change_its_unicode_form_from_row_to_row(convert):
    rows = [{key: x, "action": 0, "reward": 1} for x, key in enumerate(["\u00e9", "e\u0301", "\u00e9"])]
    assert features(convert("\n".join(map(json.dumps, rows)), "log.jsonl", one_step=True)) == [0, 1, 2]


@pytest.mark.parametrize("kind", ["jsonl", "frame"])
def test_half_an_emoji_is_spelled_out(convert, kind):
    data = convert(*table(kind, x=["cut \ud83d", "b"], other=[{"\ud83d": 1}, None]), one_step=True, obs="x")
    assert labels(data) == ("b", "cut \\ud83d")


def test_a_repeated_name_matters_only_if_its_columns_differ_and_are_used(convert):
    text = "x,note,action,note,reward,x\n1.5,a,0,b,1,1.5\n2.5,c,1,,1,2.5\n"
    assert features(convert(text, one_step=True, ignore="note")) == [1.5, 2.5]
    assert features(convert(text, one_step=True, obs="x")) == [1.5, 2.5]
    for options in ({}, {"obs": "note"}, {"obs": "x", "episode": "note"}, {"obs": "x", "order": "note"}):
        with pytest.raises(offrl.OffrlError, match='"note" is the name of two columns'):
            convert(text, episode_end="terminated", **options)


def test_a_key_that_first_appears_late_is_a_feature_with_gaps(convert, monkeypatch):
    monkeypatch.setattr("offrl.data.schema.limits.BLOCK_BYTES", 10)  # a row a batch
    rows = [{"x": 0.5, "id": 1, "id ": 2, "action": 0, "reward": 1}] * 20
    text = "\n".join(map(json.dumps, [*rows, rows[0] | {"late": 2.5}]))
    found = convert(text, "log.jsonl", one_step=True, ignore="id").transitions()["obs"]
    np.testing.assert_equal(found, [[0.5, np.nan]] * 20 + [[0.5, 2.5]])


def batches(path):
    return read_table(path, Reading("log", ReadOptions()))


def test_rare_keys_take_no_room_in_other_rows(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text("\n{}\n".join(json.dumps({"tags": {f"k{row}": row}}) for row in range(1000)))
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    (rows,) = batches(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + pa.total_allocated_bytes() - before < 4e6  # a million cells would take 8e6
    assert rows.column("tags.k2").to_pylist() == [None, None, 2] + [None] * 997


@pytest.mark.parametrize(
    ("cells", "group_rows"),
    [
        ([[0.5]] * 50 + [[0.5] * 1000] * 200, 10),  # in late row groups
        (["a" * 8000] * 200, 200),  # held once by the file
        ([str(row) * 4000 for row in range(200)], 200),
    ],
    ids=range(3),
)
def test_wide_parquet_rows_come_in_small_batches(tmp_path, monkeypatch, cells, group_rows):
    monkeypatch.setattr("offrl.data.schema.limits.BLOCK_BYTES", 100_000)
    pq.write_table(pa.table({"x": cells}), tmp_path / "log.parquet", row_group_size=group_rows)
    columns = [rows.column("x") for rows in batches(tmp_path / "log.parquet")]
    assert max(column.nbytes for column in columns) < 200_000
    assert pa.concat_arrays(columns).to_pylist() == cells


def in_order(convert, kind, times, **options):
    """Convert two interleaved episodes whose rows have these times, but come last first. Return the first's order."""
    columns = {"episode": ["a", "b"] * len(times), "timestamp": [time for time in times[::-1] for _ in "ab"]}
    source = table(kind, **columns, x=[x for x in range(len(times))[::-1] for _ in "ab"])
    return features(convert(*source, episode_end="terminated", **options))[: len(times)]


@pytest.mark.parametrize(
    "times",
    [
        ["2024-10-27T02:50:00+02:00", "2024-10-27T02:10:00+01:00", "2024-10-27T01:20:00Z"],
        ["Sun Oct 27 2024 02:50:00 GMT+0200 (Central European Summer Time)", "Sun Oct 27 2024 02:10:00 GMT+0100"],
        ["27 Oct 2024 00:50 UTC", "2024-10-27 02:10+01:00"],
        ["14:30 02/01/2024", "14:30 13/01/2024", "14:30 01/02/2024"],
        ["02.01.2024", "01/13/2024", "02/01/2024", "2024-02-02", "03.02.2024"],
        ["31/12/23", "02/01/24", "13/01/24", "01/02/24"],
        ["1/13/2024 12:10 AM", "1/13/2024 9:00 AM", "1/13/2024 12:10 PM", "1/13/2024 1:00 p.m."],
        ["Tue Jan  9 14:30:00 2024", "Jan 10, 2024"],
    ],
    ids=range(8),
)
def test_times_in_mixed_spellings_are_put_in_order(convert, times):
    assert in_order(convert, "csv", times) == list(range(len(times)))


NOON = datetime.datetime(2024, 1, 2, 12)


@pytest.mark.parametrize(
    ("kind", "times", "message"),
    [
        ("csv", ["2024-01-02T12:00:00", "2024-01-02T12:30:00+02:00"], "has no zone, unlike"),
        ("frame", [NOON.replace(tzinfo=datetime.UTC), NOON], "has a zone, unlike"),
        ("csv", ["2024-11-03 01:50 EDT", "2024-11-03 01:10 EST"], "no date|has the zone EDT"),
        ("csv", ["2024-01-02 12:00", "12:30", "2024-01-02 13:00"], "has no date, unlike"),
        ("csv", ["2024-01-02", "now", "2024-01-03"], "is no date"),
        ("csv", ["2024-01-02", "2024-13-01"], "is no date"),
        ("csv", ["31 Dec 23:50", "1 Jan 00:10"], "is no date"),
        ("csv", ["02.01.2024", "02/01/2024"], "cannot be told apart"),
        ("csv", ["22-01-09", "23-01-05", "24-01-02", "24-01-03"], "cannot be told apart"),
        ("csv", ["31012024", "01022024"], "is no date"),
        ("xlsx", [datetime.datetime(2024, 12, 1), "13/01/2024"], "a spreadsheet may have swapped"),
        ("xlsx", [NOON, 45300, NOON.replace(day=20)], "is no date"),
    ],
    ids=range(12),
)
def test_times_that_cannot_be_compared_are_refused(convert, kind, times, message):
    with pytest.raises(offrl.OffrlError, match=message):
        in_order(convert, kind, times)


def test_a_time_beside_a_date_keeps_its_hour(convert):
    assert in_order(convert, "frame", [NOON.replace(hour=9), NOON, datetime.date(2024, 1, 3)]) == [0, 1, 2]


def test_a_date_format_settles_digits_with_the_year_last(convert):
    assert in_order(convert, "csv", ["31012024", "01022024"], date_format="%d%m%Y") == [0, 1]
