"""The machine's kernel for the Adam optimiser."""

import math

import numpy as np

from offrl.pointers import as_float32, compiled

f32 = np.float32
ADAM_NUMBERS = 5  # the length of Adam's last operand, which holds these; a rate is 1 - beta
STEP_COUNT, LR, MEAN_RATE, SQUARE_RATE, EPS = range(ADAM_NUMBERS)
SMALLEST_MOMENT = 1e-30


@compiled(fastmath={"contract"})
def update(n: int, weight_at: int, gradient_at: int, mean_at: int, square_at: int, numbers_at: int) -> None:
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
