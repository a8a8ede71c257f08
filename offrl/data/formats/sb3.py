"""A Stable-Baselines3 replay buffer's arrays in an `.npz`: a ring of rows, each with a column for every environment."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from offrl.data.formats import flat
from offrl.data.formats.arrays import lazy, streaming
from offrl.data.formats.arrays.archive import Archive
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.schema.spaces import Columns
from offrl.errors import OffrlError

_SCALED = 1 + 1e-5


def read(archive: Archive, reading: Reading) -> Incoming:
    found = flat.roles(reading, archive.names)
    arrays = {role: archive.mapped(name) for role, name in found.items()}
    position, is_full = archive.whole_number("pos"), bool(archive.whole_number("full"))
    ring = arrays["reward"].shape
    for role, values in arrays.items():
        if len(ring) != 2 or values.shape[:2] != ring:
            raise OffrlError(
                f"{archive.label(found[role])} has the shape {values.shape}. "
                "Each array of a buffer must begin with the same (rows, environments)."
            )
    if position > ring[0]:
        raise OffrlError(f"{archive.label('pos')} is {position:,}, past the buffer's {ring[0]:,} rows.")
    oldest, rows = (position, ring[0]) if is_full else (0, position)
    if is_full and "next_obs" not in arrays:  # optimize_memory_usage puts the newest successor over the oldest row
        oldest, rows = oldest + 1, rows - 1
        reading.note("The oldest row is left out: a full buffer without next_observations has overwritten it.")
    if is_full and "truncated" not in arrays and reading.limit:
        reading.note("The buffer has wrapped and has no timeouts, so its oldest episodes may end at an unseen limit.")

    def unrolled(role: str, env: int) -> lazy.Array:
        values = arrays[role][:, env]
        return lazy.Array(
            archive.label(found[role]),
            (rows, *values.shape[1:]),
            values.dtype,
            lambda start, stop: np.asarray(values[(oldest + np.arange(start, stop)) % ring[0]]),
        )

    def segments() -> Iterator[lazy.Segment]:
        for env in range(ring[1] if rows > 0 else 0):
            yield {role: unrolled(role, env) for role in arrays} | {"first": lazy.marker(rows, 0)}

    unused = flat.unused(archive.names, *found.values(), "pos", "full")
    incoming = streaming.incoming(reading, "sb3", segments, rows * ring[1], unused)
    space = incoming.schema.action_space
    if not isinstance(space, Box):
        return incoming
    if any((np.abs(block) > _SCALED).any() for segment in segments() for block in segment["action"].blocks()):
        reading.note("Some actions lie outside -1..1, so Stable-Baselines3 did not scale them. They are kept as saved.")
        return incoming
    if reading.env is None:
        reading.note("Actions stay in -1..1, as Stable-Baselines3 scaled them. Pass --env for the environment's units.")
        scaled = Box(-1, 1, space.shape, space.dtype.type)
        return replace(incoming, schema=replace(incoming.schema, action_space=scaled))
    if not space.is_bounded():
        raise OffrlError(f"{archive.path} has actions scaled to -1..1, and --env has no bounds to scale them back to.")
    reading.note("Actions were scaled back from -1..1 to the environment's bounds.")
    return replace(incoming, blocks=_unscaled(incoming.blocks, space))


def _unscaled(blocks: Iterable[Columns], space: Box) -> Iterator[Columns]:
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    for block in blocks:
        yield block | {"action": np.clip((high + low) / 2 + block["action"] * (high - low) / 2, low, high)}
