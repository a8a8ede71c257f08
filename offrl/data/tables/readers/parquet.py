"""Parquet files."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.tables.batches import Rows, rows_of


def read(path: Path, reading: Reading, expected: Sequence[str]) -> Iterator[Rows]:
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True) as file:
        metadata, done = file.metadata, 0
        limits.within(metadata.num_columns, limits.MOST_COLUMNS, path, "columns")
        groups = [metadata.row_group(index) for index in range(min(metadata.num_row_groups, 4))]
        values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
        width = values // max(sum(group.num_rows for group in groups), 1)
        limits.within(width, 3 * limits.MOST_VALUES, path, "values in a row")
        for batch in file.iter_batches(limits.block_rows(8 * width), use_threads=False):
            yield rows_of(zip(batch.schema.names, batch.columns, strict=True), np.arange(len(batch)) + done + 1, path)
            done += len(batch)


def own_description(path: Path) -> dict[str, Any] | None:
    """What offrl wrote into the file about its data, if offrl wrote it and its columns are still there."""
    schema = pq.read_schema(path)
    own = json.loads((schema.metadata or {}).get(b"offrl", b"null"))
    named = {name for names in own["mapping"].values() if isinstance(names, list) for name in names} if own else None
    return own if named and named <= set(schema.names) else None
