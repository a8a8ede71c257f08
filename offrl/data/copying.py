"""Walking through a store a block at a time, so that memory does not grow with it."""

from collections.abc import Iterator

import numpy as np

from offrl.data import limits
from offrl.data.spaces import Columns
from offrl.data.store import Store


def extents(store: Store) -> Iterator[tuple[int, int]]:
    """The first and the after-last row of each block."""
    header = store.header
    size = limits.block_rows(sum(header.columns[name].row_bytes for name in header.schema.row_types()))
    return ((start, min(start + size, header.rows)) for start in range(0, header.rows, size))


def stored_blocks(store: Store, chosen: np.ndarray | None = None) -> Iterator[tuple[Columns, Columns]]:
    """`(rows, finals)` as a `Writer` takes them, of all episodes or of those for which `chosen` is true."""
    schema, episode = store.header.schema, 0
    for start, stop in extents(store):
        rows = {name: store.read(name, start, stop) for name in schema.row_types()}
        ends = rows["terminated"] | rows["truncated"]
        first, episode = episode, episode + int(ends.sum())
        finals = {name: store.read(f"final_{name}", first, episode) for name in schema.observed()}
        if chosen is not None:
            kept = chosen[first + np.cumsum(ends) - ends]
            rows = {name: part[kept] for name, part in rows.items()}
            finals = {name: part[chosen[first:episode]] for name, part in finals.items()}
        yield rows, finals
