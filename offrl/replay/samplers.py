"""Choosing rows.

Random numbers are a hash of a key and a counter. So a sampler's state is a few integers, and what it draws
does not depend on how many batches are asked for at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from offrl.pointers import as_float64, compiled, prefetch
from offrl.replay.table import Table

PRIORITY_FLOOR = 1e-6  # no row's chance falls to zero
BLOCK_BYTES, WINDOW_BLOCKS = 128 << 10, 512  # of `Blocks`. Changing either changes the order that a seed gives


class Sampler(Protocol):
    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Positions in the table, and their importance weights."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


@compiled()
def _hash(key: int, counter: int) -> int:
    """The output function of SplitMix64 (Steele et al., 2014), cut to 53 bits."""
    z = np.uint64(key) + np.uint64(counter + 1) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(11))  # type: ignore[return-value]


@compiled()
def _draw_uniform(key: int, start: int, size: int, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = min(int(_hash(key, start + i) * 2.0**-53 * size), size - 1)


@compiled(inline="always")
def _feistel(key: int, bits: int, value: int) -> int:
    low = bits >> 1
    for turn in range(6):
        right = value & ((1 << low) - 1)
        left = (value >> low) ^ (_hash(key, right * 8 + turn) & ((1 << (bits - low)) - 1))
        value, low = right << (bits - low) | left, bits - low
    return value


@compiled()
def _permute(key: int, epoch: int, start: int, size: int, out: np.ndarray) -> None:
    """A slice of a random permutation of `range(size)`, without holding the permutation.

    A Feistel network permutes a power of two; values outside the range go through it again (cycle walking).
    Each pass is free of branches, so that it runs on vectors.
    """
    key, bits = _hash(key, epoch), 6
    while 1 << bits < size:
        bits += 1
    places, values, count = np.arange(len(out)), np.arange(start, start + len(out)), len(out)
    while count:
        for i in range(count):
            values[i] = _feistel(key, bits, values[i])
        outside = 0
        for i in range(count):
            place, value = places[i], values[i]
            out[place], places[outside], values[outside] = value, place, value
            outside += value >= size
        count = outside


class Uniform:
    """With replacement."""

    def __init__(self, table: Table, key: int) -> None:
        self._table, self._key, self._drawn = table, key, 0

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        index = np.empty(count, np.int64)
        _draw_uniform(self._key, self._drawn, len(self._table), index)
        self._drawn += count
        weight = np.empty(count, np.float32)
        weight.fill(1)  # quicker than np.ones, and every online step comes here
        return index, weight

    def state(self) -> dict[str, Any]:
        return {"drawn": self._drawn}

    def restore(self, state: dict[str, Any]) -> None:
        self._drawn = state["drawn"]


class Shuffle:
    """Consecutive slices of a fresh permutation for each epoch, of the rows that were there when it began."""

    def __init__(self, table: Table, key: int) -> None:
        self._table, self._key = table, key
        self._epoch = self._size = self._position = 0

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        index, done = np.empty(count, np.int64), 0
        while done < count:
            if self._position == self._size:
                self._epoch, self._size, self._position = self._epoch + 1, len(self._table), 0
            part = index[done : done + self._size - self._position]
            _permute(self._key, self._epoch, self._position, self._size, part)
            self._position, done = self._position + len(part), done + len(part)
        return index, np.ones(count, np.float32)

    def state(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "size": self._size, "position": self._position}

    def restore(self, state: dict[str, Any]) -> None:
        self._epoch, self._size, self._position = state["epoch"], state["size"], state["position"]


class Blocks(Shuffle):
    """Each row once an epoch: contiguous blocks in a random order, and their rows shuffled within a window of blocks.

    Positions count the last block as full, and rows past the end are passed over.
    """

    def __init__(self, table: Table, key: int) -> None:
        super().__init__(table, key)
        # A small table has smaller blocks, so that it still fills a window.
        rows = min(BLOCK_BYTES // table.row_bytes(), table.capacity // WINDOW_BLOCKS)
        self._shift = max(rows, 1).bit_length() - 1
        self.window_rows = WINDOW_BLOCKS << self._shift

    def _window(self) -> tuple[int, np.ndarray]:
        """The position where the current window begins, and its blocks' first rows. It begins an epoch if it must."""
        if self._position >> self._shift == (blocks := -(-self._size >> self._shift)):
            self._epoch, self._size, self._position = self._epoch + 1, len(self._table), 0
            blocks = -(-self._size >> self._shift)
        windows = -(-blocks // WINDOW_BLOCKS)  # of equal size, as a short last one would mix badly
        window = (self._position >> self._shift) * windows // blocks
        first, stop = (-(-edge * blocks // windows) for edge in (window, window + 1))
        chosen = np.empty(stop - first, np.int64)
        _permute(self._key, self._epoch, first, blocks, chosen)
        return first << self._shift, chosen << self._shift

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        index, done = np.empty(count, np.int64), 0
        while done < count:
            start, firsts = self._window()
            size = len(firsts) << self._shift
            local = np.empty(min(count - done, start + size - self._position), np.int64)
            _permute(_hash(self._key, -1 - self._epoch), start, self._position - start, size, local)
            self._position += len(local)
            done += _place(local, firsts, self._shift, self._size, index[done:])
        return index, np.ones(count, np.float32)

    def upcoming(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The first and last rows of the blocks that draws `start` to `stop` from now need and earlier ones do not.

        It moves the sampler past them, so call it on a copy.
        """
        found, passed = [np.zeros(0, np.int64)], 0
        while passed < stop:
            begins, firsts = self._window()
            found += [firsts] if passed >= start else []
            rest = begins + (len(firsts) << self._shift) - self._position
            passed, self._position = passed + rest, self._position + rest
        firsts = np.concatenate(found)
        return firsts, np.minimum(firsts + (1 << self._shift), self._size) - 1


@compiled()
def _place(local: np.ndarray, firsts: np.ndarray, shift: int, size: int, out: np.ndarray) -> int:
    """Turn positions in a window into rows, and count those that exist."""
    count = 0
    for position in local:
        out[count] = firsts[position >> shift] + (position & ((1 << shift) - 1))
        count += out[count] < size
    return count


@compiled()
def _set_leaves(tree: np.ndarray, index: np.ndarray, priority: np.ndarray) -> None:
    """Parents are summed afresh and not adjusted, so rounding errors cannot build up."""
    half, sums = len(tree) >> 1, as_float64(np.int64(tree.ctypes.data))
    for i in range(len(index)):
        tree[half + index[i]] = priority[i]
    level = 1
    while half >> level > len(index):
        for i in range(len(index)):
            node = (half + index[i]) >> level
            sums[node] = sums[2 * node] + sums[2 * node + 1]
        level += 1
    for node in range(2 * (half >> level) - 1, 0, -1):  # near the root there are fewer nodes than paths
        sums[node] = sums[2 * node] + sums[2 * node + 1]


@compiled()
def check_update(index: np.ndarray, error: np.ndarray, size: int) -> tuple[bool, bool]:
    """Whether all indices are in range, and whether all errors are finite."""
    in_range = finite = True
    for i in range(len(index)):
        in_range &= 0 <= index[i] < size
        finite &= np.isfinite(error[i])
    return in_range, finite


@compiled()
def _descend(tree: np.ndarray, key: int, start: int, beta: float, nodes: np.ndarray, weight: np.ndarray) -> None:
    """One leaf from each of `len(nodes)` equal shares of the total. Level by level, so that reads overlap."""
    half, mass = len(tree) >> 1, np.empty(len(nodes))
    for i in range(len(nodes)):
        nodes[i], mass[i] = 1, (i + _hash(key, start + i) * 2.0**-53) / len(nodes) * tree[1]
    root = np.int64(tree.ctypes.data)
    while nodes[0] < half:
        for i in range(len(nodes)):
            children = as_float64(root + 16 * nodes[i])
            right = (mass[i] >= children[0]) & (children[1] > 0)
            nodes[i], mass[i] = 2 * nodes[i] + right, mass[i] - children[0] * right
            prefetch(root + 16 * nodes[i])
    least = np.inf
    for i in range(len(nodes)):
        least = min(least, tree[nodes[i]])
    for i in range(len(nodes)):
        weight[i] = np.float32(least / tree[nodes[i]]) ** np.float32(beta)
        nodes[i] -= half


class Prioritized:
    """Proportional prioritised replay (Schaul et al., 2016). Each draw is one batch.

    A new row gets the highest priority so far. Weights are scaled so that a batch's largest is 1, and beta
    rises linearly to 1 over `beta_batches` draws.
    """

    def __init__(self, table: Table, key: int, alpha: float, beta: float, beta_batches: int) -> None:
        self._table, self._key = table, key
        self._alpha, self._first_beta, self._beta_batches = alpha, beta, beta_batches
        self._tree = np.zeros(2 << (table.capacity - 1).bit_length())
        self._highest, self._known, self._drawn, self._batches = 1.0, 0, 0, 0

    def _admit_new_rows(self) -> None:
        table = self._table
        if self._known == table.stop:
            return
        for start in range(max(self._known, table.stop - table.capacity), table.stop, 1 << 16):
            new = np.arange(start, min(start + (1 << 16), table.stop)) % table.capacity
            _set_leaves(self._tree, new, np.full(len(new), self._highest))
        self._known = table.stop

    def draw(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        self._admit_new_rows()
        beta = self._first_beta + (1 - self._first_beta) * min(self._batches / self._beta_batches, 1.0)
        index, weight = np.empty(count, np.int64), np.empty(count, np.float32)
        _descend(self._tree, self._key, self._drawn, beta, index, weight)
        self._drawn, self._batches = self._drawn + count, self._batches + 1
        return index, weight

    def update(self, index: np.ndarray, error: np.ndarray) -> None:
        # Before the first draw, every row would count as new and lose what is set here. After it, a row that
        # is new must not inherit the error of the one that it replaced, so it waits for the next draw.
        if self._batches == 0:
            self._admit_new_rows()
        priority = (np.abs(error, dtype=np.float64) + PRIORITY_FLOOR) ** self._alpha
        self._highest = max(self._highest, float(priority.max(initial=0)))
        _set_leaves(self._tree, index, priority)

    def state(self) -> dict[str, Any]:
        counts = [self._highest, self._known, self._drawn, self._batches]
        return {"priority": self._tree[len(self._tree) // 2 :][: len(self._table)], "counts": counts}

    def restore(self, state: dict[str, Any]) -> None:
        self._highest, self._known, self._drawn, self._batches = state["counts"]
        _set_leaves(self._tree, np.arange(len(state["priority"])), state["priority"])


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
    "blocks": lambda table, how: Blocks(table, how.key),
    "prioritized": lambda table, how: Prioritized(table, how.key, how.alpha, how.beta, how.beta_batches),
}
