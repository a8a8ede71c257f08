"""CSV and its relatives. Cells are read as text, so that `cells` alone decides what they mean."""

import csv
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offrl.data.ingest.incoming import Reading, ReadOptions
from offrl.data.schema import limits
from offrl.data.schema.encoding import name_key
from offrl.data.tables.batches import Rows, as_bools, is_text, rows_of
from offrl.data.tables.cells import matches
from offrl.data.tables.readers import text
from offrl.data.tables.readers.headers import ROWS_SEARCHED, best_header
from offrl.data.tables.roles import OWNERS, USUAL, listed
from offrl.errors import OffrlError

DELIMITERS = ",;\t|"
_FLOAT = r"^-?\d+(\.\d*)?([eE][-+]?\d+)?$"
_FRACTION = r"^-?0\.\d|\.(\d\d?|\d{4,})$"  # unlike 1.234, which may be thousands


class Layout(NamedTuple):
    encoding: str
    delimiter: str
    header_row: int
    names: list[str]
    block_bytes: int  # to read at once


def layout(path: Path, reading: Reading, expected: Sequence[str] = ()) -> Layout:
    encoding = text.encoding_of(path, reading.options.encoding)
    with closing(text.lines(path, encoding)) as lines:
        head, size = list[str](), 0
        while len(head) < ROWS_SEARCHED and size < limits.BLOCK_BYTES and (line := next(lines, "")):
            head, size = [*head, line], size + len(line)
    if not "".join(head).strip():
        raise OffrlError(f"{path} is empty.")
    if re.match(r"\s*<(!doctype|html|\?xml)|version https://git-lfs", "".join(head[:3]), re.IGNORECASE):
        raise OffrlError(f"{path} is a web page or a placeholder, not a table. Download the data itself.")
    readings = []
    for delimiter in DELIMITERS:
        rows, ends = _parsed(head, delimiter)
        score, index = best_header(rows, reading.options, expected)
        if rows:
            below = [row for row in rows[index + 1 :] if row]
            is_trailing = bool(below) and all(row[len(rows[index]) :] == [""] for row in below)
            readings.append((score, delimiter, ends[index], [*rows[index], ""] if is_trailing else rows[index]))
    if not readings:
        raise OffrlError(f"{path} does not begin with a row of column names. Add one.")
    _, delimiter, skipped, names = max(readings, key=lambda found: found[0])
    limits.within(len(names), limits.MOST_COLUMNS, path, "columns")
    block_bytes = min(max(limits.BLOCK_BYTES // 4, 8 * max(map(len, head))), 2 * limits.MOST_LINE_BYTES)
    return Layout(encoding, delimiter, skipped, names, block_bytes)


def _parsed(head: list[str], delimiter: str) -> tuple[list[list[str]], list[int]]:
    rows, ends, reader = [], [], csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in islice(reader, ROWS_SEARCHED):
            rows.append(row[: limits.MOST_COLUMNS + 1])
            ends.append(reader.line_num)
    except csv.Error:  # a long cell, which no header has
        pass
    return rows, ends


def read(path: Path, reading: Reading, expected: Sequence[str]) -> Iterator[Rows]:
    form = layout(path, reading, expected)
    reading.decimal_is_doubtful |= form.delimiter == ";"
    if form.header_row > 1:
        reading.note(f"The header is on row {form.header_row}; what is above it was skipped.")
    served = 0
    for batch, numbers in _quickly(path, form, reading):
        fresh = numbers > served
        served = int(numbers.max(initial=served))
        repeats = fresh & (len(form.names) > 1)
        for name, column in islice(zip(form.names, batch.columns, strict=True), 1, 3):
            repeats &= is_text(column) and as_bools(pc.equal(column, name))
        reading.remark("the header again", numbers[repeats], dropped=True)
        if not (kept := fresh & ~repeats).all():
            batch, numbers = batch.filter(kept), numbers[kept]
        yield rows_of(zip(form.names, batch.columns, strict=True), numbers, path)


def _quickly(path: Path, form: Layout, reading: Reading) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Batches that may begin again from the top.

    Arrow is twice as fast if it may read floats as such. So after a first batch as text, columns of plain fractions
    are read that way, and at the first cell that Arrow cannot take, everything is read as text after all.
    """
    with closing(_batches(path, form, ())) as careful:
        if (first := next(careful, None)) is None:
            return
        yield first
        if path.stat().st_size > form.block_bytes and (floats := _plain_floats(first[0], form, reading.options)):
            with suppress(OffrlError, UnicodeError, pa.ArrowInvalid):
                yield from _batches(path, form, floats)
                return
        yield from careful


def _plain_floats(batch: pa.RecordBatch, form: Layout, options: ReadOptions) -> list[int]:
    """The places of columns whose first cells prove a decimal point, and which cannot be labels."""
    if options.categorical or options.decimal == ",":
        return []
    ids = {name_key(name) for name in [*USUAL["episode"], *OWNERS, *(listed(options.episode) or ())]}
    heads = {
        place: batch[place][:100].drop_null() for place, name in enumerate(form.names) if name_key(name) not in ids
    }
    return [place for place, head in heads.items() if matches(head, _FLOAT).all() and matches(head, _FRACTION).any()]


def _batches(path: Path, form: Layout, floats: Sequence[int]) -> Generator[tuple[pa.RecordBatch, np.ndarray]]:
    """With their rows' numbers."""
    blank: list[int] = []
    ragged: list[Any] = []

    def on_ragged(row: Any) -> str:
        if row.text.strip(f" \t\x1a{form.delimiter}"):
            ragged.append(row)
            return "error"
        blank.append(row.number)
        return "skip"

    types = {str(place): pa.float64() if place in floats else pa.string() for place in range(len(form.names))}
    how = {"block_size": form.block_bytes, "skip_rows": form.header_row, "encoding": form.encoding}
    # Without newlines_in_values, Arrow raises if it cuts a batch at a line break within a cell.
    lines = {"newlines_in_values": not floats, "ignore_empty_lines": False, "invalid_row_handler": on_ragged}
    try:
        with text.open_bytes(path) as file:
            served = form.header_row
            for batch in pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(use_threads=False, column_names=list(types), **how),
                pyarrow.csv.ParseOptions(delimiter=form.delimiter, **lines),
                pyarrow.csv.ConvertOptions(column_types=types, strings_can_be_null=True, null_values=[""]),
            ):
                numbers, served = np.arange(served + 1, served + 1 + len(batch)), served + len(batch)
                yield batch, numbers + np.searchsorted(np.array(blank) - np.arange(len(blank)), numbers, side="right")
    except pa.ArrowInvalid as error:
        if ragged:
            found = f"{ragged[0].actual_columns} cells, and the header has {len(form.names)}"
            raise OffrlError(
                f'{path} row {ragged[0].number} has {found}: "{ragged[0].text[:40]}". '
                f"Remove the row, or check its quotes and separators ({form.delimiter!r})."
            ) from None
        if "straddl" in str(error):
            raise OffrlError(
                f"{path} has a row of over {form.block_bytes:,} bytes. Look for a quote that is not closed."
            ) from None
        if "UTF8" in str(error):
            raise UnicodeError from error
        if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
            raise
