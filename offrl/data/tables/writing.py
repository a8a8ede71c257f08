"""Datasets as tables, with a row for each transition, in the log's own names and labels if they came from one."""

import bz2
import gzip
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from offrl.data.ingest.actions import action_kind
from offrl.data.ingest.incoming import EnvFacts
from offrl.data.schema.encoding import NO_LABEL, Encoding, Field, name_key
from offrl.data.schema.naming import MOST_TABLE_COLUMNS
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.store.header import Header
from offrl.data.store.outgoing import verified_transitions
from offrl.data.store.reader import Store
from offrl.data.tables.columns.names import OWNERS, USUAL
from offrl.data.tables.contents.batches import is_list, is_text
from offrl.data.tables.contents.cells import FORMULA_START
from offrl.errors import OffrlError

Table: TypeAlias = dict[str, pa.Array]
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
_TEXTS = pa.list_(pa.string())
_COMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}


def _as_lists(matrix: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel(), from_pandas=True), matrix.shape[1])


def _leaves(block: Columns, field: str) -> Columns:
    return {path: values for path, values in block.items() if path.partition("/")[0] == field}


def _plain_columns(block: Columns, field: str) -> Table:
    """Return a field's leaves under the names that `Dataset.to_pandas` gives them."""
    table = {}
    for path, values in _leaves(block, field).items():
        name = path.replace("/", ".")
        matrix = values.reshape(len(values), -1)
        if values.ndim == 1:
            table[name] = pa.array(values)
        elif matrix.shape[1] > MOST_TABLE_COLUMNS:
            table[name] = _as_lists(matrix)
        else:
            table |= {f"{name}_{index}": pa.array(part) for index, part in enumerate(matrix.T)}
    return table


def _feature_columns(encoding: Encoding, block: Columns, field: str, prefix: str = "") -> Table:
    """Return the field "obs" or "next_obs" as the columns of the log that it came from."""
    parts = {path: values.reshape(len(values), -1) for path, values in _leaves(block, field).items()}
    rows = len(next(iter(parts.values())))
    ids = parts.pop(f"{field}/labels") if encoding.texts else np.zeros((rows, 0))
    numbers = np.concatenate(list(parts.values()), axis=1) if parts else np.zeros((rows, 0))

    table = {}
    id_columns = iter(ids.T)
    start = 0
    for feature in encoding.features:
        if feature.labels is not None:
            column = next(id_columns)
            labels = pa.array(feature.labels, pa.string())
            table[prefix + feature.name] = labels.take(pa.array(column, mask=column == NO_LABEL))
        else:
            part = numbers[:, start : start + feature.size]
            table[prefix + feature.name] = _as_lists(part) if feature.width else pa.array(part[:, 0], from_pandas=True)
        start += feature.size
    return table


def feature_table(schema: Schema, state: Columns) -> Table:
    """Return observations as the columns of their log, or without one as `Dataset.to_pandas` names them."""
    return _feature_columns(schema.encoding, state, "obs") if schema.encoding else _plain_columns(state, "obs")


def _would_be_misread(features: Iterable[Field]) -> bool:
    """Say whether a feature is named like another role, or like a successor."""
    taken = {*OWNERS, *(word for role in USUAL if role != "obs" for word in USUAL[role])}
    keys = [name_key(feature.name) for feature in features]
    return any(key in taken or "next" in key.split("_") for key in keys)


def _part_names(encoding: Encoding, roles: dict[str, Table]) -> list[str]:
    """Name the parts of a MultiDiscrete action as the log did, or number them if those names cannot be used."""
    names = [field.name for field in encoding.actions for _ in range(field.width or 1)]
    taken = {"episode", "step", *(name for role, table in roles.items() if role != "action" for name in table)}
    if len(set(names) - taken) == len(names):
        return names
    return [f"action_{index}" for index in range(len(names))]


