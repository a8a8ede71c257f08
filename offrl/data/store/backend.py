"""What a file format must provide. Formats differ only in where they keep encoded chunks."""

from pathlib import Path
from typing import Protocol

import numpy as np

from offrl.data.store.header import Header
from offrl.errors import OffrlError

SUFFIXES = {"hdf5": (".h5", ".hdf5"), "zarr": (".zarr",)}
CHECKSUM_BYTES = 4  # at the end of an encoded chunk, in either format


class ChunkReader(Protocol):
    """Reads the encoded chunks of a store as it was when opened. Later appends do not show."""

    header: Header

    def size(self, name: str, index: int) -> int:
        """Count a chunk's bytes without reading it. It raises `KeyError` if the chunk is missing."""

    def chunk(self, name: str, index: int) -> np.ndarray:
        """Return a chunk's encoded bytes, mapped where possible. It raises `KeyError` if the chunk is missing."""


class ChunkWriter(Protocol):
    """Adds encoded chunks to a store."""

    def put(self, name: str, index: int, encoded: bytes) -> None:
        """Store a chunk. Readers do not see its new rows until `commit`."""

    def commit(self, header: Header) -> None:
        """Make everything that was put durable and visible, all at once."""

    def close(self) -> None:
        """Give up whatever is not committed."""


class Backend(Protocol):
    """A file format for stores. The modules `hdf5_backend` and `zarr_backend` are the two that there are."""

    NAME: str

    def create(self, path: Path, header: Header) -> None:
        """Write a store that has no rows."""

    def open_reader(self, path: Path) -> ChunkReader: ...

    def open_writer(self, path: Path, header: Header) -> ChunkWriter: ...

    def clear_for(self, path: Path) -> None:
        """Get ready to replace `path`, or refuse if it cannot be a store of this format."""

    def encode(self, raw: bytes, compressed: bool) -> bytes:
        """Compress a chunk if asked to, and add its checksum."""

    def decode(self, encoded: np.ndarray, compressed: bool, size: int) -> np.ndarray:
        """Return a chunk's `size` bytes, as a view of `encoded` if it is not compressed. Damage raises `ValueError`."""


def backend_for(path: Path) -> Backend:
    """Choose the format by the suffix of `path`."""
    from offrl.data.store import hdf5_backend, zarr_backend

    if path.suffix.lower() in SUFFIXES["hdf5"]:
        return hdf5_backend
    if path.suffix.lower() in SUFFIXES["zarr"]:
        return zarr_backend
    raise OffrlError(f"{path} is not named like a store. Use a name that ends in .h5, .hdf5 or .zarr.")
