"""Infers spaces for data that comes without any."""

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

MOST_INFERRED_STATES = 4096  # whole-number observations above this are taken as amounts, not as ids
# Whole-number actions count as ids if their range is this small, or at most so many times the number of values used.
_SMALL_ID_RANGE = 32
_MOST_IDS_PER_USED_VALUE = 4


def observation_space(array: np.ndarray) -> Space:
    """Infer the space of an array of observations.

    Its values count only if each row is one whole number, and then only the extremes do.
    """
    dtype = array.dtype.newbyteorder("=")
    shape = array.shape[1:]
    if dtype.kind == "f":
        return Box(-np.inf, np.inf, shape, dtype.type)
    if dtype.kind == "b":
        return Box(0, 1, shape, dtype.type)
    bounds = np.iinfo(dtype)
    if array.ndim == 1 and array.min() >= 0 and array.max() < min(MOST_INFERRED_STATES, bounds.max):
        return Discrete(int(array.max()) + 1, dtype=dtype.type)
    return Box(bounds.min, bounds.max, shape, dtype.type)


def id_space(low: np.ndarray, high: np.ndarray, used: int) -> Space | None:
    """Infer the space of whole-number actions with these extremes.

    Return None if the `used` values are too sparse for ids.
    """
    start = np.minimum(low.astype(np.float64), 0)
    counts = high - start + 1
    if counts.max() > max(_SMALL_ID_RANGE, _MOST_IDS_PER_USED_VALUE * used):
        return None
    if counts.size == 1:
        return Discrete(int(counts.item()), start=int(start.item()))
    return MultiDiscrete(counts.astype(np.int64), start=start.astype(np.int64))
