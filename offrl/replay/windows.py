"""Reading n-step windows from a table. This is the one place that knows about episode boundaries.

A *place* says where a state is kept: a row's slot if it is 0 or more, and `~e` for the final observation
of the table's episode `e`.
"""

from dataclasses import dataclass

import numpy as np
from gymnasium.spaces import Box

from offrl.data.mapping import MappedColumn
from offrl.data.spaces import Columns, Leaf
from offrl.pointers import as_float64, as_uint8, compiled, copy_bytes, prefetch
from offrl.replay.table import Table

LOOKAHEAD = 16  # rows between asking for memory and reading it


@compiled(inline="always")
def _address(addresses: np.ndarray, shift: int, row_bytes: int, slot: int) -> int:
    return addresses[slot >> shift] + (slot & ((1 << shift) - 1)) * row_bytes


@compiled()
def _follow(
    rows: np.ndarray,
    stop: int,
    slots: int,
    ends: np.ndarray,
    rewards: np.ndarray,
    reward_shift: int,
    terminated: np.ndarray,
    truncated: np.ndarray,
    terminated_shift: int,
    truncated_shift: int,
    n_step: int,
    gamma: float,
    sums: np.ndarray,
    places: np.ndarray,
    flags: np.ndarray,
) -> None:
    """Walk forward from each row.

    Fills `sums` (reward, discount), `places` (of obs, next_obs, next_action) and `flags` (has_next_action, truncated).
    """
    for i in range(len(rows)):
        places[0, i] = rows[i] if rows[i] < slots else rows[i] % slots
    for i in range(len(rows)):
        ahead = places[0, min(i + LOOKAHEAD, len(rows) - 1)]
        prefetch(_address(rewards, reward_shift, 8, ahead))
        prefetch(_address(terminated, terminated_shift, 1, ahead))
        prefetch(_address(truncated, truncated_shift, 1, ahead))
        row, slot, total, discount, ended = rows[i], places[0, i], 0.0, 1.0, False
        for _ in range(n_step):
            total += discount * as_float64(_address(rewards, reward_shift, 8, slot))[0]
            discount *= gamma
            flags[1, i] = ended = as_uint8(_address(truncated, truncated_shift, 1, slot))[0] != 0
            if as_uint8(_address(terminated, terminated_shift, 1, slot))[0]:
                discount, ended = 0.0, True
            row, slot = row + 1, slot + 1 if slot + 1 < slots else 0
            if ended or row == stop:
                break
        low, size = 0, len(ends) if ended else 0
        while size > 1:  # the episode that ends at `row`
            half = size >> 1
            low, size = low + half if ends[low + half] <= row else low, size - half
        flags[0, i] = not ended and row < stop
        sums[0, i], sums[1, i] = total, discount
        places[1, i] = ~low if ended else slot
        places[2, i] = slot if flags[0, i] else places[0, i]


@compiled()
def _look_back(
    places: np.ndarray,
    slots: int,
    ends: np.ndarray,
    terminated: np.ndarray,
    truncated: np.ndarray,
    terminated_shift: int,
    truncated_shift: int,
    stacks: np.ndarray,
) -> None:
    """The places of the frames that lead up to each place. An episode's first frame fills what is missing."""
    for i in range(len(places)):
        place = places[i]
        for frame in range(stacks.shape[1] - 1, -1, -1):
            stacks[i, frame] = place
            if place < 0:
                place = (ends[~place] - 1) % slots
                continue
            # Before the first row comes the last slot, which is always flagged until a ring overwrites it.
            before = place - 1 if place > 0 else slots - 1
            if not (
                as_uint8(_address(terminated, terminated_shift, 1, before))[0]
                or as_uint8(_address(truncated, truncated_shift, 1, before))[0]
            ):
                place = before


@compiled()
def _gather(
    places: np.ndarray,
    addresses: np.ndarray,
    shift: int,
    finals: np.ndarray,
    final_shift: int,
    row_bytes: int,
    out: np.ndarray,
) -> None:
    start = out.ctypes.data
    for i in range(len(places)):
        ahead = max(places[min(i + LOOKAHEAD, len(places) - 1)], 0)
        prefetch(_address(addresses, shift, row_bytes, ahead))
        prefetch(_address(addresses, shift, row_bytes, ahead) + row_bytes - 1)
        if places[i] >= 0:
            source = _address(addresses, shift, row_bytes, places[i])
        else:
            source = _address(finals, final_shift, row_bytes, ~places[i])
        copy_bytes(start + i * row_bytes, source, row_bytes)


def delivered_dtype(name: str, leaf: Leaf) -> np.dtype:
    """What PyTorch code expects: float32, int64 for ids, bool for masks, and small integers as they are."""
    dtype = np.dtype(leaf.dtype)
    if name == "action_mask":
        return np.dtype(bool)
    if dtype.kind == "f":
        return np.dtype(np.float32)
    return dtype if isinstance(leaf, Box) and dtype.itemsize == 1 else np.dtype(np.int64)


@dataclass
class Windows:
    table: Table
    n_step: int
    gamma: float
    frame_stack: int = 1

    def __post_init__(self) -> None:
        schema = self.table.schema
        self._observed = {name: delivered_dtype(name, leaf) for name, leaf in schema.observed().items()}
        self._actions = {name: delivered_dtype(name, leaf) for name, leaf in schema.actions().items()}

    def batches_at_once(self, batch_size: int) -> int:
        """Enough to spread the cost of a call, and few enough to stay in the processor's cache."""
        row_bytes = sum(self.table.columns[name].row_bytes for name in self._observed | self._actions)
        return min(max((1 << 20) // (2 * batch_size * row_bytes * self.frame_stack), 1), 128)

    def read(self, index: np.ndarray) -> Columns:
        """The fields of a `Batch`, except `weight`, for the rows at these positions."""
        table, count = self.table, len(index)
        reward, terminated, truncated = (table.columns[name] for name in ("reward", "terminated", "truncated"))
        flags = terminated.addresses, truncated.addresses, terminated.shift, truncated.shift
        sums, places = np.empty((2, count), np.float32), np.empty((3, count), np.int64)
        endings = np.empty((2, count), bool)
        _follow(
            table.rows_at(index),
            table.stop,
            table.slots,
            table.ends,
            reward.addresses,
            reward.shift,
            *flags,
            self.n_step,
            self.gamma,
            sums,
            places,
            endings,
        )
        fields = {"reward": sums[0], "discount": sums[1], "index": index}
        fields |= {"has_next_action": endings[0], "truncated": endings[1]}

        states = frames = places[:2].ravel()
        if self.frame_stack > 1:
            frames = np.empty((2 * count, self.frame_stack), np.int64)
            _look_back(states, table.slots, table.ends, *flags, frames)
        for name, dtype in self._observed.items():
            wanted = states if name == "action_mask" else frames
            both = _take(table.columns[name], table.columns[f"final_{name}"], wanted, dtype)
            fields[name], fields[f"next_{name}"] = both[:count], both[count:]
        for name, dtype in self._actions.items():
            both = _take(table.columns[name], table.columns[name], places[::2].ravel(), dtype)
            fields[name], fields[f"next_{name}"] = both[:count], both[count:]
        return fields


def _take(column: MappedColumn, finals: MappedColumn, places: np.ndarray, dtype: np.dtype) -> np.ndarray:
    raw = np.empty(places.size * column.row_bytes, np.uint8)
    _gather(places.ravel(), column.addresses, column.shift, finals.addresses, finals.shift, column.row_bytes, raw)
    return np.ndarray(places.shape + column.shape, column.dtype, raw).astype(dtype, copy=False)
