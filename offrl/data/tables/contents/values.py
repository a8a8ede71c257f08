"""Turns what a reader finds in a column, Arrow's arrays or Python's values, into plain arrays."""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from offrl.data.schema import limits

# In a column of text, a true number such as 1.234 is spelled 1234e-0003, which no decimal mark can change.
TRUE_FRACTION = r"^-?\d+e-0\d{3}$"
_UNUSABLE = "\0unusable: "


class Scattered(NamedTuple):
    """A column that has `values` only at `places`, so that a rare key of an object costs no room in other rows."""

    values: Any  # a list or an array
    places: np.ndarray
    length: int

    def whole(self) -> Any:
        """Return the list or the array with a cell for every row."""
        indices = np.full(self.length, -1, np.int32)
        indices[self.places] = np.arange(len(self.places))
        if isinstance(self.values, list):
            return [None if index < 0 else self.values[index] for index in indices.tolist()]
        return self.values.take(pa.array(indices, mask=indices < 0))


Values: TypeAlias = pa.Array | list[Any] | Scattered


def whole(values: Values) -> Any:
    return values.whole() if isinstance(values, Scattered) else values


def filtered(values: Values, kept: np.ndarray) -> Values:
    """Return the rows of a column that are `kept`."""
    if isinstance(values, Scattered):
        stays = kept[values.places]
        new_places = np.cumsum(kept) - 1
        return Scattered(filtered(values.values, stays), new_places[values.places[stays]], int(kept.sum()))
    return list(compress(values, kept)) if isinstance(values, list) else values.filter(kept)


def unusable(is_empty: np.ndarray, problem: str) -> pa.Array:
    """Make a stand-in for a column that does no harm unless it is used. It is then refused for this `problem`."""
    return pa.DictionaryArray.from_arrays(np.zeros(len(is_empty), np.int8), [_UNUSABLE + problem], mask=is_empty)


def problem_of(column: pa.Array) -> str | None:
    """Return why a column is `unusable`, or None if it is not."""
    if not isinstance(column, pa.DictionaryArray) or len(column.dictionary) != 1:
        return None
    cell = str(column.dictionary[0].as_py())
    return cell.removeprefix(_UNUSABLE) if cell.startswith(_UNUSABLE) else None


def encodable(text: str) -> str:
    """Spell out halves of characters, which JSON and Python allow and UTF-8 does not."""
    return text.encode(errors="backslashreplace").decode()


def composed(name: str) -> str:
    """Return the one Unicode form that names are compared in. macOS writes é as two characters."""
    return unicodedata.normalize("NFC", encodable(name))


def by_key(records: Sequence[Any]) -> dict[Any, Values]:
    """Turn a list of objects into a column for each key, which is empty where an object lacks it."""
    keys = dict.fromkeys(key for record in records if record for key in record)
    limits.within(len(keys), limits.MOST_COLUMNS, "A table of objects", "different keys")
    if all(record and len(record) == len(keys) for record in records):
        return {key: [record[key] for record in records] for key in keys}

    places = defaultdict(list)
    for place, record in enumerate(records):
        for key in record or ():
            places[key].append(place)
    return {
        key: Scattered([records[place][key] for place in found], np.array(found), len(records))
        for key, found in places.items()
    }


def plain(values: Values) -> pa.Array | Scattered | dict[Any, Values]:
    """Return an array with no dictionary, extension or large type; or the parts of a column of objects."""
    if isinstance(values, Scattered):
        inner = plain(values.values)
        if isinstance(inner, dict):
            return {key: _within(values, part) for key, part in inner.items()}
        return _within(values, inner)
    if isinstance(values, list):
        return _from_python(values)

    array = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    kind = array.type
    if pa.types.is_dictionary(kind):
        return array if problem_of(array) else plain(array.dictionary_decode())
    if pa.types.is_struct(kind):
        return dict(zip((field.name for field in kind), array.flatten(), strict=True))
    if pa.types.is_map(kind):
        return by_key([dict(pairs or ()) for pairs in array.to_pylist()])
    if isinstance(array, pa.ExtensionArray):
        return _as_text(array.to_pylist()) if isinstance(kind, pa.UuidType) else plain(array.storage)
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        array = array.cast(pa.string())
    return _json_objects(array) or array


def _within(outer: Scattered, part: Values) -> Scattered:
    """Place a column that was made from the values of `outer` among all rows."""
    if isinstance(part, Scattered):
        return Scattered(part.values, outer.places[part.places], outer.length)
    return outer._replace(values=part)


def _json_objects(array: pa.Array) -> dict[Any, Values] | None:
    """Return the parts of a text column whose cells are all JSON objects, and None for any other column."""
    if not pa.types.is_string(array.type) or array.null_count == len(array):
        return None
    if not array.drop_null()[0].as_py().startswith("{"):
        return None
    try:
        records = [json.loads(cell) if cell else None for cell in array.to_pylist()]
    except (RecursionError, ValueError):
        return None
    return by_key(records) if all(isinstance(record, dict | None) for record in records) else None


def _from_python(values: list[Any]) -> pa.Array | Scattered | dict[Any, Values]:
    """Return an array, or the parts of a column of objects. Values that have no type in common become text."""
    if any(issubclass(kind, Mapping) for kind in set(map(type, values))):
        if all(isinstance(value, Mapping) or is_missing(value) for value in values):
            return by_key([value if isinstance(value, Mapping) else None for value in values])
        return _as_text(values)

    values = [_for_arrow(value) for value in values]
    array = of_one_type(values)
    return _as_text(values) if array is None else plain(array)


def of_one_type(values: list[Any]) -> pa.Array | None:
    """Make an array of Python values, or return None if no type holds them all unchanged."""
    # Arrow would cut a time down to its date, take a number for microseconds, and put a time with no zone in UTC.
    if any(issubclass(kind, date | time | timedelta) for kind in set(map(type, values))):
        kinds = {_kind_of_time(value) for value in values if not is_missing(value)}
        if len(kinds) > 1:
            return None
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return None


def _kind_of_time(value: Any) -> tuple[type, bool]:
    return datetime if isinstance(value, datetime) else type(value), getattr(value, "tzinfo", None) is None


def is_missing(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return False
    return value is None or value != value  # only NaN and NaT differ from themselves


def _as_text(values: list[Any]) -> pa.Array:
    return pa.array([None if is_missing(value) else _spelled(value) for value in values], pa.string())


def _spelled(value: Any) -> str:
    """Write a value as text, and a fraction as a `TRUE_FRACTION`."""
    if not isinstance(value, float | np.floating | Decimal):
        return encodable(str(value))
    number = Decimal(str(value))
    if not number.is_finite() or abs(number) >= 2**53:
        return str(value)
    if number == int(number):
        return str(int(number))
    decimals = -int(number.as_tuple().exponent)
    return f"{int(number.scaleb(decimals))}e-{decimals:04}"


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
