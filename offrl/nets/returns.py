"""Sums along the steps of a rollout. Arrays have a row for each step and a column for each lane."""

import numpy as np

from offrl.pointers import compiled


@compiled()
def decayed_sums(values: np.ndarray, decay: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Compute `sums[t] = values[t] + decay[t] * sums[t - 1]`, from `start`.

    Reverse the arrays to sum over the future.
    """
    sums = np.empty(values.shape)
    for lane in range(values.shape[1]):
        total = start[lane]
        for step in range(values.shape[0]):
            total = values[step, lane] + decay[step, lane] * total
            sums[step, lane] = total
    return sums
