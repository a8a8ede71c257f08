"""D4RL's HDF5 files: one array a field, one row a transition. d3rlpy 1 wrote nearly the same."""

from pathlib import Path

from offrl.data.dataset import Dataset
from offrl.data.formats import flat
from offrl.data.formats.arrays import hdf5, hdf5_writing
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.schema import spaces
from offrl.data.store.outgoing import transition_blocks
from offrl.errors import OffrlError

_IN_INFOS = ("action_mask", "next_action_mask", "propensity")


def read(path: Path, reading: Reading) -> Incoming:
    file = hdf5.File(path, reading)
    names = file.names()
    if infos := [f"infos/{name}" for name in file.names("infos")]:
        names = [name for name in names if name != "infos"] + infos
    for role in ("obs", "next_obs"):
        if group := next((name for name in flat.NAMES[role] if name in names), None):
            place = names.index(group)
            names[place : place + 1] = file.parts(group)
    return flat.read(reading, "d3rlpy" if "episode_terminals" in names else "d4rl", names, file.array)


def write(data: Dataset, draft: Path, path: Path) -> None:
    for what, space in [("observations", data.observation_space), ("actions", data.action_space)]:
        if not isinstance(space, spaces.Leaf):
            raise OffrlError(
                f"D4RL holds {what} as one array, and those of {data.path} are {spaces.describe(space)}. "
                "Pass --to minari."
            )
    with hdf5_writing.creating(draft) as output:
        for start, block in transition_blocks(data):
            for name, values in block.items():
                output.put(f"infos/{name}" if name in _IN_INFOS else flat.NAMES[name][0], values, start, len(data))
    hdf5_writing.tell_lost(data, "D4RL", {})
