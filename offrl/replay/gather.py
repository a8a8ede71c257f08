"""Compiled reads of mapped columns, each described by a row of integers so that one compilation serves all."""

import numpy as np

from offrl.data.store.maps import MappedColumn
from offrl.pointers import as_float32, as_float64, as_int64, as_uint8, compiled, copy_bytes, prefetch

LOOKAHEAD = 48  # rows between asking for memory and reading it
ADDRESSES, SHIFT, ROW_BYTES, FINALS, FINAL_SHIFT, CAST, OUT_BYTES, ROLE, OFFSET = range(9)  # the entries of a row
COPY, NARROW = 0, -1  # casts; NARROW is float64 to float32, and n > 0 is a signed integer of n bytes to int64


def describe(column: MappedColumn, finals: MappedColumn, dtype: np.dtype) -> tuple[list[int], np.dtype]:
    """The entries up to `OUT_BYTES`, and the dtype that `gather` gives: `dtype` if it can, or else the column's."""
    if column.dtype == np.float64 and dtype == np.float32:
        cast = NARROW
    elif column.dtype.kind == "i" and column.dtype.itemsize < 8 and dtype == np.int64:
        cast = column.dtype.itemsize
    else:
        cast, dtype = COPY, column.dtype
    where = [column.addresses.ctypes.data, column.shift, column.row_bytes, finals.addresses.ctypes.data, finals.shift]
    return [*where, cast, column.row_bytes // column.dtype.itemsize * dtype.itemsize], dtype


@compiled(inline="always")
def rows_of(columns: np.ndarray, which: int) -> tuple[int, int, int]:
    return columns[which, ADDRESSES], columns[which, SHIFT], columns[which, ROW_BYTES]


@compiled(inline="always")
def address(rows: tuple[int, int, int], slot: int) -> int:
    addresses, shift, row_bytes = rows
    return as_int64(addresses)[slot >> shift] + (slot & ((1 << shift) - 1)) * row_bytes


@compiled(inline="always")
def _put(out: int, source: int, size: int, cast: int) -> None:
    if cast == COPY:
        if 16 <= size <= 128:  # copies of a fixed size are inlined
            for start in range(0, size - 16, 16):
                copy_bytes(out + start, source + start, 16)
            copy_bytes(out + size - 16, source + size - 16, 16)
        else:
            copy_bytes(out, source, size)
    elif cast == NARROW:
        for i in range(size >> 3):
            as_float32(out)[i] = as_float64(source)[i]
    else:
        for i in range(size // cast):
            value = np.int64(np.int8(as_uint8(source)[i * cast + cast - 1]))
            for byte in range(cast - 2, -1, -1):
                value = value << 8 | as_uint8(source)[i * cast + byte]
            as_int64(out)[i] = value


@compiled()
def gather(columns: np.ndarray, which: int, first: np.ndarray, second: np.ndarray, out: int) -> None:
    """The rows at the `first` places, then those at the `second`. A pair is read together, as it lies together."""
    rows, count = rows_of(columns, which), len(first)
    size, cast, out_bytes = rows[2], columns[which, CAST], columns[which, OUT_BYTES]
    finals = columns[which, FINALS], columns[which, FINAL_SHIFT], size
    for i in range(-LOOKAHEAD, count):
        if i + LOOKAHEAD < count:
            one, other = address(rows, max(first[i + LOOKAHEAD], 0)), address(rows, max(second[i + LOOKAHEAD], 0))
            prefetch(one)
            prefetch(one + size - 1)
            prefetch(other)
            prefetch(other + size - 1)
        if i >= 0:
            source = address(rows, first[i]) if first[i] >= 0 else address(finals, ~first[i])
            _put(out + i * out_bytes, source, size, cast)
            source = address(rows, second[i]) if second[i] >= 0 else address(finals, ~second[i])
            _put(out + (count + i) * out_bytes, source, size, cast)
