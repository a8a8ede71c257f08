"""Finds rows of a CSV file that a stray quote has made part of a cell.

Two stray quotes make valid CSV, and Arrow closes a lone one at the file's end. So only what the cell holds can tell.
"""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.tables.contents.batches import is_text
from offrl.data.tables.contents.cells import matches

_LIST_OR_OBJECT = r"(?s)^\s*(\w*\(|[\[{]).*[\])}]\s*$"  # NumPy and JSON print these over several lines
_NUMERIC = re.compile(r"\s*[-+]?[.,]?\d")


def line_breaks(batch: pa.RecordBatch) -> dict[int, np.ndarray]:
    """Mark the cells of text that run over several lines, by the place of each column that has any."""
    found = {}
    for place, column in enumerate(batch.columns):
        content = bytes(column.buffers()[2] or b"") if is_text(column) else b""
        if b"\n" in content or b"\r" in content:  # far quicker than looking at each cell
            found[place] = matches(column, r"[\r\n]") & ~matches(column, _LIST_OR_OBJECT)
    return found


def first_with_rows_inside(batch: pa.RecordBatch, breaks: dict[int, np.ndarray], delimiter: str) -> int | None:
    """Return the index of the first row that has other rows inside one of the cells in `breaks`."""
    suspects = []
    for place, has_break in breaks.items():
        delimiters = pc.count_substring(batch[place], delimiter).fill_null(0).to_numpy()
        suspects += [(index, place) for index in np.flatnonzero(has_break & (delimiters >= batch.num_columns - 1))]
    for index, place in sorted(suspects):
        cells = [column[index].as_py() for column in batch.columns]
        if _holds_rows(["" if cell is None else str(cell) for cell in cells], place, delimiter):
            return int(index)
    return None


def _holds_rows(cells: Sequence[str], place: int, delimiter: str) -> bool:
    """Say whether a row would be several like rows, if the cell at `place` had no quotes."""
    special = f"[\r\n{re.escape(delimiter)}]"
    unquoted = [cell if index == place else re.sub(special, "", cell) for index, cell in enumerate(cells)]
    first, *later = (line.split(delimiter) for line in re.split(r"[\r\n]+", delimiter.join(unquoted)))
    return len(first) >= len(cells) and any(len(line) >= len(cells) and _are_alike(first, line) for line in later)


def _are_alike(one: Sequence[str], other: Sequence[str]) -> bool:
    """Say whether two lines have their numbers in mostly the same places, unlike two lines of prose with commas."""
    pairs = [(_NUMERIC.match(a), _NUMERIC.match(b)) for a, b in zip(one, other, strict=False) if a and b]
    in_either = sum(any(pair) for pair in pairs)
    in_both = sum(all(pair) for pair in pairs)
    return 2 * in_both > in_either if in_either else len(one) == len(other)
