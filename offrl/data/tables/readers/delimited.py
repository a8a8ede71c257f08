"""CSV and its relatives. Cells are read as text, so that `cells` alone decides what they mean."""

import csv
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offrl.data.ingest.incoming import Reading, ReadOptions
from offrl.data.schema import limits
from offrl.data.schema.encoding import name_key
from offrl.data.tables.columns.names import OWNERS, USUAL, is_glob, listed
from offrl.data.tables.contents.batches import Rows, as_bools, is_text, rows_of
from offrl.data.tables.contents.cells import matches
from offrl.data.tables.contents.values import composed
from offrl.data.tables.readers import quotes, text
from offrl.data.tables.readers.headers import ROWS_SEARCHED, Score, best_header
from offrl.errors import OffrlError

DELIMITERS = ",;\t|"
_NOT_A_TABLE = r"\s*<(!doctype|html|\?xml)|version https://git-lfs"
_FLOAT = r"^-?\d+(\.\d*)?([eE][-+]?\d+)?$"
_FRACTION = r"^-?0\.\d|\.(\d\d?|\d{4,})$"  # unlike 1.234, which may be thousands
_CELLS_CHECKED = 100  # of a column, before it is read as floats
_LINES_A_BLOCK = 8  # at least, of the length of the longest in the file's head


class Layout(NamedTuple):
    """What a file's first lines say about how to read it."""

    encoding: str
    delimiter: str
    header_row: int  # counted from 1
    names: list[str]
    block_bytes: int  # to read at once


class _Split(NamedTuple):
    """The header that a file has if it is split at one delimiter."""

    score: Score
    delimiter: str
    header_row: int
    names: list[str]


def read(path: Path, reading: Reading, expected: Sequence[str]) -> Iterator[Rows]:
    """Yield the rows below the header."""
    layout = _find_layout(path, reading, expected)
    if layout.header_row > 1:
        reading.notes.add(f"The header is on row {layout.header_row}; what is above it was skipped.")

    # Numbers may be read as such only where it is known which columns hold labels, and no cell is passed on.
    names_labels = reading.options.categorical or reading.options.group
    is_quick = not expected and not names_labels and reading.options.decimal != ","
    last_number = 0
    for batch, numbers in _restarting_batches(path, layout, reading.options, is_quick):
        is_new = numbers > last_number
        last_number = int(numbers.max(initial=last_number))

        is_header = is_new & _repeats_header(batch, layout.names)
        reading.notes.remark("the header again", numbers[is_header], dropped=True)

        kept = is_new & ~is_header
        if not kept.all():
            batch = batch.filter(kept)
            numbers = numbers[kept]
        _check_quotes(batch, numbers, layout, path, reading)
        rows = rows_of(zip(layout.names, batch.columns, strict=True), numbers, path)
        yield rows._replace(decimal_is_doubtful=layout.delimiter == ";")


def _check_quotes(batch: pa.RecordBatch, numbers: np.ndarray, layout: Layout, path: Path, reading: Reading) -> None:
    """Refuse a cell that has swallowed rows, and note each column that has other text of several lines."""
    breaks = quotes.line_breaks(batch)
    index = quotes.first_with_rows_inside(batch, breaks, layout.delimiter)
    if index is not None:
        raise _stray_quote_error(path, numbers[index])
    for place, has_break in breaks.items():
        start = f'"{layout.names[place]}" has cells of several lines'
        if has_break.any() and not any(message.startswith(start) for message in reading.notes.messages):
            row = numbers[has_break.argmax()]
            reading.notes.add(f"{start}, first in {path.name} row {row}. If it should not, look for a stray quote.")


def _stray_quote_error(path: Path, row: int) -> OffrlError:
    return OffrlError(
        f"{path} row {row} has a quote that is not closed on its line, so the rows after it would be one cell. "
        "Remove the quote. If the cell does hold such lines, save the table as Parquet or JSON Lines."
    )


def _repeats_header(batch: pa.RecordBatch, names: list[str]) -> np.ndarray:
    """Mark the rows whose second and third cells are their columns' names, as where two files were joined."""
    repeats = np.full(len(batch), len(names) > 1)
    for name, column in islice(zip(names, batch.columns, strict=True), 1, 3):
        if not is_text(column):
            return np.zeros(len(batch), bool)
        repeats &= as_bools(pc.equal(column, name))
    return repeats


