"""The compiled loop that copies scattered rows of a mapped column into a batch.

Kernels know columns only by their *descriptions*: a matrix with a row of integers for each column, so that one
compilation serves all dtypes and shapes. `windows` says what a *place* is.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from offrl.data.store.maps import MappedColumn
from offrl.pointers import as_float32, as_float64, as_int64, as_uint8, compiled, copy_bytes, prefetch

LOOKAHEAD = 48  # rows between asking for memory and reading it

COPY, NARROW = 0, -1  # casts; NARROW is float64 to float32, and n > 0 is a signed integer of n bytes to int64
PIECE = 16  # bytes; a copy of a fixed size is inlined, so a short row is copied in such pieces
LONGEST_IN_PIECES = 128

Rows: TypeAlias = tuple[int, int, int]  # what `address` needs: the first three fields of a column's description


class Description(NamedTuple):
    """A description says where a column's rows lie, and how they are to be delivered."""

    addresses: int  # the address of the addresses of its chunks
    shift: int  # log2 of the rows in a chunk
    row_bytes: int
    final_addresses: int  # likewise for the column of its episodes' final values
    final_shift: int
    cast: int
    out_bytes: int  # of a row after the cast
    role: int = 0  # this and the offset in the output are for `windows` to set
    offset: int = 0


ADDRESSES, SHIFT, ROW_BYTES, FINAL_ADDRESSES, FINAL_SHIFT, CAST, OUT_BYTES, ROLE, OFFSET = range(9)  # those fields


def describe(column: MappedColumn, finals: MappedColumn, dtype: np.dtype) -> tuple[Description, np.dtype]:
    """Return a column's description, and the dtype that `gather` gives: `dtype` if it can, or else the column's."""
    if column.dtype == np.float64 and dtype == np.float32:
        cast = NARROW
    elif column.dtype.kind == "i" and column.dtype.itemsize < 8 and dtype == np.int64:
        cast = column.dtype.itemsize
    else:
        cast = COPY
        dtype = column.dtype
    description = Description(
        addresses=column.addresses.ctypes.data,
        shift=column.shift,
        row_bytes=column.row_bytes,
        final_addresses=finals.addresses.ctypes.data,
        final_shift=finals.shift,
        cast=cast,
        out_bytes=column.row_bytes // column.dtype.itemsize * dtype.itemsize,
    )
    return description, dtype


def locate(column: MappedColumn) -> Rows:
    """Return what `address` needs to know of a column."""
    return column.addresses.ctypes.data, column.shift, column.row_bytes


@compiled(inline="always")
def rows_of(columns: np.ndarray, which: int) -> Rows:
    """Return what `address` needs to know of one of the described columns."""
    return columns[which, ADDRESSES], columns[which, SHIFT], columns[which, ROW_BYTES]


@compiled(inline="always")
def address(rows: Rows, slot: int) -> int:
    """Return the address of the row in this slot."""
    addresses, shift, row_bytes = rows
    return as_int64(addresses)[slot >> shift] + (slot & ((1 << shift) - 1)) * row_bytes


@compiled(inline="always")
def _copy_row(out: int, source: int, size: int, cast: int) -> None:
    """Copy a row of `size` bytes, with the cast."""
    if cast == COPY:
        if PIECE <= size <= LONGEST_IN_PIECES:
            for start in range(0, size - PIECE, PIECE):
                copy_bytes(out + start, source + start, PIECE)
            copy_bytes(out + size - PIECE, source + size - PIECE, PIECE)  # may overlap the piece before it
        else:
            copy_bytes(out, source, size)
    elif cast == NARROW:
        for i in range(size >> 3):
            as_float32(out)[i] = as_float64(source)[i]
    else:
        for i in range(size // cast):
            value = np.int64(np.int8(as_uint8(source)[i * cast + cast - 1]))  # the last byte has the sign
            for byte in range(cast - 2, -1, -1):
                value = value << 8 | as_uint8(source)[i * cast + byte]
            as_int64(out)[i] = value


@compiled()
def gather(columns: np.ndarray, which: int, first: np.ndarray, second: np.ndarray, out: int) -> None:
    """Write a column's rows at the `first` places to the address `out`, followed by those at the `second`.

    The two rows of a pair are read together, because they usually lie together.
    """
    rows = rows_of(columns, which)
    count = len(first)
    size = columns[which, ROW_BYTES]
    cast = columns[which, CAST]
    out_bytes = columns[which, OUT_BYTES]
    finals = columns[which, FINAL_ADDRESSES], columns[which, FINAL_SHIFT], size
    for i in range(-LOOKAHEAD, count):
        if i + LOOKAHEAD < count:
            first_ahead = address(rows, max(first[i + LOOKAHEAD], 0))
            second_ahead = address(rows, max(second[i + LOOKAHEAD], 0))
            prefetch(first_ahead)
            prefetch(first_ahead + size - 1)
            prefetch(second_ahead)
            prefetch(second_ahead + size - 1)
        if i >= 0:
            source = address(rows, first[i]) if first[i] >= 0 else address(finals, ~first[i])
            _copy_row(out + i * out_bytes, source, size, cast)
            source = address(rows, second[i]) if second[i] >= 0 else address(finals, ~second[i])
            _copy_row(out + (count + i) * out_bytes, source, size, cast)


@compiled()
def _take(rows: Rows, slots: np.ndarray, out: int) -> None:
    size = rows[ROW_BYTES]
    for i in range(len(slots)):
        copy_bytes(out + i * size, address(rows, slots[i]), size)


def take(column: MappedColumn, slots: np.ndarray) -> np.ndarray:
    """Return a copy of a column's rows in these slots."""
    out = np.empty((len(slots), *column.shape), column.dtype)
    _take(locate(column), slots, out.ctypes.data)
    return out
