"""The machine's kernels for LayerNorm and its gradient.

They take the addresses of contiguous arrays, the outputs first. A row's *scale* is its inverse standard deviation.
"""

import math

import numpy as np

from offrl.pointers import as_float32, compiled

f32 = np.float32


@compiled(fastmath={"reassoc", "contract"})
def normalize(
    rows: int,
    cols: int,
    out_at: int,
    means_at: int,
    scales_at: int,
    a_at: int,
    weight_at: int,
    bias_at: int,
    eps_at: int,
) -> None:
    """Normalise each row of `a`, and write the rows' means and scales too, for the backward pass."""
    means, scales = as_float32(means_at), as_float32(scales_at)
    weight, bias = as_float32(weight_at), as_float32(bias_at)
    share = f32(1 / cols)
    eps = as_float32(eps_at)[0]

    # Each stage has a loop of its own, so that one row's sums need not wait for another's.
    for row in range(rows):
        a = as_float32(a_at + 4 * row * cols)
        total = f32(0)
        for col in range(cols):
            total += a[col]
        means[row] = total * share

    for row in range(rows):
        a = as_float32(a_at + 4 * row * cols)
        mean = means[row]
        total = f32(0)
        for col in range(cols):
            total += (a[col] - mean) * (a[col] - mean)
        scales[row] = total

    for row in range(rows):
        scales[row] = f32(1) / math.sqrt(scales[row] * share + eps)

    for row in range(rows):
        out = as_float32(out_at + 4 * row * cols)
        a = as_float32(a_at + 4 * row * cols)
        mean, scale = means[row], scales[row]
        for col in range(cols):
            out[col] = (a[col] - mean) * scale * weight[col] + bias[col]


@compiled(fastmath={"reassoc", "contract"})
def normalize_backward(
    rows: int,
    cols: int,
    out_at: int,
    weight_gradient_at: int,
    bias_gradient_at: int,
    gradient_at: int,
    a_at: int,
    means_at: int,
    scales_at: int,
    weight_at: int,
) -> None:
    """Write the gradients of `normalize`'s input `a` (as `out`), weight and bias, from that of its output."""
    weight_gradient, bias_gradient = as_float32(weight_gradient_at), as_float32(bias_gradient_at)
    weight = as_float32(weight_at)
    share = f32(1 / cols)
    for col in range(cols):
        weight_gradient[col] = bias_gradient[col] = 0

    for row in range(rows):
        offset = 4 * row * cols
        mean, scale = as_float32(means_at)[row], as_float32(scales_at)[row]
        out = as_float32(out_at + offset)
        gradient = as_float32(gradient_at + offset)
        a = as_float32(a_at + offset)

        # An input moves the output directly, and also through its row's mean and variance.
        through_mean = through_variance = f32(0)
        for col in range(cols):
            through_mean += gradient[col] * weight[col]
            through_variance += gradient[col] * weight[col] * (a[col] - mean)
        through_mean = through_mean * share
        through_variance = through_variance * share * scale * scale

        for col in range(cols):
            out[col] = (gradient[col] * weight[col] - through_mean - (a[col] - mean) * through_variance) * scale
        for col in range(cols):
            weight_gradient[col] += gradient[col] * (a[col] - mean) * scale
            bias_gradient[col] += gradient[col]
