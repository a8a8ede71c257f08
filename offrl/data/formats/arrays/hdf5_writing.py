"""What the exporters share: an HDF5 file that survives a full disk, and a walk through episodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from offrl.data.dataset import Dataset, store_of
from offrl.data.schema.spaces import Columns
from offrl.data.store import journal
from offrl.data.store.outgoing import transition_blocks
from offrl.errors import notify


class Output:
    """Fills arrays of known length from top to bottom."""

    def __init__(self, file: h5py.File, transaction: journal.Transaction) -> None:
        self.file, self._transaction = file, transaction

    def put(self, name: str, values: np.ndarray, start: int, length: int) -> None:
        if start == 0:
            is_image = values.dtype == np.uint8 and values.ndim > 2
            layout = {"chunks": (1, *values.shape[1:]), "compression": 1} if is_image else {}
            array = self.file.create_dataset(name, (length, *values.shape[1:]), values.dtype, **layout)
        else:
            array = self.file[name]
        array[start : start + len(values)] = values
        self._transaction.check()


@contextmanager
def creating(path: Path) -> Iterator[Output]:
    """h5py's own driver crashes the process on a full disk. A transaction holds the error until it can be raised."""
    path.touch()
    with journal.Transaction(path) as transaction:
        with h5py.File(transaction, "w") as file:
            yield Output(file, transaction)
        transaction.commit()


class Piece(NamedTuple):
    """An episode, or as much of it as lies in one block."""

    episode: int
    start: int  # within the episode
    length: int  # of the episode
    columns: Columns

    @property
    def is_last(self) -> bool:
        return self.start + len(self.columns["reward"]) == self.length

    def with_final(self, name: str) -> np.ndarray:
        """An observed column, with the final observation after the episode's last row."""
        values = self.columns[name]
        return np.concatenate([values, self.columns[f"next_{name}"][-1:]]) if self.is_last else values


def pieces(data: Dataset) -> Iterator[Piece]:
    starts, lengths = (store_of(data).episodes[name] for name in ("start", "length"))
    for low, block in transition_blocks(data):
        high = low + len(block["reward"])
        for episode in range(int(np.searchsorted(starts, low, "right")) - 1, int(np.searchsorted(starts, high))):
            start, length = int(starts[episode]), int(lengths[episode])
            rows = slice(max(start - low, 0), start + length - low)
            yield Piece(episode, max(low - start, 0), length, {name: part[rows] for name, part in block.items()})


def tell_lost(data: Dataset, tool: str, lost: dict[str, bool]) -> None:
    encoding = store_of(data).header.schema.encoding
    lost = lost | {"the log's column names": bool(encoding)}
    lost["the labels that its ids stand for"] = bool(encoding and encoding.labels())
    if names := [what for what, applies in lost.items() if applies]:
        notify(f"The {tool} format has no place for {'; '.join(names)}. Keep a store too, if you need that.")
