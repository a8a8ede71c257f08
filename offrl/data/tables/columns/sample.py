"""The first rows of a table, and what they show each column to be. Later rows may prove that wrong."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.tables.contents import cells
from offrl.data.tables.contents.batches import Rows, as_bools, is_list, is_text
from offrl.data.tables.contents.times import is_time
from offrl.errors import OffrlError

SAMPLE_ROWS = 5000
_MOST_BATCHES = 16  # in a sample, however few rows they have
CELLS_INSPECTED = 1000  # roughly, of a column of text or lists
CODE = r"^\s*0\d+\s*$"  # digits that are no amount, as in 01067
_LIST_START = r"^\s*(\[|array\(|tensor\(|\(.*,\s)"

Kind: TypeAlias = Literal["empty", "list", "number", "truth", "time", "text"]


def spread_of(values: pa.Array) -> pa.Array:
    """Take enough of `values` to judge them by, evenly spaced."""
    stride = max(len(values) // CELLS_INSPECTED, 1)
    return values.take(np.arange(0, len(values), stride))


def _kind_of(values: pa.Array) -> Kind:
    """Tell what a column holds. "truth" is true and false in words."""
    if not len(values):
        return "empty"
    if is_list(values) or (is_text(values) and cells.matches(values, _LIST_START).all()):
        return "list"
    if is_time(values):
        return "time"
    if not is_text(values):
        return "text" if pa.types.is_binary(values.type) else "number"
    if as_bools(pc.is_in(cells.tidy(values), pa.array([*cells.TRUTHS, "0", "1"]))).all():
        return "number" if cells.looks_numeric(values).all() else "truth"
    is_code = cells.matches(values, CODE).any() and not cells.matches(values, "[.,]").any()
    return "number" if cells.looks_numeric(values).mean() >= 0.5 and not is_code else "text"


class Sample:
    """The first batches of a table, as `head`. The others wait unread in `rest`.

    `values`, `kind` and `width` take a column's name, and work out their answer once. `surveyed` has values from
    all of the table, if its first rows have proved misleading.
    """

    def __init__(
        self, batches: Iterator[Rows], reading: Reading, surveyed: Mapping[str, pa.Array] | None = None
    ) -> None:
        self.is_surveyed = surveyed is not None
        self._surveyed = surveyed or {}
        self._reading = reading
        self.head: list[Rows] = []
        for rows in islice(batches, _MOST_BATCHES):
            self.head.append(rows)
            if sum(len(rows.numbers) for rows in self.head) >= SAMPLE_ROWS:
                break
        if not self.head:
            raise OffrlError(f"{reading.name} has no rows.")
        self.rest = batches
        self.format = self.head[-1].format
        self._decimal_is_doubtful = self.head[-1].decimal_is_doubtful

        self.values = cache(self._values)
        self.kind = cache(self._kind)
        self.width = cache(self._width)

        names = list(dict.fromkeys(name for rows in self.head for name in rows.columns))
        names = list(dict.fromkeys([*names, *self._surveyed]))
        # An object that is null throughout a batch shows there as one empty column.
        parents = {name[:index] for name in names for index, letter in enumerate(name) if letter == "."}
        self.names = [name for name in names if name not in parents or len(self.values(name))]

    def batches(self) -> Iterator[Rows]:
        """Iterate over all of the table."""
        return chain(self.head, self.rest)

    def stray_row_hint(self, row: int, rows: Rows) -> str | None:
        """Say what a refused row of the batch `rows` may be, if it is the table's first or last. It may read on."""
        if row == self.head[0].numbers[0]:
            return "It is the first row: if it holds units or descriptions, delete it."
        if row != rows.numbers[-1] or any(rows is earlier for earlier in self.head[:-1]):
            return None
        with suppress(OffrlError):  # a later row that cannot be read is a later row too
            if next(self.rest, None) is None:
                return "It is the last row: if it holds totals or a footnote, delete it."
        return None

    def _filled_parts(self, name: str) -> Iterator[pa.Array]:
        """Yield the cells that are not null, from each batch that has any."""
        for rows in self.head:
            part = rows.column(name).drop_null()
            if len(part):
                yield part

    def _values(self, name: str) -> pa.Array:
        """Return some of a column's cells that are not empty. What begins as labels stays so, whatever follows."""
        first = self._first_values(name)
        return self._surveyed[name] if name in self._surveyed and _kind_of(first) != "text" else first

    def _first_values(self, name: str) -> pa.Array:
        """Return some of a column's first cells that are not empty. Those of text all differ."""
        parts = list(self._filled_parts(name)) or [pa.nulls(0)]
        values = pa.concat_arrays([part for part in parts if part.type == parts[0].type])
        if not is_text(values):
            return values.slice(0, SAMPLE_ROWS)

        values = spread_of(values[: 2 * SAMPLE_ROWS].unique())
        return values.filter(cells.tidy(values).is_valid())

    def _kind(self, name: str) -> Kind:
        return _kind_of(self.values(name))

    def _width(self, name: str) -> int | None:
        """Return how many numbers a column's lists usually have, or None if it holds no lists."""
        if self.kind(name) != "list":
            return None
        lists = next(self._filled_parts(name)) if len(self._first_values(name)) else self.values(name)
        _, item_rows = cells.list_items(lists[:CELLS_INSPECTED])
        _, lengths = np.unique(item_rows, return_counts=True)
        widths, counts = np.unique(lengths, return_counts=True)
        width = int(widths[counts.argmax()]) if len(widths) else 1
        limits.within(width, limits.MOST_VALUES, self._reading.name, f'numbers in "{name}"')
        return width

    def number_readers(self, names: Sequence[str]) -> dict[str, cells.Numbers]:
        """Make a reader for each of these columns of numbers."""
        asked = self._reading.options.decimal
        marks = dict.fromkeys(names, asked) if asked else self._decimal_marks(names)
        readers = {}
        for name, mark in marks.items():
            point_is_ambiguous = mark is None and self._decimal_is_doubtful
            readers[name] = cells.Numbers(self.width(name), mark, point_is_ambiguous)
        if "," in marks.values():
            self._reading.notes.add("Numbers were read with a decimal comma.")
        return readers

    def _decimal_marks(self, names: Sequence[str]) -> dict[str, str | None]:
        """Find each column's decimal mark. One whose own cells do not show it follows the others."""
        written = [name for name in names if is_text(self.values(name)) and self.kind(name) != "list"]
        shown = {name: cells.decimal_marks(self.values(name)) for name in written}
        anywhere = {mark for proved, _ in shown.values() for mark in proved}

        marks: dict[str, str | None] = {}
        for name in names:
            proved, doubtful = shown.get(name, (set(), None))
            possible = proved or anywhere
            if len(possible) == 1:
                (marks[name],) = possible
            elif doubtful and ("," in doubtful or self._decimal_is_doubtful):
                raise OffrlError(
                    f'{self._reading.name}: "{doubtful}" in column "{name}" may be a fraction or thousands. '
                    "Pass --decimal . or --decimal , to name the decimal mark."
                )
            else:
                marks[name] = None
        return marks
