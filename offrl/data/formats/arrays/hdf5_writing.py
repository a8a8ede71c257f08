"""Gives the exporters an HDF5 file that survives a full disk, and a walk through a store's episodes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.store import journal
from offrl.data.store.outgoing import verified_transitions
from offrl.data.store.reader import Store
from offrl.errors import notify

_GZIP_LEVEL = 1  # of images


class Output:
    """An HDF5 file whose arrays, of known length, are filled from top to bottom."""

    def __init__(self, file: h5py.File, transaction: journal.Transaction) -> None:
        self.file = file
        self._transaction = transaction

    def put(self, name: str, values: np.ndarray, start: int, length: int) -> None:
        """Write `values` from row `start` of an array of `length` rows. The first rows create it."""
        if start == 0:
            is_image = values.dtype == np.uint8 and values.ndim > 2
            layout = {"chunks": (1, *values.shape[1:]), "compression": _GZIP_LEVEL} if is_image else {}
            array = self.file.create_dataset(name, (length, *values.shape[1:]), values.dtype, **layout)
        else:
            array = self.file[name]
        array[start : start + len(values)] = values
        self._transaction.check()


@contextmanager
def creating(path: Path) -> Iterator[Output]:
    """Create an HDF5 file to write to."""
    # h5py's own driver crashes the process on a full disk. A transaction holds the error until it can be raised.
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
        """Return an observed column, with the final observation after the episode's last row."""
        values = self.columns[name]
        return np.concatenate([values, self.columns[f"next_{name}"][-1:]]) if self.is_last else values


def pieces(store: Store) -> Iterator[Piece]:
    """Yield every episode in order, in as many pieces as it has blocks."""
    starts = store.episodes["start"]
    lengths = store.episodes["length"]
    for block_start, block in verified_transitions(store):
        block_stop = block_start + len(block["reward"])
        first_episode = int(np.searchsorted(starts, block_start, "right")) - 1
        stop_episode = int(np.searchsorted(starts, block_stop))
        for episode in range(first_episode, stop_episode):
            offset = int(starts[episode]) - block_start  # negative if the episode began in an earlier block
            length = int(lengths[episode])
            rows = slice(max(offset, 0), offset + length)
            columns = {name: column[rows] for name, column in block.items()}
            yield Piece(episode, max(-offset, 0), length, columns)


def warn_of_losses(schema: Schema, tool: str, lost: Sequence[str]) -> None:
    """Warn of what an export has `lost`, and of a log's names and labels, which no tool's format keeps."""
    lost = list(lost)
    if schema.encoding:
        lost.append("the log's column names")
    if schema.labels():
        lost.append("the labels that its ids stand for")
    if lost:
        notify(f"The {tool} format has no place for {'; '.join(lost)}. Keep a store too, if you need that.")
