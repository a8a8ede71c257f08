"""Any table, as batches of rows: a file, a folder of parts or a DataFrame."""

import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import ParseError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.schema.encoding import name_key
from offrl.data.tables.batches import Rows, as_bools, is_text, rows_of
from offrl.data.tables.readers import delimited, json_lines, parquet, workbook
from offrl.data.tables.roles import FILE, listed, natural
from offrl.errors import OffrlError

FORMATS = {"csv": "csv", "tsv": "csv", "tab": "csv", "txt": "csv", "jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl"}
FORMATS |= {"parquet": "parquet", "pq": "parquet", "xlsx": "xlsx", "xlsm": "xlsx"}
_READERS: dict[str, Callable[[Path, Reading, Sequence[str]], Iterator[Rows]]] = {
    "csv": delimited.read,
    "jsonl": json_lines.read,
    "parquet": parquet.read,
    "xlsx": workbook.read,
}
_FAULTS = (EOFError, KeyError, OSError, ParseError, ValueError, pa.ArrowException, zipfile.BadZipFile, zlib.error)


def format_of(path: Path) -> str | None:
    return FORMATS.get(path.name.lower().removesuffix(".gz").removesuffix(".bz2").rpartition(".")[2])


def read_table(
    source: Any, reading: Reading, expected: Sequence[str] = (), keep_blank: bool = False
) -> Generator[Rows]:
    """Batches that have rows, with blank ones left out. `expected` names help to find the header."""
    for rows in _parts(source, reading, expected) if isinstance(source, Path) else _frame(source, reading):
        blank = np.full(len(rows.numbers), not keep_blank)
        for column in rows.columns.values():
            if blank.any():
                spaces = pc.utf8_is_space(column) if is_text(column) else False
                blank &= as_bools(pc.or_kleene(column.is_null(nan_is_null=True), spaces))
        reading.remark("blank", rows.numbers[blank], dropped=True)
        if not blank.all():
            yield rows.where(~blank) if blank.any() else rows


def _parts(source: Path, reading: Reading, expected: Sequence[str]) -> Iterator[Rows]:
    paths, before = _files(source) if source.is_dir() else [source], 0
    spellings: dict[str, str] = {}  # of the first file's columns
    for path in paths:
        if (kind := format_of(path)) is None:
            raise OffrlError(
                f"{path} is not a dataset or a table that offrl knows. A store's name ends in .h5, .hdf5 or .zarr, and "
                "a table's in .csv, .tsv, .jsonl, .json, .parquet or .xlsx."
            )
        reading.format, last = kind, 0
        if source.is_dir():
            reading.begin_part(path, before)
        constants = _named_by_path(path.relative_to(source), reading)
        with explained(path):
            for rows in _READERS[kind](path, reading, expected):
                columns = {key: pa.repeat(value, len(rows.numbers)) for key, value in constants.items()} | rows.columns
                if path == paths[0]:
                    spellings = {name_key(name): name for name in columns}
                else:
                    renamed = {spellings.get(name_key(name), name): part for name, part in columns.items()}
                    columns = renamed if len(renamed) == len(columns) else columns
                last = int(rows.numbers.max(initial=last))
                yield Rows(columns, rows.numbers + before)
        before += last


def _named_by_path(part: Path, reading: Reading) -> dict[str, str]:
    """Columns that a file's place in its folder gives: `key=value` folders, as Spark writes them, and `FILE`."""
    pairs = [folder.split("=", 1) for folder in part.parts[:-1] if "=" in folder]
    if FILE in (listed(reading.options.episode) or ()):
        pairs.append([FILE, str(part)])
    return {key: unquote(value) for key, value in pairs}


def _files(folder: Path) -> list[Path]:
    visible = (
        path for path in folder.rglob("*") if not any(part[0] in "._~" for part in path.relative_to(folder).parts)
    )
    paths = sorted(
        (path for path in visible if path.is_file() and format_of(path)), key=lambda path: natural(str(path))
    )
    if len(kinds := sorted({str(format_of(path)) for path in paths})) != 1:
        found = f"tables of several kinds ({', '.join(kinds)})" if kinds else "no dataset and no table"
        raise OffrlError(f"The folder {folder} holds {found}. Name a file, or a folder with the parts of one table.")
    return paths


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OffrlError:
        raise
    except UnicodeError:
        raise OffrlError(f"{path} is not in one encoding throughout. Pass --encoding, as in cp1252.") from None
    except _FAULTS as error:
        cause = str(getattr(error, "strerror", None) or error).partition("\n")[0].rstrip(".")
        raise OffrlError(f"Cannot read {path}: {cause}. Check that it is whole, and is what its name says.") from error


def _values(column: Any) -> Any:
    if column.dtype != object and not str(column.dtype).startswith(("period", "interval")):
        with suppress(pa.ArrowException):
            return pa.array(column, from_pandas=True)
    elif column.dtype != object:
        column = column.astype(str).where(column.notna())
    return [None if lacks else value for value, lacks in zip(column.tolist(), column.isna(), strict=True)]


def _frame(frame: Any, reading: Reading) -> Iterator[Rows]:
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise OffrlError(f"The source must be a path, a Dataset or a pandas DataFrame, not {type(frame).__name__}.")
    reading.format = "pandas"
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    first_row = frame.iloc[0] if len(frame) else [0]
    width = sum(max(value.size, 1) if isinstance(value, np.ndarray) else 1 for value in first_row)
    for start in range(0, len(frame), size := limits.block_rows(8 * width)):
        part = frame.iloc[start : start + size]
        columns = (part.reset_index(levels) if levels else part).items()
        named = [(_joined(name), _values(column)) for name, column in columns]
        yield rows_of(named, np.arange(start, start + len(part)), reading.name)


def _joined(name: Any) -> Any:
    """A column's name in a MultiIndex, with dots between its levels."""
    return ".".join(str(level) for level in name if level != "") if isinstance(name, tuple) else name
