"""Datasets as tables, with a row for each transition, in the log's own names and labels if they came from one."""

import bz2
import gzip
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from offrl.data.dataset import MOST_TABLE_COLUMNS, Dataset, store_of
from offrl.data.ingest.actions import action_kind
from offrl.data.ingest.incoming import EnvFacts
from offrl.data.schema.encoding import Encoding, Field, name_key
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.store.outgoing import transition_blocks
from offrl.data.tables.batches import is_list, is_text
from offrl.data.tables.cells import FORMULA_START
from offrl.data.tables.roles import OWNERS, USUAL
from offrl.errors import OffrlError

Table = dict[str, pa.Array]
_FIELDS = {  # of a transition, by their role in a table and in its order
    "obs": "obs",
    "action": "action",
    "reward": "reward",
    "terminated": "terminated",
    "truncated": "truncated",
    "propensity": "propensity",
    "mask": "action_mask",
    "next_obs": "next_obs",
    "next_mask": "next_action_mask",
}


def _listed(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(matrix.ravel(), matrix.shape[1])


def _plain(columns: Columns, field: str) -> Table:
    """A field's leaves under the names that `Dataset.to_pandas` gives them."""
    table = {}
    for path, values in columns.items():
        if path.partition("/")[0] == field:
            name, matrix = path.replace("/", "."), values.reshape(len(values), -1)
            if values.ndim == 1:
                table[name] = pa.array(values)
            elif matrix.shape[1] > MOST_TABLE_COLUMNS:
                table[name] = _listed(matrix)
            else:
                table |= {f"{name}_{index}": pa.array(part) for index, part in enumerate(matrix.T)}
    return table


def _logged(fields: Iterable[Field], numbers: np.ndarray, ids: np.ndarray, prefix: str) -> Table:
    table, place, texts = {}, 0, iter(ids.T)
    for field in fields:
        if field.labels is not None:
            table[prefix + field.name] = pa.array(field.labels).take(next(texts))
        else:
            part = numbers[:, place : place + field.size]
            table[prefix + field.name] = _listed(part) if field.width else pa.array(part[:, 0])
        place += field.size
    return table


def _features(encoding: Encoding, columns: Columns, field: str) -> Table:
    rows = len(columns["reward"])
    parts = {name: part.reshape(rows, -1) for name, part in columns.items() if name.partition("/")[0] == field}
    ids = parts.pop(f"{field}/labels") if encoding.texts else np.zeros((rows, 0))
    numbers = np.concatenate(list(parts.values()), axis=1) if parts else ids[:, :0]
    # A feature that is named like another role, or like a successor, would be misread.
    taken = {*OWNERS, *(word for role in USUAL if role != "obs" for word in USUAL[role])}
    keys = [name_key(feature.name) for feature in encoding.features]
    clash = any(key in taken or "next" in key.split("_") for key in keys)
    return _logged(encoding.features, numbers, ids, field.removesuffix("obs") + "obs." * clash)


def _roles(schema: Schema, columns: Columns) -> dict[str, Table]:
    roles = {role: _plain(columns, field) for role, field in _FIELDS.items()}
    if encoding := schema.encoding:
        roles |= {name: _features(encoding, columns, name) for name in ("obs", "next_obs")}
    if encoding and encoding.choices:
        parts = [pa.array(values).take(columns["action"]) for values in zip(*encoding.choices, strict=True)]
        roles["action"] = {f"action_{index}" if len(parts) > 1 else "action": part for index, part in enumerate(parts)}
        for role in ("mask", "next_mask") if schema.has_mask else ():
            names = [f"{_FIELDS[role]}_{choice[0]}" for choice in encoding.choices]
            roles[role] = dict(zip(names, map(pa.array, columns[_FIELDS[role]].T), strict=True))
    return roles


def _tables(data: Dataset) -> Iterator[tuple[pa.Table, dict[str, list[str]]]]:
    """Blocks of rows, with the names of each role's columns."""
    if not len(data):
        raise OffrlError(f"{data.path} has no transitions to write.")
    schema, starts = store_of(data).header.schema, store_of(data).episodes["start"]
    for start, block in transition_blocks(data):
        rows = start + np.arange(len(block["reward"]))
        episode = np.searchsorted(starts, rows, side="right") - 1
        roles = {"episode": {"episode": episode}, "order": {"step": rows - starts[episode]}} | _roles(schema, block)
        names = {role: list(table) for role, table in roles.items()}
        columns = [column for table in roles.values() for column in table.values()]
        yield pa.table(columns, list(chain(*names.values()))), names


def write_parquet(data: Dataset, draft: Path, path: Path) -> None:
    header, tables = store_of(data).header, _tables(data)
    first, names = next(tables)
    schema, mapping = header.schema, dict[str, Any](names)
    facts = None
    if schema.labels():
        values = [*names["obs"], *names["action"]]
        mapping["categorical"] = [name for name in values if pa.types.is_string(first[name].type)]
        mapping["actions"] = action_kind(schema.action_space)
    else:
        facts = EnvFacts(Schema(schema.observation_space, schema.action_space), None, header.env).to_json()
    own = {"mapping": mapping, "facts": facts, "inferred": header.inferred}
    with pq.ParquetWriter(
        draft, first.schema.with_metadata({"offrl": json.dumps(own)}), write_page_checksum=True
    ) as file:
        for table in chain([first], (table for table, _ in tables)):
            file.write_table(table)


def _as_cells(column: pa.Array) -> pa.Array:
    if is_list(column):
        items = pc.binary_join(column.cast(pa.list_(pa.string())), ", ")
        return pc.binary_join_element_wise("[", items, "]", "")
    # A spreadsheet shows text after an apostrophe as it is.
    return pc.replace_substring_regex(column, f"^('*{FORMULA_START})", r"'\1") if is_text(column) else column


def write_csv_tables(tables: Iterable[pa.Table], draft: Path, path: Path) -> None:
    """No text in the file, the header's included, can turn into a formula."""
    opener: Any = {".gz": gzip.open, ".bz2": bz2.open}.get(path.suffix.lower(), open)
    with opener(draft, "wb") as file:
        for index, table in enumerate(tables):
            names = _as_cells(pa.array(table.column_names)).to_pylist()
            cells = pa.table([_as_cells(column.combine_chunks()) for column in table.columns], names)
            pyarrow.csv.write_csv(cells, file, pyarrow.csv.WriteOptions(include_header=index == 0))


def write_csv(data: Dataset, draft: Path, path: Path) -> None:
    write_csv_tables((table for table, _ in _tables(data)), draft, path)
