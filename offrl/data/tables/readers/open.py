"""Any table, as batches of rows: a file, a folder of parts or a DataFrame."""

import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import ParseError

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.ingest.incoming import Reading
from offrl.data.schema.encoding import name_key
from offrl.data.tables.columns.names import FILE, listed, natural_key
from offrl.data.tables.contents.batches import NamedColumns, Rows, as_bools, is_text
from offrl.data.tables.contents.values import Values, composed
from offrl.data.tables.readers import delimited, frame, json_lines, parquet, rllib, workbook
from offrl.errors import OffrlError

FORMATS = {  # by suffix
    "csv": "csv",
    "tsv": "csv",
    "tab": "csv",
    "txt": "csv",
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "jsonl",
    "parquet": "parquet",
    "pq": "parquet",
    "xlsx": "xlsx",
    "xlsm": "xlsx",
}
_READERS: dict[str, Callable[[Path, Reading, Sequence[str]], Iterator[Rows]]] = {
    "csv": delimited.read,
    "jsonl": json_lines.read,
    "parquet": parquet.read,
    "xlsx": workbook.read,
}
# What the libraries raise for a damaged file.
_FAULTS = (EOFError, KeyError, OSError, ParseError, ValueError, pa.ArrowException, zipfile.BadZipFile, zlib.error)


def format_of(path: Path) -> str | None:
    """Return the kind of table that a file is named like, if any."""
    name = path.name.lower().removesuffix(".gz").removesuffix(".bz2")
    return FORMATS.get(name.rpartition(".")[2])


def read_table(
    source: Any, reading: Reading, expected: Sequence[str] = (), keep_blank: bool = False
) -> Generator[Rows]:
    """Yield a table's rows in batches, none of them empty. `expected` names help to find the header."""
    batches = _read_files(source, reading, expected) if isinstance(source, Path) else frame.read(source, reading)
    for rows in batches:
        rllib.refuse_packed(rows, reading)
        if not expected:  # only converting reads the actions
            rllib.note_action_scale(rows, reading)
        if not keep_blank:
            blank = _blank_rows(rows)
            if blank.any():
                reading.notes.remark("blank", rows.numbers[blank], dropped=True)
                rows = rows.where(~blank)
        if len(rows.numbers):
            yield rows


def _blank_rows(rows: Rows) -> np.ndarray:
    """Mark the rows whose every cell is empty or only spaces."""
    blank = np.ones(len(rows.numbers), bool)
    for column in rows.columns.values():
        if not blank.any():
            break
        is_empty = column.is_null(nan_is_null=True)
        if is_text(column):
            is_empty = pc.or_kleene(is_empty, pc.utf8_is_space(column))
        blank &= as_bools(is_empty)
    return blank


def _read_files(source: Path, reading: Reading, expected: Sequence[str]) -> Iterator[Rows]:
    """Yield the rows of a file, or of a folder's files in turn, whose numbers then run on from file to file."""
    paths = _table_files(source) if source.is_dir() else [source]
    spellings: dict[str, str] = {}  # of the first file's columns, by `name_key`
    given_spellings: dict[str, str] = {}
    rows_before = 0
    decimal_is_doubtful = False  # once it is in one file, it stays so
    for path in paths:
        kind = format_of(path)
        if kind is None:
            raise OffrlError(
                f"{path} is not a dataset or a table that offrl knows. A store's name ends in .h5, .hdf5 or .zarr, and "
                "a table's in .csv, .tsv, .jsonl, .json, .parquet or .xlsx."
            )
        if source.is_dir():
            reading.notes.begin_file(path, rows_before)

        constants = _columns_from_path(path.relative_to(source), reading)
        last_number = 0
        with explained(path):
            for rows in _READERS[kind](path, reading, expected):
                added = {
                    key: pa.repeat(value, len(rows.numbers))
                    for key, value in constants.items()
                    if key not in rows.columns
                }
                columns = list((added | rows.columns.parts).items())
                given = [*added.items(), *rows.given]
                if path == paths[0]:
                    spellings |= {name_key(name): name for name, _ in columns}
                    given_spellings |= {name_key(name): name for name, _ in given}
                else:
                    columns = _respelled(columns, spellings)
                    given = _respelled(given, given_spellings)
                last_number = int(rows.numbers.max(initial=last_number))
                decimal_is_doubtful |= rows.decimal_is_doubtful
                numbers = rows.numbers + rows_before
                yield Rows(NamedColumns(dict(columns)), numbers, rows.format or kind, decimal_is_doubtful, given)
        rows_before += last_number


def _respelled(columns: list[tuple[str, Values]], spellings: dict[str, str]) -> list[tuple[str, Values]]:
    """Name columns as the first file does, unless two would then have one name."""
    renamed = [(spellings.get(name_key(name), name), column) for name, column in columns]
    return renamed if len(dict(renamed)) == len(columns) else columns


def _columns_from_path(part: Path, reading: Reading) -> dict[str, str]:
    """Return the columns that a file's path gives: `key=value` folders, as Spark writes them, and `FILE`."""
    pairs = [folder.split("=", 1) for folder in part.parts[:-1] if "=" in folder]
    if FILE in (listed(reading.options.episode) or ()):
        pairs.append([FILE, str(part)])
    return {composed(key): unquote(value) for key, value in pairs}


def _table_files(folder: Path) -> list[Path]:
    """List the tables in a folder and below it, in natural order. They must be of one kind."""
    paths = []
    for path in folder.rglob("*"):
        is_hidden = any(part.startswith((".", "_", "~")) for part in path.relative_to(folder).parts)
        if not is_hidden and path.is_file() and format_of(path):
            paths.append(path)

    kinds = sorted({str(format_of(path)) for path in paths})
    if len(kinds) != 1:
        found = f"tables of several kinds ({', '.join(kinds)})" if kinds else "no dataset and no table"
        raise OffrlError(f"The folder {folder} holds {found}. Name a file, or a folder with the parts of one table.")
    return sorted(paths, key=lambda path: natural_key(str(path)))


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn what a library raises for a damaged file into an `OffrlError` that names the file."""
    try:
        yield
    except OffrlError:
        raise
    except UnicodeError:
        raise OffrlError(f"{path} is not in one encoding throughout. Pass --encoding, as in cp1252.") from None
    except _FAULTS as error:
        message = str(getattr(error, "strerror", None) or error)
        cause = message.partition("\n")[0].rstrip(".")
        raise OffrlError(f"Cannot read {path}: {cause}. Check that it is whole, and is what its name says.") from error
