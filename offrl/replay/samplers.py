"""Samplers, which choose the rows of each batch. `SAMPLERS`, at the end, names them.

Random numbers are a hash of a key and a counter. So a sampler's state is a few integers, and what it draws
does not depend on how many batches are asked for at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from offrl.pointers import compiled
from offrl.replay.counter_random import draw_uniform, hash_counter, permute
from offrl.replay.sum_tree import draw_leaves, leaves_of, new_tree, set_leaves
from offrl.replay.table import Table

PRIORITY_FLOOR = 1e-6  # no row's chance falls to zero
MOST_ADMITTED_AT_ONCE = 1 << 16  # new rows, so that a large store needs no large temporary arrays
# Changing either of these changes the order that a seed gives to `Blocks`.
BLOCK_BYTES = 128 << 10
WINDOW_BLOCKS = 512


class Sampler(Protocol):
    """What a stream of batches needs of a sampler.

    Any randomness in its draws follows from its key. Only a `Prioritized` one is told the TD errors, and
    `prefetching.py` reads ahead only for the classes that it names.
    """

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `count` positions in the table, and their importance weights."""

    def state(self) -> dict[str, Any]:
        """Return what `restore` needs to go on with the same draws, as plain values and arrays."""

    def restore(self, state: dict[str, Any]) -> None: ...


class Uniform:
    """Draws rows independently, with replacement."""

    def __init__(self, table: Table, key: int) -> None:
        self._table = table
        self._key = key
        self._drawn = 0

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        index = np.empty(count, np.int64)
        draw_uniform(self._key, self._drawn, len(self._table), index)
        self._drawn += count
        weight = np.empty(count, np.float32)
        weight.fill(1)  # quicker than np.ones, and every online step comes here
        return index, weight

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]


class Shuffle:
    """Draws consecutive slices of a fresh permutation for each epoch, of the rows that were there when it began."""

    def __init__(self, table: Table, key: int) -> None:
        self._table = table
        self._key = key
        self._epoch = 0
        self._size = 0  # the rows of this epoch
        self._position = 0  # in its permutation

    def _begin_epoch(self) -> None:
        self._epoch += 1
        self._size = len(self._table)
        self._position = 0

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        index = np.empty(count, np.int64)
        done = 0
        while done < count:
            if self._position == self._size:
                self._begin_epoch()
            part = index[done : done + self._size - self._position]
            self._fill(part)
            self._position += len(part)
            done += len(part)
        return index, np.ones(count, np.float32)

    def _fill(self, part: np.ndarray) -> None:
        """Write the epoch's next positions."""
        permute(self._key, self._epoch, self._position, self._size, part)

    def state(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "size": self._size, "position": self._position}

    def restore(self, state: dict[str, Any]) -> None:
        self._epoch = state["epoch"]
        self._size = state["size"]
        self._position = state["position"]


class Sequential(Shuffle):
    """Draws the rows in the order that they were logged, again and again: the baseline that shuffling improves on."""

    def _fill(self, part: np.ndarray) -> None:
        rows = self._table.oldest + self._position + np.arange(len(part))
        part[:] = rows % self._table.capacity


