"""A store's columns as memory that compiled code can index.

Uncompressed chunks are mapped where they lie. Compressed columns, and Zarr columns with more files than a
process should map, are decoded once into the user's cache folder.
"""

import time
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data import cache
from offrl.data.cache import cache_folder
from offrl.data.store.memory_map import Stamp, map_file, reading_in_order, stamp_of, stamps_under
from offrl.data.store.reader import Store
from offrl.errors import OffrlError, notify

MOST_MAPPED_FILES = 8192  # for one column; Linux allows a process 65,530 maps
MOST_BYTES_IN_MEMORY = 1 << 20  # a compressed column this small is not worth a cache file
FEWEST_BYTES_TO_REMEMBER = 4 << 20  # less is as quick to read again
SETTLING_SECONDS = 2.0  # file times are coarse, so a second change this soon after the first may not show

_ONE_CHUNK_SHIFT = 62  # every row number is below 2**62, and so in chunk 0
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class MappedColumn:
    """A column whose chunks are all in this process's address space.

    Row `r` lies at `addresses[r >> shift] + (r & (2**shift - 1)) * row_bytes`.
    """

    chunks: list[np.ndarray]  # keeps the memory alive
    addresses: np.ndarray
    shift: int
    row_bytes: int
    dtype: np.dtype
    shape: tuple[int, ...]

    @staticmethod
    def over(chunks: list[np.ndarray], shift: int = _ONE_CHUNK_SHIFT) -> "MappedColumn":
        """Make a column of C-contiguous chunks of `2**shift` rows; by default, of one chunk of any length."""
        first = chunks[0]
        addresses = np.array([chunk.ctypes.data for chunk in chunks], np.int64)
        return MappedColumn(chunks, addresses, shift, first[:1].nbytes, first.dtype, first.shape[1:])

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle it without its addresses, because a copy lies at others."""
        return MappedColumn.over, (self.chunks, self.shift)

    def block_rows(self) -> int:
        """Return how many rows a block has by default."""
        return max(_BLOCK_BYTES // self.row_bytes, 1)

    def blocks(self, size: int | None = None) -> Iterator[np.ndarray]:
        """Yield all rows in order, in blocks of a fixed size, so that sums over them do not depend on the chunks."""
        size = size or self.block_rows()
        rows = sum(map(len, self.chunks))
        with reading_in_order(self.chunks):
            for start in range(0, rows, size):
                yield self._copy_rows(start, min(start + size, rows))

    def _copy_rows(self, start: int, stop: int) -> np.ndarray:
        parts = []
        for index in range(start >> self.shift, ((stop - 1) >> self.shift) + 1):
            first_row = index << self.shift
            parts.append(self.chunks[index][max(start - first_row, 0) : stop - first_row])
        return np.concatenate(parts)


def map_column(store: Store, name: str) -> MappedColumn:
    """Map a column. All of it is verified, now or earlier, because reads through the map skip the checksums."""
    column = store.header.columns[name]
    too_many_files = store.path.is_dir() and store.chunk_count(name) > MOST_MAPPED_FILES
    is_large = store.header.length(name) * column.row_bytes > MOST_BYTES_IN_MEMORY
    if too_many_files or (column.compressed and is_large):
        rows = _decoded_in_cache(store, name).view(column.dtype).reshape(-1, *column.shape)
        return MappedColumn.over([rows])

    if column.compressed:
        chunks = list(store.chunks(name))
        store.verify(name, chunks)
    else:
        chunks = store.unchecked_chunks(name)
        _verify_once(store, name, store.path, chunks, lambda: store.verify(name))
    return MappedColumn.over(chunks, shift=column.chunk_rows.bit_length() - 1)


def _verify_once(store: Store, name: str, path: Path, parts: list[np.ndarray], verify: Callable[[], None]) -> None:
    """Call `verify`, unless it passed before on the very files that `parts` map, and those have not changed since."""
    stamps = stamps_under(parts)
    can_remember = sum(part.nbytes for part in parts) >= FEWEST_BYTES_TO_REMEMBER and _are_settled(stamps, path)
    with reading_in_order(parts):
        if can_remember:
            cache.remembered(["verified", store.header.fingerprint(), name, stamps], store.path, verify)
        else:
            verify()


def _are_settled(stamps: list[Stamp], path: Path) -> bool:
    """Say whether the stamps are old enough to show any later change, and are those of the files at `path`."""
    if not stamps or time.time_ns() - max(stamp.changed_ns for stamp in stamps) < SETTLING_SECONDS * 1e9:
        return False
    try:  # a folder's files were mapped just now, but a single file when the store was opened
        return path.is_dir() or stamps == [stamp_of(path.stat())]
    except OSError:
        return False


def _decoded_in_cache(store: Store, name: str) -> np.ndarray:
    """Map the bytes of a column's decoded copy in the cache, which is made if it is missing or wrong."""
    header = store.header
    path = cache_folder() / header.fingerprint() / f"{list(header.columns).index(name)}.bin"

    def verify(content: np.ndarray) -> None:
        if len(content) != header.length(name) * header.columns[name].row_bytes:
            raise OffrlError(f"{path} has the wrong size.")
        _verify_once(store, name, path, [content], lambda: store.verify(name, [content]))

    def decode(draft: Path) -> None:
        if path.exists():
            notify(f"The cache file {path} does not match {store.path}. Decoding it again.")
        crc32 = 0
        with draft.open("wb") as file:
            for chunk in store.chunks(name):
                file.write(chunk.data)
                crc32 = zlib.crc32(chunk.data, crc32)
        store.check_crc32(name, crc32)

    try:
        return cache.add(path, store.path, decode, map_file, verify)
    except OSError as error:
        raise OffrlError(
            f"Cannot decode {store.path} into {path.parent}: {error.strerror}. "
            "Set OFFRL_CACHE to a writable folder with room."
        ) from error
