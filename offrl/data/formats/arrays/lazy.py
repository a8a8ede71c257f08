"""Describes arrays in other tools' files, which are read a block of rows at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeAlias

import numpy as np

from offrl.data.schema import limits
from offrl.errors import OffrlError

MOST_AXES = 8
MOST_VALUE_BYTES = 8
MOST_LISTED_NAMES = 30


@dataclass(frozen=True)
class Array:
    """An array of numbers whose rows are read only when they are asked for."""

    label: str  # the file and the name in it, for messages
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[int, int], np.ndarray]  # takes the first row, and the one after the last

    def __post_init__(self) -> None:
        check_declared(self.label, self.shape, self.dtype)
        if not self.shape:
            raise OffrlError(f"{self.label} is a single value. It must have a row for each step.")
        if 0 in self.shape[1:]:
            raise OffrlError(f"{self.label} has the shape {self.shape}, which holds no values. Save it again.")

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def blocks(self) -> Iterator[np.ndarray]:
        size = limits.block_rows(self.row_bytes)
        return (self.read(start, min(start + size, len(self))) for start in range(0, len(self), size))

    def expect_rows(self, rows: int, reason: str) -> None:
        if len(self) != rows:
            raise OffrlError(f"{self.label} has {len(self):,} rows, and must have {rows:,}: {reason}.")

    def sliced(self, first: int, end: int) -> "Array":
        """Return rows `first` to `end` as an array of their own."""

        def read(start: int, stop: int) -> np.ndarray:
            return self.read(first + start, first + stop)

        return replace(self, shape=(end - first, *self.shape[1:]), read=read)

    def padded(self) -> "Array":
        """Return this array with a row of zeros at the end, to stand beside a final observation."""

        def read(start: int, stop: int) -> np.ndarray:
            rows = np.zeros((stop - start, *self.shape[1:]), self.dtype)
            rows[: len(self) - start] = self.read(start, min(stop, len(self)))
            return rows

        return replace(self, shape=(len(self) + 1, *self.shape[1:]), read=read)


Segment: TypeAlias = dict[str, Array]
"""A stretch of rows, such as an episode or a whole file, under the names that `Incoming` gives a block's columns."""


def check_declared(label: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Raise unless a file declares an array of numbers, with rows of a size that is safe to allocate."""
    if dtype.kind not in "biuf" or dtype.itemsize > MOST_VALUE_BYTES:
        raise OffrlError(f"{label} holds values of type {dtype}. Save it as an array of numbers.")
    limits.within(len(shape), MOST_AXES, label, "axes")
    limits.within(math.prod(shape[1:]), limits.MOST_VALUES, label, "values in a row")


def from_numpy(label: str, values: np.ndarray) -> Array:
    """Wrap values that are in memory, or mapped."""
    return Array(label, values.shape, values.dtype, lambda start, stop: np.array(values[start:stop]))


def marker(rows: int, row: int | None) -> Array:
    """Make a flag that is set in one row, or in none."""
    return Array("a flag", (rows,), np.dtype(bool), lambda start, stop: np.arange(start, stop) == row)


def joined(arrays: Sequence[Array]) -> Array:
    """Put the values of several arrays side by side, as one vector a row. A single array stays as it is."""
    first = arrays[0]
    if len(arrays) == 1:
        return first
    for array in arrays:
        array.expect_rows(len(first), f"as many as {first.label}")

    def read(start: int, stop: int) -> np.ndarray:
        return np.concatenate([array.read(start, stop).reshape(stop - start, -1) for array in arrays], axis=1)

    width = sum(math.prod(array.shape[1:]) for array in arrays)
    return Array(first.label, (len(first), width), np.result_type(*(array.dtype for array in arrays)), read)


def counted_by(segment: Segment) -> str:
    """Return the column whose length the others must have: the reward, or in data without one the action."""
    return "reward" if "reward" in segment else "action"


def episode(states: Segment, steps: Segment) -> Segment:
    """Make the segment of an episode whose `states` have one row more than its `steps`."""
    counted = counted_by(steps)
    count = len(steps[counted])
    for array in steps.values():
        array.expect_rows(count, f"one for each {counted}")
    for array in states.values():
        array.expect_rows(count + 1, f"one for each {counted}, and the final one")

    padded = {name: array.padded() for name, array in steps.items()}
    marks = {"first": marker(count + 1, 0), "obs_only": marker(count + 1, count)}
    return states | padded | marks


def listed(names: Iterable[str]) -> list[str]:
    """Return the first few names, and "..." if there are more."""
    first = list(islice(names, MOST_LISTED_NAMES + 1))
    return first if len(first) <= MOST_LISTED_NAMES else [*first[:-1], "..."]


@contextmanager
def explained(label: object, faults: tuple[type[Exception], ...]) -> Iterator[None]:
    """Turn the `faults` by which a library reports a damaged file into a message."""
    try:
        yield
    except OffrlError:
        raise
    except faults as error:
        cause = "the file is cut short" if "truncated file" in str(error) else str(error)
        if isinstance(error, KeyError) and " " not in cause:
            cause = f"it has no {cause}"
        raise OffrlError(f"{label} cannot be read: {cause}. Copy or download it again.") from error
