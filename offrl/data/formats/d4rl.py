"""Reads and writes D4RL's HDF5 files: one array a field, one row a transition. d3rlpy 1 wrote nearly the same."""

from pathlib import Path

from offrl.data.formats import flat
from offrl.data.formats.arrays import hdf5, hdf5_writing
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.schema import spaces
from offrl.data.store.outgoing import verified_transitions
from offrl.data.store.reader import Store
from offrl.errors import OffrlError

_IN_INFOS = ("action_mask", "next_action_mask", "propensity")


def read(path: Path, reading: Reading) -> Incoming:
    file = hdf5.File(path, reading)
    flat.check_layout(reading, file.names(), file.walk())
    names = _array_names(file)
    format = "d3rlpy" if "episode_terminals" in names else "d4rl"
    return flat.read(reading, format, names, file.array)


def _array_names(file: hdf5.File) -> list[str]:
    """List what is at the root, with the groups of infos and of observations replaced by their members."""
    names = file.names()
    if infos := file.names("infos"):
        names = [name for name in names if name != "infos"]
        names += [f"infos/{name}" for name in infos]
    for role in ("obs", "next_obs"):
        if group := flat.name_for(role, names):
            place = names.index(group)
            names[place : place + 1] = file.parts(group)
    return names


def write(store: Store, draft: Path, path: Path) -> None:
    schema = store.header.schema
    for what, space in [("observations", schema.observation_space), ("actions", schema.action_space)]:
        if not isinstance(space, spaces.Leaf):
            raise OffrlError(
                f"D4RL holds {what} as one array, and those of {store.origin.path} are {spaces.describe(space)}. "
                "Pass --to minari."
            )

    with hdf5_writing.creating(draft) as output:
        for start, block in verified_transitions(store):
            for column, values in block.items():
                name = f"infos/{column}" if column in _IN_INFOS else flat.usual_name(column)
                output.put(name, values, start, store.header.rows)
    hdf5_writing.warn_of_losses(schema, "D4RL", [])
