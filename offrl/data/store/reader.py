"""Reading a store's columns, with every chunk checked against its checksum."""

import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from offrl import files
from offrl.data.store.backend import backend_for
from offrl.data.store.header import damaged
from offrl.errors import OffrlError

_CHECKSUM_BYTES = 4
# What JSON of the wrong form raises, here and in NumPy and Gymnasium.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, AssertionError, OverflowError, RecursionError)


class Store:
    def __init__(self, path: Path, hold: object = None) -> None:
        self._hold = hold  # keeps a download in the cache
        files.recover(path)
        if not path.exists():
            raise OffrlError(f"{path} does not exist{_how_to_get(path)}")
        self.path = path
        self.backend = backend_for(path)
        self._zeros_verified: set[str] = set()
        try:
            self._reader = self.backend.open_reader(path)
            self.header = self._reader.header
            for name in self.header.columns:
                self._check_present(name)
        except OffrlError:
            raise
        except OSError as error:
            raise self._unreadable(error) from error
        except _MALFORMED as error:
            raise damaged(path, f"its header or structure is malformed ({error!s:.200})") from error

    def _unreadable(self, error: OSError) -> OffrlError:
        return OffrlError(f"Cannot read {error.filename or self.path}: {error.strerror or error}.")

    def _check_present(self, name: str) -> None:
        """Callers allocate by the header's counts, so those must be backed by chunks."""
        column = self.header.columns[name]
        least = _CHECKSUM_BYTES + (1 if column.compressed else column.chunk_bytes)
        for index in range(self.chunk_count(name)):
            try:
                size = self._reader.size(name, index)
            except KeyError:
                raise damaged(self.path, f'chunk {index} of "{name}" is missing') from None
            if not least <= size <= column.most_encoded_bytes:
                raise damaged(self.path, f'chunk {index} of "{name}" is {"cut short" if size < least else "too long"}')

    def chunk(self, name: str, index: int) -> np.ndarray:
        """The committed rows of one chunk: read-only, and in place unless the column is compressed."""
        column = self.header.columns[name]
        size = column.chunk_bytes
        where = f'chunk {index} of "{name}"'
        try:
            encoded = self._reader.chunk(name, index)
        except KeyError:
            raise damaged(self.path, f"{where} is missing") from None
        except OSError as error:
            raise self._unreadable(error) from error
        try:
            raw = self.backend.decode(encoded, column.compressed, size)
        except ValueError as error:
            raise damaged(self.path, f"{where} {error}") from error
        if len(raw) != size:
            raise damaged(self.path, f"{where} has {len(raw)} bytes, not {size}")
        if not encoded[-_CHECKSUM_BYTES:].any():
            self._verify_zeros(name)
        rows = raw.view(column.dtype).reshape(column.chunk_rows, *column.shape)
        return rows[: self.header.length(name) - index * column.chunk_rows]

    def unchecked_chunks(self, name: str) -> list[np.ndarray]:
        """The chunks of an uncompressed column, mapped but not read. The caller must see to their checksums."""
        column, length, chunks = self.header.columns[name], self.header.length(name), []
        for index in range(self.chunk_count(name)):
            try:
                raw = self._reader.chunk(name, index)[:-_CHECKSUM_BYTES]
                rows = raw.view(column.dtype).reshape(column.chunk_rows, *column.shape)
            except (KeyError, OSError, ValueError):
                rows = self.chunk(name, index)  # says what is wrong
            chunks.append(rows[: length - index * column.chunk_rows])
        return chunks

    def _verify_zeros(self, name: str) -> None:
        """The fletcher32 of zeros is zero, so only the column's checksum tells them from a chunk that was wiped."""
        if name not in self._zeros_verified:
            self._zeros_verified.add(name)
            try:
                self.verify(name)
            except BaseException:
                self._zeros_verified.discard(name)
                raise

    def chunk_count(self, name: str) -> int:
        return -(-self.header.length(name) // self.header.columns[name].chunk_rows)

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        return (self.chunk(name, index) for index in range(self.chunk_count(name)))

    def verify(self, name: str, parts: Iterable[np.ndarray] | None = None) -> None:
        """Check a whole column, or `parts` that hold it. A chunk's own checksum misses one in the wrong place."""
        crc32 = 0
        for part in self.chunks(name) if parts is None else parts:
            crc32 = zlib.crc32(part.data, crc32)
        self.check_crc32(name, crc32)

    def check_crc32(self, name: str, crc32: int) -> None:
        if crc32 != self.header.columns[name].crc32:
            raise damaged(self.path, f'column "{name}" does not match the checksum in its header')

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A copy of rows `start` to `stop` of a column, in the dtype that it is stored in."""
        column = self.header.columns[name]
        stop = self.header.length(name) if stop is None else stop
        if stop > self.header.length(name):
            raise damaged(self.path, f'"{name}" has {self.header.length(name):,} entries, and {stop:,} are needed')
        rows = np.empty((stop - start, *column.shape), column.dtype)
        row = start
        while row < stop:
            index, skip = divmod(row, column.chunk_rows)
            part = self.chunk(name, index)[skip : skip + stop - row]
            rows[row - start : row - start + len(part)] = part
            row += len(part)
        if len(rows) == self.header.length(name):
            self.verify(name, [rows])
        return rows


def parts_folder(path: Path) -> Path:
    """Where several workers collect a store."""
    return path.with_name(f"{path.name}.parts")


def _how_to_get(path: Path) -> str:
    if parts_folder(path).is_dir():
        return " yet: its collection is unfinished. Wait for `offrl collect`, or repeat it if it was killed."
    if re.search(r"-v\d+$", path.name):
        return ". Check the path. If it is a Minari dataset's id, run `minari download` first."
    return ". Check the path, or make it with `offrl collect`."
