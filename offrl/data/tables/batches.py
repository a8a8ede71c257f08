"""Rows of a table as Arrow columns, whatever they were read from."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.schema import limits
from offrl.errors import OffrlError

VALUE_BYTES = 8  # of a number, for sizing batches


class Rows(NamedTuple):
    """A batch of a table's rows.

    A column's type may differ from batch to batch, and a column that has no value in a batch may be absent.
    """

    columns: dict[str, pa.Array]
    numbers: np.ndarray  # of the rows, as messages count them
    format: str = ""  # what they were read from, as `offrl info` names it
    decimal_is_doubtful: bool = False  # semicolons come with decimal commas, so 1.234 may be thousands

    def column(self, name: str) -> pa.Array:
        return self.columns[name] if name in self.columns else pa.nulls(len(self.numbers))

    def where(self, kept: np.ndarray) -> "Rows":
        columns = {name: column.filter(kept) for name, column in self.columns.items()}
        return self._replace(columns=columns, numbers=self.numbers[kept])


def is_text(array: pa.Array) -> bool:
    return bool(pa.types.is_string(array.type))


def is_list(array: pa.Array) -> bool:
    return isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def as_bools(array: pa.Array) -> np.ndarray:
    """Convert Arrow's booleans to NumPy's, with null as false."""
    return pc.fill_null(array, False).to_numpy(zero_copy_only=False)


def rows_of(named: Iterable[tuple[Any, Any]], numbers: np.ndarray, owner: object) -> Rows:
    """Make a batch of named Arrow arrays or lists of Python values. An object becomes columns such as `user.age`."""
    columns: dict[str, pa.Array] = {}

    def add(name: str, values: Any, depth: int) -> None:
        limits.within(depth, limits.MOST_DEPTH, owner, "levels of nesting")
        column = _plain(values)
        if isinstance(column, Mapping):
            for key, part in column.items():
                add(f"{name}.{key}", part, depth + 1)
        elif columns.get(name, column) is column:
            columns[name] = column
        else:
            raise OffrlError(f'{owner} has two columns named "{name}". Rename one.')
        limits.within(len(columns), limits.MOST_COLUMNS, owner, "columns")

    for index, (heading, values) in enumerate(named):
        name = "" if heading is None else str(heading).strip()
        add(name or f"Unnamed: {index}", values, depth=1)
    return Rows(columns, numbers)


def by_key(records: Sequence[Any]) -> dict[Any, list[Any]]:
    """Turn a list of objects into a list for each key, with None where an object lacks it."""
    keys = dict.fromkeys(key for record in records if record for key in record)
    limits.within(len(keys), limits.MOST_COLUMNS, "A table of objects", "different keys")
    return {key: [record.get(key) if record else None for record in records] for key in keys}


def _plain(values: Any) -> pa.Array | dict[Any, Any]:
    """Return an array with no dictionary, extension or large type; or the parts of a column of objects."""
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        return _from_python(values)
    array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    kind = array.type
    if pa.types.is_dictionary(kind):
        return _plain(array.dictionary_decode())
    if pa.types.is_struct(kind):
        return dict(zip((field.name for field in kind), array.flatten(), strict=True))
    if pa.types.is_map(kind):
        return by_key([dict(pairs or ()) for pairs in array.to_pylist()])
    if isinstance(array, pa.ExtensionArray):
        is_uuid = pa.types.is_fixed_size_binary(array.storage.type)
        return _from_python(array.to_pylist()) if is_uuid else _plain(array.storage)
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        array = array.cast(pa.string())
    return _json_objects(array) or array


def _json_objects(array: pa.Array) -> dict[Any, list[Any]] | None:
    """Return the parts of a text column whose cells are all JSON objects, and None for any other column."""
    if not is_text(array) or array.null_count == len(array):
        return None
    if not array.drop_null()[0].as_py().startswith("{"):
        return None
    try:
        records = [json.loads(cell) if cell else None for cell in array.to_pylist()]
    except (RecursionError, ValueError):
        return None
    return by_key(records) if all(isinstance(record, dict | None) for record in records) else None


def _from_python(values: list[Any]) -> pa.Array | dict[Any, Any]:
    """Return an array, or the parts of a column of objects. Values that have no type in common become text."""
    if any(isinstance(value, Mapping) for value in values):
        if all(isinstance(value, Mapping) or _is_missing(value) for value in values):
            return by_key([value if isinstance(value, Mapping) else None for value in values])
        return _as_text(values)

    values = [_for_arrow(value) for value in values]
    try:
        return _plain(pa.array(values, from_pandas=True))
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return _as_text(values)


def _is_missing(value: Any) -> bool:
    return value is None or value != value  # only NaN and NaT differ from themselves


def _as_text(values: list[Any]) -> pa.Array:
    return pa.array([None if _is_missing(value) else str(value) for value in values], pa.string())


def _for_arrow(value: Any) -> Any:
    """Give a NumPy array the one axis that Arrow takes, and refuse a list that is nested too deeply."""
    if isinstance(value, np.ndarray) and value.ndim != 1:
        return value.ravel() if value.ndim else value.item()
    inner = value
    depth = 0
    while isinstance(inner, list | tuple) and inner:
        inner = inner[0]
        depth += 1
        limits.within(depth, limits.MOST_DEPTH, "A list in the table", "levels of nesting")
    return value
