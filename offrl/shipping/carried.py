"""Carrying a table's own columns over into the output, each with one type throughout."""

from collections.abc import Container, Iterable

import pyarrow as pa

from offrl.data.ingest.incoming import Reading
from offrl.data.tables.batches import Rows, is_text
from offrl.data.tables.cells import Numbers, matches, tidy

# Digits that a number would not keep, as in 007 or a long id, leave a cell as text.
_WHOLE = r"^-?(0|[1-9]\d{0,17})$"
_FRACTION = {
    ".": r"^[-+]?(((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)(e[-+]?\d+)?|[1-9]\d{0,2}(,\d{3})+\.\d+|inf)$",
    ",": r"^[-+]?((0|[1-9]\d{0,14})(,\d*)?(e[-+]?\d+)?|[1-9]\d{0,2}(\.\d{3})+(,\d+)?)$",
}


class Carried:
    """Made by a pass over the whole table, as a late row may add a column or change the type of one.

    CSV cells arrive as text. A column of nothing but numbers becomes numbers, unless it is one of `labels`.
    """

    def __init__(self, batches: Iterable[Rows], reading: Reading, labels: Container[str], decimal: str | None) -> None:
        found: dict[str, set[pa.DataType]] = {}
        marks: dict[str, set[str]] = {}
        for rows in batches:
            possible = ".," if decimal == "," or reading.decimal_is_doubtful else "."
            for name, column in rows.columns.items():
                kind, fitting = column.type, set(possible)
                if reading.format == "csv" and is_text(column) and name not in labels:
                    kind, fitting = _kind_of_cells(column, possible)
                elif pa.types.is_floating(kind):
                    fitting = {"."}
                found.setdefault(name, set()).add(kind)
                marks[name] = marks.get(name, fitting) & fitting
        self.types = {name: _common(kinds) if marks[name] else pa.string() for name, kinds in found.items()}
        usual = decimal or "."
        self._marks = {name: usual if usual in fit else min(fit, default=usual) for name, fit in marks.items()}

    def __call__(self, rows: Rows) -> list[pa.Array]:
        return [self._typed(name, rows.column(name), kind) for name, kind in self.types.items()]

    def _typed(self, name: str, column: pa.Array, kind: pa.DataType) -> pa.Array:
        if kind == pa.string():
            return as_text(column)
        if is_text(column) and kind == pa.float64():
            return pa.array(Numbers(decimal=self._marks[name])(column)[:, 0], from_pandas=True)
        return (tidy(column) if is_text(column) else column).cast(kind, safe=False)


def _kind_of_cells(column: pa.Array, marks: str) -> tuple[pa.DataType, set[str]]:
    """With the decimal marks that the cells allow."""
    if not len(cells := tidy(column).drop_null()):
        return pa.null(), set(marks)
    if matches(cells, _WHOLE).all():
        return pa.int64(), set(marks)
    return pa.float64(), {mark for mark in marks if matches(cells, _FRACTION[mark]).all()}


def _common(kinds: set[pa.DataType]) -> pa.DataType:
    try:
        kind = pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()
    return pa.string() if pa.types.is_null(kind) else kind


def as_text(column: pa.Array) -> pa.Array:
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        return pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.string())
