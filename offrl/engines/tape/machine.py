"""The interpreter that runs a tape's instructions. It is compiled once and serves every model.

A name that ends in `_at` is an address.
"""

import math

import numpy as np

from offrl.engines.tape.instruction_set import (
    ADVANCE,
    COL_STRIDE,
    COLS,
    DEPTH,
    INPUT_COUNT,
    OP,
    OUT,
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
)
from offrl.engines.tape.layer_norm import normalize, normalize_backward
from offrl.engines.tape.panel_pool import multiply
from offrl.pointers import as_float32, compiled, copy_bytes, float_from_bits

f32 = np.float32
SEGMENT = 512  # values that an elementwise instruction handles at a time
SEGMENT_BYTES = 4 * SEGMENT
SCRATCH_FLOATS = 4 * SEGMENT  # a segment for each of three inputs, and one for the result

ADAM_NUMBERS = 5  # the length of Adam's last operand, which holds these; a rate is 1 - beta
STEP_COUNT, LR, MEAN_RATE, SQUARE_RATE, EPS = range(ADAM_NUMBERS)
SMALLEST_MOMENT = 1e-30

TANH_SATURATES = 10  # beyond this, tanh is 1 in float32
EXPONENT_BIAS = 127  # of float32
MANTISSA_BITS = 23


@compiled(fastmath={"contract"}, inline="always")
def _tanh(x: np.float32) -> np.float32:
    """Compute tanh as expm1(2x) / (expm1(2x) + 2), in arithmetic that vectorises, which the C library's does not."""
    if x > f32(TANH_SATURATES):
        clamped = f32(TANH_SATURATES)
    elif x < f32(-TANH_SATURATES):
        clamped = f32(-TANH_SATURATES)
    else:
        clamped = x
    y = f32(2) * clamped

    # exp(y) = 2**n * exp(r), with r small enough for a short series to give expm1(r).
    n = np.floor(y * f32(1 / math.log(2)) + f32(0.5))
    r = y - n * f32(math.log(2))
    series = f32(1 / 120) + r * (f32(1 / 720) + r * f32(1 / 5040))
    series = r + r * r * (f32(1 / 2) + r * (f32(1 / 6) + r * (f32(1 / 24) + r * series)))
    exponent = np.int32(n if n == n else f32(0))  # NaN has no integer, and spreads through the series
    power = float_from_bits(np.int32((exponent + np.int32(EXPONENT_BIAS)) << np.int32(MANTISSA_BITS)))

    expm1 = power * series + (power - f32(1))
    return expm1 / (expm1 + f32(2))


@compiled(fastmath={"contract"})
def _apply(op: int, n: int, out_at: int, a_at: int, b_at: int, c_at: int) -> None:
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


@compiled(inline="always")
def _elementwise(code: np.ndarray, k: int, out_at: int, a_at: int, b_at: int, c_at: int, scratch: int) -> None:
    """Run instruction `k` a segment at a time. What is not contiguous passes through `scratch`."""
    op = code[k, OP]
    rows, cols = code[k, ROWS], code[k, COLS]
    inputs = code[k, INPUT_COUNT]
    a = b = c = scratch
    for start in range(0, cols, SEGMENT):
        n = min(SEGMENT, cols - start)
        for row in range(rows):
            out = out_at + 4 * (row * code[k, OUT + ROW_STRIDE] + start * code[k, OUT + COL_STRIDE])

            # An operand that is the same in every row is fetched once.
            if row == 0 or code[k, A + ROW_STRIDE]:
                at = a_at + 4 * (row * code[k, A + ROW_STRIDE] + start * code[k, A + COL_STRIDE])
                a = _contiguous(at, code[k, A + COL_STRIDE], n, out, scratch)
            if inputs > 1 and (row == 0 or code[k, B + ROW_STRIDE]):
                at = b_at + 4 * (row * code[k, B + ROW_STRIDE] + start * code[k, B + COL_STRIDE])
                b = _contiguous(at, code[k, B + COL_STRIDE], n, out, scratch + SEGMENT_BYTES)
            if inputs > 2 and (row == 0 or code[k, C + ROW_STRIDE]):
                at = c_at + 4 * (row * code[k, C + ROW_STRIDE] + start * code[k, C + COL_STRIDE])
                c = _contiguous(at, code[k, C + COL_STRIDE], n, out, scratch + 2 * SEGMENT_BYTES)

            result = out if code[k, OUT + COL_STRIDE] == 1 else scratch + 3 * SEGMENT_BYTES
            _apply(op, n, result, a, b, c)
            if result != out:
                for i in range(n):
                    as_float32(out)[i * code[k, OUT + COL_STRIDE]] = as_float32(result)[i]


