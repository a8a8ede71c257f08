"""The machine's kernels for products in bfloat16 on Intel's matrix unit, AMX.

Its eight registers each hold a square of 16 by 16 words, and one instruction multiplies two squares of pairs. So a
*block* of 32 by 32 sums takes four registers, and its factors the other four.
"""

import ctypes
import sys
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from offrl.engines.tape.machine.instruction_set import (
    COL_STRIDE,
    DEPTH,
    OPTION,
    OUT,
    ROW_STRIDE,
    ROWS,
    A,
    B,
    D,
    E,
    address,
)
from offrl.engines.tape.machine.products import BROAD_PANEL, copy_bias, pack
from offrl.engines.tape.machine.vectors import FEATURES, call_llvm, copy_part, write_sums
from offrl.pointers import as_float32, as_int64, compiled

SIDE = 16  # of a register, and the length of one of AVX-512's vectors
BLOCK = 2 * SIDE
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers

# A layout has a version, then each register's bytes in a row from byte 16, and its rows from byte 48.
_LAYOUT = bytes([1] + [0] * 15 + [4 * SIDE, 0] * 8 + [0] * 16 + [SIDE] * 8 + [0] * 8)
_SUMS = {(0, 0): 0, (0, 1): 1, (1, 0): 2, (1, 1): 3}  # the registers, by their place in a block
_OF_A = 4, 5
_OF_B = 6, 7
_LOAD, _STORE = "llvm.x86.tileloadd64", "llvm.x86.tilestored64"
_INT = ir.IntType(64)
_REGISTER = ir.IntType(8)


@cache
def is_usable() -> bool:
    """Say whether the processor has the unit, and the system lets this process use it."""
    if "+amx-bf16" not in FEATURES or "+avx512f" not in FEATURES or sys.platform != "linux":
        return False
    return ctypes.CDLL(None).syscall(_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA) == 0


def scratch_floats(depth: int) -> int:
    """Return the working memory that `_panel` needs: for the bias, a panel, a block's sums and its rows of `a`."""
    padded = depth + SIDE
    return BROAD_PANEL * (1 + padded) + BLOCK * BLOCK + BLOCK * (padded + SIDE)


