"""Zarr v3 stores: a file for each chunk, and the header in the root group's attributes.

Every file is replaced by rename and the header goes last, so a crash leaves the previous commit whole.
Chunks are written here and not through zarr, which never syncs and skips chunks that are all zero.
"""

import json
import os
import weakref
from pathlib import Path

import google_crc32c
import numpy as np
from numcodecs import Zstd

from offrl import files
from offrl.data.header import Header, damaged
from offrl.data.memory_map import map_file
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


def _chunk_path(path: Path, header: Header, name: str, index: int) -> Path:
    return path / name / (f"c.{index}" + ".0" * len(header.columns[name].shape))


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        # While it is open, the file system cannot give this inode to a store that replaces this one.
        descriptor = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        self._identity = os.fstat(descriptor).st_ino
        try:
            content = json.loads((path / "zarr.json").read_bytes())["attributes"]["offrl"]
        except (FileNotFoundError, NotADirectoryError, KeyError, TypeError):
            raise OffrlError(f"{path} is not an offrl store: it has no zarr.json with an offrl header.") from None
        except ValueError:
            raise damaged(path, "zarr.json is not valid JSON") from None
        self.header = Header.from_json(content, path)

    def _identify(self) -> int | None:
        return self._path.stat().st_ino if self._path.exists() else None

    def chunk(self, name: str, index: int) -> np.ndarray:
        try:
            return map_file(_chunk_path(self._path, self.header, name, index))
        except FileNotFoundError:
            raise KeyError(index) from None
        finally:
            if self._identify() != self._identity:
                raise OffrlError(f"{self._path} was replaced or removed after it was opened. Open it again.")


class _Writer:
    def __init__(self, path: Path, header: Header) -> None:
        self._path, self._header = path, header

    def put(self, name: str, index: int, encoded: bytes) -> None:
        files.write_file(_chunk_path(self._path, self._header, name, index), encoded)

    def commit(self, header: Header) -> None:
        for name in header.columns:
            array = json.loads((self._path / name / "zarr.json").read_bytes())
            array["shape"][0] = header.length(name)
            files.write_json(self._path / name / "zarr.json", array)
        root = json.loads((self._path / "zarr.json").read_bytes())
        root["attributes"]["offrl"] = header.to_json()
        files.write_json(self._path / "zarr.json", root)

    def close(self) -> None:
        """Nothing to undo: readers ignore rows past the committed count, and the next append replaces them."""


open_reader = _Reader
open_writer = _Writer
