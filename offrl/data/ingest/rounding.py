"""Finds the features that lose their differences when they are stored in the narrow floats of a declared space."""

import math

import numpy as np
from numpy.typing import DTypeLike

from offrl.data.schema.naming import Names
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns

_FEWEST_STEPS = 32  # of the stored type, across a feature's range
_FLOAT64_NOISE = 1e-13  # values that differ by less than this share of their size are one constant


def is_blurred(low: np.ndarray, high: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Mark the features that vary, from `low` to `high`, by too little beside their size for `dtype` to show it."""
    size = np.maximum(np.abs(low), np.abs(high))
    width = high - low
    step = float(np.finfo(np.dtype(dtype).name).eps) * size
    return (width < _FEWEST_STEPS * step) & (width > _FLOAT64_NOISE * size)


class Rounding:
    """Keeps the range of each feature that comes in a wider type than it is stored in."""

    def __init__(self, schema: Schema) -> None:
        self._names = Names(schema, "obs")
        self._low: Columns = {}
        self._high: Columns = {}

    def add(self, rows: Columns) -> None:
        for name, leaf in self._names.leaves.items():
            values = rows[name].reshape(len(rows[name]), math.prod(rows[name].shape[1:]))
            stored = np.dtype(leaf.dtype)
            if len(values) and stored.kind == "f" and not np.can_cast(values.dtype, stored):
                self._low[name] = np.fmin(self._low.get(name, np.inf), np.fmin.reduce(values), dtype=float)
                self._high[name] = np.fmax(self._high.get(name, -np.inf), np.fmax.reduce(values), dtype=float)

    def problem(self) -> str | None:
        """Describe the first feature that varies too little beside its size to survive, if there is one."""
        for name, low in self._low.items():
            high = self._high[name]
            stored = np.dtype(self._names.leaves[name].dtype)
            blurred = is_blurred(low, high, stored)
            if blurred.any():
                index = int(blurred.argmax())
                return (
                    f'"{self._names.name(name, index)}" lies between {low[index]:.15g} and {high[index]:.15g}, and the '
                    f"{stored} of the given space rounds those differences away. Subtract a constant from it, "
                    "or let offrl infer the space."
                )
        return None
