"""The imitation library's `.npz` files: episodes end to end, each with one more observation than it has steps."""

from collections.abc import Iterator

import numpy as np

from offrl.data.formats import flat
from offrl.data.formats.arrays import lazy, streaming
from offrl.data.formats.arrays.archive import Archive
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.errors import OffrlError


def read(archive: Archive, reading: Reading) -> Incoming:
    found = flat.roles(reading, archive.names)
    names = {role: found[role] for role in flat.REQUIRED} | {"done": "terminal"}  # it is set at time limits too
    arrays = {role: archive.array(name) for role, name in names.items()}
    rows, episodes, indices = len(arrays["reward"]), len(arrays["done"]), archive.mapped("indices")
    arrays["action"].expect_rows(rows, "one for each reward")
    arrays["obs"].expect_rows(rows + episodes, "one for each reward, and a final one for each episode")
    fits = indices.shape == (episodes - 1,) and len(arrays["done"].shape) == 1
    edges = np.concatenate([[0], indices, [rows]]) if fits else None
    if edges is None or (edges != edges.round()).any() or (np.diff(edges) < 0).any():
        raise OffrlError(f"{archive.label('indices')} does not split {rows:,} rows into {episodes:,} episodes.")

    def part(role: str, first: int, stop: int) -> lazy.Array:
        array = arrays[role]
        shape = (stop - first, *array.shape[1:])
        return lazy.Array(array.label, shape, array.dtype, lambda low, high: array.read(first + low, first + high))

    def segments() -> Iterator[lazy.Segment]:
        for index in range(episodes):
            start, stop, done = int(edges[index]), int(edges[index + 1]), arrays["done"].read(index, index + 1)[0]
            if done not in (0, 1):
                raise OffrlError(f"{arrays['done'].label} is {done} in row {index}, and must be 0 or 1. Correct it.")
            steps = {role: part(role, start, stop) for role in ("action", "reward")}
            steps["done"] = lazy.marker(stop - start, stop - start - 1 if done else None)
            yield lazy.episode({"obs": part("obs", start + index, stop + index + 1)}, steps)

    unused = flat.unused(archive.names, *names.values(), "indices")
    return streaming.incoming(reading, "imitation", segments, rows, unused)
