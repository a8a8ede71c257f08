"""LayerNorm and its gradient, each in one visit to every row. All arrays are contiguous, and given by address."""

import math

import numpy as np

from offrl.pointers import as_float32, compiled

f32 = np.float32


@compiled(fastmath={"reassoc", "contract"})
def normalize(rows: int, cols: int, at: tuple[int, ...]) -> None:
    """`at`: the output, the means and the inverse deviations; then the input, weight, bias and epsilon."""
    means, scales, weight, bias = as_float32(at[1]), as_float32(at[2]), as_float32(at[4]), as_float32(at[5])
    share, eps = f32(1 / cols), as_float32(at[6])[0]
    for row in range(rows):  # a loop for each stage, so that one row's sums need not wait for another's
        a, total = as_float32(at[3] + 4 * row * cols), f32(0)
        for col in range(cols):
            total += a[col]
        means[row] = total * share
    for row in range(rows):
        a, mean, total = as_float32(at[3] + 4 * row * cols), means[row], f32(0)
        for col in range(cols):
            total += (a[col] - mean) * (a[col] - mean)
        scales[row] = total
    for row in range(rows):
        scales[row] = f32(1) / math.sqrt(scales[row] * share + eps)
    for row in range(rows):
        out, a = as_float32(at[0] + 4 * row * cols), as_float32(at[3] + 4 * row * cols)
        mean, scale = means[row], scales[row]
        for col in range(cols):
            out[col] = (a[col] - mean) * scale * weight[col] + bias[col]


@compiled(fastmath={"reassoc", "contract"})
def normalize_backward(rows: int, cols: int, at: tuple[int, ...]) -> None:
    """`at`: the gradients of the input, weight and bias; then the output's, the input, means, scales and weight."""
    for_weight, for_bias, weight, share = as_float32(at[1]), as_float32(at[2]), as_float32(at[7]), f32(1 / cols)
    for col in range(cols):
        for_weight[col] = for_bias[col] = 0
    for row in range(rows):
        skip, mean, scale = 4 * row * cols, as_float32(at[5])[row], as_float32(at[6])[row]
        out, gradient, a = as_float32(at[0] + skip), as_float32(at[3] + skip), as_float32(at[4] + skip)
        total = along = f32(0)
        for col in range(cols):
            total += gradient[col] * weight[col]
            along += gradient[col] * weight[col] * (a[col] - mean)
        total, along = total * share, along * share * scale * scale
        for col in range(cols):
            out[col] = (gradient[col] * weight[col] - total - (a[col] - mean) * along) * scale
        for col in range(cols):
            for_weight[col] += gradient[col] * (a[col] - mean) * scale
            for_bias[col] += gradient[col]
