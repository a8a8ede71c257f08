"""Which kernel does the work of each operation.

The interpreter calls a kernel by its address. So Numba compiles each one once, and only when a tape first needs it.
"""

import inspect
from functools import cache
from typing import Any

from numba import types

from offrl.engines.tape.machine import adam, elementwise, layer_norm, products, rows, special, tables
from offrl.engines.tape.machine.instruction_set import Op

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


@cache
def kernel_address(op: Op, is_paired: bool) -> int:
    """Return the address of an operation's kernel, which is compiled or loaded if this is its first use."""
    kernel: Any = KERNELS_FOR_PAIRS[op] if is_paired else KERNELS[max(first for first in KERNELS if first <= op)]
    if kernel is None:
        return 0
    arguments = (types.int64,) * len(inspect.signature(kernel.py_func).parameters)
    kernel.compile(arguments)
    return types.CompileResultWAP(kernel.overloads[arguments]).address
