"""A look at all of a table, for when its first rows did not show what a column holds."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from offrl.data.ingest.incoming import MisleadingSampleError, Reading
from offrl.data.ingest.notes import Notes
from offrl.data.tables.columns.roles import Roles
from offrl.data.tables.columns.sample import CELLS_INSPECTED, CODE, Sample, spread_of
from offrl.data.tables.contents import cells
from offrl.data.tables.contents.batches import Rows, is_list, is_text
from offrl.data.tables.readers.open import read_table

_FEW_NUMBERS = 16  # different ones


class SampleCheck:
    """Raises `MisleadingSampleError` for rows that a column's kind, as judged from the sample, did not foresee."""

    def __init__(self, sample: Sample, roles: Roles, reading: Reading) -> None:
        self._sample = sample
        features = [name for name in roles["obs"] if name not in roles.categorical]
        self._whole_numbers = [name for name in features if _holds_only_digits(sample, name)]
        may_be_features = roles.unused if reading.options.obs is None else []
        empty = {name for name in (*features, *roles["action"], *may_be_features) if sample.kind(name) == "empty"}
        self._known = set(sample.names) - (empty - roles.ignored)

    def check(self, rows: Rows) -> None:
        """Raise if a column that had no value has one now, or if one of whole numbers has a code such as 01067."""
        if self._sample.is_surveyed:
            return
        has_new_column = any(len(_examples(rows.columns[name])) for name in rows.columns.keys() - self._known)
        if has_new_column or any(len(_codes(rows.column(name))) for name in self._whole_numbers):
            raise MisleadingSampleError

    def check_kinds(self, rows: Rows, readers: Iterable[tuple[str, cells.Numbers | cells.Vocabulary]]) -> None:
        """Raise if a column of numbers has text, and so few numbers in the sample that labels may outnumber them."""
        if self._sample.is_surveyed:
            return
        for name, reader in readers:
            examples = _examples(rows.column(name))
            if isinstance(reader, cells.Numbers) and reader.width is None and is_text(examples):
                texts = int((~cells.looks_numeric(examples)).sum())
                if texts and len(_examples(self._sample.values(name))) < max(texts, _FEW_NUMBERS):
                    raise MisleadingSampleError


def _holds_only_digits(sample: Sample, name: str) -> bool:
    values = sample.values(name)
    return sample.kind(name) == "number" and is_text(values) and bool(cells.matches(values, r"^\s*\d+\s*$").all())


def survey(source: Any, reading: Reading) -> dict[str, pa.Array]:
    """Read a whole table, and return some different values of each column that has any."""
    return _values_by_column(read_table(source, replace(reading, notes=Notes())))


def _values_by_column(batches: Iterable[Rows]) -> dict[str, pa.Array]:
    found: dict[str, pa.Array] = {}
    for rows in batches:
        for name, column in rows.columns.items():
            held = found.get(name, pa.nulls(0))
            more = _examples(column) if len(held) < CELLS_INSPECTED else _codes(column)[:1]
            if len(more):
                found[name] = _joined(held, more)
    return found


def _examples(column: pa.Array) -> pa.Array:
    """Return some different cells of a column that are not missing, with a code among them if it has one."""
    column = column.drop_null()
    if is_list(column) or not len(column):
        return column[:CELLS_INSPECTED]
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())  # Arrow cannot hash float16
    distinct = column.unique()
    if not is_text(distinct):
        return spread_of(distinct)
    distinct = distinct.filter(cells.tidy(distinct).is_valid())
    return pa.concat_arrays([spread_of(distinct), _codes(distinct)[:1]])


def _codes(column: pa.Array) -> pa.Array:
    return column.filter(cells.matches(column, CODE)) if is_text(column) else pa.nulls(0)


def _joined(held: pa.Array, more: pa.Array) -> pa.Array:
    """Unite two sets of examples. Those of different types become text; of lists, the first are enough."""
    if not len(held):
        return more
    if is_list(held) or is_list(more):
        return held
    if held.type != more.type:
        held = held.cast(pa.string())
        more = more.cast(pa.string())
    return pa.concat_arrays([held, more]).unique()
