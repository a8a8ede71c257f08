"""Reads and writes d3rlpy's `ReplayBuffer.dump`: arrays for each episode, with no row for its final observation."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete, Tuple

from offrl.data.formats.arrays import hdf5, hdf5_writing, lazy, streaming
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.schema import limits, spaces
from offrl.data.store.reader import Store
from offrl.errors import OffrlError, notify


def read(path: Path, reading: Reading) -> Incoming:
    file = hdf5.File(path, reading)
    episodes = file.whole_number("num_episodes")
    suffixes = _suffixes_in_file(file)

    def segments() -> Iterator[lazy.Segment]:
        for index in range(episodes):
            yield _read_episode(file, index, suffixes)

    rows = sum(len(file.array(f"rewards_{index}")) for index in range(episodes))
    return streaming.incoming(reading, "d3rlpy", segments, rows, unused=())


def _suffixes_in_file(file: hdf5.File) -> dict[str, str]:
    """Return how the names of each observation column's arrays end. The parts of a tuple are numbered."""
    parts = 0
    while file.has(f"observations_0_{parts}"):
        parts += 1
    limits.within(parts, limits.MOST_LEAVES, file.path, "parts in an observation")
    if parts == 0:
        return {"obs": ""}
    return {f"obs/{part}": f"_{part}" for part in range(parts)}


def _read_episode(file: hdf5.File, index: int, suffixes: dict[str, str]) -> lazy.Segment:
    arrays = {name: file.array(f"observations_{index}{suffix}") for name, suffix in suffixes.items()}
    arrays["action"] = file.array(f"actions_{index}")
    arrays["reward"] = file.array(f"rewards_{index}")

    terminated = file.whole_number(f"terminated_{index}")
    if terminated > 1:
        raise OffrlError(f'{file.path}: "terminated_{index}" is {terminated}, and must be 0 or 1. Correct it.')
    rows = len(arrays["reward"])
    arrays["first"] = lazy.marker(rows, 0)
    arrays["terminated"] = lazy.marker(rows, rows - 1 if terminated else None)
    arrays["truncated"] = lazy.marker(rows, None if terminated else rows - 1)
    return arrays


def write(store: Store, draft: Path, path: Path) -> None:
    schema = store.header.schema
    terminated = store.episodes["terminated"]
    if not isinstance(schema.action_space, spaces.Leaf):
        raise OffrlError(
            f"d3rlpy holds actions as one array, and those of {store.origin.path} are "
            f"{spaces.describe(schema.action_space)}. Pass --to minari."
        )

    suffixes = _suffixes_for_space(schema.observation_space)
    with hdf5_writing.creating(draft) as output:
        output.file["columns"] = ["observations", "actions", "rewards", "terminated"]
        output.file["num_episodes"] = len(terminated)
        output.file["version"] = "2.1"
        for piece in hdf5_writing.pieces(store):
            _write_piece(output, piece, suffixes, is_cut=not terminated[piece.episode])
    _warn_of_losses(store)


def _suffixes_for_space(space: Space) -> dict[str, str]:
    if isinstance(space, spaces.Leaf):
        return {"obs": ""}
    return {name: f"_{part}" for part, name in enumerate(spaces.leaves(space, "obs"))}


def _write_piece(
    output: hdf5_writing.Output, piece: hdf5_writing.Piece, suffixes: dict[str, str], is_cut: bool
) -> None:
    # d3rlpy takes a cut-off episode's last row only as a successor, so the final observation gets a row.
    length = piece.length + 1 if is_cut else piece.length
    action = piece.columns["action"]
    reward = piece.columns["reward"]
    if is_cut and piece.is_last:
        action = np.concatenate([action, action[-1:]])
        reward = np.append(reward, 0)

    index = piece.episode
    arrays = {f"actions_{index}": action, f"rewards_{index}": reward}
    for name, suffix in suffixes.items():
        arrays[f"observations_{index}{suffix}"] = piece.with_final(name) if is_cut else piece.columns[name]
    for name, values in arrays.items():
        output.put(name, values[:, None] if values.ndim == 1 else values, piece.start, length)
    if piece.is_last:
        output.file[f"terminated_{index}"] = not is_cut


def _warn_of_losses(store: Store) -> None:
    schema = store.header.schema
    lost = []
    if schema.has_mask:
        lost.append("action masks")
    if schema.has_propensity:
        lost.append("propensities")
    if store.episodes["terminated"].any():
        lost.append("the observation after a termination")
    if not _is_array_or_flat_tuple(schema.observation_space):
        parts = ", ".join(spaces.leaves(schema.observation_space, "obs"))
        lost.append(f"the structure of observations, which become the tuple ({parts})")
    hdf5_writing.warn_of_losses(schema, "d3rlpy", lost)

    if _has_unusable_ids(schema.action_space):
        actions = spaces.describe(schema.action_space)
        notify(f"d3rlpy takes a discrete action as one id from 0, and so cannot learn from {actions}.")


def _is_array_or_flat_tuple(space: Space) -> bool:
    if isinstance(space, Tuple):
        return all(isinstance(part, spaces.Leaf) for part in space)
    return isinstance(space, spaces.Leaf)


def _has_unusable_ids(space: Space) -> bool:
    """Say whether an action is an id that may be negative, or several ids."""
    if isinstance(space, Discrete):
        return bool(space.start < 0)
    return isinstance(space, spaces.Leaf) and spaces.id_range(space) is not None
