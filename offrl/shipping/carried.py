"""Carries a table's own columns over into the output, each with one type throughout."""

from collections.abc import Container, Iterable

import pyarrow as pa

from offrl.data.tables.batches import Rows, is_text
from offrl.data.tables.cells import Numbers, matches, tidy

# Digits that a number would not keep, as in 007 or a long id, leave a cell as text.
_WHOLE = r"^-?(0|[1-9]\d{0,17})$"
_FRACTION = {
    ".": r"^[-+]?(((0|[1-9]\d{0,14})(\.\d*)?|\.\d+)(e[-+]?\d+)?|[1-9]\d{0,2}(,\d{3})+\.\d+|inf)$",
    ",": r"^[-+]?((0|[1-9]\d{0,14})(,\d*)?(e[-+]?\d+)?|[1-9]\d{0,2}(\.\d{3})+(,\d+)?)$",
}


class CarriedColumns:
    """Converts each block of a table's columns to the types that suit the whole table.

    It is made by a pass over all the `batches`, as a late row may add a column or change the type of one.
    CSV cells arrive as text. A column of nothing but numbers becomes numbers, unless it is one of `labels`.
    """

    def __init__(self, batches: Iterable[Rows], labels: Container[str], decimal: str | None) -> None:
        types_seen: dict[str, set[pa.DataType]] = {}
        marks: dict[str, set[str]] = {}  # the decimal marks that suit every cell of a column so far
        for rows in batches:
            possible = {".", ","} if decimal == "," or rows.decimal_is_doubtful else {"."}
            for name, column in rows.columns.items():
                if rows.format == "csv" and is_text(column) and name not in labels:
                    kind, fitting = _type_of_cells(column, possible)
                else:
                    kind = column.type
                    fitting = {"."} if pa.types.is_floating(kind) else possible
                types_seen.setdefault(name, set()).add(kind)
                marks[name] = marks.get(name, fitting) & fitting

        self.types = {name: _common_type(kinds) if marks[name] else pa.string() for name, kinds in types_seen.items()}
        usual = decimal or "."
        self._marks = {name: usual if usual in fit else min(fit, default=usual) for name, fit in marks.items()}

    def __call__(self, rows: Rows) -> list[pa.Array]:
        return [self._convert(name, rows.column(name), kind) for name, kind in self.types.items()]

    def _convert(self, name: str, column: pa.Array, kind: pa.DataType) -> pa.Array:
        if kind == pa.string():
            return as_text(column)
        if not is_text(column):
            return column.cast(kind, safe=False)
        if kind == pa.float64():
            numbers = Numbers(decimal=self._marks[name])(column)
            return pa.array(numbers[:, 0], from_pandas=True)
        return tidy(column).cast(kind, safe=False)


def _type_of_cells(column: pa.Array, marks: set[str]) -> tuple[pa.DataType, set[str]]:
    """Return the type of number that text cells may hold, and those of the decimal `marks` under which they do."""
    cells = tidy(column).drop_null()
    if len(cells) == 0:
        return pa.null(), marks
    if matches(cells, _WHOLE).all():
        return pa.int64(), marks
    return pa.float64(), {mark for mark in marks if matches(cells, _FRACTION[mark]).all()}


def _common_type(kinds: set[pa.DataType]) -> pa.DataType:
    """Return the type that holds all of `kinds`, which is text if no other does."""
    schemas = [pa.schema({"": kind}) for kind in kinds]
    try:
        kind = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()
    return pa.string() if pa.types.is_null(kind) else kind


def as_text(column: pa.Array) -> pa.Array:
    try:
        return column.cast(pa.string())
    except pa.ArrowException:  # Arrow has no cast to text for nested types
        return pa.array([None if cell is None else str(cell) for cell in column.to_pylist()], pa.string())
