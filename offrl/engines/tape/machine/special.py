"""The machine's kernel for the elementwise operations that most updates do without."""

import math

import numpy as np

from offrl.engines.tape.machine import functions
from offrl.engines.tape.machine.instruction_set import Op
from offrl.engines.tape.machine.vectors import pair
from offrl.pointers import as_float32, compiled

f32 = np.float32


@compiled()
def _rare(op: int, x: float, y: float) -> float:
    if op == Op.FMOD:
        return np.fmod(x, y)
    if op == Op.ATAN2:
        return math.atan2(x, y)
    if op == Op.ASIN:
        return math.asin(x)
    if op == Op.ACOS:
        return math.acos(x)
    if op == Op.SINH:
        return math.sinh(x)
    if op == Op.COSH:
        return math.cosh(x)
    if op == Op.ASINH:
        return math.asinh(x)
    if op == Op.ACOSH:
        return math.acosh(x)
    if op == Op.ATANH:
        return math.atanh(x)
    if op == Op.LOG2:
        return np.log2(x)
    if op == Op.LOG10:
        return np.log10(x)
    if op == Op.ERFC:
        return math.erfc(x)
    if op == Op.LGAMMA:
        return math.lgamma(x)
    if op == Op.ERFINV:
        return functions.erfinv(x)
    if op == Op.DIGAMMA:
        return functions.digamma(x)
    return functions.trigamma(x)


@compiled(fastmath={"contract"})
def apply(op: int, n: int, out_at: int, a_at: int, b_at: int, c_at: int) -> None:
    """Apply an operation to `n` contiguous values, as `elementwise.apply` does."""
    out, a, b = as_float32(out_at), as_float32(a_at), as_float32(b_at)
    if op == Op.FLOOR:
        for i in range(n):
            out[i] = np.floor(a[i])
    elif op == Op.ROUND:
        for i in range(n):
            out[i] = np.rint(a[i])
    elif op == Op.SIGMOID:
        for i in range(n):
            out[i] = functions.sigmoid(a[i])
    elif op == Op.SOFTPLUS:
        for i in range(n):
            out[i] = functions.softplus(a[i])
    elif op == Op.GELU:
        for i in range(n):
            out[i] = a[i] * functions.normal(a[i])[0]
    elif op == Op.GELU_BACKWARD:
        for i in range(n):
            below, density = functions.normal(b[i])
            out[i] = a[i] * (below + b[i] * density)
    elif op == Op.SIN or op == Op.COS:
        phase = 0.0 if op == Op.SIN else math.pi / 2
        for i in range(n):
            out[i] = functions.sine(a[i] + phase)
        for i in range(n):
            if abs(a[i]) > f32(functions.LARGEST_ANGLE):
                out[i] = math.sin(a[i]) if op == Op.SIN else math.cos(a[i])
    elif op == Op.PAIR:
        for i in range(n):
            out[i] = pair(a[i], b[i])
    else:
        for i in range(n):
            out[i] = _rare(op, np.float64(a[i]), np.float64(b[i]))
