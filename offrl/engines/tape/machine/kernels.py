"""Which kernel does the work of each operation.

The interpreter calls a kernel by its address. So Numba compiles each one once, and only when a tape first needs it.
"""

import inspect
from functools import cache
from typing import Any

from numba import types

from offrl.engines.tape.machine import adam, amx, elementwise, layer_norm, products, rows, special, tables
from offrl.engines.tape.machine.instruction_set import Op
from offrl.engines.tape.machine.vectors import HAS_FAST_PAIRS

KERNELS = {  # each serves its operation, and those that follow it in `Op` up to the next that is listed
    Op.COPY: elementwise.apply,
    Op.FLOOR: special.apply,
    Op.SUM: rows.reduce,
    Op.MATMUL: products.multiply_panel,
    Op.GATHERED_MATMUL: products.multiply_gathered_panel,
    Op.ADAM: adam.update,
    Op.CHECK: None,  # the interpreter's own
    Op.TAKE_ROWS: tables.index_rows,
    Op.SORT: rows.sort,
    Op.WIDEN: rows.widen,
    Op.CUMSUM: rows.accumulate,
    Op.SOFTMAX: rows.softmax,
    Op.SOFTMAX_BACKWARD: rows.softmax_backward,
    Op.LAYER_NORM: layer_norm.normalize,
    Op.LAYER_NORM_BACKWARD: layer_norm.normalize_backward,
}
KERNELS_FOR_PAIRS = {
    Op.MATMUL: products.multiply_paired_panel,
    Op.GATHERED_MATMUL: products.multiply_gathered_paired_panel,
}
KERNELS_FOR_AMX = {Op.MATMUL: amx.multiply_panel, Op.GATHERED_MATMUL: amx.multiply_gathered_panel}


def has_fast_bfloat16() -> bool:
    return HAS_FAST_PAIRS or amx.is_usable()


def kernel_address(op: Op, is_paired: bool) -> int:
    """Return the address of an operation's kernel, which is compiled or loaded if this is its first use."""
    if is_paired:
        return _address_of((KERNELS_FOR_AMX if amx.is_usable() else KERNELS_FOR_PAIRS)[op])
    kernel = KERNELS[max(first for first in KERNELS if first <= op)]
    return 0 if kernel is None else _address_of(kernel)


@cache
def _address_of(kernel: Any) -> int:
    arguments = (types.int64,) * len(inspect.signature(kernel.py_func).parameters)
    kernel.compile(arguments)
    return types.CompileResultWAP(kernel.overloads[arguments]).address
