"""Writes blocks of rows, which all have the same columns, in the format that a name asks for."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from offrl.data.tables.contents.batches import is_list, is_text
from offrl.data.tables.contents.cells import FORMULA_START
from offrl.data.tables.writing import write_csv_tables
from offrl.errors import OffrlError
from offrl.shipping.carried import JSON, as_text, json_text

# A sink takes the blocks, the draft to write them to, and the path that the draft will be renamed to.
Sink: TypeAlias = Callable[[Iterator[pa.Table], Path, Path], None]

JSON_ROWS_AT_ONCE = 1000  # bounds the memory that rows take as Python objects
_NEGATIVE_NUMBER = r"^-([\d.,]+([eE][-+]?\d+)?%?|inf)$"


def _csv(tables: Iterator[pa.Table], draft: Path, path: Path) -> None:
    write_csv_tables(map(_for_csv, tables), draft, path)


def _for_csv(table: pa.Table) -> pa.Table:
    """Turn every column into text, except those of primitive values, lists of those, and decimals."""
    columns = []
    for chunks in table.columns:
        column = _unquoted(chunks.combine_chunks())
        value_type = column.type.value_type if is_list(column) else column.type
        is_writable = pa.types.is_primitive(value_type) or pa.types.is_decimal(column.type)
        has_gaps_in_lists = is_list(column) and column.flatten().null_count > 0
        columns.append(column if is_writable and not has_gaps_in_lists else _guarded(as_text(column)))
    return pa.table(columns, table.column_names)


def _unquoted(column: pa.Array) -> pa.Array:
    """Turn text into numbers, which get no quotes, if those are written with the very same characters."""
    if is_text(column):
        cells = pc.if_else(pc.equal(column, ""), None, column)
        for kind in (pa.int64(), pa.float64()):
            with suppress(pa.ArrowInvalid):
                numbers = cells.cast(kind)
                if numbers.cast(pa.string()).equals(cells):
                    return numbers
    return column


def _guarded(cells: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would run, but not before a negative number.

    The result is of the large type of text, which `write_csv_tables` leaves as it is.
    """
    guarded = pc.replace_substring_regex(cells, f"^({FORMULA_START})", r"'\1")
    return pc.if_else(pc.match_substring_regex(cells, _NEGATIVE_NUMBER), cells, guarded).cast(pa.large_string())


def _parquet(tables: Iterator[pa.Table], draft: Path, path: Path) -> None:
    first = next(tables)
    with pq.ParquetWriter(draft, first.schema, write_page_checksum=True) as file:
        for table in chain([first], tables):
            file.write_table(table)


def _json_cells(column: pa.Array) -> list[str]:
    if column.type != JSON:
        return list(map(json_text, column.to_pylist()))
    # A line break can only be white space between the parts of a value.
    return pc.replace_substring_regex(column.storage, r"[\r\n]", " ").fill_null("null").to_pylist()


def _json_lines(tables: Iterator[pa.Table], draft: Path, path: Path) -> None:
    with draft.open("w", encoding="utf-8") as file:
        for batch in chain.from_iterable(table.to_batches(JSON_ROWS_AT_ONCE) for table in tables):
            keys = list(map(json_text, batch.schema.names))
            for cells in zip(*map(_json_cells, batch.columns), strict=True):
                members = ", ".join(f"{key}: {cell}" for key, cell in zip(keys, cells, strict=True))
                file.write(f"{{{members}}}\n")


_SINKS: dict[str, Sink] = {".csv": _csv, ".csv.gz": _csv, ".csv.bz2": _csv, ".parquet": _parquet, ".jsonl": _json_lines}


def sink_for(path: Path) -> Sink:
    for suffix, sink in _SINKS.items():
        if path.name.lower().endswith(suffix):
            return sink
    raise OffrlError(f"The name {path} does not say what to write. End it in .csv, .parquet or .jsonl.")
