"""Finds the features that lose their differences when they are stored in the narrow floats of a declared space."""

import math

import numpy as np

from offrl.data.schema.naming import Names
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns

_FEWEST_STEPS = 32  # of the stored type, across a feature's range
_FLOAT64_NOISE = 1e-13  # values that differ by less than this share of their size are one constant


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
            stored = np.finfo(str(self._names.leaves[name].dtype))
            size = np.maximum(np.abs(low), np.abs(high))
            is_blurred = (high - low < _FEWEST_STEPS * float(stored.eps) * size) & (high - low > _FLOAT64_NOISE * size)
            if is_blurred.any():
                index = int(is_blurred.argmax())
                return (
                    f'"{self._names.name(name, index)}" lies between {low[index]:.15g} and {high[index]:.15g}, and the '
                    f"{stored.dtype} of the given space rounds those differences away. Subtract a constant from it, "
                    "or let offrl infer the space."
                )
        return None
