"""The machine's kernels that work along each row: reductions, running totals, sorting, softmax and reading bytes.

All but `reduce` take contiguous arrays.
"""

import math

import numpy as np

from offrl.engines.tape.machine.functions import decay
from offrl.engines.tape.machine.instruction_set import Op
from offrl.pointers import as_float32, as_uint8, compiled

f32 = np.float32


@compiled(fastmath={"reassoc", "contract"})
def reduce(
    op: int, rows: int, cols: int, out_at: int, a_at: int, row_stride: int, col_stride: int, b_at: int, b_stride: int
) -> None:
    """Reduce each row of `a` to one value. Only `DOT` reads `b`, whose rows lie `b_stride` apart.

    The output, and a dot product's rows, are contiguous.
    """
    out = as_float32(out_at)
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


@compiled()
def accumulate(op: int, rows: int, cols: int, out_at: int, a_at: int) -> None:
    """Write each row's running total, which is kept in float64, as in PyTorch."""
    for row in range(rows):
        out, a = as_float32(out_at + 4 * row * cols), as_float32(a_at + 4 * row * cols)
        total = np.float64(a[0])
        out[0] = total
        for col in range(1, cols):
            value = np.float64(a[col])
            if op == Op.CUMSUM:
                total += value
            elif op == Op.CUMPROD:
                total *= value
            else:
                gap = 0.0 if total == value else abs(total - value)  # two infinities have no difference
                total = (total if total > value else value) + math.log1p(math.exp(-gap))
            out[col] = total


@compiled()
def sort(rows: int, cols: int, is_descending: int, out_at: int, places_at: int, a_at: int) -> None:
    """Sort each row by Shell's method. NaN is the largest value, and equal values keep their order."""
    for row in range(rows):
        out, places = as_float32(out_at + 4 * row * cols), as_float32(places_at + 4 * row * cols)
        for col in range(cols):
            out[col] = as_float32(a_at)[row * cols + col]
            places[col] = col

        gap = 1
        while gap < cols // 9:
            gap = 3 * gap + 1
        while gap:
            for col in range(gap, cols):
                value, place = out[col], places[col]
                to = col
                while to >= gap:
                    other = out[to - gap]
                    is_larger = (other > value) | ((other != other) & (value == value))
                    is_smaller = (other < value) | ((value != value) & (other == other))
                    is_later = is_smaller if is_descending else is_larger
                    if not (is_later if is_larger | is_smaller else places[to - gap] > place):
                        break
                    out[to] = other
                    places[to] = places[to - gap]
                    to -= gap
                out[to] = value
                places[to] = place
            gap //= 3


@compiled()
def widen(rows: int, cols: int, out_at: int, bytes_at: int) -> None:
    out, given = as_float32(out_at), as_uint8(bytes_at)
    for i in range(rows * cols):
        out[i] = given[i]


@compiled(fastmath={"contract"})
def _exponentiate(n: int, values_at: int) -> None:
    values = as_float32(values_at)
    for i in range(n):
        values[i] = decay(values[i])


@compiled(fastmath={"reassoc", "contract"})
def softmax(rows: int, cols: int, is_safe: int, out_at: int, a_at: int) -> None:
    """Write each row's softmax. If `is_safe`, a row that is all -inf gives zeros, and not NaN."""
    for row in range(rows):
        out, a = as_float32(out_at + 4 * row * cols), as_float32(a_at + 4 * row * cols)
        largest = f32(-3.4028235e38) if is_safe else f32(-math.inf)
        for col in range(cols):
            largest = a[col] if a[col] > largest else largest
        for col in range(cols):
            out[col] = a[col] - largest

    _exponentiate(rows * cols, out_at)  # all at once, as a row may be shorter than a vector

    for row in range(rows):
        out = as_float32(out_at + 4 * row * cols)
        total = f32(0)
        for col in range(cols):
            total += out[col]
        share = f32(0) if total == 0 else f32(1) / total
        for col in range(cols):
            out[col] *= share


@compiled(fastmath={"reassoc", "contract"})
def softmax_backward(rows: int, cols: int, out_at: int, gradient_at: int, shares_at: int) -> None:
    for row in range(rows):
        offset = 4 * row * cols
        out = as_float32(out_at + offset)
        gradient, shares = as_float32(gradient_at + offset), as_float32(shares_at + offset)
        mean = f32(0)
        for col in range(cols):
            mean += gradient[col] * shares[col]
        for col in range(cols):
            out[col] = shares[col] * (gradient[col] - mean)
