"""Writing blocks of rows, which all have the same columns, in the format that a name asks for."""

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

Sink: TypeAlias = Callable[[Iterator[pa.Table], Path, Path], None]


def _csv(tables: Iterator[pa.Table], draft: Path, path: Path) -> None:
    def cells(column: pa.Array) -> pa.Array:
        is_flat = pa.types.is_primitive(column.type.value_type if is_list(column) else column.type)
        return column if is_flat or pa.types.is_decimal(column.type) else as_text(column)

    flat = (pa.table([cells(part.combine_chunks()) for part in table.columns], table.column_names) for table in tables)
    write_csv_tables(flat, draft, path)


def _parquet(tables: Iterator[pa.Table], draft: Path, path: Path) -> None:
    first = next(tables)
    with pq.ParquetWriter(draft, first.schema, write_page_checksum=True) as file:
        for table in chain([first], tables):
            file.write_table(table)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json_lines(tables: Iterator[pa.Table], draft: Path, path: Path) -> None:
    with draft.open("w", encoding="utf-8") as file:
        for batch in (batch for table in tables for batch in table.to_batches(1000)):
            for row in batch.to_pylist():
                record = {name: _finite(value) for name, value in row.items()}
                file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")


_SINKS: dict[str, Sink] = {".csv": _csv, ".csv.gz": _csv, ".csv.bz2": _csv, ".parquet": _parquet, ".jsonl": _json_lines}


def sink_for(path: Path) -> Sink:
    for suffix, sink in _SINKS.items():
        if path.name.lower().endswith(suffix):
            return sink
    raise OffrlError(f"The name {path} does not say what to write. End it in .csv, .parquet or .jsonl.")
