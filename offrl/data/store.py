"""Reading a store's columns, with every chunk checked against its checksum."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from offrl.data.backend import backend_for
from offrl.data.header import damaged
from offrl.errors import OffrlError


class Store:
    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise OffrlError(f"{path} does not exist. Check the path, or make it with `offrl collect`.")
        self.path = path
        self.backend = backend_for(path)
        try:
            self._reader = self.backend.open_reader(path)
        except (KeyError, TypeError) as error:
            raise damaged(path, f"its header or structure is incomplete ({error})") from error
        self.header = self._reader.header

    def chunk(self, name: str, index: int) -> np.ndarray:
        """The committed rows of one chunk: read-only, and in place unless the column is compressed."""
        column = self.header.columns[name]
        size = column.chunk_rows * column.row_bytes
        where = f'chunk {index} of "{name}"'
        try:
            encoded = self._reader.chunk(name, index)
        except KeyError:
            raise damaged(self.path, f"{where} is missing") from None
        try:
            raw = self.backend.decode(encoded, column.compressed, size)
        except ValueError as error:
            raise damaged(self.path, f"{where} {error}") from error
        if len(raw) != size:
            raise damaged(self.path, f"{where} has {len(raw)} bytes, not {size}")
        rows = raw.view(column.dtype).reshape(column.chunk_rows, *column.shape)
        return rows[: self.header.length(name) - index * column.chunk_rows]

    def chunk_count(self, name: str) -> int:
        return -(-self.header.length(name) // self.header.columns[name].chunk_rows)

    def chunks(self, name: str) -> Iterator[np.ndarray]:
        return (self.chunk(name, index) for index in range(self.chunk_count(name)))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A copy of rows `start` to `stop` of a column, in the dtype that it is stored in."""
        column = self.header.columns[name]
        stop = self.header.length(name) if stop is None else stop
        rows = np.empty((stop - start, *column.shape), column.dtype)
        row = start
        while row < stop:
            index, skip = divmod(row, column.chunk_rows)
            part = self.chunk(name, index)[skip : skip + stop - row]
            rows[row - start : row - start + len(part)] = part
            row += len(part)
        return rows
