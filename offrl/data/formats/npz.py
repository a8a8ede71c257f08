"""`.npz` files, whose writer shows in the names of their arrays. Stable-Baselines' are plain arrays."""

from pathlib import Path

from offrl.data.formats import flat, imitation, sb3
from offrl.data.formats.arrays.archive import Archive
from offrl.data.ingest.incoming import Incoming, Reading


def read(path: Path, reading: Reading) -> Incoming:
    archive = Archive(path, reading)
    names = set(archive.names)
    if {"pos", "full"} <= names:
        return sb3.read(archive, reading)
    if {"indices", "terminal"} <= names:
        return imitation.read(archive, reading)
    return flat.read(reading, "stable-baselines" if "episode_starts" in names else "npz", archive.names, archive.array)
