"""Reads robomimic's HDF5 files: a group `data/demo_N` for each episode, with a group of observations in it."""

import re
from collections.abc import Iterator
from pathlib import Path

from offrl.data.formats import flat
from offrl.data.formats.arrays import hdf5, lazy
from offrl.data.formats.robots import common
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.errors import OffrlError


def read(path: Path, reading: Reading) -> Incoming:
    file = hdf5.File(path, reading)
    demos = _demos(file)
    members = file.names(demos[0])
    # Before robomimic has extracted observations, a file has only the simulator's states.
    prefix = "obs/" if file.names(f"{demos[0]}/obs") else ""
    if prefix:
        parts = [name.removeprefix(f"{demos[0]}/obs/") for name in sorted(file.parts(f"{demos[0]}/obs"))]
        obs = common.choose(reading, "obs", parts, parts)
    else:
        parts = []
        obs = common.choose(reading, "obs", members, flat.usual_among("obs", members))
    action = common.choose(reading, "action", members, flat.usual_among("action", members))

    def is_saved(name: str) -> bool:
        """Say whether any episode has an array. One that then lacks it is refused."""
        return any(file.has(f"{demo}/{name}") for demo in demos)

    observed = {column: prefix + name for column, name in common.obs_columns(reading, obs).items()}
    successors = {f"next_{column}": f"next_{name}" for column, name in observed.items()}
    columns = observed | successors if all(map(is_saved, successors.values())) else dict(observed)
    if is_saved("rewards"):
        columns["reward"] = "rewards"
    has_dones = is_saved("dones")
    if not common.ends_by_option(reading):
        _note_endings(reading, has_dones)

    def segments() -> Iterator[lazy.Segment]:
        for demo in demos:
            segment = {column: file.array(f"{demo}/{name}") for column, name in columns.items()}
            segment["action"] = lazy.joined([file.array(f"{demo}/{name}") for name in action])
            if rows := len(segment["action"]):
                terminated = has_dones and common.last_flag(file.array(f"{demo}/dones"), rows)
                yield segment | common.episode_marks(reading, rows, terminated)

    used = {name.partition("/")[0] for name in [*columns.values(), *action, "dones"]}
    unused = [
        *flat.unused(parts, *obs),
        *flat.unused(members, *used),
        *flat.unused([f"data/{name}" for name in file.names("data")], *demos),
        *flat.unused(file.names(), "data"),
    ]
    rows = sum(len(file.array(f"{demo}/{action[0]}")) for demo in demos)
    return common.incoming(reading, "robomimic", segments, rows, {"obs": obs, "action": action}, unused)


def _demos(file: hdf5.File) -> list[str]:
    """List the episodes' groups by their numbers, which may have gaps."""
    names = [name for name in file.names("data") if re.fullmatch(r"demo_[0-9]{1,18}", name)]
    if not names:
        held = ", ".join(lazy.listed(file.walk()))
        raise OffrlError(
            f"{file.path} holds {held}. robomimic's episodes are named data/demo_0, data/demo_1 and so on."
        )
    return [f"data/{name}" for name in sorted(names, key=lambda name: int(name.removeprefix("demo_")))]


def _note_endings(reading: Reading, has_dones: bool) -> None:
    if has_dones:
        rule = 'A demo counts as terminated if "dones" is set in its last row, and otherwise as cut off.'
    else:
        rule = 'There are no "dones", so each demo counts as cut off.'
    reading.notes.add(f"{rule} To change that, pass --episode-end or --time-limit.")
