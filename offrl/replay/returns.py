"""Returns-to-go: the discounted sum of the rewards from a row to the last that its episode has.

The rows are cut into blocks, and the return is kept only for each block's first row. That of any other row is then a
short walk to the next block, however long its episode is.
"""

from typing import TypeAlias

import numpy as np

from offrl.data.store.memory_map import reading_in_order
from offrl.pointers import as_float64, as_uint8, compiled
from offrl.replay.gather import Rows, address, locate
from offrl.replay.scaling import RewardScaling
from offrl.replay.table import Table
from offrl.replay.windows import REWARD, TERMINATED, TRUNCATED, WALKED

BLOCK_ROWS = 128
TOTAL, DISCOUNT, RETURN = range(3)  # what is kept of a block: what `_walk` gives for it, and its first row's return

_Walked: TypeAlias = tuple[Rows, ...]  # where the `WALKED` columns lie
_Offsets: TypeAlias = tuple[float, float]  # added to the reward of a row that goes on, and of one that terminates


@compiled()
def _walk(columns: _Walked, slots: int, row: int, stop: int, gamma: float, offsets: _Offsets) -> tuple[float, float]:
    """Sum the discounted rewards from `row` to the end of its block or episode, or to before `stop`.

    Return that and the discount of whatever follows, which is 0 if the episode has ended.
    """
    slot = row % slots
    total = 0.0
    discount = 1.0
    for _ in range(min(BLOCK_ROWS - row % BLOCK_ROWS, stop - row)):
        terminated = as_uint8(address(columns[TERMINATED], slot))[0] != 0
        total += discount * (as_float64(address(columns[REWARD], slot))[0] + (offsets[1] if terminated else offsets[0]))
        if terminated or as_uint8(address(columns[TRUNCATED], slot))[0]:
            return total, 0.0
        discount *= gamma
        slot = slot + 1 if slot + 1 < slots else 0
    return total, discount


@compiled()
def _catch_up(
    columns: _Walked, slots: int, oldest: int, seen: int, stop: int, gamma: float, offsets: _Offsets, blocks: np.ndarray
) -> None:
    """Bring `blocks`, which knows of the rows before `seen`, up to date with those from `oldest` to before `stop`."""
    first = (oldest + BLOCK_ROWS - 1) // BLOCK_ROWS
    first_changed = max((seen - 1) // BLOCK_ROWS, first)  # a ring may since have cut the episode off at its newest row
    last = (stop - 1) // BLOCK_ROWS
    for number in range(first_changed, last + 1):
        total, discount = _walk(columns, slots, number * BLOCK_ROWS, stop, gamma, offsets)
        blocks[number % len(blocks), TOTAL] = total
        blocks[number % len(blocks), DISCOUNT] = discount

    following = 0.0
    blocks[(last + 1) % len(blocks), RETURN] = following
    for number in range(last, first - 1, -1):
        at = number % len(blocks)
        following = blocks[at, TOTAL] + blocks[at, DISCOUNT] * following
        if number < first_changed and following == blocks[at, RETURN]:
            break  # so no earlier block changes either
        blocks[at, RETURN] = following


@compiled()
def _read(
    columns: _Walked,
    slots: int,
    stop: int,
    gamma: float,
    offsets: _Offsets,
    blocks: np.ndarray,
    firsts: np.ndarray,
    lasts: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write the returns of the rows from `firsts[i]` to `lasts[i]` at the start of `out[i]`."""
    for i in range(len(firsts)):
        total, discount = _walk(columns, slots, lasts[i], stop, gamma, offsets)
        total += discount * blocks[(lasts[i] // BLOCK_ROWS + 1) % len(blocks), RETURN]
        out[i, lasts[i] - firsts[i]] = total
        for row in range(lasts[i] - 1, firsts[i] - 1, -1):
            total = as_float64(address(columns[REWARD], row % slots))[0] + offsets[0] + gamma * total
            out[i, row - firsts[i]] = total


class Returns:
    """Reads the returns-to-go of a table's rows, and keeps up with a ring as it grows.

    With a `scaling`, they are of the rewards as a learner sees them, so a cut-off episode goes on at the centre.
    What it gives depends only on the rows, and not on when it looked at them, so it has no state worth saving.
    """

    def __init__(self, table: Table, gamma: float, scaling: RewardScaling | None = None) -> None:
        self._table = table
        self._scaling = scaling = scaling or RewardScaling()
        self._offsets = (scaling.shift - scaling.centre * (1 - gamma), scaling.shift - scaling.centre)
        self._gamma = float(gamma)
        self._blocks = np.zeros((table.capacity // BLOCK_ROWS + 3, 3))  # it wraps around, as a ring does
        self._seen = 0  # the table's `stop` when the blocks were last brought up to date
        with reading_in_order([chunk for name in WALKED for chunk in table.columns[name].chunks]):
            self._catch_up()

    def read(self, firsts: np.ndarray, lasts: np.ndarray, length: int) -> np.ndarray:
        """Return the returns of the rows from each of `firsts` to its last in the same episode, padded with 0."""
        table = self._table
        self._catch_up()
        out = np.zeros((len(firsts), length))
        _read(self._columns(), table.slots, table.stop, self._gamma, self._offsets, self._blocks, firsts, lasts, out)
        return (out * self._scaling.scale).astype(np.float32)

    def _catch_up(self) -> None:
        table = self._table
        if table.stop != self._seen:
            _catch_up(
                self._columns(),
                table.slots,
                table.oldest,
                self._seen,
                table.stop,
                self._gamma,
                self._offsets,
                self._blocks,
            )
            self._seen = table.stop

    def _columns(self) -> _Walked:
        return tuple(locate(self._table.columns[name]) for name in WALKED)
