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
from offrl.data.store.header import Header, damaged
from offrl.data.store.memory_map import map_file
from offrl.errors import OffrlError

NAME = "zarr"
_ZSTD = Zstd(level=3)


def encode(raw: bytes, compressed: bool) -> bytes:
    body = bytes(_ZSTD.encode(raw)) if compressed else raw
    return body + google_crc32c.value(body).to_bytes(4, "little")


def decode(encoded: np.ndarray, compressed: bool, size: int) -> np.ndarray:
    body = encoded[:-4]
    if google_crc32c.value(body.tobytes()).to_bytes(4, "little") != encoded[-4:].tobytes():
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
    for name, column in header.columns.items():
        root.create_array(
            name,
            shape=(0, *column.shape),
            dtype=column.dtype,
            chunks=(column.chunk_rows, *column.shape),
            chunk_key_encoding={"name": "default", "separator": "."},
            compressors=[ZstdCodec(level=_ZSTD.level), Crc32cCodec()] if column.compressed else Crc32cCodec(),
        )
    for written in path.rglob("*"):
        files.sync(written)


def clear_for(path: Path) -> None:
    if path.exists() and not (path / "zarr.json").is_file() and (path.is_file() or any(path.iterdir())):
        raise OffrlError(f"{path} is not a Zarr store, so offrl will not replace it. Choose another name.")


def _chunk_key(header: Header, name: str, index: int) -> str:
    return f"{name}/c.{index}" + ".0" * len(header.columns[name].shape)


def _metadata(path: Path, key: str = "zarr.json") -> Any:
    limits.within((path / key).stat().st_size, limits.MOST_LINE_BYTES, path, "bytes of metadata")
    try:
        return limits.metadata((path / key).read_bytes(), path)
    except (json.JSONDecodeError, UnicodeDecodeError):
        raise damaged(path, f"{key} is not valid JSON") from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        # While it is open, the file system cannot give this inode to a store that replaces this one.
        descriptor = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self._identity = os.fstat(descriptor).st_ino
        try:
            content = _metadata(path)["attributes"]["offrl"]
        except (FileNotFoundError, NotADirectoryError, KeyError, TypeError):
            raise OffrlError(f"{path} is not an offrl store: it has no zarr.json with an offrl header.") from None
        self.header = Header.from_json(content, path)
        with self._unreplaced():
            for name in self.header.columns:
                self._check_layout(path, name)

    def _check_layout(self, path: Path, name: str) -> None:
        column = self.header.columns[name]
        try:
            array = _metadata(path, f"{name}/zarr.json")
        except FileNotFoundError:
            raise damaged(path, f"{name}/zarr.json is missing") from None
        layout = column.dtype, [column.chunk_rows, *column.shape]
        if (array["data_type"], array["chunk_grid"]["configuration"]["chunk_shape"]) != layout:
            raise damaged(path, f'column "{name}" is not laid out as its header says')

    @contextmanager
    def _unreplaced(self) -> Iterator[None]:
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
    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._header = path, header
        self._waiting: dict[Path, Path] = {}  # drafts by the file that each will become

    def _write(self, path: Path, content: bytes) -> None:
        self._waiting[path] = draft = files.beside(path, "draft")
        draft.write_bytes(content)
        with draft.open("rb", buffering=0) as file:
            files.start_syncing(file.fileno(), 0, 0)

    def put(self, name: str, index: int, encoded: bytes) -> None:
        self._write(self._path / _chunk_key(self._header, name, index), encoded)

    def commit(self, header: Header) -> None:
        for name in header.columns:
            array = json.loads((self._path / name / "zarr.json").read_bytes())
            array["shape"][0] = header.length(name)
            self._write(self._path / name / "zarr.json", json.dumps(array, indent=2).encode() + b"\n")
        # Waiting for all files together takes little longer than waiting for one.
        for draft in self._waiting.values():
            files.sync(draft)
        for path, draft in self._waiting.items():
            os.replace(draft, path)
        for folder in {path.parent for path in self._waiting}:
            files.sync(folder)
        self._waiting.clear()
        root = json.loads((self._path / "zarr.json").read_bytes())
        root["attributes"]["offrl"] = header.to_json()
        text = json.dumps(root, indent=2).encode() + b"\n"
        limits.within(len(text), limits.MOST_LINE_BYTES, "The new header", "bytes of metadata")
        files.write_file(self._path / "zarr.json", text)

    def close(self) -> None:
        """Readers ignore rows past the committed count, and the next append replaces them."""
        for draft in self._waiting.values():
            draft.unlink(missing_ok=True)


open_reader = _Reader
open_writer = _Writer