def _find_layout(path: Path, reading: Reading, expected: Sequence[str]) -> Layout:
    encoding = text.encoding_of(path, reading)
    head = _first_lines(path, encoding)
    if not "".join(head).strip():
        raise OffrlError(f"{path} is empty.")
    if re.match(_NOT_A_TABLE, "".join(head[:3]), re.IGNORECASE):
        raise OffrlError(f"{path} is a web page or a placeholder, not a table. Download the data itself.")

    # Column names decide, as `csv.Sniffer` gives up at a title and DuckDB splits lists at their commas.
    splits = [split for delimiter in DELIMITERS if (split := _split_at(delimiter, head, reading.options, expected))]
    if not splits:
        raise OffrlError(f"{path} does not begin with a row of column names. Add one.")
    best = max(splits, key=lambda split: split.score)
    limits.within(len(best.names), limits.MOST_COLUMNS, path, "columns")
    for name in best.names:
        lines = re.split(r"\r\n?|\n", name.removesuffix("\n").removesuffix("\r"))
        if len(lines) > 1 and name.count(best.delimiter) >= len(best.names) - 1:
            raise _stray_quote_error(path, best.header_row - len(lines) + 1)

    block_bytes = max(limits.BLOCK_BYTES // 4, _LINES_A_BLOCK * max(map(len, head)))
    return Layout(encoding, best.delimiter, best.header_row, best.names, min(block_bytes, 2 * limits.MOST_LINE_BYTES))


def _first_lines(path: Path, encoding: str) -> list[str]:
    head = []
    size = 0
    with closing(text.lines(path, encoding)) as lines:
        for line in islice(lines, ROWS_SEARCHED):
            head.append(line)
            size += len(line)
            if size >= limits.BLOCK_BYTES:
                break
    return head


def _split_at(delimiter: str, head: list[str], options: ReadOptions, expected: Sequence[str]) -> _Split | None:
    """Find the header among a file's first lines, given the delimiter. Return None if no line can be parsed."""
    rows = []
    last_lines = []  # a quoted cell may hold line breaks
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    with suppress(csv.Error):  # a long cell, which no header has
        for row in reader:
            rows.append(row[: limits.MOST_COLUMNS + 1])
            last_lines.append(reader.line_num)
    if not rows:
        return None

    header = best_header(rows, options, expected)
    names = rows[header.row]
    below = [row for row in rows[header.row + 1 :] if row]
    if below and all(row[len(names) :] == [""] for row in below):  # they end in a delimiter, and the header does not
        names = [*names, ""]
    return _Split(header.score, delimiter, last_lines[header.row], names)


def _restarting_batches(
    path: Path, layout: Layout, options: ReadOptions, is_quick: bool
) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """Yield batches with their rows' numbers, which may begin again from the top.

    Arrow is twice as fast if it may read floats as such. So after a first batch as text, columns of plain fractions
    are read that way, and at the first cell that Arrow cannot take, everything is read as text after all.
    """
    with closing(_batches(path, layout, floats=())) as as_text:
        first = next(as_text, None)
        if first is None:
            return
        yield first

        first_batch, _ = first
        is_long = path.stat().st_size > layout.block_bytes
        if is_quick and is_long and (floats := _plain_floats(first_batch, layout, options)):
            with suppress(OffrlError, UnicodeError, pa.ArrowInvalid):
                yield from _batches(path, layout, floats)
                return
        yield from as_text


def _plain_floats(batch: pa.RecordBatch, layout: Layout, options: ReadOptions) -> list[int]:
    """Return the places of columns whose first cells prove a decimal point, and which cannot be labels."""
    if any(map(is_glob, listed(options.episode) or ())):
        return []
    ids = {name_key(name) for name in [*USUAL["episode"], *OWNERS, *(listed(options.episode) or ())]}
    places = []
    for place, name in enumerate(layout.names):
        head = batch[place][:_CELLS_CHECKED].drop_null()
        if name_key(composed(name)) not in ids and matches(head, _FLOAT).all() and matches(head, _FRACTION).any():
            places.append(place)
    return places


def _batches(path: Path, layout: Layout, floats: Sequence[int]) -> Generator[tuple[pa.RecordBatch, np.ndarray]]:
    """Yield batches with their rows' numbers. Columns are text, but for those at the places in `floats`."""
    blank: list[int] = []  # the numbers of rows that were skipped
    ragged: list[pyarrow.csv.InvalidRow] = []

    def on_wrong_length(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(f" \t\x1a{layout.delimiter}"):
            ragged.append(row)
            return "error"
        blank.append(row.number)
        return "skip"

    types = {str(place): pa.float64() if place in floats else pa.string() for place in range(len(layout.names))}
    read_options = pyarrow.csv.ReadOptions(
        use_threads=False,
        column_names=list(types),
        block_size=layout.block_bytes,
        skip_rows=layout.header_row,
        encoding=layout.encoding,
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=layout.delimiter,
        newlines_in_values=not floats,  # without it, Arrow raises if it cuts a batch at a line break within a cell
        ignore_empty_lines=False,
        invalid_row_handler=on_wrong_length,
    )
    convert_options = pyarrow.csv.ConvertOptions(column_types=types, strings_can_be_null=True, null_values=[""])

    try:
        with text.open_bytes(path) as file:
            start = layout.header_row + 1
            for batch in pyarrow.csv.open_csv(file, read_options, parse_options, convert_options):
                numbers = np.arange(start, start + len(batch))
                start += len(batch)
                skipped_before = np.searchsorted(np.array(blank) - np.arange(len(blank)), numbers, side="right")
                yield batch, numbers + skipped_before
    except pa.ArrowInvalid as error:
        if ragged:
            raise _ragged_error(ragged[0], path, layout) from None
        if "straddl" in str(error):
            raise OffrlError(
                f"{path} has a row of over {layout.block_bytes:,} bytes. Look for a quote that is not closed."
            ) from None
        if "UTF8" in str(error):
            raise UnicodeError from error
        has_no_rows = "Empty CSV" in str(error) or "Could not skip" in str(error)
        if not has_no_rows:
            raise


def _ragged_error(row: pyarrow.csv.InvalidRow, path: Path, layout: Layout) -> OffrlError:
    return OffrlError(
        f"{path} row {row.number} has {row.actual_columns} cells, and the header has {len(layout.names)}: "
        f'"{row.text[:40]}". Remove the row, or check its quotes and separators ({layout.delimiter!r}).'
    )
