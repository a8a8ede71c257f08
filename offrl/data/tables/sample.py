"""The first rows of a table, and what they show each column to be. Later rows are held to that."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.tables import cells
from offrl.data.tables.batches import Rows, as_bools, is_list, is_text
from offrl.data.tables.times import is_time
from offrl.errors import OffrlError

SAMPLE_ROWS = 5000


class Sample:
    def __init__(self, batches: Iterator[Rows], reading: Reading) -> None:
        self._reading, self.rest = reading, batches
        self.head: list[Rows] = []
        for rows in batches:
            self.head.append(rows)
            if sum(len(rows.numbers) for rows in self.head) >= SAMPLE_ROWS or len(self.head) == 16:
                break
        if not self.head:
            raise OffrlError(f"{reading.name} has no rows.")
        names = list(dict.fromkeys(name for rows in self.head for name in rows.columns))
        # An object that is null throughout a batch shows there as one empty column.
        parents = {name[:index] for name in names for index, letter in enumerate(name) if letter == "."}
        self.values, self.kind, self.width = cache(self._values), cache(self._kind), cache(self._width)
        self.names = [name for name in names if name not in parents or len(self.values(name))]

    def batches(self) -> Iterator[Rows]:
        """All of the table."""
        return chain(self.head, self.rest)

    def _values(self, name: str) -> pa.Array:
        """Different cells that are not empty."""
        parts = [part for rows in self.head if len(part := rows.column(name).drop_null())] or [pa.nulls(0)]
        values = pa.concat_arrays([part for part in parts if part.type == parts[0].type])
        if is_text(values):
            values = values[: 2 * SAMPLE_ROWS].unique()
            values = values.take(np.arange(0, len(values), max(len(values) // 1000, 1)))
            return values.filter(cells.tidy(values).is_valid())
        return values.slice(0, SAMPLE_ROWS)

    def _kind(self, name: str) -> str:
        """One of: empty, list, number, truth, time, text."""
        values = self.values(name)
        if not len(values):
            return "empty"
        if is_list(values) or (is_text(values) and cells.matches(values, r"^\s*(\[|array\(|tensor\(|\(.*,\s)").all()):
            return "list"
        if is_time(values):
            return "time"
        if not is_text(values):
            return "text" if pa.types.is_binary(values.type) else "number"
        if as_bools(pc.is_in(cells.tidy(values), pa.array([*cells.TRUTHS, "0", "1"]))).all():
            return "number" if cells.looks_numeric(values).all() else "truth"
        is_code = cells.matches(values, r"^\s*0\d+\s*$").any() and not cells.matches(values, "[.,]").any()
        return "number" if cells.looks_numeric(values).mean() >= 0.5 and not is_code else "text"

    def _width(self, name: str) -> int | None:
        """How many numbers a list usually has."""
        if self.kind(name) != "list":
            return None
        first = next(part for rows in self.head if len(part := rows.column(name).drop_null()))[:1000]
        lengths, times = np.unique(np.unique(cells.list_items(first)[1], return_counts=True)[1], return_counts=True)
        width = int(lengths[times.argmax()]) if len(lengths) else 1
        limits.within(width, limits.MOST_VALUES, self._reading.name, f'numbers in "{name}"')
        return width

    def number_readers(self, names: Sequence[str]) -> dict[str, cells.Numbers]:
        """For columns of numbers. One whose own cells do not show the decimal mark follows the others."""
        asked = self._reading.options.decimal
        written = [name for name in names if not asked and is_text(self.values(name)) and self.kind(name) != "list"]
        shown = {name: cells.decimal_marks(self.values(name)) for name in written}
        anywhere = {mark for marks, _ in shown.values() for mark in marks}
        readers = {}
        for name in names:
            marks, doubtful = shown.get(name, (set(), None))
            marks = marks or anywhere
            if len(marks) != 1 and doubtful and ("," in doubtful or self._reading.decimal_is_doubtful):
                raise OffrlError(
                    f'{self._reading.name}: "{doubtful}" in column "{name}" may be a fraction or thousands. '
                    "Pass --decimal . or --decimal , to name the decimal mark."
                )
            mark = asked or (min(marks) if len(marks) == 1 else None)
            readers[name] = cells.Numbers(self.width(name), mark, mark is None and self._reading.decimal_is_doubtful)
        if any(reader.decimal == "," for reader in readers.values()):
            self._reading.note("Numbers were read with a decimal comma.")
        return readers
