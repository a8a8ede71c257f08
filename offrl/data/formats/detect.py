"""Which tool wrote a dataset, and how to write one for each."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import h5py

from offrl.data.dataset import Dataset
from offrl.data.formats import d3rlpy, d4rl, flat, minari, npz
from offrl.data.formats.arrays import hdf5
from offrl.data.formats.minari_episodes import MAIN_FILE
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.store import journal
from offrl.data.store.backend import SUFFIXES
from offrl.errors import OffrlError

Reader: TypeAlias = Callable[[Path, Reading], Incoming]
Exporter: TypeAlias = Callable[[Dataset, Path, Path], None]
"""Takes the data, a path that does not exist yet to write it to, and the path that this will be renamed to."""

EXPORTERS: dict[str, Exporter] = {"minari": minari.write, "d4rl": d4rl.write, "d3rlpy": d3rlpy.write}
_PICKLE_SUFFIXES = (".pkl", ".pickle", ".pt", ".pth", ".joblib")


def locate(name: Path) -> Path:
    """Where a source lies: at its path, or else in Minari's folder of local datasets."""
    if name.exists():
        # The whole folder, so that a cached copy notices a change to the metadata.
        return name.parent if name.name == MAIN_FILE and (name.parent / minari.METADATA).is_file() else name
    local = minari.local_datasets() / name
    return local if ".." not in name.parts and minari.data_folder(local) else name


def find_reader(path: Path) -> Reader | None:
    """None if `path` is not another tool's dataset."""
    if path.is_dir():
        folder = minari.data_folder(path)
        if folder and not (folder / minari.METADATA).is_file():
            return minari.read if find_reader(folder / MAIN_FILE) is minari.read else None
        return minari.read if folder else None
    if not path.is_file():
        return None
    if path.suffix.lower() == ".npz":
        return npz.read
    if path.suffix.lower() in _PICKLE_SUFFIXES or (path.suffix == ".gz" and path.stem.endswith(_PICKLE_SUFFIXES)):
        return _refuse_pickle
    try:
        if not hdf5.has_signature(path):
            return None
    except OSError:
        return None
    try:
        return None if journal.journal_path(path.resolve()).exists() else _hdf5_reader(path)
    except hdf5.FAULTS:  # it may be a store, and if it is not, the message for a damaged store fits as well
        return None if path.suffix.lower() in SUFFIXES["hdf5"] else d4rl.read


def _hdf5_reader(path: Path) -> Reader | None:
    """Looks as a store's reader does: between commits, and with no HDF5 lock that would stop a writer."""
    with journal.committed_content(path.resolve()) as content, h5py.File(content, "r") as file:

        def has(*names: str) -> bool:
            return any(file.id.links.exists(name.encode()) for name in names)

        if "offrl" in file.attrs or (has("episode_end") and has("final_obs")):
            return None
        if has("num_episodes") and has("columns"):
            return d3rlpy.read
        if has("episode_0"):
            return minari.read if path.name == MAIN_FILE else _refuse_loose_episodes
        is_dataset = sum(has(*flat.NAMES[role]) for role in flat.REQUIRED) > 1
        return d4rl.read if is_dataset or path.suffix.lower() not in SUFFIXES["hdf5"] else None


def _refuse_pickle(path: Path, reading: Reading) -> Incoming:
    raise OffrlError(
        f"{path} is a pickle, which can run any code, so offrl never loads it. If you trust it, load it yourself "
        "and pass its arrays to `offrl.from_arrays` or `numpy.savez`."
    )


def _refuse_loose_episodes(path: Path, reading: Reading) -> Incoming:
    raise OffrlError(
        f"{path} looks like the {MAIN_FILE} of a Minari dataset. Give it that name, beside its {minari.METADATA}."
    )
