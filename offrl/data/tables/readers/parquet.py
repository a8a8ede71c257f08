"""Parquet files."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.tables.contents.batches import VALUE_BYTES, Rows, rows_of
from offrl.data.tables.readers import rllib

_BUFFER_BYTES = 1 << 20
_ROWS_MEASURED = 8
_UNEVEN_ROWS = 512


def read(path: Path, reading: Reading, expected: Sequence[str]) -> Iterator[Rows]:
    """Yield the rows, in batches whose size does not depend on that of the file's row groups."""
    with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True) as file:
        limits.within(file.metadata.num_columns, limits.MOST_COLUMNS, path, "columns")
        start = 1
        for batch in file.iter_batches(_batch_rows(file, path), use_threads=False):
            yield rows_of(rllib.without_pickles(batch), np.arange(start, start + len(batch)), path)
            start += len(batch)


def _batch_rows(file: pq.ParquetFile, path: Path) -> int:
    """Count the rows to read at once, going by the row group whose rows are widest."""
    counts = []
    for group in map(file.metadata.row_group, range(file.metadata.num_row_groups)):
        if not group.num_rows:
            continue
        values = [group.column(index).num_values for index in range(group.num_columns)]  # each item of a list counts
        width = sum(values) // group.num_rows
        limits.within(width, 3 * limits.MOST_VALUES, path, "values in a row")  # obs, action and next obs
        counts.append(limits.block_rows(max(VALUE_BYTES * width, group.total_byte_size // group.num_rows)))
        has_uneven_lists = any(count % group.num_rows for count in values)
        if has_uneven_lists and VALUE_BYTES * sum(values) > limits.BLOCK_BYTES:  # the long ones may lie together
            counts.append(_UNEVEN_ROWS)

    # A file holds a repeated text once, so only reading shows its size.
    for first in islice(file.iter_batches(min([*counts, _ROWS_MEASURED]), use_threads=False), 1):
        counts.append(limits.block_rows(first.nbytes // len(first)))
    return min(counts, default=1)


def own_description(path: Path) -> dict[str, Any] | None:
    """Return what offrl wrote into the file about its data, if offrl wrote it and its columns are still there."""
    schema = pq.read_schema(path)
    description = json.loads((schema.metadata or {}).get(b"offrl", b"null"))
    if not description:
        return None
    named = {name for names in description["mapping"].values() if isinstance(names, list) for name in names}
    return description if named and named <= set(schema.names) else None