def _columns_by_role(schema: Schema, block: Columns) -> dict[str, Table]:
    roles = {role: _plain_columns(block, field) for role, field in _FIELDS.items()}
    if not schema.has_reward:
        roles["reward"] = {}
    encoding = schema.encoding
    if not encoding:
        return roles

    for role in ("obs", "next_obs"):
        prefix = role.removesuffix("obs") + ("obs." if _would_be_misread(encoding.features) else "")
        roles[role] = _feature_columns(encoding, block, role, prefix)
    if encoding.choices:
        parts = [pa.array(values).take(block["action"]) for values in zip(*encoding.choices, strict=True)]
        roles["action"] = {f"action_{index}" if len(parts) > 1 else "action": part for index, part in enumerate(parts)}
    if encoding.levels:
        parts = [pa.array(values).take(ids) for values, ids in zip(encoding.levels, block["action"].T, strict=True)]
        roles["action"] = dict(zip(_part_names(encoding, roles), parts, strict=True))
    if encoding.choices and schema.has_mask:
        for role in ("mask", "next_mask"):
            names = [f"{_FIELDS[role]}_{choice[0]}" for choice in encoding.choices]
            roles[role] = dict(zip(names, map(pa.array, block[_FIELDS[role]].T), strict=True))
    return roles


def _tables(store: Store) -> Iterator[tuple[pa.Table, dict[str, list[str]]]]:
    """Yield blocks of rows, with the names of each role's columns."""
    if not store.header.rows:
        raise OffrlError(f"{store.origin.path} has no transitions to write.")
    episode_starts = store.episodes["start"]
    for start, block in verified_transitions(store):
        rows = start + np.arange(len(block["reward"]))
        episode = np.searchsorted(episode_starts, rows, side="right") - 1
        roles = {"episode": {"episode": episode}, "order": {"step": rows - episode_starts[episode]}}
        roles |= _columns_by_role(store.header.schema, block)

        names = {role: list(table) for role, table in roles.items()}
        columns = [column for table in roles.values() for column in table.values()]
        yield pa.table(columns, list(chain.from_iterable(names.values()))), names


def _description(header: Header, names: dict[str, list[str]], table: pa.Table) -> dict[str, Any]:
    """Describe a table so that offrl reads it back as the same dataset."""
    schema = header.schema
    mapping: dict[str, Any] = dict(names)
    facts = None
    if schema.labels():
        values = [*names["obs"], *names["action"]]
        mapping["categorical"] = [name for name in values if pa.types.is_string(table[name].type)]
        mapping["actions"] = action_kind(schema.action_space)
    else:
        facts = EnvFacts(Schema(schema.observation_space, schema.action_space), None, header.env).to_json()
    return {"mapping": mapping, "facts": facts, "inferred": header.inferred}


def write_parquet(store: Store, draft: Path, path: Path) -> None:
    """Write a store to `draft` as Parquet, with its description in the metadata."""
    tables = _tables(store)
    first, names = next(tables)
    description = _description(store.header, names, first)
    schema = first.schema.with_metadata({"offrl": json.dumps(description)})
    with pq.ParquetWriter(draft, schema, write_page_checksum=True) as file:
        file.write_table(first)
        for table, _ in tables:
            file.write_table(table)


def _as_cells(column: pa.Array) -> pa.Array:
    """Spell out lists, and guard text that a spreadsheet would take for a formula."""
    if is_list(column):
        texts = column.flatten().cast(pa.string()).fill_null("nan")
        items = pc.binary_join(pa.FixedSizeListArray.from_arrays(texts, column.type.list_size).cast(_TEXTS), ", ")
        return pc.binary_join_element_wise("[", items, "]", "")
    # A spreadsheet shows text after an apostrophe as it is.
    return pc.replace_substring_regex(column, f"^('*{FORMULA_START})", r"'\1") if is_text(column) else column


def write_csv_tables(tables: Iterable[pa.Table], draft: Path, path: Path) -> None:
    """Write tables to `draft` as one CSV file, compressed if `path`, its final name, says so.

    No text in the file, the header's included, can turn into a formula.
    """
    opener = _COMPRESSORS.get(path.suffix.lower(), open)
    with opener(draft, "wb") as file:
        for index, table in enumerate(tables):
            names = _as_cells(pa.array(table.column_names)).to_pylist()
            cells = pa.table([_as_cells(column.combine_chunks()) for column in table.columns], names)
            pyarrow.csv.write_csv(cells, file, pyarrow.csv.WriteOptions(include_header=index == 0))


def write_csv(store: Store, draft: Path, path: Path) -> None:
    """Write a store to `draft` as CSV."""
    write_csv_tables((table for table, _ in _tables(store)), draft, path)
