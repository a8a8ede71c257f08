"""The interpreter. It is compiled once and serves every model.

An instruction is a row of int64: `op, rows, cols, depth`, then up to eight operands, the output first. An operand
is `address, bytes to advance for each step, row stride, column stride`. All values are float32: ids and
booleans are whole numbers.
"""

import math
from enum import IntEnum, auto

import numpy as np

from offrl.engines.tape.panel_pool import multiply
from offrl.engines.tape.layer_norm import normalize, normalize_backward
from offrl.pointers import as_float32, compiled, copy_bytes, float_from_bits

f32 = np.float32
HEAD, OPERAND, OPERANDS = 4, 4, 8
SEGMENT = 512  # values that an elementwise instruction handles at a time
SCRATCH_BYTES = 4 * 4 * SEGMENT


class Op(IntEnum):
    # Elementwise, from a, b and c.
    COPY = auto()
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    POW = auto()
    MAXIMUM = auto()
    MINIMUM = auto()
    LESS = auto()
    LESS_EQUAL = auto()
    EQUAL = auto()
    NOT_EQUAL = auto()
    WHERE = auto()
    LERP = auto()
    MUL_ADD = auto()
    RELU = auto()
    RELU_BACKWARD = auto()
    TANH = auto()
    TANH_BACKWARD = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    ERF = auto()
    SQRT = auto()
    ABS = auto()
    TRUNC = auto()
    # One value for each row.
    SUM = auto()
    DOT = auto()
    MAX = auto()
    ARGMAX = auto()
    # Whole arrays.
    MATMUL = auto()
    ADAM = auto()
    LAYER_NORM = auto()
    LAYER_NORM_BACKWARD = auto()


@compiled(fastmath={"contract"}, inline="always")
def _tanh(x: float) -> float:
    """As expm1(2x) / (expm1(2x) + 2), in arithmetic that vectorises, which the C library's does not."""
    y = f32(2) * (f32(10) if x > f32(10) else f32(-10) if x < f32(-10) else x)
    n = np.floor(y * f32(1 / math.log(2)) + f32(0.5))
    r = y - n * f32(math.log(2))
    series = f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040))
    series = r + r * r * (f32(1 / 2) + r * (f32(1 / 6) + r * (f32(1 / 24) + r * series)))
    power = float_from_bits(np.int32((np.int32(n if n == n else f32(0)) + np.int32(127)) << np.int32(23)))
    expm1 = power * series + (power - f32(1))
    return expm1 / (expm1 + f32(2))


@compiled(fastmath={"contract"})
def _apply(op: int, n: int, out_at: int, a_at: int, b_at: int, c_at: int) -> None:
    """An elementwise operation on `n` contiguous values. NaN spreads as it does in PyTorch."""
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
            out[i] = _tanh(a[i])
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
    """Where `n` values lie side by side and apart from the output: in place if they do, else in a copy."""
    if stride == 1 and at != out_at:
        return at
    source, spare = as_float32(at), as_float32(spare_at)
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


@compiled(inline="always")
def _elementwise(code: np.ndarray, k: int, out_at: int, a_at: int, b_at: int, c_at: int, scratch: int) -> None:
    op, rows, cols, inputs = code[k, 0], code[k, 1], code[k, 2], code[k, 3]
    a = b = c = scratch
    for start in range(0, cols, SEGMENT):
        n = min(SEGMENT, cols - start)
        for row in range(rows):
            out = out_at + 4 * (row * code[k, 6] + start * code[k, 7])
            # An operand that is the same in every row is fetched once.
            if row == 0 or code[k, 10]:
                at = a_at + 4 * (row * code[k, 10] + start * code[k, 11])
                a = _contiguous(at, code[k, 11], n, out, scratch)
            if inputs > 1 and (row == 0 or code[k, 14]):
                at = b_at + 4 * (row * code[k, 14] + start * code[k, 15])
                b = _contiguous(at, code[k, 15], n, out, scratch + 4 * SEGMENT)
            if inputs > 2 and (row == 0 or code[k, 18]):
                at = c_at + 4 * (row * code[k, 18] + start * code[k, 19])
                c = _contiguous(at, code[k, 19], n, out, scratch + 8 * SEGMENT)
            result = out if code[k, 7] == 1 else scratch + 12 * SEGMENT
            _apply(op, n, result, a, b, c)
            if result != out:
                for i in range(n):
                    as_float32(out)[i * code[k, 7]] = as_float32(result)[i]


