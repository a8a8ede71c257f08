"""Reads HDF5 files that anyone may have written. Nothing outside the file is ever opened."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5l, h5o, h5z

from offrl.data.formats.arrays import lazy
from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.store.hdf5_backend import SIGNATURE
from offrl.errors import OffrlError

MOST_CHUNK_BYTES = 1 << 28  # a chunk is decompressed whole
FAULTS = (OSError, RuntimeError, KeyError, ValueError, TypeError, OverflowError, MemoryError)  # as h5py reports damage
_CACHE_BYTES = 1 << 25  # h5py's own choice of chunks splits rows, so one block of rows touches many

_explained = partial(lazy.explained, faults=FAULTS)


def has_signature(path: Path) -> bool:
    with path.open("rb") as content:
        return content.read(len(SIGNATURE)) == SIGNATURE


class File:
    """An HDF5 file that stays open as long as `reading.scratch`. Names are paths from the root, as in `infos/qpos`."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path = path
        with _explained(path):
            if not has_signature(path):
                raise OffrlError(f"{path} does not begin as an HDF5 file does. Copy or download it again.")
            self._file = reading.scratch.enter_context(h5py.File(path, "r", locking=False, rdcc_nbytes=_CACHE_BYTES))

    def _label(self, name: str) -> str:
        return f'{self.path}: "{name}"'

    def _open(self, name: str) -> Any:
        """Open a group or an array, or return None if it is missing."""
        # One step at a time, because HDF5 follows a link in the middle of a path unasked.
        node = self._file.id
        for part in filter(None, name.encode().split(b"/")):
            if not isinstance(node, h5py.h5g.GroupID) or not node.links.exists(part):
                return None
            if node.links.get_info(part).type != h5l.TYPE_HARD:
                raise OffrlError(
                    f"{self._label(name)} is a link, and offrl follows none. Save the values in the file itself."
                )
            node = h5o.open(node, part)
        return node

    def has(self, name: str) -> bool:
        with _explained(self._label(name)):
            return self._open(name) is not None

    def names(self, group: str = "") -> list[str]:
        """List what a group holds: nothing, if it is missing or is no plain group."""
        with _explained(self._label(group)):
            try:
                node = self._open(group)
            except OffrlError:
                return []
            if not isinstance(node, h5py.h5g.GroupID):
                return []
            return [name.decode(errors="replace") for name in node]

    def parts(self, name: str) -> list[str]:
        """List all that lies under a group, at any depth; or else `name` itself. The limits end a loop of groups."""
        found = []
        waiting = [name]
        while waiting:
            member = waiting.pop()
            limits.within(member.count("/"), limits.MOST_DEPTH, self._label(name), "levels of nesting or more")
            if children := self.names(member):
                waiting += [f"{member}/{child}" for child in children]
            else:
                found.append(member)
            limits.within(len(found) + len(waiting), limits.MOST_LEAVES, self._label(name), "parts or more")
        return found

    def walk(self, group: str = "") -> Iterator[str]:
        """Yield the name of each array under a group, with its shape, to show what a file holds."""
        for child in self.names(group):
            name = f"{group}/{child}".removeprefix("/")
            if self.names(name) and name.count("/") < limits.MOST_DEPTH:
                yield from self.walk(name)
                continue
            try:
                with _explained(name):
                    shape = self._dataset(name).shape
            except OffrlError:  # a link or an empty group, say
                yield name
            else:
                yield f"{name} {shape}"

    def attributes(self, *names: str) -> dict[str, Any]:
        """Return those of these attributes that the root has."""
        with _explained(self.path):
            return {name: self._file.attrs[name] for name in names if name in self._file.attrs}

    def array(self, name: str) -> lazy.Array:
        label = self._label(name)
        with _explained(label):
            dataset = self._dataset(name)
            array = lazy.Array(label, dataset.shape, dataset.dtype, partial(_read_rows, label, dataset))
            _check_written(label, dataset)
            return array

    def byte_strings(self, name: str) -> lazy.Array:
        """Open an array whose rows may be bytes of different lengths. Those are read as an array of arrays."""
        label = self._label(name)
        with _explained(label):
            dataset = self._dataset(name)
            if dataset.ndim != 1 or h5py.check_vlen_dtype(dataset.dtype) != np.uint8:
                return self.array(name)
            _check_written(label, dataset)
            return lazy.Array(label, dataset.shape, np.dtype(np.uint8), partial(_read_rows, label, dataset))

    def whole_number(self, name: str) -> int:
        label = self._label(name)
        with _explained(label):
            dataset = self._dataset(name)
            if dataset.size != 1 or dataset.dtype.kind not in "biuf":
                raise OffrlError(f"{label} must be a single number. Save the file again.")
            _check_written(label, dataset)
            value = np.asarray(dataset[()]).item()
            if value < 0 or not float(value).is_integer():
                raise OffrlError(f"{label} is {value}, and must be a whole number from 0. Save the file again.")
            return int(value)

    def _dataset(self, name: str) -> h5py.Dataset:
        """Open an array whose values lie in this file, in a form that can be read."""
        label = self._label(name)
        node = self._open(name)
        if node is None:
            raise OffrlError(f"{label} is missing. Copy or download the dataset again.")
        if not isinstance(node, h5d.DatasetID):
            raise OffrlError(f"{label} is a group, and must be one array.")

        # Before asking for the shape: a virtual dataset opens its sources to answer.
        layout = node.get_create_plist()
        if layout.get_layout() == h5d.VIRTUAL or layout.get_external_count():
            raise OffrlError(
                f"{label} keeps its values in other files, which offrl never opens. Save them in the file itself."
            )
        for index in range(layout.get_nfilters()):
            code, *_ = layout.get_filter(index)
            if not h5z.filter_avail(code):
                raise OffrlError(f"{label} needs the HDF5 plugin for filter {code}. Save it with gzip, or plain.")
        if node.shape is None:
            raise OffrlError(f"{label} holds no values. Save the file again.")
        return h5py.Dataset(node, readonly=True)


def _check_written(label: str, dataset: h5py.Dataset) -> None:
    """Raise if any of an array was never written, because HDF5 would read that as zeros."""
    size = math.prod(dataset.shape)
    if size == 0:
        return
    chunk = dataset.chunks
    if chunk is None:
        if dataset.id.get_storage_size() < size * dataset.id.get_type().get_size():
            raise OffrlError(f"{label} was declared, but its values were never written. Save the file again.")
        return

    limits.within(math.prod(chunk) * dataset.dtype.itemsize, MOST_CHUNK_BYTES, label, "bytes in a chunk")
    chunks_per_axis = [(length + step - 1) // step for length, step in zip(dataset.shape, chunk, strict=True)]
    if dataset.id.get_num_chunks() < math.prod(chunks_per_axis):
        chunks_at_row: Counter[int] = Counter()
        dataset.id.chunk_iter(lambda entry: chunks_at_row.update(entry.chunk_offset[:1]))
        needed = math.prod(chunks_per_axis[1:])
        row = next(row for row in range(0, dataset.shape[0], chunk[0]) if chunks_at_row[row] < needed)
        raise OffrlError(f"{label} lacks the chunk at row {row:,}, which was never written. Save the file again.")


def _read_rows(label: str, dataset: h5py.Dataset, start: int, stop: int) -> np.ndarray:
    with _explained(label):
        return dataset[start:stop]
