"""HDF5 stores: a chunked dataset for each column, and the header in a root attribute."""

import json
import zlib
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numcodecs import Fletcher32

from offrl.data.schema import limits
from offrl.data.store import journal
from offrl.data.store.backend import CHECKSUM_BYTES
from offrl.data.store.header import Header, damaged
from offrl.data.store.memory_map import map_descriptor
from offrl.errors import OffrlError

NAME = "hdf5"
_GZIP_LEVEL = 1
SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUPERBLOCK_BYTES = 48
# The 1.10 format checksums its own metadata. Aligned chunks can be read in place from a memory map.
_OPTIONS: dict[str, Any] = {"libver": ("v110", "v110"), "alignment_threshold": 4096, "alignment_interval": 4096}


def encode(raw: bytes, compressed: bool) -> bytes:
    body = zlib.compress(raw, _GZIP_LEVEL) if compressed else raw
    return bytes(Fletcher32().encode(body))


def decode(encoded: np.ndarray, compressed: bool, size: int) -> np.ndarray:
    if len(encoded) <= CHECKSUM_BYTES:
        raise ValueError("is cut short")
    body = encoded[:-CHECKSUM_BYTES]
    try:
        Fletcher32().decode(encoded)
        if compressed:
            return np.frombuffer(zlib.decompressobj().decompress(body.data, size), np.uint8)
    except (RuntimeError, zlib.error) as error:
        raise ValueError("fails its checksum") from error
    return body


def _write_header(file: h5py.File, header: Header) -> None:
    text = json.dumps(header.to_json())
    limits.within(len(text), limits.MOST_LINE_BYTES, "The new header", "bytes of metadata")
    file.attrs.pop("offrl", None)
    file.attrs["offrl"] = np.bytes_(text)


def create(path: Path, header: Header) -> None:
    journal.journal_path(path).unlink(missing_ok=True)
    path.touch()
    with journal.Transaction(path) as transaction:
        # A compressed last chunk moves as it grows. Tracking free space lets later commits reuse its place.
        with h5py.File(transaction, "w", fs_strategy="fsm", fs_persist=True, **_OPTIONS) as file:
            _write_header(file, header)
            for name, column in header.arrays.items():
                file.create_dataset(
                    name,
                    shape=(0, *column.shape),
                    maxshape=(None, *column.shape),
                    dtype=column.dtype,
                    chunks=column.chunk_shape,
                    compression=_GZIP_LEVEL if column.compressed else None,
                    fletcher32=True,
                )
        transaction.commit()


def clear_for(path: Path) -> None:
    if path.is_dir():
        raise OffrlError(f"{path} is a folder, so offrl will not replace it. Choose another name.")
    if path.exists():
        journal.roll_back(path)
    journal.journal_path(path).unlink(missing_ok=True)


class _Reader:
    """Reads chunks from a memory map of the file.

    It notes where every chunk lies and closes h5py again, because an open handle would block a writer.
    """

    def __init__(self, path: Path) -> None:
        if path.is_dir():
            raise OffrlError(f"{path} is not an offrl store: it is a folder.")
        # Both by column name and chunk index.
        self._extents: dict[tuple[str, int], slice] = {}  # where the full chunks lie in the file
        self._last_chunks: dict[tuple[str, int], np.ndarray] = {}  # copies of those that are not full
        with journal.committed_content(path.resolve()) as content:
            start = content.read(min(len(SIGNATURE), content.size))
            if not (start and SIGNATURE.startswith(start)):
                raise OffrlError(f"{path} is not an offrl store: it does not begin as an HDF5 file does.")
            try:
                self._read_structure(path, content)
            except OffrlError:
                raise
            except (OSError, RuntimeError, ValueError) as error:
                is_short = "truncated file" in str(error) or content.size < _SUPERBLOCK_BYTES
                raise damaged(path, "the file is cut short" if is_short else str(error)) from error
            self._map = map_descriptor(content.descriptor)

    def _read_structure(self, path: Path, content: journal.PatchedFile) -> None:
        """Read the header, and find every chunk."""
        with h5py.File(content, "r") as file:
            if "offrl" not in file.attrs:
                raise OffrlError(f"{path} is not an offrl store: it is HDF5, without an offrl header.")
            self.header = Header.from_json(limits.metadata(file.attrs["offrl"], path), path)
            for name in self.header.arrays:
                array = self._checked_array(file, name)
                self._locate_chunks(array, name, content)

    def _checked_array(self, file: h5py.File, name: str) -> h5py.Dataset:
        """Open a column, if no link leads to it and it is laid out as the header says."""
        parts = name.split("/")
        for depth in range(1, len(parts) + 1):
            link = file.get("/".join(parts[:depth]), getlink=True)
            if not isinstance(link, h5py.HardLink):
                raise ValueError(f'column "{name}" is missing, or is a link')
        array = file[name]
        column = self.header.arrays[name]
        if not isinstance(array, h5py.Dataset) or array.dtype != column.dtype or array.chunks != column.chunk_shape:
            raise ValueError(f'column "{name}" is not laid out as its header says')
        return array

    def _locate_chunks(self, array: h5py.Dataset, name: str, content: journal.PatchedFile) -> None:
        column = self.header.arrays[name]
        length = self.header.length(name)
        chunks: list[Any] = []
        array.id.chunk_iter(chunks.append)
        for chunk in chunks:
            start = chunk.chunk_offset[0]
            key = name, start // column.chunk_rows
            if start + column.chunk_rows <= length:
                self._extents[key] = slice(chunk.byte_offset, chunk.byte_offset + chunk.size)
            elif start < length:  # an append rewrites a chunk that is not full, so keep a copy
                content.seek(chunk.byte_offset)
                copy = content.read(min(chunk.size, column.most_encoded_bytes))
                self._last_chunks[key] = np.frombuffer(copy, np.uint8)

    def size(self, name: str, index: int) -> int:
        return len(self.chunk(name, index))

    def chunk(self, name: str, index: int) -> np.ndarray:
        if (name, index) in self._last_chunks:
            return self._last_chunks[name, index]
        return self._map[self._extents[name, index]]


class _Writer:
    """Writes chunks. The file is open for one transaction at a time, so it is closed and whole between commits."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path.resolve()
        self._open: tuple[journal.Transaction, h5py.File] | None = None
        journal.roll_back(self._path)

    def _begin(self) -> tuple[journal.Transaction, h5py.File]:
        """Return the transaction in progress and h5py's view of it, beginning one if there is none."""
        if self._open is None:
            transaction = journal.Transaction(self._path)
            self._open = transaction, h5py.File(transaction, "r+", **_OPTIONS)
        return self._open

    def put(self, name: str, index: int, encoded: bytes) -> None:
        transaction, file = self._begin()
        array = file[name]
        start = index * array.chunks[0]
        # Only as far as the chunk's first row: `commit` must grow the array, as shrinking rewrites chunks.
        array.resize(max(len(array), start + 1), axis=0)
        corner = (start,) + (0,) * (array.ndim - 1)
        array.id.write_direct_chunk(corner, encoded)
        transaction.check()

    def commit(self, header: Header) -> None:
        transaction, file = self._begin()
        for name in header.arrays:
            file[name].resize(header.length(name), axis=0)
        _write_header(file, header)
        file.close()
        transaction.commit()
        self._open = None

    def close(self) -> None:
        if self._open is not None:
            transaction, file = self._open
            self._open = None
            file.close()
            transaction.abort()


open_reader = _Reader
open_writer = _Writer