@compiled(fastmath={"reassoc", "contract"})
def _reduce(
    op: int, rows: int, cols: int, out_at: int, a_at: int, down: int, across: int, b_at: int, b_down: int
) -> None:
    """`down` and `across` are the strides of `a`. The output, and a dot product's rows, are contiguous."""
    out = as_float32(out_at)
    if op == Op.SUM and across != 1 and down == 1:
        for row in range(rows):
            out[row] = 0
        for col in range(cols):
            a = as_float32(a_at + 4 * col * across)
            for row in range(rows):
                out[row] += a[row]
        return
    for row in range(rows):
        a, total = as_float32(a_at + 4 * row * down), f32(0)
        if op == Op.DOT:
            b = as_float32(b_at + 4 * row * b_down)
            for col in range(cols):
                total += a[col] * b[col]
        elif op == Op.SUM and across == 1:
            for col in range(cols):
                total += a[col]
        elif op == Op.SUM:
            for col in range(cols):
                total += a[col * across]
        else:
            best, total = 0, a[0]
            for col in range(1, cols):
                value = a[col * across]
                better = (value > total) | ((value != value) & (total == total))
                best, total = col if better else best, value if better else total
            total = f32(best) if op == Op.ARGMAX else total
        out[row] = total


@compiled(fastmath={"contract"})
def _adam(n: int, weight_at: int, gradient_at: int, mean_at: int, square_at: int, numbers_at: int) -> None:
    weight, gradient = as_float32(weight_at), as_float32(gradient_at)
    mean, square, numbers = as_float32(mean_at), as_float32(square_at), as_float32(numbers_at)
    step, lr, rate1, rate2, eps = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4]
    size = f32(lr / (1.0 - (1.0 - rate1) ** np.float64(step)))
    unbias = f32(1.0 / math.sqrt(1.0 - (1.0 - rate2) ** np.float64(step)))
    for i in range(n):
        g = gradient[i]
        m, v = mean[i] + rate1 * (g - mean[i]), square[i] + rate2 * (g * g - square[i])
        # A dead unit's moments decay into denormal numbers, which are very slow on many processors.
        m, v = f32(0) if abs(m) < f32(1e-30) else m, f32(0) if v < f32(1e-30) else v
        mean[i], square[i] = m, v
        weight[i] -= size * m / (math.sqrt(v) * unbias + eps)


@compiled()
def execute(code: np.ndarray, starts: np.ndarray, variants: np.ndarray, board: np.ndarray, scratch: int) -> None:
    """Run one step for each entry of `variants`. Variant `v` is instructions `starts[v]` to `starts[v + 1]`."""
    for step in range(len(variants)):
        for k in range(starts[variants[step]], starts[variants[step] + 1]):
            op = code[k, 0]
            out, a = code[k, 4] + step * code[k, 5], code[k, 8] + step * code[k, 9]
            b, c = code[k, 12] + step * code[k, 13], code[k, 16] + step * code[k, 17]
            if op < Op.SUM:
                _elementwise(code, k, out, a, b, c, scratch)
            elif op < Op.MATMUL:
                _reduce(op, code[k, 1], code[k, 2], out, a, code[k, 10], code[k, 11], b, code[k, 14])
            elif op == Op.MATMUL:
                multiply(code, k, step, board, scratch)
            elif op == Op.ADAM:
                _adam(code[k, 2], out, a, b, c, code[k, 20])
            else:
                d, e = code[k, 20] + step * code[k, 21], code[k, 24] + step * code[k, 25]
                at = out, a, b, c, d, e, code[k, 28] + step * code[k, 29], code[k, 32] + step * code[k, 33]
                if op == Op.LAYER_NORM:
                    normalize(code[k, 1], code[k, 2], at)
                else:
                    normalize_backward(code[k, 1], code[k, 2], at)
