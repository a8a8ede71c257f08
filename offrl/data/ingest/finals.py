"""Finds each episode's final observation, once it is known where and how the episodes end."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns


def of_previous_row(flags: np.ndarray) -> np.ndarray:
    """Give each row the flag of the row before it. The first gets False."""
    return np.concatenate([[False], flags[:-1]])


def of_following_row(flags: np.ndarray, last: bool = False) -> np.ndarray:
    """Give each row the flag of the row after it. The last gets `last`."""
    return np.concatenate([flags[1:], [last]])


def differs_from_following(schema: Schema, block: Columns, name: str) -> np.ndarray:
    """Flag the rows whose stated successor, in an observed column, is not the following row. A gap fits any value."""
    stated = block[f"next_{name}"][:-1]
    following = block[name][1:]
    unequal = stated != following
    if name in schema.gaps:
        unequal &= ~schema.is_missing(name, stated) & ~schema.is_missing(name, following)
    return np.append(unequal.any(axis=tuple(range(1, unequal.ndim))), False)


class Boundaries(NamedTuple):
    """Says for each row whether its episode starts or ends there, and where its successor is."""

    starts: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    has_next: np.ndarray  # its `next_` values are real
    final_follows: np.ndarray  # the following row holds only the final observation

    def without_successor(self) -> tuple[np.ndarray, np.ndarray]:
        """Flag the cut-off rows that have no successor, and those of them that are all of their episode."""
        rows = self.truncated & ~self.terminated & ~self.has_next & ~self.final_follows
        is_first = self.starts | of_previous_row(self.terminated | self.truncated)
        return rows, rows & is_first


def split_finals(
    schema: Schema, block: Columns, usable: np.ndarray, boundaries: Boundaries, carried: Sequence[str] = ()
) -> tuple[Columns, Columns]:
    """Return the `usable` rows, with any `carried` columns, and the final observations of their episodes.

    A cut-off row with no successor is no transition. Its observation closes the episode instead.
    """
    no_successor, alone = boundaries.without_successor()
    becomes_last = of_following_row(no_successor & ~alone)
    usable = usable & ~no_successor
    truncated = boundaries.truncated | becomes_last

    last = np.flatnonzero(usable & (boundaries.terminated | truncated))
    follows = (boundaries.final_follows | becomes_last)[last]
    stated = boundaries.has_next[last]
    finals = {name: _final_values(block, name, last, follows, stated) for name in schema.observed()}

    rows = {name: block[name] for name in [*schema.row_types(), "row", *carried] if name in block}
    rows |= {"terminated": boundaries.terminated, "truncated": truncated}
    count = np.count_nonzero(usable)
    kept = slice(count) if usable[:count].all() else usable  # a slice copies nothing
    return {name: column[kept] for name, column in rows.items()}, finals


def _final_values(block: Columns, name: str, last: np.ndarray, follows: np.ndarray, stated: np.ndarray) -> np.ndarray:
    """Return a column's value after each of the `last` rows: the `stated` successor, or the row that `follows`.

    Nothing is learned from the state after a termination, so failing both the last one stands in.
    """
    values = block[name][last + follows]
    successors = block.get(f"next_{name}")
    if successors is not None:
        values = values.astype(np.result_type(values, successors), copy=False)
        values[stated] = successors[last[stated]]
    elif name == "action_mask":
        values[stated & ~follows] = 1
    return values
