"""A store's columns as memory that compiled code can index.

Uncompressed chunks are mapped where they lie. Compressed columns, and Zarr columns with more files than a
process should map, are decoded once into the user's cache folder.
"""

import os
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from offrl.data.memory_map import map_file
from offrl.data.store import Store
from offrl.errors import OffrlError, notify

MOST_MAPPED_FILES = 8192  # for one column; Linux allows a process 65,530 maps
MOST_BYTES_IN_MEMORY = 1 << 20  # a compressed column this small is not worth a cache file


@dataclass(frozen=True)
class MappedColumn:
    """Row `r` lies at `addresses[r >> shift] + (r & (2**shift - 1)) * row_bytes`."""

    chunks: list[np.ndarray]  # keeps the memory alive
    addresses: np.ndarray
    shift: int
    row_bytes: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @staticmethod
    def over(chunks: list[np.ndarray], shift: int = 62) -> "MappedColumn":
        """Over C-contiguous chunks of `2**shift` rows; by default, over one chunk of any length."""
        first = chunks[0]
        addresses = np.array([chunk.ctypes.data for chunk in chunks], np.int64)
        return MappedColumn(chunks, addresses, shift, first[:1].nbytes, first.dtype, first.shape[1:])

    def blocks(self) -> Iterator[np.ndarray]:
        """All rows in order, in pieces of a fixed size, so that sums over them do not depend on the chunks."""
        size, rows = max((1 << 20) // self.row_bytes, 1), sum(map(len, self.chunks))
        for start in range(0, rows, size):
            stop = min(start + size, rows)
            touched = range(start >> self.shift, ((stop - 1) >> self.shift) + 1)
            firsts = [(self.chunks[index], index << self.shift) for index in touched]
            yield np.concatenate([chunk[max(start - first, 0) : stop - first] for chunk, first in firsts])


def cache_folder() -> Path:
    if chosen := os.environ.get("OFFRL_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "offrl"


def map_column(store: Store, name: str) -> MappedColumn:
    """Map a column. This verifies all of it, because reads through the map skip the checksums."""
    column = store.header.columns[name]
    too_many_files = store.path.is_dir() and store.chunk_count(name) > MOST_MAPPED_FILES
    is_large = store.header.length(name) * column.row_bytes > MOST_BYTES_IN_MEMORY
    if too_many_files or (column.compressed and is_large):
        return MappedColumn.over([_cached(store, name).view(column.dtype).reshape(-1, *column.shape)])
    chunks = list(store.chunks(name))
    store.verify(name, chunks)
    return MappedColumn.over(chunks, column.chunk_rows.bit_length() - 1)


def _cached(store: Store, name: str) -> np.ndarray:
    header = store.header
    path = cache_folder() / header.fingerprint() / f"{list(header.columns).index(name)}.bin"
    if path.exists():
        content, column = map_file(path), header.columns[name]
        if len(content) == header.length(name) * column.row_bytes and zlib.crc32(content.data) == column.crc32:
            return content
        notify(f"The cache file {path} does not match {store.path}. Decoding it again.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            with draft.open("wb") as file:
                for chunk in store.chunks(name):
                    file.write(chunk.data)
            content = map_file(draft)
            store.verify(name, [content])
            draft.replace(path)
    except OSError as error:
        raise OffrlError(
            f"Cannot decode {store.path} into {path.parent}: {error.strerror}. "
            "Set OFFRL_CACHE to a writable folder with room."
        ) from error
    return content
