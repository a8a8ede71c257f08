"""Columns that `predict` only carries come out as they went in."""

import csv
import datetime
import json
import uuid
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import offrl

FEATURES = {"obs_0": [50, 50], "obs_1": [50, 50], "obs_2": [50, 50]}
CODES = {
    "phone": ["004900001", "10000002"],
    "version": ["1.10", "1.1.2"],
    "sku": ["12E3", "1E400"],
    "dose": ["none", "-5"],
    "long": ["12345678901234567890", "1"],
    "pi": ["3.14159265358979323846", "1"],
    "object": ['{"a": 1}', '{"b": [2]}'],
    "spaced ": [" a ", "'=b"],
}


def rows_in(path):
    """Read a table with no help from offrl."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    lines = path.read_text().splitlines()
    return list(csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines))


def columns_in(path, names):
    rows = rows_in(path)
    return {name: [row[name] for row in rows] for name in names}


def write_json(path, columns):
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("out", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "xlsx", "frame"])
def test_text_comes_out_as_it_went_in(box_run, tmp_path, kind, out):
    source = frame = pd.DataFrame(FEATURES | CODES)
    if kind == "jsonl":
        source = write_json(tmp_path / "in.jsonl", FEATURES | CODES)
    elif kind != "frame":
        getattr(frame, f"to_{kind.replace('xlsx', 'excel')}")(source := tmp_path / f"in.{kind}", index=False)
    assert columns_in(offrl.predict(box_run, source, tmp_path / f"out.{out}").path, CODES) == CODES


def test_csv_cells_that_are_numbers_in_one_spelling_become_numbers(box_run, tmp_path):
    (tmp_path / "in.csv").write_text("obs_0,obs_1,obs_2,price,id,id\n5,5,5,1.50,9007199254740993,a\n5,5,5,-2.5,NA,b\n")
    offrl.predict(box_run, tmp_path / "in.csv", tmp_path / "out.parquet")
    expected = {"price": [1.5, -2.5], "id": [9007199254740993, None], "id.1": ["a", "b"]}
    assert columns_in(tmp_path / "out.parquet", expected) == expected


def test_a_long_csv_file_keeps_its_late_cells(box_run, tmp_path, monkeypatch):
    monkeypatch.setattr("offrl.data.schema.limits.BLOCK_BYTES", 2000)
    versions = ["1.10"] * 200 + ["1.10b"]
    pd.DataFrame({"obs_0": 5, "obs_1": 5, "obs_2": 5, "version": versions}).to_csv(tmp_path / "in.csv", index=False)
    assert list(offrl.predict(box_run, tmp_path / "in.csv")["version"]) == versions


def test_parquet_keeps_its_types(box_run, tmp_path):
    columns = {
        "user": [{"age": 3, "tags": ["a"]}, None],
        "price": [Decimal("1.10"), None],
        "day": [datetime.date(2024, 1, 2), None],
        "key": pa.array([uuid.UUID(int=1).bytes, None], pa.uuid()),
    }
    pq.write_table(table := pa.table(FEATURES | columns), tmp_path / "in.parquet")
    for out in ("parquet", "jsonl", "csv"):
        offrl.predict(box_run, tmp_path / "in.parquet", tmp_path / f"out.{out}")
    assert pq.read_table(tmp_path / "out.parquet").select(table.column_names).equals(table)

    as_text = {"price": "1.10", "day": "2024-01-02", "key": str(uuid.UUID(int=1))}
    assert rows_in(tmp_path / "out.jsonl")[0].items() >= (as_text | {"user": columns["user"][0]}).items()
    assert rows_in(tmp_path / "out.csv")[0].items() >= (as_text | {"user": '{"age": 3, "tags": ["a"]}'}).items()


def test_objects_stay_objects_and_long_ids_keep_their_digits_beside_fractions(box_run, tmp_path, monkeypatch):
    monkeypatch.setattr("offrl.data.schema.limits.BLOCK_BYTES", 10)  # a row a batch
    columns = {"user": [{"a": 1}, {"b": "cut \ud83d"}], "id": [2**60 + 1, 0.5]}
    offrl.predict(box_run, write_json(tmp_path / "in.jsonl", FEATURES | columns), tmp_path / "out.jsonl")
    found = columns_in(tmp_path / "out.jsonl", columns)
    assert (found["user"], list(map(str, found["id"]))) == (columns["user"], ["1152921504606846977", "0.5"])


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_an_output_of_the_inputs_format_has_the_very_same_cells(box_run, tmp_path, kind):
    source = tmp_path / f"in.{kind}"
    if kind == "csv":
        columns = {"price": ["1.50", "-2.00"], "count": ["1.0", "NA"], "version": ["1.10", "1.1"], "low": ["-inf", ""]}
        pd.DataFrame(FEATURES | columns).to_csv(source, index=False)
    else:
        columns = {"mixed": [1, "2,5"], "count": [3, 0.5], "flag": [True, 1]}
        write_json(source, FEATURES | columns)
    out = offrl.predict(box_run, source, tmp_path / f"out.{kind}").path
    assert repr(columns_in(out, columns)) == repr(columns)
    assert kind != "csv" or out.read_text().splitlines()[1].startswith("50,50,50,")  # with no quotes


def test_numbers_with_decimal_commas_keep_their_values(box_run, tmp_path):
    source = tmp_path / "in.csv"
    source.write_text("obs_0;obs_1;obs_2;limit;price\n2.500;50;50;12.345;1,10\n800;50;50;NA;2,5\n")
    numbers = {"obs_0": [2500, 800], "limit": [12345, None], "price": [1.1, 2.5]}
    cells = {"obs_0": ["2500", "800"], "limit": ["12345", "NA"], "price": ["1.10", "2.5"]}
    for name, expected in {"out.csv": cells, "out.jsonl": numbers, "out.parquet": numbers}.items():
        assert columns_in(offrl.predict(box_run, source, tmp_path / name, decimal=",").path, expected) == expected
    assert list(offrl.predict(box_run, source, decimal=",")["obs_0"]) == [2500, 800]


def test_a_column_that_may_be_fractions_or_thousands_stays_text(box_run, tmp_path):
    (tmp_path / "in.csv").write_text("obs_0;obs_1;obs_2;limit\n50;50;50;12.345\n50;50;50;900\n")
    assert list(offrl.predict(box_run, tmp_path / "in.csv")["limit"]) == ["12.345", "900"]
