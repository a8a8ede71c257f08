"""Checks that an environment's values survive the cast to the dtypes of its space, and that its ids are in it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from offrl.data.schema import spaces
from offrl.errors import OffrlError, notify

_REMEDY = "Correct the environment, or give it a space that holds its values."


class CastError(OffrlError):
    """An environment gave a value that the dtype of its space cannot hold."""


class Casts:
    """Refuses a value that a cast would turn into another, and warns once if a Box only loses fractions.

    A Box of floats needs no check: a cast rounds to its precision, and an overflow shows as infinity.
    """

    def __init__(self, observation_space: Space) -> None:
        leaves = spaces.leaves(observation_space, "obs")
        self._whole_parts = [
            (name, keys, leaf)
            for (name, leaf), keys in zip(leaves.items(), _keys(observation_space), strict=True)
            if np.dtype(leaf.dtype).kind != "f"
        ]
        self._warned: set[str] = set()
        self._id_ranges = {
            name: (leaf, *ids) for name, leaf in leaves.items() if (ids := spaces.id_range(leaf)) is not None
        }
        self._single_ids = {
            name: range(int(low), int(high) + 1) for name, (_, low, high) in self._id_ranges.items() if not low.ndim
        }

    @property
    def has_narrow_parts(self) -> bool:
        """Whether any part holds whole numbers in a smaller range than NumPy's default integers."""
        return any(leaf.dtype != np.int64 for _, _, leaf in self._whole_parts)

    def check_observation(self, obs: Any) -> None:
        for name, keys, leaf in self._whole_parts:
            part = obs
            for key in keys:
                part = part[key]
            if type(part) is not np.ndarray or part.dtype is not leaf.dtype:
                self.check(name, leaf, np.asarray(part))

    def check_ids(self, name: str, values: np.ndarray) -> None:
        """Warn once if a column of ids holds one that its leaf lacks. A network has no input for it."""
        if name not in self._id_ranges:
            return
        if values.ndim == 0 and values.item() in self._single_ids.get(name, ()):  # the usual case, without NumPy
            return
        leaf, low, high = self._id_ranges[name]
        outside = (values < low) | (values > high)
        if outside.any():
            del self._id_ranges[name]
            notify(f'The environment gave {values[outside][0]} in "{name}", not in {spaces.describe(leaf)}. {_REMEDY}')

    def check(self, name: str, leaf: spaces.Leaf, given: np.ndarray) -> None:
        """Check the values of one column against the leaf whose dtype they are to get."""
        dtype = np.dtype(leaf.dtype)
        if dtype.kind == "f" or np.can_cast(given.dtype, dtype):
            return
        with np.errstate(invalid="ignore"):
            cast = given.astype(dtype)
        changed = cast != given
        if not changed.any():
            return

        before = given[changed]
        after = cast[changed]
        loses_fraction = np.zeros(len(before), bool)
        if isinstance(leaf, Box) and before.dtype.kind == "f":
            loses_fraction = np.trunc(before) == after
        where = loses_fraction.argmin()
        problem = f'The environment gave {before[where]} in "{name}", which {spaces.describe(leaf)} cannot hold'
        if not loses_fraction.all():
            raise CastError(f"{problem}. {_REMEDY}")
        if name not in self._warned:
            self._warned.add(name)
            notify(f"{problem}, so fractions are dropped. {_REMEDY}")


def _keys(space: Space) -> Iterator[tuple[Any, ...]]:
    """Yield the keys that lead to each leaf, in their order."""
    if not isinstance(space, Dict | Tuple):
        yield ()
        return
    children = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
    for key, child in children:
        for rest in _keys(child):
            yield (key, *rest)
