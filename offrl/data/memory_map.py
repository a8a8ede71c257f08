"""Read-only memory maps that hold no file descriptor.

Before Python 3.13, `mmap.mmap` keeps a descriptor for each map, and a Zarr store has thousands of files.
"""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class _Map:
    """Owns the mapping. NumPy keeps it alive as the base of every view."""

    def __init__(self, address: int, size: int) -> None:
        self._unmap, self._extent = _libc.munmap, (address, size)
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "u1", "data": (address, True)}

    def __del__(self) -> None:
        self._unmap(*self._extent)


def map_descriptor(descriptor: int) -> np.ndarray:
    size = os.fstat(descriptor).st_size
    if size == 0:
        return np.empty(0, np.uint8)
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Map(address, size))


def map_file(path: Path) -> np.ndarray:
    """The file's bytes. They stay valid if the file is renamed or deleted, but not if it is shortened."""
    with path.open("rb", buffering=0) as file:
        return map_descriptor(file.fileno())
