"""Excel workbooks. A formula is never evaluated: its cell has the value that was saved with it."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.tables.batches import Rows, rows_of
from offrl.data.tables.readers.headers import ROWS_SEARCHED, best_header
from offrl.errors import OffrlError, unknown

MOST_SHARED_BYTES = 1 << 28  # of any part but the sheets, which alone are streamed


def read(path: Path, reading: Reading, expected: Sequence[str]) -> Iterator[Rows]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        for part in archive.infolist():
            if not part.filename.startswith("xl/worksheets/"):
                limits.within(part.file_size, MOST_SHARED_BYTES, path, f"bytes in {part.filename}")
    with path.open("rb") as file, closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        sheets = {sheet.title: sheet for sheet in book.worksheets}
        if (asked := reading.options.sheet) is not None and asked not in sheets:
            raise unknown("sheet", asked, sheets)
        found = {}
        for title in sheets if asked is None else [asked]:
            sheets[title].reset_dimensions()  # what a sheet declares is often wrong
            found[title] = best_header(list(islice(sheets[title].values, ROWS_SEARCHED)), reading.options, expected)
        most = max(score[0] for score, _ in found.values())
        if len(titles := [title for title, (score, _) in found.items() if score[0] == most and score[1]]) != 1:
            raise OffrlError(f"{path} has {len(titles)} sheets that could be the log: {titles}. Name one with --sheet.")
        if len(sheets) > 1:
            reading.note(f'Read the sheet "{titles[0]}".')
        done = found[titles[0]][1] + 1
        if done > 1:
            reading.note(f"The header is on row {done}; what is above it was skipped.")
        rows = islice(sheets[titles[0]].values, done - 1, None)
        names = next(rows)
        while batch := list(islice(rows, limits.block_rows(32 * len(names)))):
            columns = [list(column) for column in zip_longest(*batch)]
            named = zip_longest(names, columns + [[None] * len(batch)] * (len(names) - len(columns)))
            yield rows_of(named, np.arange(done + 1, done + 1 + len(batch)), path)
            done += len(batch)
