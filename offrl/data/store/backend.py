"""What a file format must provide. Formats differ only in where they keep encoded chunks."""

from pathlib import Path
from typing import Protocol

import numpy as np

from offrl.data.store.header import Header
from offrl.errors import OffrlError

SUFFIXES = {"hdf5": (".h5", ".hdf5"), "zarr": (".zarr",)}


class ChunkReader(Protocol):
    """A store as it was when opened. Later appends do not show."""

    header: Header

    def size(self, name: str, index: int) -> int:
        """How many bytes a chunk takes, without reading it. `KeyError` if it is missing."""

    def chunk(self, name: str, index: int) -> np.ndarray:
        """A chunk's encoded bytes, mapped where possible. `KeyError` if it is missing."""


class ChunkWriter(Protocol):
    def put(self, name: str, index: int, encoded: bytes) -> None:
        """Store a chunk. Readers do not see its new rows until `commit`."""

    def commit(self, header: Header) -> None:
        """Make everything that was put durable and visible, all at once."""

    def close(self) -> None:
        """Give up whatever is not committed."""


class Backend(Protocol):
    NAME: str

    def create(self, path: Path, header: Header) -> None:
        """Write a store that has no rows."""

    def open_reader(self, path: Path) -> ChunkReader: ...

    def open_writer(self, path: Path, header: Header) -> ChunkWriter: ...

    def clear_for(self, path: Path) -> None:
        """Get ready to replace `path`, or refuse if it cannot be a store of this format."""

    def encode(self, raw: bytes, compressed: bool) -> bytes: ...

    def decode(self, encoded: np.ndarray, compressed: bool, size: int) -> np.ndarray:
        """A chunk's `size` bytes: a view of `encoded` if it is not compressed. `ValueError` if damaged."""


def backend_for(path: Path) -> Backend:
    from offrl.data.store import hdf5_backend, zarr_backend

    if path.suffix.lower() in SUFFIXES["hdf5"]:
        return hdf5_backend
    if path.suffix.lower() in SUFFIXES["zarr"]:
        return zarr_backend
    raise OffrlError(f"{path} is not named like a store. Use a name that ends in .h5, .hdf5 or .zarr.")
