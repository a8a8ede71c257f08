"""Reads a Stable-Baselines3 replay buffer from an `.npz`: a ring of rows, each with a column for every environment."""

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

_LARGEST_SCALED_ACTION = 1 + 1e-5  # with room for rounding


def read(archive: Archive, reading: Reading) -> Incoming:
    names = flat.roles(reading, archive.names)
    arrays = {role: archive.mapped(name) for role, name in names.items()}
    position = archive.whole_number("pos")
    is_full = bool(archive.whole_number("full"))
    capacity, envs = _ring_shape(archive, names, arrays)
    if position > capacity:
        raise OffrlError(f"{archive.label('pos')} is {position:,}, past the buffer's {capacity:,} rows.")

    # `timeouts` stays all zeros unless `handle_timeout_termination` is on, which `optimize_memory_usage` rules out.
    lacks_timeouts = "done" in arrays and "truncated" in arrays and not arrays["truncated"].any()
    if lacks_timeouts:
        del arrays["truncated"]
    assumes_terminations = lacks_timeouts and not reading.options.episode_end
    if assumes_terminations and not reading.limit and "next_obs" not in arrays:
        reading.notes.add(
            'With optimize_memory_usage, Stable-Baselines3 records no timeouts, so each of "dones" is taken as a '
            "termination. If episodes also end at a time limit, pass --time-limit N or --env ENV."
        )

    oldest = position if is_full else 0
    rows = capacity if is_full else position
    if is_full and "next_obs" not in arrays:  # optimize_memory_usage puts the newest successor over the oldest row
        oldest += 1
        rows -= 1
        reading.notes.add("The oldest row is left out: a full buffer without next_observations has overwritten it.")
    if is_full and "truncated" not in arrays and reading.limit:
        reading.notes.add(
            "The buffer has wrapped and has no timeouts, so its oldest episodes may end at an unseen limit."
        )

    def segments() -> Iterator[lazy.Segment]:
        """Yield each environment's rows, from the oldest to the newest."""
        if rows <= 0:
            return
        for env in range(envs):
            segment = {
                role: _unrolled(archive.label(names[role]), ring[:, env], oldest, rows) for role, ring in arrays.items()
            }
            yield segment | {"first": lazy.marker(rows, 0)}

    unused = flat.unused(archive.names, *names.values(), "pos", "full")
    incoming = streaming.incoming(reading, "sb3", segments, rows * envs, unused)
    if assumes_terminations:
        incoming = replace(incoming, done_means="terminated")
    return _with_action_units(incoming, segments(), reading)


def _ring_shape(archive: Archive, names: dict[str, str], arrays: dict[str, np.ndarray]) -> tuple[int, ...]:
    """Return the (rows, environments) that every array begins with."""
    shape = arrays["reward"].shape if "reward" in arrays else arrays["action"].shape[:2]
    for role, values in arrays.items():
        if len(shape) != 2 or values.shape[:2] != shape:
            raise OffrlError(
                f"{archive.label(names[role])} has the shape {values.shape}. "
                "Each array of a buffer must begin with the same (rows, environments)."
            )
    return shape


def _unrolled(label: str, ring: np.ndarray, oldest: int, rows: int) -> lazy.Array:
    def read_rows(start: int, stop: int) -> np.ndarray:
        return np.asarray(ring[(oldest + np.arange(start, stop)) % len(ring)])

    return lazy.Array(label, (rows, *ring.shape[1:]), ring.dtype, read_rows)


def _with_action_units(incoming: Incoming, segments: Iterable[lazy.Segment], reading: Reading) -> Incoming:
    """Undo the scaling of continuous actions to -1..1, if they were scaled and `--env` gives their bounds."""
    space = incoming.schema.action_space
    if not isinstance(space, Box):
        return incoming

    actions = (block for segment in segments for block in segment["action"].blocks())
    if any((np.abs(block) > _LARGEST_SCALED_ACTION).any() for block in actions):
        reading.notes.add(
            "Some actions lie outside -1..1, so Stable-Baselines3 did not scale them. They are kept as saved."
        )
        return incoming
    if reading.env is None:
        reading.notes.add(
            "Actions stay in -1..1, as Stable-Baselines3 scaled them. Pass --env for the environment's units."
        )
        scaled = Box(-1, 1, space.shape, space.dtype.type)
        return replace(incoming, schema=replace(incoming.schema, action_space=scaled))
    if not space.is_bounded():
        raise OffrlError(f"{reading.name} has actions scaled to -1..1, and --env has no bounds to scale them back to.")
    reading.notes.add("Actions were scaled back from -1..1 to the environment's bounds.")
    return replace(incoming, blocks=_unscaled(incoming.blocks, space))


def _unscaled(blocks: Iterable[Columns], space: Box) -> Iterator[Columns]:
    low = space.low.astype(np.float64)
    high = space.high.astype(np.float64)
    for block in blocks:
        action = (high + low) / 2 + block["action"] * (high - low) / 2
        yield block | {"action": np.clip(action, low, high)}
