"""Reads a store's transitions on their way into another format."""

import zlib
from collections.abc import Iterator

from offrl.data.schema.spaces import Columns
from offrl.data.store.copying import extents
from offrl.data.store.reader import Store


def verified_transitions(store: Store) -> Iterator[tuple[int, Columns]]:
    """Yield all transitions in blocks, each with the number of its first row.

    After the last block it raises if a column is not what the header says, as an export keeps no checksum to show it.
    """
    header = store.header
    checksums = {name: 0 for name in header.columns if name != "episode_end"}  # that one is read whole, and so verified
    for start, stop in extents(store):
        block = store.transitions(start, stop)
        ends = block["terminated"] | block["truncated"]
        stored = block | {f"final_{name}": block[f"next_{name}"][ends] for name in header.schema.observed()}
        for name in checksums:
            values = stored[name].astype(header.columns[name].dtype, copy=False)
            checksums[name] = zlib.crc32(values.data, checksums[name])
        yield start, block

    for name, checksum in checksums.items():
        store.check_crc32(name, checksum)
