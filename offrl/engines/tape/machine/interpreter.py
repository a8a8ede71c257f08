"""The loop that runs a tape's instructions, each by the kernel that `kernels` names for it."""

import numpy as np

from offrl.engines.tape.machine import elementwise, tables
from offrl.engines.tape.machine.instruction_set import (
    COL_STRIDE,
    COLS,
    DEPTH,
    INNER,
    KERNEL,
    OP,
    OPTION,
    OUT,
    OUTER,
    PRODUCTS,
    ROW_LENGTH,
    ROW_STRIDE,
    ROWS,
    A,
    B,
    C,
    D,
    E,
    F,
    G,
    Op,
    address,
    call,
)
from offrl.engines.tape.machine.products import panel_width
from offrl.pointers import as_int64, compiled

FINISHED = -1


@compiled(inline="always")
def _run(code_at: int, step: int, outer: int, inner: int, scratch: int) -> None:
    """Run an instruction on one matrix of its batch."""
    code = as_int64(code_at)
    op, kernel, rows, cols = code[OP], code[KERNEL], code[ROWS], code[COLS]
    out = address(code_at + 8 * OUT, step, outer, inner)
    a = address(code_at + 8 * A, step, outer, inner)
    b = address(code_at + 8 * B, step, outer, inner)
    c = address(code_at + 8 * C, step, outer, inner)
    if op < Op.SUM:
        elementwise.run(code_at, out, a, b, c, scratch)
    elif op < Op.MATMUL:
        call(kernel, (op, rows, cols, out, a, code[A + ROW_STRIDE], code[A + COL_STRIDE], b, code[B + ROW_STRIDE]))
    elif op == Op.ADAM:
        call(kernel, (cols, out, a, b, c, code[D]))
    elif op <= Op.PUT_ROWS:
        call(kernel, (op, rows, cols, code[DEPTH], out, a, b))
    elif op == Op.SORT:
        call(kernel, (rows, cols, code[OPTION], out, a, b))
    elif op == Op.WIDEN:
        call(kernel, (rows, cols, out, a))
    elif op <= Op.LOGCUMSUMEXP:
        call(kernel, (op, rows, cols, out, a))
    elif op == Op.SOFTMAX:
        call(kernel, (rows, cols, code[OPTION], out, a))
    elif op == Op.SOFTMAX_BACKWARD:
        call(kernel, (rows, cols, out, a, b))
    else:
        d = address(code_at + 8 * D, step, outer, inner)
        e = address(code_at + 8 * E, step, outer, inner)
        f = address(code_at + 8 * F, step, outer, inner)
        g = address(code_at + 8 * G, step, outer, inner)
        if op == Op.LAYER_NORM:
            call(kernel, (rows, cols, out, a, b, c, d, e, f))
        else:
            call(kernel, (rows, cols, out, a, b, c, d, e, f, g))


@compiled(inline="always")
def _multiply(code_at: int, step: int, outer: int, inner: int, scratch: int) -> None:
    """Do the same for one of the `PRODUCTS`, a panel at a time."""
    code = as_int64(code_at)
    first_col = 0
    while first_col < code[COLS]:
        cols = panel_width(code[COLS] - first_col)
        call(code[KERNEL], (code_at, step, outer, inner, first_col, cols, scratch))
        first_col += cols


@compiled()
def run_instruction(code_at: int, step: int, scratch: int) -> bool:
    """Run an instruction on its whole batch. Return false if it is a `CHECK`, and failed."""
    code = as_int64(code_at)
    if code[OP] == Op.CHECK:
        values_at = address(code_at + 8 * OUT, step, np.int64(0), np.int64(0))
        return tables.are_within(code[COLS], code[OPTION], code[DEPTH], values_at)
    for outer in range(code[OUTER]):
        for inner in range(code[INNER]):
            if code[OP] in PRODUCTS:
                _multiply(code_at, step, outer, inner, scratch)
            else:
                _run(code_at, step, outer, inner, scratch)
    return True


@compiled()
def execute(tape_at: int, starts: np.ndarray, scratch: int, variants: np.ndarray) -> int:
    """Run one step for each entry of `variants`. Variant `v` is instructions `starts[v]` to `starts[v + 1]`.

    Return `FINISHED`, or the number of the `CHECK` that failed. `scratch` is the address of working memory.
    """
    for step in range(len(variants)):
        for k in range(starts[variants[step]], starts[variants[step] + 1]):
            if not run_instruction(tape_at + 8 * ROW_LENGTH * k, step, scratch):
                return k
    return FINISHED
