"""Parquet files."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.tables.batches import VALUE_BYTES, Rows, rows_of

_BUFFER_BYTES = 1 << 20
_GROUPS_MEASURED = 4


def read(path: Path, reading: Reading, expected: Sequence[str]) -> Iterator[Rows]:
    """Yield the rows, in batches whose size does not depend on that of the file's row groups."""
    with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True) as file:
        limits.within(file.metadata.num_columns, limits.MOST_COLUMNS, path, "columns")
        width = _values_a_row(file.metadata)
        limits.within(width, 3 * limits.MOST_VALUES, path, "values in a row")  # obs, action and next obs

        start = 1
        for batch in file.iter_batches(limits.block_rows(VALUE_BYTES * width), use_threads=False):
            numbers = np.arange(start, start + len(batch))
            yield rows_of(zip(batch.schema.names, batch.columns, strict=True), numbers, path)
            start += len(batch)


def _values_a_row(metadata: pq.FileMetaData) -> int:
    """Return how many values the first rows have on average, with every item of a list counted."""
    groups = [metadata.row_group(index) for index in range(min(metadata.num_row_groups, _GROUPS_MEASURED))]
    values = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    rows = sum(group.num_rows for group in groups)
    return values // max(rows, 1)


def own_description(path: Path) -> dict[str, Any] | None:
    """Return what offrl wrote into the file about its data, if offrl wrote it and its columns are still there."""
    schema = pq.read_schema(path)
    description = json.loads((schema.metadata or {}).get(b"offrl", b"null"))
    if not description:
        return None
    named = {name for names in description["mapping"].values() if isinstance(names, list) for name in names}
    return description if named and named <= set(schema.names) else None
