"""The machine's kernel for operations that work on each element apart."""

import math

import numpy as np

from offrl.engines.tape.machine import functions
from offrl.engines.tape.machine.instruction_set import (
    COL_STRIDE,
    COLS,
    INPUT_COUNT,
    KERNEL,
    OP,
    OUT,
    ROW_STRIDE,
    ROWS,
    A,
    B,
    C,
    Op,
    call,
)
from offrl.engines.tape.machine.vectors import LANES, copy_vector, transpose_square
from offrl.pointers import as_float32, as_int64, compiled, copy_bytes

f32 = np.float32
SEGMENT = 512  # values that an elementwise instruction handles at a time
SEGMENT_BYTES = 4 * SEGMENT
SCRATCH_FLOATS = 4 * SEGMENT  # a segment for each of three inputs, and one for the result
SHORT_ROW = 64  # values that are copied sooner than a call of memcpy returns


@compiled(fastmath={"contract"})
def apply(op: int, n: int, out_at: int, a_at: int, b_at: int, c_at: int) -> None:
    """Apply an elementwise operation to `n` contiguous values. NaN spreads as it does in PyTorch.

    Each operation has a loop of its own, which reads its inputs before it chooses among them, so that it vectorises.
    """
    out, a, b, c = as_float32(out_at), as_float32(a_at), as_float32(b_at), as_float32(c_at)
    zero, one = f32(0), f32(1)
    if op == Op.COPY:
        copy_bytes(out_at, a_at, 4 * n)
    elif op == Op.ADD:
        for i in range(n):
            out[i] = a[i] + b[i]
    elif op == Op.SUB:
        for i in range(n):
            out[i] = a[i] - b[i]
    elif op == Op.MUL:
        for i in range(n):
            out[i] = a[i] * b[i]
    elif op == Op.DIV:
        for i in range(n):
            out[i] = a[i] / b[i]
    elif op == Op.POW:
        for i in range(n):
            out[i] = a[i] ** b[i]
    elif op == Op.MAXIMUM:
        for i in range(n):
            x, y = a[i], b[i]
            out[i] = x if (x > y) | (x != x) else y
    elif op == Op.MINIMUM:
        for i in range(n):
            x, y = a[i], b[i]
            out[i] = x if (x < y) | (x != x) else y
    elif op == Op.LESS:
        for i in range(n):
            out[i] = one if a[i] < b[i] else zero
    elif op == Op.LESS_EQUAL:
        for i in range(n):
            out[i] = one if a[i] <= b[i] else zero
    elif op == Op.EQUAL:
        for i in range(n):
            out[i] = one if a[i] == b[i] else zero
    elif op == Op.NOT_EQUAL:
        for i in range(n):
            out[i] = zero if a[i] == b[i] else one
    elif op == Op.WHERE:
        for i in range(n):
            x, y = b[i], c[i]
            out[i] = y if a[i] == zero else x
    elif op == Op.LERP:
        for i in range(n):
            out[i] = a[i] + c[i] * (b[i] - a[i])
    elif op == Op.MUL_ADD:
        for i in range(n):
            out[i] = a[i] * b[i] + c[i]
    elif op == Op.RELU:
        for i in range(n):
            x = a[i]
            out[i] = zero if x < zero else x
    elif op == Op.RELU_BACKWARD:
        for i in range(n):
            x = a[i]
            out[i] = zero if b[i] <= zero else x
    elif op == Op.TANH:
        for i in range(n):
            out[i] = functions.tanh(a[i])
    elif op == Op.TANH_BACKWARD:
        for i in range(n):
            out[i] = a[i] * (one - b[i] * b[i])
    elif op == Op.EXP:
        for i in range(n):
            out[i] = math.exp(a[i])
    elif op == Op.EXPM1:
        for i in range(n):
            out[i] = math.expm1(a[i])
    elif op == Op.LOG:
        for i in range(n):
            out[i] = math.log(a[i])
    elif op == Op.LOG1P:
        for i in range(n):
            out[i] = math.log1p(a[i])
    elif op == Op.ERF:
        for i in range(n):
            out[i] = math.erf(a[i])
    elif op == Op.SQRT:
        for i in range(n):
            out[i] = math.sqrt(a[i])
    elif op == Op.ABS:
        for i in range(n):
            out[i] = abs(a[i])
    elif op == Op.TRUNC:
        for i in range(n):
            out[i] = np.trunc(a[i])