@intrinsic
def _claim_registers(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        layout = cgutils.global_constant(builder, "amx_layout", cgutils.make_bytearray(_LAYOUT))
        call_llvm(builder, "llvm.x86.ldtilecfg", ir.VoidType(), builder.bitcast(layout, cgutils.voidptr_t))
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def _release_registers(typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        call_llvm(builder, "llvm.x86.tilerelease", ir.VoidType())
        return context.get_dummy_value()

    return types.void(), generate


@intrinsic
def _multiply_block(typing_context: Any, squares: Any, a: Any, a_stride: Any, b: Any, bias: Any, sums: Any) -> Any:
    """Write a block of `bias + a @ b` to `sums`. The factors are `squares` deep, and `b` lies in a broad panel."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        squares, a, a_stride, b, bias, sums = args

        def move(name: str, register: int, matrix: Any, stride: Any, down: Any, across: Any) -> None:
            """Load or store the square that lies so many squares down and across in a matrix."""
            offset = builder.mul(builder.add(builder.mul(down, stride), across), _INT(4 * SIDE))
            pointer = builder.inttoptr(builder.add(matrix, offset), cgutils.voidptr_t)
            row_bytes = builder.mul(stride, _INT(4))
            call_llvm(builder, name, ir.VoidType(), _REGISTER(register), pointer, row_bytes)

        for (i, j), register in _SUMS.items():
            move(_LOAD, register, bias, _INT(0), _INT(i), _INT(j))
        with cgutils.for_range(builder, squares) as loop:
            for (i, j), register in _SUMS.items():
                if j == 0:
                    move(_LOAD, _OF_A[i], a, a_stride, _INT(i), loop.index)
                if i == 0:
                    move(_LOAD, _OF_B[j], b, _INT(BROAD_PANEL), loop.index, _INT(j))
                call_llvm(builder, "llvm.x86.tdpbf16ps", ir.VoidType(), *map(_REGISTER, (register, _OF_A[i], _OF_B[j])))
        for (i, j), register in _SUMS.items():
            move(_STORE, register, sums, _INT(BLOCK), _INT(i), _INT(j))
        return context.get_dummy_value()

    return types.void(*[types.int64] * 6), generate


@compiled()
def _clear(at: int, count: int) -> None:
    for i in range(count):
        as_float32(at)[i] = 0


@compiled()
def _gather(rows: int, depth: int, a: int, rows_at: int, columns_at: int, out: int, out_stride: int) -> None:
    """Copy the values at `rows[i] + columns[k]`, neighbours together. Up to `SIDE` zeros may follow each row."""
    starts, columns = as_int64(rows_at), as_int64(columns_at)
    k = 0
    while k < depth:
        count = 1
        while count < min(SIDE, depth - k) and columns[k + count] == columns[k] + count:
            count += 1
        source, target = a + 4 * columns[k], out + 4 * k
        if count == 1:
            for row in range(rows):
                as_float32(target)[row * out_stride] = as_float32(source)[starts[row]]
        else:
            for row in range(rows):
                copy_part(source + 4 * starts[row], count, target + 4 * row * out_stride)
        k += count


@compiled(inline="always")
def _panel(
    code_at: int, step: int, outer: int, inner: int, first_col: int, cols: int, scratch: int, gathers: bool
) -> None:
    """Compute a panel of a product. The rows of `a` are read where they lie if they fill a block, and else copied."""
    code = as_int64(code_at)
    rows, depth, finish = code[ROWS], code[DEPTH], code[OPTION]
    a_stride, out_stride = code[A + ROW_STRIDE], code[OUT + ROW_STRIDE]
    a = address(code_at + 8 * A, step, outer, inner)
    b = address(code_at + 8 * B, step, outer, inner) + 4 * first_col * code[B + COL_STRIDE]
    out = address(code_at + 8 * OUT, step, outer, inner) + 4 * first_col
    gate = address(code_at + 8 * D, step, outer, inner) + 4 * first_col

    squares = (depth + SIDE - 1) // SIDE
    padded = squares * SIDE
    bias = scratch
    panel = bias + 4 * BROAD_PANEL
    sums = panel + 4 * BROAD_PANEL * padded
    spare, spare_stride = sums + 4 * BLOCK * BLOCK, padded + SIDE
    copy_bias(code_at, step, outer, inner, first_col, cols, bias)
    pack(depth, cols, b, code[B + ROW_STRIDE], code[B + COL_STRIDE], panel, BROAD_PANEL)
    if depth < padded:
        _clear(panel + 4 * BROAD_PANEL * depth, BROAD_PANEL * (padded - depth))
        _clear(spare, BLOCK * spare_stride)

    _claim_registers()
    for top in range(0, rows, BLOCK):
        height = min(BLOCK, rows - top)
        block, block_stride = spare, spare_stride
        if gathers:
            _gather(height, depth, a, code[D] + 8 * top, code[E], spare, spare_stride)
        elif height < BLOCK or depth < padded:
            pack(height, depth, a + 4 * top * a_stride, a_stride, np.int64(1), spare, spare_stride)
        else:
            block, block_stride = a + 4 * top * a_stride, a_stride

        for left in range(0, cols, BLOCK):
            _multiply_block(squares, block, block_stride, panel + 4 * left, bias + 4 * left, sums)
            for row in range(height):
                offset = 4 * ((top + row) * out_stride + left)
                write_sums(sums + 4 * BLOCK * row, cols - left, (out + offset, out_stride, finish, gate + offset))
    _release_registers()


@compiled()
def multiply_panel(code_at: int, step: int, outer: int, inner: int, first_col: int, cols: int, scratch: int) -> None:
    _panel(code_at, step, outer, inner, first_col, cols, scratch, False)


@compiled()
def multiply_gathered_panel(
    code_at: int, step: int, outer: int, inner: int, first_col: int, cols: int, scratch: int
) -> None:
    _panel(code_at, step, outer, inner, first_col, cols, scratch, True)
