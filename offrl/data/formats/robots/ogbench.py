"""Reads OGBench's `.npz` files: no rewards, and `terminals` marks the row of each episode's last observation."""

import zipfile
from pathlib import Path

from offrl.data.formats import flat, npz
from offrl.data.formats.arrays import lazy
from offrl.data.formats.arrays.archive import Archive
from offrl.data.formats.robots import common
from offrl.data.ingest.incoming import Incoming, Reading

_NAMES = {"observations", "actions", "terminals"}


def matches(path: Path) -> bool:
    """Say whether a file has OGBench's three arrays, and no other that plays a role."""
    if not npz.matches(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.removesuffix(".npy") for name in archive.namelist()}
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError):
        return False  # `npz.read` says what is wrong with it
    return names & {name for usual in flat.NAMES.values() for name in usual} == _NAMES


def read(path: Path, reading: Reading) -> Incoming:
    archive = Archive(path, reading)
    obs = common.choose(reading, "obs", archive.names, ["observations"])
    action = common.choose(reading, "action", archive.names, ["actions"])
    segment = {column: archive.array(name) for column, name in common.obs_columns(reading, obs).items()}
    segment["action"] = lazy.joined([archive.array(name) for name in action])
    rows = len(segment["action"])

    if reading.options.episode_end == "terminated":
        segment["terminated"] = archive.array("terminals")
        segment["truncated"] = lazy.marker(rows, None)
    else:
        segment["terminated"] = lazy.marker(rows, None)
        segment["truncated"] = archive.array("terminals")
    if not reading.options.episode_end:
        reading.notes.add(
            'As in OGBench, "terminals" marks the last observation of an episode that was cut off. '
            "If it marks terminations, pass --episode-end terminated."
        )
    unused = flat.unused(archive.names, *obs, *action, "terminals")
    return common.incoming(reading, "ogbench", lambda: [segment], rows, {"obs": obs, "action": action}, unused)