@compiled()
def _contiguous(at: int, stride: int, n: int, out_at: int, spare_at: int) -> int:
    """Return where `n` values lie side by side and apart from the output: in place if they do, else in a copy."""
    if stride == 1 and at != out_at:
        return at
    source = as_float32(at)
    spare = as_float32(spare_at)
    if stride == 1:
        copy_bytes(spare_at, at, 4 * n)
    elif stride == 0:
        value = source[0]
        for i in range(n):
            spare[i] = value
    else:
        for i in range(n):
            spare[i] = source[i * stride]
    return spare_at


@compiled()
def _copy_short_rows(rows: int, cols: int, out_at: int, out_stride: int, a_at: int, a_stride: int) -> None:
    whole = cols - cols % LANES
    for col in range(0, whole, LANES):
        for row in range(rows):
            copy_vector(a_at + 4 * (row * a_stride + col), out_at + 4 * (row * out_stride + col))
    for col in range(whole, cols):
        for row in range(rows):
            as_float32(out_at)[row * out_stride + col] = as_float32(a_at)[row * a_stride + col]


@compiled()
def _copy_columns(rows: int, cols: int, out_at: int, out_stride: int, a_at: int, a_stride: int) -> None:
    """Copy a matrix whose columns are contiguous, a square at a time. The last squares overlap those before."""
    for first_col in range(0, cols, LANES):
        col = min(first_col, cols - LANES)
        for first_row in range(0, rows, LANES):
            row = min(first_row, rows - LANES)
            source = a_at + 4 * (col * a_stride + row)
            transpose_square(source, a_stride, LANES, LANES, out_at + 4 * (row * out_stride + col), out_stride)


@compiled()
def run(code_at: int, out_at: int, a_at: int, b_at: int, c_at: int, scratch: int) -> None:
    """Run an instruction a segment at a time. What is not contiguous passes through `scratch`."""
    code = as_int64(code_at)
    op = code[OP]
    rows, cols = code[ROWS], code[COLS]
    inputs = code[INPUT_COUNT]
    copies_to_rows = op == Op.COPY and code[OUT + COL_STRIDE] == 1
    if copies_to_rows and code[A + COL_STRIDE] == 1 and cols <= SHORT_ROW:
        _copy_short_rows(rows, cols, out_at, code[OUT + ROW_STRIDE], a_at, code[A + ROW_STRIDE])
        return
    if copies_to_rows and code[A + ROW_STRIDE] == 1 and min(rows, cols) >= LANES:
        _copy_columns(rows, cols, out_at, code[OUT + ROW_STRIDE], a_at, code[A + COL_STRIDE])
        return

    a = b = c = scratch
    for start in range(0, cols, SEGMENT):
        n = min(SEGMENT, cols - start)
        for row in range(rows):
            out = out_at + 4 * (row * code[OUT + ROW_STRIDE] + start * code[OUT + COL_STRIDE])

            # An operand that is the same in every row is fetched once.
            if row == 0 or code[A + ROW_STRIDE]:
                at = a_at + 4 * (row * code[A + ROW_STRIDE] + start * code[A + COL_STRIDE])
                a = _contiguous(at, code[A + COL_STRIDE], n, out, scratch)
            if inputs > 1 and (row == 0 or code[B + ROW_STRIDE]):
                at = b_at + 4 * (row * code[B + ROW_STRIDE] + start * code[B + COL_STRIDE])
                b = _contiguous(at, code[B + COL_STRIDE], n, out, scratch + SEGMENT_BYTES)
            if inputs > 2 and (row == 0 or code[C + ROW_STRIDE]):
                at = c_at + 4 * (row * code[C + ROW_STRIDE] + start * code[C + COL_STRIDE])
                c = _contiguous(at, code[C + COL_STRIDE], n, out, scratch + 2 * SEGMENT_BYTES)

            result = out if code[OUT + COL_STRIDE] == 1 else scratch + 3 * SEGMENT_BYTES
            call(code[KERNEL], (op, n, result, a, b, c))
            if result != out:
                for i in range(n):
                    as_float32(out)[i * code[OUT + COL_STRIDE]] = as_float32(result)[i]
