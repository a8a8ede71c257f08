"""Read-only memory maps that hold no file descriptor.

Before Python 3.13, `mmap.mmap` keeps a descriptor for each map, and a Zarr store has thousands of files.
"""

import ctypes
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_MAP_FAILED = -1


class Stamp(NamedTuple):
    """The part of a file's status that changes whenever the file does."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # unlike `modified_ns`, a program cannot set it


def stamp_of(status: os.stat_result) -> Stamp:
    return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class _Map:
    """The owner of a mapping. NumPy keeps it alive as the base of every view."""

    def __init__(self, address: int, size: int, stamp: Stamp) -> None:
        self.stamp = stamp
        self.is_random = False
        self._unmap = _libc.munmap  # at exit, the module's names may be gone before this object is
        self._extent = (address, size)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "u1", "data": (address, True)}

    def advise(self, is_random: bool) -> None:
        self.is_random = is_random
        _libc.madvise(*self._extent, mmap.MADV_RANDOM if is_random else mmap.MADV_NORMAL)

    def __del__(self) -> None:
        self._unmap(*self._extent)


def map_descriptor(descriptor: int) -> np.ndarray:
    """Map all bytes of an open file, which may then be closed."""
    status = os.fstat(descriptor)
    size = status.st_size
    if size == 0:
        return np.empty(0, np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Map(address, size, stamp_of(status)))


def map_file(path: Path) -> np.ndarray:
    """Map a file's bytes. They stay valid if the file is renamed or deleted, but not if it is shortened."""
    with path.open("rb", buffering=0) as file:
        return map_descriptor(file.fileno())


def _maps_under(views: Iterable[np.ndarray]) -> list[_Map]:
    """List the maps that these arrays are views of, each once."""
    maps: dict[_Map, None] = {}
    for view in views:
        owner: object = view
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, _Map):
            maps[owner] = None
    return list(maps)


def stamps_under(views: Iterable[np.ndarray]) -> list[Stamp]:
    """List the stamps of the files that these arrays are views of, as they were when mapped."""
    return [mapped.stamp for mapped in _maps_under(views)]


def expect_random_reads(views: Iterable[np.ndarray]) -> None:
    """Have a miss read one page and not its neighbours. It covers whole maps, as advice on a part splits one."""
    for mapped in _maps_under(views):
        mapped.advise(is_random=True)


@contextmanager
def reading_in_order(views: Iterable[np.ndarray]) -> Iterator[None]:
    """Suspend `expect_random_reads` until the block ends."""
    maps = [mapped for mapped in _maps_under(views) if mapped.is_random]
    for mapped in maps:
        mapped.advise(is_random=False)
    try:
        yield
    finally:
        for mapped in maps:
            mapped.advise(is_random=True)
