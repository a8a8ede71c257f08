"""Reads the imitation library's `.npz` files: episodes end to end, each with one more observation than it has steps."""

from collections.abc import Iterator

import numpy as np

from offrl.data.formats import flat
from offrl.data.formats.arrays import lazy, streaming
from offrl.data.formats.arrays.archive import Archive
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.errors import OffrlError


def read(archive: Archive, reading: Reading) -> Incoming:
    found = flat.roles(reading, archive.names)
    names: dict[str, str] = {role: found[role] for role in ("obs", "action", "reward") if role in found}
    names["done"] = "terminal"  # one for each episode, and set at time limits too
    arrays = {role: archive.array(name) for role, name in names.items()}
    indices = archive.mapped("indices")

    counted = lazy.counted_by(arrays)
    rows = len(arrays[counted])
    episodes = len(arrays["done"])
    arrays["action"].expect_rows(rows, f"one for each {counted}")
    arrays["obs"].expect_rows(rows + episodes, f"one for each {counted}, and a final one for each episode")
    edges = _episode_edges(indices, rows, arrays["done"])
    if edges is None:
        raise OffrlError(f"{archive.label('indices')} does not split {rows:,} rows into {episodes:,} episodes.")

    def segments() -> Iterator[lazy.Segment]:
        for index in range(episodes):
            yield _read_episode(arrays, index, int(edges[index]), int(edges[index + 1]))

    unused = flat.unused(archive.names, *names.values(), "indices")
    return streaming.incoming(reading, "imitation", segments, rows, unused)


def _episode_edges(indices: np.ndarray, rows: int, done: lazy.Array) -> np.ndarray | None:
    """Return the row at which each episode starts, and then `rows`.

    Return None if `indices` does not give such a split.
    """
    if indices.shape != (len(done) - 1,) or len(done.shape) != 1:
        return None
    edges = np.concatenate([[0], indices, [rows]])
    if (edges != edges.round()).any() or (np.diff(edges) < 0).any():
        return None
    return edges


def _read_episode(arrays: dict[str, lazy.Array], index: int, start: int, stop: int) -> lazy.Segment:
    done = arrays["done"].read(index, index + 1)[0]
    if done not in (0, 1):
        raise OffrlError(f"{arrays['done'].label} is {done} in row {index}, and must be 0 or 1. Correct it.")

    length = stop - start
    steps: lazy.Segment = {role: arrays[role].sliced(start, stop) for role in ("action", "reward") if role in arrays}
    steps["done"] = lazy.marker(length, length - 1 if done else None)
    obs = arrays["obs"].sliced(start + index, stop + index + 1)  # each earlier episode has a final one
    return lazy.episode({"obs": obs}, steps)
