"""Spaces for data that comes without any."""

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

MOST_INFERRED_STATES = 4096  # whole-number observations above this are taken as amounts, not as ids


def observation_space(array: np.ndarray) -> Space:
    """Values count only if each row is one whole number, and then only the extremes do."""
    dtype = array.dtype.newbyteorder("=")
    if dtype.kind == "f":
        return Box(-np.inf, np.inf, array.shape[1:], dtype.type)
    if dtype.kind == "b":
        return Box(0, 1, array.shape[1:], dtype.type)
    if array.ndim == 1 and array.min() >= 0 and array.max() < min(MOST_INFERRED_STATES, np.iinfo(dtype).max):
        return Discrete(int(array.max()) + 1, dtype=dtype.type)
    return Box(np.iinfo(dtype).min, np.iinfo(dtype).max, array.shape[1:], dtype.type)


def id_space(low: np.ndarray, high: np.ndarray, used: int) -> Space | None:
    """For whole-number actions with these extremes, or None if the `used` values are too sparse to be ids."""
    low = np.minimum(low.astype(np.float64), 0)
    counts = high - low + 1
    if counts.max() > max(32, 4 * used):
        return None
    if counts.size == 1:
        return Discrete(int(counts.item()), start=int(low.item()))
    return MultiDiscrete(counts.astype(np.int64), start=low.astype(np.int64))