@compiled(fastmath={"reassoc", "contract"})
def _reduce(
    op: int, rows: int, cols: int, out_at: int, a_at: int, row_stride: int, col_stride: int, b_at: int, b_stride: int
) -> None:
    """Reduce each row of `a` to one value. Only `DOT` reads `b`, whose rows lie `b_stride` apart.

    The output, and a dot product's rows, are contiguous.
    """
    out = as_float32(out_at)
    if op == Op.SUM and col_stride != 1 and row_stride == 1:  # the columns are contiguous, so add those whole
        for row in range(rows):
            out[row] = 0
        for col in range(cols):
            a = as_float32(a_at + 4 * col * col_stride)
            for row in range(rows):
                out[row] += a[row]
        return

    for row in range(rows):
        a = as_float32(a_at + 4 * row * row_stride)
        result = f32(0)
        if op == Op.DOT:
            b = as_float32(b_at + 4 * row * b_stride)
            for col in range(cols):
                result += a[col] * b[col]
        elif op == Op.SUM and col_stride == 1:
            for col in range(cols):
                result += a[col]
        elif op == Op.SUM:
            for col in range(cols):
                result += a[col * col_stride]
        else:
            best = 0
            result = a[0]
            for col in range(1, cols):
                value = a[col * col_stride]
                is_better = (value > result) | ((value != value) & (result == result))  # the first NaN wins
                best = col if is_better else best
                result = value if is_better else result
            if op == Op.ARGMAX:
                result = f32(best)
        out[row] = result


@compiled(fastmath={"contract"})
def _adam(n: int, weight_at: int, gradient_at: int, mean_at: int, square_at: int, numbers_at: int) -> None:
    """Make one step of Adam on `n` weights. `mean` and `square` are the moments of their gradients."""
    weight, gradient = as_float32(weight_at), as_float32(gradient_at)
    mean, square = as_float32(mean_at), as_float32(square_at)
    numbers = as_float32(numbers_at)
    step = numbers[STEP_COUNT]
    lr = numbers[LR]
    mean_rate, square_rate = numbers[MEAN_RATE], numbers[SQUARE_RATE]
    eps = numbers[EPS]

    step_size = f32(lr / (1.0 - (1.0 - mean_rate) ** np.float64(step)))
    unbias = f32(1.0 / math.sqrt(1.0 - (1.0 - square_rate) ** np.float64(step)))
    for i in range(n):
        g = gradient[i]
        m = mean[i] + mean_rate * (g - mean[i])
        v = square[i] + square_rate * (g * g - square[i])
        # A dead unit's moments decay into denormal numbers, which are very slow on many processors.
        m = f32(0) if abs(m) < f32(SMALLEST_MOMENT) else m
        v = f32(0) if v < f32(SMALLEST_MOMENT) else v
        mean[i] = m
        square[i] = v
        weight[i] -= step_size * m / (math.sqrt(v) * unbias + eps)


@compiled()
def _index_rows(op: int, rows: int, cols: int, length: int, out_at: int, a_at: int, index_at: int) -> None:
    """Take rows from a table of this `length`, or add to them. An index outside it takes NaN, and adds nothing."""
    index = as_float32(index_at)
    for row in range(rows):
        is_inside = 0 <= index[row] < length
        table_row = int(index[row]) if is_inside else 0
        if op == Op.TAKE_ROWS:
            out, a = as_float32(out_at + 4 * row * cols), as_float32(a_at + 4 * table_row * cols)
            for col in range(cols):
                out[col] = a[col] if is_inside else f32(np.nan)
        elif is_inside:
            out, a = as_float32(out_at + 4 * table_row * cols), as_float32(a_at + 4 * row * cols)
            for col in range(cols):
                out[col] += a[col]


@compiled()
def execute(code: np.ndarray, starts: np.ndarray, variants: np.ndarray, queue: np.ndarray, scratch: int) -> None:
    """Run one step for each entry of `variants`. Variant `v` is instructions `starts[v]` to `starts[v + 1]`.

    `queue` offers large products to other threads (see `panel_pool`). `scratch` is the address of working memory.
    """
    for step in range(len(variants)):
        for k in range(starts[variants[step]], starts[variants[step] + 1]):
            op = code[k, OP]
            out = code[k, OUT] + step * code[k, OUT + ADVANCE]
            a = code[k, A] + step * code[k, A + ADVANCE]
            b = code[k, B] + step * code[k, B + ADVANCE]
            c = code[k, C] + step * code[k, C + ADVANCE]
            if op < Op.SUM:
                _elementwise(code, k, out, a, b, c, scratch)
            elif op < Op.MATMUL:
                rows, cols = code[k, ROWS], code[k, COLS]
                row_stride, col_stride = code[k, A + ROW_STRIDE], code[k, A + COL_STRIDE]
                _reduce(op, rows, cols, out, a, row_stride, col_stride, b, code[k, B + ROW_STRIDE])
            elif op == Op.MATMUL:
                multiply(code, k, step, queue, scratch)
            elif op == Op.ADAM:
                _adam(code[k, COLS], out, a, b, c, code[k, D])
            elif op == Op.TAKE_ROWS or op == Op.ADD_TO_ROWS:
                _index_rows(op, code[k, ROWS], code[k, COLS], code[k, DEPTH], out, a, b)
            else:
                d = code[k, D] + step * code[k, D + ADVANCE]
                e = code[k, E] + step * code[k, E + ADVANCE]
                f = code[k, F] + step * code[k, F + ADVANCE]
                g = code[k, G] + step * code[k, G + ADVANCE]
                operands = out, a, b, c, d, e, f, g
                if op == Op.LAYER_NORM:
                    normalize(code[k, ROWS], code[k, COLS], operands)
                else:
                    normalize_backward(code[k, ROWS], code[k, COLS], operands)
