"""Lists the formats of other tools, and finds out which of them a path is in.

To add a format, write one file in this folder with a `read`, and a `write` if offrl is to export it, and give it one
entry in `FORMATS`, with `matches` or `hdf5_names` so that it is recognised. For arrays with a row for each transition,
`flat.read` does nearly all the work: see `npz.py`, and `d4rl.py` for a `write`. Tables, such as CSV, are read in
`offrl/data/tables/`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeAlias

import h5py
from h5py import h5l

from offrl.data.formats import d3rlpy, d4rl, minari, npz, pickles
from offrl.data.formats.arrays import hdf5
from offrl.data.formats.minari_episodes import MAIN_FILE
from offrl.data.formats.robots import lerobot, ogbench, robomimic
from offrl.data.formats.robots.common import OPTIONS as ROBOT_OPTIONS
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.store import journal
from offrl.data.store.backend import SUFFIXES
from offrl.data.store.reader import Store

Reader: TypeAlias = Callable[[Path, Reading], Incoming]
"""Takes a path and how to read it, and gives its rows. `Incoming` says what they must hold."""

Exporter: TypeAlias = Callable[[Store, Path, Path], None]
"""Takes a store, a path that does not exist yet to write it to, and the path that this will be renamed to."""


@dataclass(frozen=True)
class Format:
    """How offrl reads, writes and recognises one tool's datasets."""

    read: Reader
    write: Exporter | None = None
    matches: Callable[[Path], bool] | None = None  # whether a file or a folder is in this format
    hdf5_names: tuple[
        str, ...
    ] = ()  # an HDF5 file that has all of these is in this format; the last part may be a glob
    options: tuple[str, ...] = ()  # that its reader takes, beside those for every format


def _is_minari_folder(path: Path) -> bool:
    folder = minari.data_folder(path) if path.is_dir() else None
    if folder is None:
        return False
    return (folder / minari.METADATA).is_file() or find_format(folder / MAIN_FILE) is FORMATS["minari"]


FORMATS = {  # by the name that `--to` takes
    "minari": Format(minari.read, minari.write, matches=_is_minari_folder, hdf5_names=("episode_0",)),
    "d4rl": Format(d4rl.read, d4rl.write),  # reads the HDF5 files that no other entry recognises
    "d3rlpy": Format(d3rlpy.read, d3rlpy.write, hdf5_names=("num_episodes", "columns")),
    "lerobot": Format(lerobot.read, matches=lerobot.matches, options=ROBOT_OPTIONS),
    "robomimic": Format(robomimic.read, hdf5_names=("data/demo_*",), options=ROBOT_OPTIONS),
    "ogbench": Format(ogbench.read, matches=ogbench.matches, options=ROBOT_OPTIONS),
    "npz": Format(npz.read, matches=npz.matches),
    "pickle": Format(pickles.refuse, matches=pickles.matches),
}


def exporters() -> dict[str, Exporter]:
    """Return the `write` of each format that has one."""
    return {name: format.write for name, format in FORMATS.items() if format.write}


def locate(name: Path) -> Path:
    """Find where a source lies: at its path, or else in Minari's folder of local datasets."""
    if name.name == MAIN_FILE and name.exists() and (name.parent / minari.METADATA).is_file():
        return name.parent  # the whole folder, so that a cached copy notices a change to the metadata
    if name.exists() or ".." in name.parts:
        return name
    local = minari.local_datasets() / name
    return local if minari.data_folder(local) else name


def find_format(path: Path) -> Format | None:
    """Return the format that `path` is in. Return None if it is not another tool's dataset."""
    for format in FORMATS.values():
        if format.matches and format.matches(path):
            return format
    if not _is_hdf5_file(path):
        return None
    try:
        return _find_hdf5_format(path)
    except hdf5.FAULTS:  # it may be a store, and if it is not, the message for a damaged store fits as well
        return None if _is_named_like_store(path) else FORMATS["d4rl"]


def _is_hdf5_file(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        return hdf5.has_signature(path)
    except OSError:
        return False


def _is_named_like_store(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES["hdf5"]


def _find_hdf5_format(path: Path) -> Format | None:
    """Tell the format by the names in the file.

    It looks as a store's reader does: between commits, and with no HDF5 lock that would stop a writer.
    """
    if journal.journal_path(path.resolve()).exists():
        return None  # only a store has a journal
    with journal.committed_content(path.resolve()) as content, h5py.File(content, "r") as file:
        is_store = "offrl" in file.attrs or (_has(file, "episode_end") and _has(file, "final_obs"))
        if is_store:
            return None
        for format in FORMATS.values():
            if format.hdf5_names and all(_has(file, name) for name in format.hdf5_names):
                return format
        if len(file) or not _is_named_like_store(path):
            return FORMATS["d4rl"]  # whose reader lists what the file holds, if it is of no known layout
        return None


def _has(group: h5py.Group, pattern: str) -> bool:
    """Say whether a group holds something of this name, without following any link."""
    name, _, rest = pattern.partition("/")
    if "*" in name:
        return any(fnmatchcase(member.decode(errors="replace"), name) for member in group.id)
    if not group.id.links.exists(name.encode()):
        return False
    if not rest:
        return True
    is_plain = group.id.links.get_info(name.encode()).type == h5l.TYPE_HARD
    return is_plain and group.get(name, getclass=True) is h5py.Group and _has(group[name], rest)
