"""Walking through a store a block at a time, so that memory does not grow with it."""

import zlib
from collections.abc import Iterator

import numpy as np

from offrl.data.schema import limits
from offrl.data.schema.spaces import Columns
from offrl.data.store.header import damaged
from offrl.data.store.reader import Store


def extents(store: Store) -> Iterator[tuple[int, int]]:
    """Divide a store's rows into blocks, and give the `start` and `stop` of each."""
    header = store.header
    row_bytes = sum(header.columns[name].row_bytes for name in header.schema.row_types())
    size = limits.block_rows(row_bytes)
    return ((start, min(start + size, header.rows)) for start in range(0, header.rows, size))


def stored_blocks(store: Store, chosen: np.ndarray | None = None) -> Iterator[tuple[Columns, Columns]]:
    """Yield `(rows, finals)` as a `Writer` takes them, of all episodes or of those for which `chosen` is true.

    After the last block it raises if a column is not what the header says: a copy would give damage new checksums.
    """
    header = store.header
    crc32 = dict.fromkeys(header.arrays, 0)

    def read(name: str, start: int, stop: int) -> np.ndarray:
        values = store.read(name, start, stop)
        crc32[name] = zlib.crc32(values.data, crc32[name])
        return values

    first_episode = 0
    for start, stop in extents(store):
        rows = {name: read(name, start, stop) for name in header.schema.row_types()}
        is_end = rows["terminated"] | rows["truncated"]
        stop_episode = first_episode + int(is_end.sum())

        listed_ends = read("episode_end", first_episode, min(stop_episode, header.episodes))
        _check_ends(store, first_episode, start + np.flatnonzero(is_end) + 1, listed_ends)
        if stop == header.rows and not (is_end[-1] and stop_episode == header.episodes):
            raise damaged(store.path, f"its flags do not end episode {stop_episode:,}")

        finals = {name: read(f"final_{name}", first_episode, stop_episode) for name in header.schema.observed()}
        finals |= {tag.array: read(tag.array, first_episode, stop_episode) for tag in header.tags}
        if chosen is not None:
            episode_of_row = first_episode + np.cumsum(is_end) - is_end
            kept_rows = chosen[episode_of_row]
            kept_finals = chosen[first_episode:stop_episode]
            rows = {name: values[kept_rows] for name, values in rows.items()}
            finals = {name: values[kept_finals] for name, values in finals.items()}
        yield rows, finals
        first_episode = stop_episode

    for name, found in crc32.items():
        store.check_crc32(name, found)


def _check_ends(store: Store, first: int, flagged: np.ndarray, listed: np.ndarray) -> None:
    """Raise if the flags and the column `episode_end` disagree on where the episodes from `first` on end."""
    agree = np.append(flagged[: len(listed)] == listed, len(flagged) == len(listed))
    if not agree.all():
        index = int(agree.argmin())
        cause = f'a flag ends episode {first + index:,} at row {flagged[index] - 1:,}, and "episode_end" does not'
        raise damaged(store.path, cause)
