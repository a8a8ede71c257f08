"""Excel workbooks. A formula is never evaluated: its cell has the value that was saved with it."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.ingest.incoming import Reading, ReadOptions
from offrl.data.schema import limits
from offrl.data.tables.contents.batches import Rows, rows_of
from offrl.data.tables.readers.headers import ROWS_SEARCHED, best_header
from offrl.errors import OffrlError, unknown

MOST_SHARED_BYTES = 1 << 28  # of any part but the sheets, which alone are streamed
_CELL_BYTES = 32  # roughly, as a Python object


def read(path: Path, reading: Reading, expected: Sequence[str]) -> Iterator[Rows]:
    """Yield the rows of the sheet that holds the log."""
    import openpyxl

    _check_sizes(path)
    with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        title, header_row = _find_log(sheets, path, reading.options, expected)
        if len(sheets) > 1:
            reading.notes.add(f'Read the sheet "{title}".')
        if header_row > 1:
            reading.notes.add(f"The header is on row {header_row}; what is above it was skipped.")
        yield from _rows_below(header_row, sheets[title], path)


def _check_sizes(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        for part in archive.infolist():
            if not part.filename.startswith("xl/worksheets/"):
                limits.within(part.file_size, MOST_SHARED_BYTES, path, f"bytes in {part.filename}")


def _find_log(sheets: dict[str, Any], path: Path, options: ReadOptions, expected: Sequence[str]) -> tuple[str, int]:
    """Return the title of the log's sheet, and the row of its header, counted from 1."""
    if options.sheet is not None:
        if options.sheet not in sheets:
            raise unknown("sheet", options.sheet, sheets)
        sheets = {options.sheet: sheets[options.sheet]}

    headers = {}
    for title, sheet in sheets.items():
        sheet.reset_dimensions()  # what a sheet declares is often wrong
        headers[title] = best_header(list(islice(sheet.values, ROWS_SEARCHED)), options, expected)

    most = max(header.score.known_names for header in headers.values())
    titles = [title for title, (score, _) in headers.items() if score.known_names == most and score.text_cells]
    if len(titles) != 1:
        raise OffrlError(f"{path} has {len(titles)} sheets that could be the log: {titles}. Name one with --sheet.")
    return titles[0], headers[titles[0]].row + 1


def _rows_below(header_row: int, sheet: Any, path: Path) -> Iterator[Rows]:
    rows = islice(sheet.values, header_row - 1, None)
    names = next(rows)
    start = header_row + 1
    while batch := list(islice(rows, limits.block_rows(_CELL_BYTES * len(names)))):
        # A row ends at its last cell that is not empty, so it may be shorter or longer than the header.
        columns = [list(column) for column in zip_longest(*batch)]
        columns += [[None] * len(batch)] * (len(names) - len(columns))
        yield rows_of(zip_longest(names, columns), np.arange(start, start + len(batch)), path)
        start += len(batch)
