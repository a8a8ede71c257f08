"""Rows of a table as Arrow columns, whatever they were read from."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.ingest.arrow import LIST_TYPES
from offrl.data.schema import limits
from offrl.data.tables.contents.values import Scattered, Values, by_key, composed, filtered, plain, unusable, whole

__all__ = ["VALUE_BYTES", "NamedColumns", "Rows", "as_bools", "by_key", "is_list", "is_text", "rows_of"]

VALUE_BYTES = 8  # of a number, for sizing batches


class NamedColumns(Mapping[str, pa.Array]):
    """A batch's columns by name. A `Scattered` one is filled out only when it is asked for."""

    def __init__(self, parts: dict[str, Values]) -> None:
        self.parts = parts

    def __getitem__(self, name: str) -> pa.Array:
        return whole(self.parts[name])

    def __contains__(self, name: object) -> bool:
        return name in self.parts

    def __iter__(self) -> Iterator[str]:
        return iter(self.parts)

    def __len__(self) -> int:
        return len(self.parts)


class Rows(NamedTuple):
    """A batch of a table's rows.

    A column's type may differ from batch to batch, and a column that has no value in a batch may be absent.
    """

    columns: NamedColumns
    numbers: np.ndarray  # of the rows, as messages count them
    format: str = ""  # what they were read from, as `offrl info` names it
    decimal_is_doubtful: bool = False  # semicolons come with decimal commas, so 1.234 may be thousands
    given: Sequence[tuple[str, Values]] = ()  # the columns as the source has them, objects and repeated names too

    def column(self, name: str) -> pa.Array:
        return self.columns[name] if name in self.columns else pa.nulls(len(self.numbers))

    def where(self, kept: np.ndarray) -> "Rows":
        columns = NamedColumns({name: filtered(part, kept) for name, part in self.columns.parts.items()})
        given = [(name, filtered(values, kept)) for name, values in self.given]
        return self._replace(columns=columns, numbers=self.numbers[kept], given=given)


def is_text(array: pa.Array) -> bool:
    return bool(pa.types.is_string(array.type))


def is_list(array: pa.Array) -> bool:
    return isinstance(array.type, LIST_TYPES)


def as_bools(array: pa.Array) -> np.ndarray:
    """Convert Arrow's booleans to NumPy's, with null as false."""
    return pc.fill_null(array, False).to_numpy(zero_copy_only=False)


def rows_of(named: Iterable[tuple[Any, Any]], numbers: np.ndarray, owner: object) -> Rows:
    """Make a batch of named Arrow arrays or lists of Python values. An object becomes columns such as `user.age`."""
    parts: dict[str, Values] = {}

    def add(name: str, values: Values, depth: int) -> None:
        limits.within(depth, limits.MOST_DEPTH, owner, "levels of nesting")
        column = plain(values)
        if isinstance(column, dict):
            for key, part in column.items():
                add(f"{name}.{composed(str(key))}", part, depth + 1)
        else:
            parts[name] = _as_one(parts[name], column) if name in parts else column
        limits.within(len(parts), limits.MOST_COLUMNS, owner, "columns")

    given = []
    for index, (heading, values) in enumerate(named):
        name = "" if heading is None else str(heading)
        add(composed(name.strip()) or f"Unnamed: {index}", values, depth=1)
        given.append((name if name.strip() else f"Unnamed: {index}", values))
    return Rows(NamedColumns(parts), numbers, given=given)


def _as_one(first: Values, second: Values) -> Values:
    """Join two columns of one name, if they agree or are two spellings of a key. Otherwise neither can be used."""
    if isinstance(first, Scattered) and isinstance(second, Scattered) and set(first.places).isdisjoint(second.places):
        values = first.values.to_pylist() + second.values.to_pylist()
        return plain(Scattered(values, np.append(first.places, second.places), first.length))

    one = whole(first)
    other = whole(second)
    if one.equals(other):
        return one
    is_empty = as_bools(pc.and_(one.is_null(), other.is_null()))
    return unusable(is_empty, "is the name of two columns. Rename one")
