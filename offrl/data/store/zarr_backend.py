"""Zarr v3 stores: a file for each chunk, and the header in the root group's attributes.

Every file is replaced by rename and the header goes last, so a crash leaves the previous commit whole.
Chunks are written here and not through zarr, which never syncs and skips chunks that are all zero.
"""

import json
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import Zstd

from offrl import files
from offrl.data.schema import limits
from offrl.data.store.backend import CHECKSUM_BYTES
from offrl.data.store.header import Header, damaged
from offrl.data.store.memory_map import map_file
from offrl.errors import OffrlError

NAME = "zarr"
_ZSTD = Zstd(level=3)


def _checksum(body: bytes) -> bytes:
    return google_crc32c.value(body).to_bytes(CHECKSUM_BYTES, "little")


def encode(raw: bytes, compressed: bool) -> bytes:
    body = bytes(_ZSTD.encode(raw)) if compressed else raw
    return body + _checksum(body)


def decode(encoded: np.ndarray, compressed: bool, size: int) -> np.ndarray:
    body = encoded[:-CHECKSUM_BYTES]
    if _checksum(body.tobytes()) != encoded[-CHECKSUM_BYTES:].tobytes():
        raise ValueError("fails its checksum")
    if not compressed:
        return body
    try:
        return _ZSTD.decode(body, out=np.empty(size, np.uint8))
    except RuntimeError as error:
        raise ValueError("cannot be decompressed") from error


def create(path: Path, header: Header) -> None:
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec

    root = zarr.create_group(path, zarr_format=3, attributes={"offrl": header.to_json()})
    for name, column in header.arrays.items():
        root.create_array(
            name,
            shape=(0, *column.shape),
            dtype=column.dtype,
            chunks=column.chunk_shape,
            chunk_key_encoding={"name": "default", "separator": "."},
            compressors=[ZstdCodec(level=_ZSTD.level), Crc32cCodec()] if column.compressed else Crc32cCodec(),
        )
    for written in path.rglob("*"):
        files.sync(written)


def clear_for(path: Path) -> None:
    if not path.exists() or (path / "zarr.json").is_file():
        return
    if path.is_file() or any(path.iterdir()):
        raise OffrlError(f"{path} is not a Zarr store, so offrl will not replace it. Choose another name.")


def _chunk_key(header: Header, name: str, index: int) -> str:
    """Name a chunk's file within the store, such as `obs/c.3.0`. Only the first axis is divided into chunks."""
    return f"{name}/c.{index}" + ".0" * len(header.arrays[name].shape)


def _read_metadata(path: Path, key: str = "zarr.json") -> Any:
    limits.within((path / key).stat().st_size, limits.MOST_LINE_BYTES, path, "bytes of metadata")
    try:
        return limits.metadata((path / key).read_bytes(), path)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise damaged(path, f"{key} is not valid JSON") from None


def _encode_metadata(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


class _Reader:
    """Maps a chunk's file when it is asked for, and raises if the store was replaced since it was opened."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        # While it is open, the file system cannot give this inode to a store that replaces this one.
        descriptor = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self._identity = os.fstat(descriptor).st_ino
        try:
            content = _read_metadata(path)["attributes"]["offrl"]
        except (FileNotFoundError, NotADirectoryError, KeyError, TypeError):
            raise OffrlError(f"{path} is not an offrl store: it has no zarr.json with an offrl header.") from None
        self.header = Header.from_json(content, path)
        with self._unreplaced():
            for name in self.header.arrays:
                self._check_layout(path, name)

    def _check_layout(self, path: Path, name: str) -> None:
        column = self.header.arrays[name]
        try:
            array = _read_metadata(path, f"{name}/zarr.json")
        except FileNotFoundError:
            raise damaged(path, f"{name}/zarr.json is missing") from None
        chunk_shape = array["chunk_grid"]["configuration"]["chunk_shape"]
        if array["data_type"] != column.dtype or chunk_shape != list(column.chunk_shape):
            raise damaged(path, f'column "{name}" is not laid out as its header says')

    @contextmanager
    def _unreplaced(self) -> Iterator[None]:
        """Raise after the block if the folder is no longer the one that was opened, in place of any other error."""
        try:
            yield
        finally:
            if not self._path.exists() or self._path.stat().st_ino != self._identity:
                raise OffrlError(f"{self._path} was replaced or removed after it was opened. Open it again.")

    def size(self, name: str, index: int) -> int:
        try:
            return os.stat(f"{self._path}/{_chunk_key(self.header, name, index)}").st_size
        except FileNotFoundError:
            with self._unreplaced():
                raise KeyError(index) from None

    def chunk(self, name: str, index: int) -> np.ndarray:
        with self._unreplaced():
            try:
                return map_file(self._path / _chunk_key(self.header, name, index))
            except FileNotFoundError:
                raise KeyError(index) from None


class _Writer:
    """Writes each chunk under a hidden name, and renames them all at a commit."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path
        self._header = header
        self._waiting: dict[Path, Path] = {}  # drafts by the file that each will become

    def _write_draft(self, path: Path, content: bytes) -> None:
        draft = files.beside(path, "draft")
        self._waiting[path] = draft
        draft.write_bytes(content)
        with draft.open("rb", buffering=0) as file:
            files.start_syncing(file.fileno(), offset=0, length=0)

    def put(self, name: str, index: int, encoded: bytes) -> None:
        self._write_draft(self._path / _chunk_key(self._header, name, index), encoded)

    def commit(self, header: Header) -> None:
        for name in header.arrays:
            path = self._path / name / "zarr.json"
            array = json.loads(path.read_bytes())
            array["shape"][0] = header.length(name)
            self._write_draft(path, _encode_metadata(array))
        self._publish_drafts()
        self._write_header(header)

    def _publish_drafts(self) -> None:
        # Waiting for all files together takes little longer than waiting for one.
        for draft in self._waiting.values():
            files.sync(draft)
        for path, draft in self._waiting.items():
            os.replace(draft, path)
        for folder in {path.parent for path in self._waiting}:
            files.sync(folder)
        self._waiting.clear()

    def _write_header(self, header: Header) -> None:
        path = self._path / "zarr.json"
        root = json.loads(path.read_bytes())
        root["attributes"]["offrl"] = header.to_json()
        text = _encode_metadata(root)
        limits.within(len(text), limits.MOST_LINE_BYTES, "The new header", "bytes of metadata")
        files.write_file(path, text)

    def close(self) -> None:
        """Delete the drafts. Readers ignore rows past the committed count, and the next append replaces them."""
        for draft in self._waiting.values():
            draft.unlink(missing_ok=True)


open_reader = _Reader
open_writer = _Writer
