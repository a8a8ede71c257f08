"""Writes blocks of rows, which all have the same columns, in the format that a name asks for."""

import json
import math
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.parquet as pq

from offrl.data.tables.batches import is_list
from offrl.data.tables.writing import write_csv_tables
from offrl.errors import OffrlError
from offrl.shipping.carried import as_text

# A sink takes the blocks, the draft to write them to, and the path that the draft will be renamed to.
Sink: TypeAlias = Callable[[Iterator[pa.Table], Path, Path], None]

JSON_ROWS_AT_ONCE = 1000  # bounds the memory that rows take as Python objects


def _csv(tables: Iterator[pa.Table], draft: Path, path: Path) -> None:
    write_csv_tables(map(_for_csv, tables), draft, path)


def _for_csv(table: pa.Table) -> pa.Table:
    """Turn every column into text, except those of primitive values, lists of those, and decimals."""
    columns = []
    for chunks in table.columns:
        column = chunks.combine_chunks()
        value_type = column.type.value_type if is_list(column) else column.type
        is_writable = pa.types.is_primitive(value_type) or pa.types.is_decimal(column.type)
        columns.append(column if is_writable else as_text(column))
    return pa.table(columns, table.column_names)


def _parquet(tables: Iterator[pa.Table], draft: Path, path: Path) -> None:
    first = next(tables)
    with pq.ParquetWriter(draft, first.schema, write_page_checksum=True) as file:
        for table in chain([first], tables):
            file.write_table(table)


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json_lines(tables: Iterator[pa.Table], draft: Path, path: Path) -> None:
    with draft.open("w", encoding="utf-8") as file:
        for batch in chain.from_iterable(table.to_batches(JSON_ROWS_AT_ONCE) for table in tables):
            for row in batch.to_pylist():
                cells = {name: _finite(value) for name, value in row.items()}
                file.write(json.dumps(cells, ensure_ascii=False, default=str) + "\n")


_SINKS: dict[str, Sink] = {".csv": _csv, ".csv.gz": _csv, ".csv.bz2": _csv, ".parquet": _parquet, ".jsonl": _json_lines}


def sink_for(path: Path) -> Sink:
    for suffix, sink in _SINKS.items():
        if path.name.lower().endswith(suffix):
            return sink
    raise OffrlError(f"The name {path} does not say what to write. End it in .csv, .parquet or .jsonl.")