class Blocks(Shuffle):
    """Draws each row once an epoch, from a few contiguous blocks at a time, which suits a store on a disk.

    The blocks come in a random order, and their rows are shuffled within a window of blocks. Positions count the
    last block as full, and rows past the end are passed over.
    """

    def __init__(self, table: Table, key: int) -> None:
        super().__init__(table, key)
        # A small table has smaller blocks, so that it still fills a window.
        rows = min(BLOCK_BYTES // table.row_bytes(), table.capacity // WINDOW_BLOCKS)
        self._shift = max(rows, 1).bit_length() - 1  # a block has 2**shift rows
        self.window_rows = WINDOW_BLOCKS << self._shift

    def _window(self) -> tuple[int, np.ndarray]:
        """Return the position where the current window begins, and its blocks' first rows.

        It begins an epoch if it must.
        """
        # Each -(-a // b) here is a division that rounds up, and so is each -(-a >> shift).
        shift = self._shift
        if self._position >> shift == -(-self._size >> shift):
            self._begin_epoch()
        blocks = -(-self._size >> shift)
        windows = -(-blocks // WINDOW_BLOCKS)  # of equal size, as a short last one would mix badly
        window = (self._position >> shift) * windows // blocks
        first = -(-window * blocks // windows)
        stop = -(-(window + 1) * blocks // windows)

        chosen = np.empty(stop - first, np.int64)
        permute(self._key, self._epoch, first, blocks, chosen)
        return first << shift, chosen << shift

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        index = np.empty(count, np.int64)
        done = 0
        while done < count:
            start, firsts = self._window()
            size = len(firsts) << self._shift
            within = np.empty(min(count - done, start + size - self._position), np.int64)
            rows_key = hash_counter(self._key, -1 - self._epoch)  # the order of blocks has the positive counters
            permute(rows_key, start, self._position - start, size, within)
            self._position += len(within)
            done += _window_to_rows(within, firsts, self._shift, self._size, index[done:])
        return index, np.ones(count, np.float32)

    def upcoming(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and last rows of the blocks that draws `start` to `stop` from now are the first to need.

        It moves the sampler past them, so call it on a copy.
        """
        found = [np.zeros(0, np.int64)]
        passed = 0
        while passed < stop:
            begins, firsts = self._window()
            if passed >= start:
                found.append(firsts)
            rest = begins + (len(firsts) << self._shift) - self._position
            passed += rest
            self._position += rest

        firsts = np.concatenate(found)
        lasts = np.minimum(firsts + (1 << self._shift), self._size) - 1
        return firsts, lasts


@compiled()
def _window_to_rows(positions: np.ndarray, firsts: np.ndarray, shift: int, size: int, out: np.ndarray) -> int:
    """Turn positions in a window into rows, and count those that exist. The next overwrites one that does not."""
    count = 0
    for position in positions:
        out[count] = firsts[position >> shift] + (position & ((1 << shift) - 1))
        count += out[count] < size
    return count


@compiled()
def check_update(index: np.ndarray, error: np.ndarray, size: int) -> tuple[bool, bool]:
    """Say whether all indices of an update of priorities are in range, and whether all its errors are finite."""
    in_range = True
    finite = True
    for i in range(len(index)):
        in_range &= 0 <= index[i] < size
        finite &= np.isfinite(error[i])
    return in_range, finite


class Prioritized:
    """Draws rows in proportion to their priorities (Schaul et al., 2016). Each draw is one batch.

    A new row gets the highest priority so far. Weights are scaled so that a batch's largest is 1, and beta
    rises linearly to 1 over `beta_batches` draws.
    """

    def __init__(self, table: Table, key: int, alpha: float, beta: float, beta_batches: int) -> None:
        self._table = table
        self._key = key
        self._alpha = alpha
        self._first_beta = beta
        self._beta_batches = beta_batches

        self._tree = new_tree(table.capacity)
        self._highest = 1.0  # of all priorities so far
        self._admitted = 0  # the row after the newest that has a priority
        self._drawn = 0
        self._batches = 0

    def _admit_new_rows(self) -> None:
        table = self._table
        if self._admitted == table.stop:
            return
        oldest = max(self._admitted, table.stop - table.capacity)
        for start in range(oldest, table.stop, MOST_ADMITTED_AT_ONCE):
            stop = min(start + MOST_ADMITTED_AT_ONCE, table.stop)
            positions = np.arange(start, stop) % table.capacity
            set_leaves(self._tree, positions, np.full(len(positions), self._highest))
        self._admitted = table.stop

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        self._admit_new_rows()
        beta = self._first_beta + (1 - self._first_beta) * min(self._batches / self._beta_batches, 1.0)
        index = np.empty(count, np.int64)
        weight = np.empty(count, np.float32)
        draw_leaves(self._tree, self._key, self._drawn, beta, index, weight)
        self._drawn += count
        self._batches += 1
        return index, weight

    def update(self, index: np.ndarray, error: np.ndarray) -> None:
        """Set the priorities of the rows at these positions from their errors."""
        # Before the first draw, every row would count as new and lose what is set here. After it, a row that
        # is new must not inherit the error of the one that it replaced, so it waits for the next draw.
        if self._batches == 0:
            self._admit_new_rows()
        priority = (np.abs(error, dtype=np.float64) + PRIORITY_FLOOR) ** self._alpha
        self._highest = max(self._highest, float(priority.max(initial=0)))
        set_leaves(self._tree, index, priority)

    def state(self) -> dict[str, Any]:
        counts = [self._highest, self._admitted, self._drawn, self._batches]
        return {"priority": leaves_of(self._tree)[: len(self._table)], "counts": counts}

    def restore(self, state: dict[str, Any]) -> None:
        self._highest, self._admitted, self._drawn, self._batches = state["counts"]
        set_leaves(self._tree, np.arange(len(state["priority"])), state["priority"])


@dataclass(frozen=True)
class Sampling:
    """A choice of sampler. Called with a table, it makes one. The last three fields are those of `Prioritized`."""

    name: str
    key: int
    alpha: float = 0.6
    beta: float = 0.4
    beta_batches: int = 1

    def __call__(self, table: Table) -> Sampler:
        return SAMPLERS[self.name](table, self)


# An entry here is a choice of `sampler` for both training and `Loader`.
SAMPLERS: dict[str, Callable[[Table, Sampling], Sampler]] = {
    "uniform": lambda table, how: Uniform(table, how.key),
    "shuffle": lambda table, how: Shuffle(table, how.key),
    "sequential": lambda table, how: Sequential(table, how.key),
    "blocks": lambda table, how: Blocks(table, how.key),
    "prioritized": lambda table, how: Prioritized(table, how.key, how.alpha, how.beta, how.beta_batches),
}
