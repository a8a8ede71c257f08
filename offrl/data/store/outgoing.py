"""A dataset's transitions on their way into another format."""

import zlib
from collections.abc import Iterator

from offrl.data.dataset import Dataset, store_of
from offrl.data.schema.spaces import Columns
from offrl.data.store.copying import extents


def transition_blocks(data: Dataset) -> Iterator[tuple[int, Columns]]:
    """All transitions by column name, each block after its first row's number.

    After the last block it raises if a column is not what the header says, as an export keeps no checksum to show it.
    """
    store = store_of(data)
    header = store.header
    crc32 = {name: 0 for name in header.columns if name != "episode_end"}  # that one is read whole, and so verified
    for start, stop in extents(store):
        block = store.transitions(start, stop)
        ends = block["terminated"] | block["truncated"]
        stored = block | {f"final_{name}": block[f"next_{name}"][ends] for name in header.schema.observed()}
        for name in crc32:
            crc32[name] = zlib.crc32(stored[name].astype(header.columns[name].dtype, copy=False).data, crc32[name])
        yield start, block
    for name, found in crc32.items():
        store.check_crc32(name, found)
