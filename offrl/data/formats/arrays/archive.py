"""Reads the arrays of an `.npz` file, without NumPy's loader: that reads each one whole, and can unpickle."""

import math
import shutil
import zipfile
import zlib
from functools import partial
from lzma import LZMAError
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from offrl.data.formats.arrays import lazy
from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.errors import OffrlError

_MOST_HEADER_BYTES = 10_000  # as in NumPy
_FAULTS = (zipfile.BadZipFile, zlib.error, LZMAError, TokenError, EOFError, OSError, RuntimeError, ValueError)

_explained = partial(lazy.explained, faults=_FAULTS)


class Archive:
    """An `.npz` file that stays open as long as `reading.scratch`."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path = path
        self._reading = reading
        with _explained(path):
            if not zipfile.is_zipfile(path):
                with path.open("rb") as content:
                    cause = "is cut short" if content.read(2) == b"PK" else "does not begin as an .npz file does"
                raise OffrlError(f"{path} {cause}. Copy or download it again.")
            self._zip = reading.scratch.enter_context(zipfile.ZipFile(path))
        self._members = {entry.filename.removesuffix(".npy"): entry for entry in self._zip.infolist()}
        limits.within(len(self._members), limits.MOST_COLUMNS, path, "arrays")
        self.names = list(self._members)

    def label(self, name: str) -> str:
        return f'{self.path}: "{name}"'

    def array(self, name: str) -> lazy.Array:
        return lazy.from_numpy(self.label(name), self.mapped(name))

    def whole_number(self, name: str) -> int:
        values = self.mapped(name)
        if values.size != 1 or values.dtype.kind == "f" or values.item() < 0:
            raise OffrlError(f"{self.label(name)} must be a single whole number from 0. Save the file again.")
        return int(values.item())

    def mapped(self, name: str) -> np.ndarray:
        """Unpack an array to disk, and map it.

        That checks the zip's checksum, and allows reading in any order with flat memory.
        """
        label = self.label(name)
        entry = self._members[name]
        with _explained(label), self._zip.open(entry) as content:
            shape, is_fortran, dtype = _read_header(content)
            if dtype.hasobject:
                raise OffrlError(f"{label} is pickled, and offrl never loads pickles. Save it as an array of numbers.")
            lazy.check_declared(label, shape, dtype)
            size = math.prod(shape) * dtype.itemsize
            held = entry.file_size - content.tell()
            if size != held:
                raise OffrlError(f"{label} declares the shape {shape}, but holds {held:,} bytes. Save the file again.")
            if size == 0:
                return np.empty(shape, dtype)

            unpacked = self._reading.scratch.folder / f"array-{self.names.index(name)}"
            if size > shutil.disk_usage(unpacked.parent).free:
                raise OffrlError(f"{label} unpacks to {size:,} bytes, more than is free in {unpacked.parent.parent}.")
            with unpacked.open("wb") as copy:
                shutil.copyfileobj(content, copy)
            return np.memmap(unpacked, dtype, "r", shape=shape, order="F" if is_fortran else "C")


def _read_header(content: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read an `.npy` file's header: the shape, whether it is in Fortran order, and the dtype."""
    if np.lib.format.read_magic(content) == (1, 0):
        return np.lib.format.read_array_header_1_0(content)
    # NumPy reads as many bytes as a header declares, and only then applies its limit.
    start = content.tell()
    if int.from_bytes(content.read(4), "little") > _MOST_HEADER_BYTES:
        raise ValueError("its header is too long")
    content.seek(start)
    return np.lib.format.read_array_header_2_0(content)
