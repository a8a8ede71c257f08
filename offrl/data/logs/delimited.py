"""CSV and its relatives. Every cell is read as text, so that `cells` alone decides what it means."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offrl.data import limits
from offrl.data.incoming import Reading
from offrl.data.logs import text
from offrl.data.logs.batches import Rows, as_bools, rows_of
from offrl.data.logs.headers import ROWS_SEARCHED, best_header
from offrl.errors import OffrlError

DELIMITERS = ",;\t|"


def layout(path: Path, reading: Reading, expected: Sequence[str] = ()) -> tuple[str, str, int, list[str], int]:
    """The encoding, the delimiter, the header's last line, its names, and the length of the longest line seen."""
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
    return encoding, delimiter, skipped, names, max(map(len, head))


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
    encoding, delimiter, skipped, names, longest = layout(path, reading, expected)
    reading.decimal_is_doubtful |= delimiter == ";"
    if skipped > 1:
        reading.note(f"The header is on row {skipped}; what is above it was skipped.")
    blank: list[int] = []
    ragged: list[Any] = []

    def on_ragged(row: Any) -> str:
        is_blank = not row.text.strip(f" \t\x1a{delimiter}")
        blank.append(row.number) if is_blank else ragged.append(row)
        return "skip" if is_blank else "error"

    places = [str(index) for index in range(len(names))]
    block = min(max(limits.BLOCK_BYTES // 2, 8 * longest), 2 * limits.MOST_LINE_BYTES)
    try:
        with text.open_bytes(path) as file:
            batches = pyarrow.csv.open_csv(
                file,
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=block, skip_rows=skipped, column_names=places, encoding=encoding
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                    invalid_row_handler=on_ragged,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(places, pa.string()), strings_can_be_null=True, null_values=[""]
                ),
            )
            served = skipped
            for batch in batches:
                numbers, served = np.arange(served + 1, served + 1 + len(batch)), served + len(batch)
                numbers += np.searchsorted(np.array(blank) - np.arange(len(blank)), numbers, side="right")
                repeats = np.ones(len(batch), bool)
                for name, column in islice(zip(names, batch.columns, strict=True), 1, 3):
                    repeats &= as_bools(pc.equal(column, name))
                if len(names) > 1 and repeats.any():
                    reading.remark("the header again", numbers[repeats], dropped=True)
                    batch, numbers = batch.filter(~repeats), numbers[~repeats]
                yield rows_of(zip(names, batch.columns, strict=True), numbers, path)
    except pa.ArrowInvalid as error:
        if ragged:
            found = f"{ragged[0].actual_columns} cells, and the header has {len(names)}"
            raise OffrlError(
                f'{path} row {ragged[0].number} has {found}: "{ragged[0].text[:40]}". '
                f"Remove the row, or check its quotes and separators ({delimiter!r})."
            ) from None
        if "straddl" in str(error):
            raise OffrlError(
                f"{path} has a row of over {block:,} bytes. Look for a quote that is not closed."
            ) from None
        if "UTF8" in str(error):
            raise UnicodeError from error
        if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
            raise
