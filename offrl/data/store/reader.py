"""Reading a store's columns, with every chunk checked against its checksum."""

import math
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from offrl import files
from offrl.data.location import Location
from offrl.data.schema.spaces import Columns
from offrl.data.store.backend import CHECKSUM_BYTES, backend_for
from offrl.data.store.header import damaged
from offrl.errors import OffrlError

_ROWS_SUMMED_AT_ONCE = 1 << 18
# What JSON of the wrong form raises, here and in NumPy and Gymnasium.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, AssertionError, OverflowError, RecursionError)


class Store:
    """A store as it was when opened. It is what the rest of offrl works with, behind a public `Dataset`.

    `path` is where the store itself lies. `origin` is what the user named: the store, or the file that it is a
    converted copy of.
    """

    def __init__(self, location: Location | Path, copy_of: Location | None = None) -> None:
        self.location = location if isinstance(location, Location) else Location(location)
        self.origin = copy_of or self.location
        with self.location.named_in_errors():
            self._open(self.location.path)

    def _open(self, path: Path) -> None:
        files.recover(path)
        if not path.exists():
            raise OffrlError(f"{path} does not exist{_how_to_get(path)}")
        self.path = path
        self.backend = backend_for(path)
        self._zeros_verified: set[str] = set()
        try:
            self._reader = self.backend.open_reader(path)
            self.header = self._reader.header
            for name in self.header.arrays:
                self._check_present(name)
        except OffrlError:
            raise
        except OSError as error:
            raise self._unreadable(error) from error
        except _MALFORMED as error:
            raise damaged(path, f"its header or structure is malformed ({error!s:.200})") from error

    @property
    def address(self) -> str:
        """What to call the data in messages: the URL or the path that the user gave."""
        return self.origin.address

    @property
    def is_converted_copy(self) -> bool:
        """Whether the user named some other file, which was converted into this store."""
        return self.origin is not self.location

    @cached_property
    def ends(self) -> np.ndarray:
        """The row after each episode's last."""
        return self.read("episode_end")

    @cached_property
    def episodes(self) -> Columns:
        """Each episode's `start`, `length` and `return`, and whether it was `terminated` or only `truncated`."""
        returns = np.zeros(len(self.ends))
        terminated = np.zeros(len(self.ends), bool)
        for start in range(0, self.header.rows, _ROWS_SUMMED_AT_ONCE):
            stop = min(start + _ROWS_SUMMED_AT_ONCE, self.header.rows)
            episode = np.searchsorted(self.ends, np.arange(start, stop), side="right")
            sums = np.bincount(episode - episode[0], self.read("reward", start, stop))
            returns[episode[0] : episode[-1] + 1] += sums
            terminated[episode[self.read("terminated", start, stop)]] = True
        lengths = np.diff(self.ends, prepend=0)
        return {
            "start": self.ends - lengths,
            "length": lengths,
            "return": returns,
            "terminated": terminated,
            "truncated": ~terminated,
        }

    def mean_return(self) -> float:
        return float(self.episodes["return"].mean())

    def transitions(self, start: int, stop: int | None) -> Columns:
        """Read rows `start` to `stop`, counted as in a slice, by column name: `obs/key`, `next_obs/key`, `reward`."""
        start, stop, _ = slice(start, stop).indices(self.header.rows)
        stop = max(start, stop)
        first_episode, stop_episode = np.searchsorted(self.ends, [start, stop], side="right")
        last_rows = self.ends[first_episode:stop_episode] - 1 - start  # of the episodes that end among these rows
        types = self.header.schema.row_types()
        columns = {name: self.read(name, start, stop).astype(dtype, copy=False) for name, (dtype, _) in types.items()}

        # The next observation is that of the next row, except after an episode's last.
        for name in self.header.schema.observed():
            following = np.roll(columns[name], -1, axis=0)
            if start < stop < self.header.rows:
                following[-1:] = self.read(name, stop, stop + 1)
            following[last_rows] = self.read(f"final_{name}", first_episode, stop_episode)
            columns[f"next_{name}"] = following
        return columns

    def _unreadable(self, error: OSError) -> OffrlError:
        return OffrlError(f"Cannot read {error.filename or self.path}: {error.strerror or error}.")

    def _check_present(self, name: str) -> None:
        """Raise unless every chunk of a column is there, at a possible size: callers allocate by the header."""
        column = self.header.arrays[name]
        least = CHECKSUM_BYTES + (1 if column.compressed else column.chunk_bytes)
        for index in range(self.chunk_count(name)):
            try:
                size = self._reader.size(name, index)
            except KeyError:
                raise damaged(self.path, f'chunk {index} of "{name}" is missing') from None
            if size < least:
                raise damaged(self.path, f'chunk {index} of "{name}" is cut short')
            if size > column.most_encoded_bytes:
                raise damaged(self.path, f'chunk {index} of "{name}" is too long')

    def chunk(self, name: str, index: int) -> np.ndarray:
        """Return the committed rows of one chunk: read-only, and in place unless the column is compressed."""
        column = self.header.arrays[name]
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
        if not encoded[-CHECKSUM_BYTES:].any():
            self._verify_zeros(name)
        rows = raw.view(column.dtype).reshape(column.chunk_shape)
        return rows[: self.header.length(name) - index * column.chunk_rows]

    def unchecked_chunks(self, name: str) -> list[np.ndarray]:
        """Map the chunks of an uncompressed column without reading them. The caller must see to their checksums."""
        column = self.header.arrays[name]
        length = self.header.length(name)
        chunks = []
        for index in range(self.chunk_count(name)):
            try:
                raw = self._reader.chunk(name, index)[:-CHECKSUM_BYTES]
                rows = raw.view(column.dtype).reshape(column.chunk_shape)
            except (KeyError, OSError, ValueError):
                rows = self.chunk(name, index)  # says what is wrong
            chunks.append(rows[: length - index * column.chunk_rows])
        return chunks

    def _verify_zeros(self, name: str) -> None:
        """Verify, once, a column in which a chunk's checksum is zero.

        The fletcher32 of zeros is zero, so only the column's checksum tells them from a chunk that was wiped.
        """
        if name in self._zeros_verified:
            return
        self._zeros_verified.add(name)  # beforehand, because `verify` reads that chunk again
        try:
            self.verify(name)
        except BaseException:
            self._zeros_verified.discard(name)
            raise

    def chunk_count(self, name: str) -> int:
        return math.ceil(self.header.length(name) / self.header.arrays[name].chunk_rows)

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        return (self.chunk(name, index) for index in range(self.chunk_count(name)))

    def verify(self, name: str, parts: Iterable[np.ndarray] | None = None) -> None:
        """Check a whole column, or `parts` that hold it. A chunk's own checksum misses one in the wrong place."""
        if parts is None:
            parts = self.chunks(name)
        crc32 = 0
        for part in parts:
            crc32 = zlib.crc32(part.data, crc32)
        self.check_crc32(name, crc32)

    def check_crc32(self, name: str, crc32: int) -> None:
        if crc32 != self.header.arrays[name].crc32:
            raise damaged(self.path, f'column "{name}" does not match the checksum in its header')

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Copy rows `start` to `stop` of a column, in the dtype that it is stored in."""
        column = self.header.arrays[name]
        length = self.header.length(name)
        if stop is None:
            stop = length
        if stop > length:
            raise damaged(self.path, f'"{name}" has {length:,} entries, and {stop:,} are needed')

        rows = np.empty((stop - start, *column.shape), column.dtype)
        done = 0
        while done < len(rows):
            index, skip = divmod(start + done, column.chunk_rows)
            part = self.chunk(name, index)[skip : skip + len(rows) - done]
            rows[done : done + len(part)] = part
            done += len(part)
        if len(rows) == length:
            self.verify(name, [rows])
        return rows


def parts_folder(path: Path) -> Path:
    """Name the folder in which several workers collect the parts of a store."""
    return path.with_name(f"{path.name}.parts")


def _how_to_get(path: Path) -> str:
    """Finish the message that a store does not exist, with the likeliest remedy."""
    if parts_folder(path).is_dir():
        return " yet: its collection is unfinished. Wait for `offrl collect`, or repeat it if it was killed."
    if re.search(r"-v\d+$", path.name):
        return ". Check the path. If it is a Minari dataset's id, run `minari download` first."
    return ". Check the path, or make it with `offrl collect`."
