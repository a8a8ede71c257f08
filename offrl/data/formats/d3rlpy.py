"""What d3rlpy's `ReplayBuffer.dump` writes: arrays for each episode, with no row for its final observation."""

from collections.abc import Iterator
from itertools import count, takewhile
from pathlib import Path

import numpy as np
from gymnasium.spaces import Dict, Discrete, Tuple

from offrl.data.dataset import Dataset, store_of
from offrl.data.formats.arrays import hdf5, hdf5_writing, lazy, streaming
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.schema import limits, spaces
from offrl.errors import OffrlError, notify


def read(path: Path, reading: Reading) -> Incoming:
    file = hdf5.File(path, reading)
    episodes = file.whole_number("num_episodes")
    parts = list(takewhile(lambda part: file.has(f"observations_0_{part}"), count()))
    limits.within(len(parts), limits.MOST_LEAVES, path, "parts in an observation")
    suffixes = {f"obs/{part}": f"_{part}" for part in parts} or {"obs": ""}

    def segments() -> Iterator[lazy.Segment]:
        for index in range(episodes):
            arrays = {name: file.array(f"observations_{index}{suffix}") for name, suffix in suffixes.items()}
            arrays |= {"action": file.array(f"actions_{index}"), "reward": file.array(f"rewards_{index}")}
            rows, terminated = len(arrays["reward"]), file.whole_number(f"terminated_{index}")
            if terminated > 1:
                raise OffrlError(f'{path}: "terminated_{index}" is {terminated}, and must be 0 or 1. Correct it.')
            yield arrays | {
                "first": lazy.marker(rows, 0),
                "terminated": lazy.marker(rows, rows - 1 if terminated else None),
                "truncated": lazy.marker(rows, None if terminated else rows - 1),
            }

    rows = sum(len(file.array(f"rewards_{index}")) for index in range(episodes))
    return streaming.incoming(reading, "d3rlpy", segments, rows, ())


def write(data: Dataset, draft: Path, path: Path) -> None:
    schema, terminated = store_of(data).header.schema, store_of(data).episodes["terminated"]
    observed, acted = schema.observation_space, schema.action_space
    if not isinstance(acted, spaces.Leaf):
        raise OffrlError(
            f"d3rlpy holds actions as one array, and those of {data.path} are {spaces.describe(acted)}. "
            "Pass --to minari."
        )
    is_plain = isinstance(observed, spaces.Leaf)
    suffixes = {name: "" if is_plain else f"_{part}" for part, name in enumerate(spaces.leaves(observed, "obs"))}
    with hdf5_writing.creating(draft) as output:
        output.file["columns"] = ["observations", "actions", "rewards", "terminated"]
        output.file["num_episodes"], output.file["version"] = len(terminated), "2.1"
        for piece in hdf5_writing.pieces(data):
            # d3rlpy takes a cut-off episode's last row only as a successor, so the final observation gets a row.
            index, is_cut = piece.episode, not terminated[piece.episode]
            action, reward = piece.columns["action"], piece.columns["reward"]
            if is_cut and piece.is_last:
                action, reward = np.concatenate([action, action[-1:]]), np.append(reward, 0)
            arrays = {f"actions_{index}": action, f"rewards_{index}": reward}
            for name, suffix in suffixes.items():
                arrays[f"observations_{index}{suffix}"] = piece.with_final(name) if is_cut else piece.columns[name]
            for name, values in arrays.items():
                output.put(name, values[:, None] if values.ndim == 1 else values, piece.start, piece.length + is_cut)
            if piece.is_last:
                output.file[f"terminated_{index}"] = not is_cut

    is_tuple = isinstance(observed, Tuple) and not any(isinstance(part, Dict | Tuple) for part in observed)
    lost = {
        "action masks": schema.has_mask,
        "propensities": schema.has_propensity,
        "the observation after a termination": bool(terminated.any()),
        f"the structure of observations, which become the tuple ({', '.join(suffixes)})": not (is_plain or is_tuple),
    }
    hdf5_writing.tell_lost(data, "d3rlpy", lost)
    if acted.start < 0 if isinstance(acted, Discrete) else spaces.id_range(acted):
        notify(f"d3rlpy takes a discrete action as one id from 0, and so cannot learn from {spaces.describe(acted)}.")
