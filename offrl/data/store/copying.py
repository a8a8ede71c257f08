"""Walking through a store a block at a time, so that memory does not grow with it."""

import zlib
from collections.abc import Iterator

import numpy as np

from offrl.data.schema import limits
from offrl.data.schema.spaces import Columns
from offrl.data.store.header import damaged
from offrl.data.store.reader import Store


def extents(store: Store) -> Iterator[tuple[int, int]]:
    """The first and the after-last row of each block."""
    header = store.header
    size = limits.block_rows(sum(header.columns[name].row_bytes for name in header.schema.row_types()))
    return ((start, min(start + size, header.rows)) for start in range(0, header.rows, size))


def stored_blocks(store: Store, chosen: np.ndarray | None = None) -> Iterator[tuple[Columns, Columns]]:
    """`(rows, finals)` as a `Writer` takes them, of all episodes or of those for which `chosen` is true.

    After the last block it raises if a column is not what the header says: a copy would give damage new checksums.
    """
    schema, episode = store.header.schema, 0
    crc32 = dict.fromkeys(store.header.columns, 0)

    def read(name: str, start: int, stop: int) -> np.ndarray:
        values = store.read(name, start, stop)
        crc32[name] = zlib.crc32(values.data, crc32[name])
        return values

    for start, stop in extents(store):
        rows = {name: read(name, start, stop) for name in schema.row_types()}
        ends = rows["terminated"] | rows["truncated"]
        first, episode = episode, episode + int(ends.sum())
        listed = read("episode_end", first, min(episode, store.header.episodes))
        _check_ends(store, first, start + np.flatnonzero(ends) + 1, listed)
        if stop == store.header.rows and not (ends[-1] and episode == store.header.episodes):
            raise damaged(store.path, f"its flags do not end episode {episode:,}")
        finals = {name: read(f"final_{name}", first, episode) for name in schema.observed()}
        if chosen is not None:
            kept = chosen[first + np.cumsum(ends) - ends]
            rows = {name: part[kept] for name, part in rows.items()}
            finals = {name: part[chosen[first:episode]] for name, part in finals.items()}
        yield rows, finals
    for name, found in crc32.items():
        store.check_crc32(name, found)


def _check_ends(store: Store, first: int, flagged: np.ndarray, listed: np.ndarray) -> None:
    agree = np.append(flagged[: len(listed)] == listed, len(flagged) == len(listed))
    if not agree.all():
        index = int(agree.argmin())
        cause = f'a flag ends episode {first + index:,} at row {flagged[index] - 1:,}, and "episode_end" does not'
        raise damaged(store.path, cause)
