"""Carries a table's own columns over into the output as they are, each with one type throughout."""

import json
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.tables.contents.batches import Rows, is_text
from offrl.data.tables.contents.cells import Numbers, matches
from offrl.data.tables.contents.values import Values, composed, encodable, is_missing, of_one_type, problem_of, whole
from offrl.errors import OffrlError

JSON = pa.json_()  # the type of a column whose cells are written out as JSON

_GAPS = pa.array(["", "NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "\\N"])  # as programs write them
_WHOLE = r"^(0|-?[1-9]\d{0,17})$"
_MOST_DIGITS = 17  # that a float keeps
_EXACT_BELOW = 2**53


def _fraction_pattern(mark: str, thousands: str) -> str:
    """Return the pattern of a number as programs write one, unlike the codes 007, +49 and 12E3."""
    is_fraction_optional = "?" if mark == "," else ""  # without one, 1,234 may be a list or a decimal comma
    grouped = rf"[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{mark}]\d+){is_fraction_optional}"
    return rf"^-?((0|[1-9]\d{{0,14}})([{mark}]\d+)?([eE][-+]\d\d?)?|{grouped}|inf)$"


_FRACTION = {".": _fraction_pattern(".", ","), ",": _fraction_pattern(",", ".")}


class _Spelling:
    """Finds out whether a column's CSV cells are all numbers, and with which decimal mark."""

    def __init__(self) -> None:
        self._marks = {".", ","}  # those that suit every cell so far
        self._are_whole = True
        self._is_empty = True

    def add(self, column: pa.Array, marks: set[str]) -> None:
        cells = _without_gaps(column).drop_null()
        if not len(cells) or not (self._marks or self._are_whole):
            return
        self._is_empty = False
        self._are_whole &= bool(matches(cells, _WHOLE).all())
        self._marks &= {mark for mark in marks if matches(cells, _FRACTION[mark]).all()}
        digits = pc.utf8_length(pc.replace_substring_regex(cells, r"^[-0.,]+|[.,]|0*([eE].*)?$", ""))
        if pc.max(digits).as_py() > _MOST_DIGITS:
            self._marks = set()

    def mark(self, usual: str | None) -> str | None:
        """Return the only decimal mark that suits the cells, or of two the `usual` one. None if there is no such."""
        if len(self._marks) == 1:
            return min(self._marks)
        return usual if self._marks else None

    def type(self, usual: str | None) -> pa.DataType:
        if self._is_empty:
            return pa.string()
        if self._are_whole:
            return pa.int64()
        return pa.float64() if self.mark(usual) else pa.string()


class CarriedColumns:
    """Converts each block of a table's columns to the types that suit the whole table.

    It is made by a pass over all the `batches`, as a late row may add a column or change the type of one.
    An `out` of the table's own format gets every cell as it is, but for a decimal point in place of a comma. For any
    other, a column of CSV cells becomes numbers if it has nothing else and is not one of `labels`, and a column of
    mixed values becomes text. `decimal` is the table's mark, if it is known.
    """

    def __init__(self, batches: Iterable[Rows], labels: Container[str], decimal: str | None, out: Path | None) -> None:
        out_name = out.name.lower() if out else ""
        keeps_cells = out_name.endswith((".csv", ".csv.gz", ".csv.bz2"))
        self._keeps_values = out_name.endswith(".jsonl")

        types_seen: dict[str, set[pa.DataType]] = defaultdict(set)
        spellings: dict[str, _Spelling] = defaultdict(_Spelling)
        long_integers = set()  # columns with one that a float would round
        for rows in batches:
            marks = {".", ","} if decimal == "," or rows.decimal_is_doubtful else {"."}
            for name, values in _by_name(rows).items():
                column = self._array(name, values)
                types_seen[name].add(column.type)
                if rows.format == "csv" and composed(name.strip()) not in labels:
                    spellings[name].add(column, marks)
                if pa.types.is_integer(column.type) and _has_long_integers(column):
                    long_integers.add(name)

        self.types = {name: _common_type(kinds, name in long_integers) for name, kinds in types_seen.items()}
        self._marks = {name: spelling.mark(decimal) for name, spelling in spellings.items()}
        if not keeps_cells:
            self.types |= {name: spelling.type(decimal) for name, spelling in spellings.items()}

    def __call__(self, rows: Rows) -> list[pa.Array]:
        given = _by_name(rows)
        absent = pa.nulls(len(rows.numbers))
        return [self._convert(name, given.get(name, absent), kind) for name, kind in self.types.items()]

    def _array(self, name: str, values: Values) -> pa.Array:
        """Return a block of a column as an array of the type that suits that block."""
        values = whole(values)
        if not isinstance(values, list):
            if problem := problem_of(values):
                raise OffrlError(f'The column "{name}" {problem}, or leave it out.')
            return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        if self._keeps_values or any(map(_has_object, values)):
            return _as_json(values)
        kinds = set(map(type, values)) - {type(None)}
        array = None if bool in kinds and len(kinds) > 1 else of_one_type(values)
        return _texts(values) if array is None else array

    def _convert(self, name: str, values: Values, kind: pa.DataType) -> pa.Array:
        values = whole(values)
        if kind == JSON:
            return _as_json(values) if isinstance(values, list) else _array_as_json(values)
        if kind == pa.string():
            cells = _texts(values) if isinstance(values, list) else as_text(values)
            return _with_points(cells) if self._marks.get(name) == "," else cells

        column = self._array(name, values)
        if name not in self._marks or not is_text(column):
            return column.cast(kind)
        if kind == pa.int64():
            return _without_gaps(column).cast(kind)
        return pa.array(Numbers(decimal=self._marks[name])(column)[:, 0], from_pandas=True)


def _by_name(rows: Rows) -> dict[str, Values]:
    """Return the columns as the source has them. A repeated name gets a number, as in pandas."""
    columns = {}
    taken = {name for name, _ in rows.given}
    repeats: Counter[str] = Counter()
    for heading, values in rows.given:
        name = heading
        while name in columns or (name != heading and name in taken):
            repeats[heading] += 1
            name = f"{heading}.{repeats[heading]}"
        columns[name] = values
    return {encodable(name): values for name, values in columns.items()}


def _without_gaps(column: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(trimmed, _GAPS), None, trimmed)


def _with_points(cells: pa.Array) -> pa.Array:
    """Respell numbers that have a decimal comma, digit for digit: 1.234,50 becomes 1234.50."""
    return pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")


def _has_long_integers(column: pa.Array) -> bool:
    return any(abs(end or 0) > _EXACT_BELOW for end in pc.min_max(column).as_py().values())


def _has_object(value: Any) -> bool:
    """Say whether a value is an object or a list of them, or an array that Arrow's lists cannot hold."""
    if isinstance(value, list) and value:
        return _has_object(value[0])
    return isinstance(value, Mapping) or (isinstance(value, np.ndarray) and value.ndim != 1)


def _common_type(kinds: set[pa.DataType], has_long_integers: bool) -> pa.DataType:
    """Return the type that holds all of `kinds`, which is text if no other does."""
    if JSON in kinds:
        return JSON
    try:
        kind = pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()
    would_round = has_long_integers and pa.types.is_floating(kind)
    return pa.string() if pa.types.is_null(kind) or would_round else kind


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None, and NumPy's values with Python's."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _finite(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not np.isfinite(value) else value


def json_text(value: Any) -> str:
    """Write a value as JSON. What JSON has no type for, such as a date, becomes text."""
    return encodable(json.dumps(_finite(value), ensure_ascii=False, default=str))


def _as_json(values: list[Any]) -> pa.Array:
    return pa.array([None if is_missing(value) else json_text(value) for value in values], JSON)


def _array_as_json(column: pa.Array) -> pa.Array:
    return column if column.type == JSON else _as_json(column.to_pylist())


def _texts(values: list[Any]) -> pa.Array:
    def text(value: Any) -> str:
        is_json = isinstance(value, Mapping | list | tuple | np.ndarray | bool)
        return json_text(value) if is_json else encodable(str(value))

    return pa.array([None if is_missing(value) else text(value) for value in values], pa.string())


def as_text(column: pa.Array) -> pa.Array:
    """Write a column as text, and lists and objects as JSON."""
    if not isinstance(column.type, pa.UuidType):
        try:
            return column.cast(pa.string())
        except pa.ArrowException:  # Arrow has no cast to text for nested types
            pass
    return _texts(column.to_pylist())
