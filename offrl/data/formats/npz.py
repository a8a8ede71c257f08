"""Reads `.npz` files. The names of their arrays show which tool wrote them; Stable-Baselines' are plain arrays."""

from pathlib import Path

from offrl.data.formats import flat, imitation, sb3
from offrl.data.formats.arrays.archive import Archive
from offrl.data.ingest.incoming import Incoming, Reading


def matches(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() == ".npz"


def read(path: Path, reading: Reading) -> Incoming:
    archive = Archive(path, reading)
    names = set(archive.names)
    if {"pos", "full"} <= names:
        return sb3.read(archive, reading)
    if {"indices", "terminal"} <= names:
        return imitation.read(archive, reading)
    format = "stable-baselines" if "episode_starts" in names else "npz"
    return flat.read(reading, format, archive.names, archive.array)
