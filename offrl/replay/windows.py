"""Reading n-step windows from a table. This is the one place that knows about episode boundaries.

A *place* says where a state is kept: a row's slot if it is 0 or more, and `~e` for the final observation
of the table's episode `e`.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from offrl.data.schema.spaces import Columns, Leaf
from offrl.pointers import as_float32, as_float64, as_uint8, compiled, prefetch
from offrl.replay.gather import LOOKAHEAD, OFFSET, ROLE, address, describe, gather, rows_of
from offrl.replay.table import Table

WALKED = ("reward", "terminated", "truncated")  # the first of the described columns
FRAMES, MASKS, ACTIONS = range(3)  # the roles of the others


@compiled()
def _follow(
    rows: np.ndarray,
    stop: int,
    slots: int,
    ends: np.ndarray,
    columns: np.ndarray,
    n_step: int,
    gamma: float,
    places: np.ndarray,
    out: int,
) -> None:
    """Walk forward from each row.

    Fills `places` (of obs, next_obs, next_action), and `out` with reward, discount, has_next_action and truncated.
    """
    rewards, terminated, truncated, count = rows_of(columns, 0), rows_of(columns, 1), rows_of(columns, 2), len(rows)
    sums, flags = as_float32(out), as_uint8(out + 8 * count)
    for i in range(count):
        places[0, i] = rows[i] if rows[i] < slots else rows[i] % slots
    for i in range(-LOOKAHEAD, count):
        if i + LOOKAHEAD < count:
            ahead = places[0, i + LOOKAHEAD]
            prefetch(address(rewards, ahead))
            prefetch(address(rewards, ahead) + 8 * (n_step - 1))
            prefetch(address(terminated, ahead))
            prefetch(address(truncated, ahead))
        if i < 0:
            continue
        row, slot, total, discount, ended = rows[i], places[0, i], 0.0, 1.0, False
        for _ in range(n_step):
            total += discount * as_float64(address(rewards, slot))[0]
            discount *= gamma
            flags[count + i] = ended = as_uint8(address(truncated, slot))[0] != 0
            if as_uint8(address(terminated, slot))[0]:
                discount, ended = 0.0, True
            row, slot = row + 1, slot + 1 if slot + 1 < slots else 0
            if ended or row == stop:
                break
        low, size = 0, len(ends) if ended else 0
        while size > 1:  # the episode that ends at `row`
            half = size >> 1
            low, size = low + half if ends[low + half] <= row else low, size - half
        flags[i] = goes_on = not ended and row < stop
        sums[i], sums[count + i] = total, discount
        places[1, i] = ~low if ended else slot
        places[2, i] = slot if goes_on else places[0, i]


@compiled()
def _look_back(places: np.ndarray, slots: int, ends: np.ndarray, columns: np.ndarray, depth: int) -> np.ndarray:
    """The places of the frames that lead up to each place. An episode's first frame fills what is missing."""
    terminated, truncated, stacks = rows_of(columns, 1), rows_of(columns, 2), np.empty(len(places) * depth, np.int64)
    for i in range(len(places)):
        place = places[i]
        for frame in range(depth - 1, -1, -1):
            stacks[i * depth + frame] = place
            if place < 0:
                place = (ends[~place] - 1) % slots
                continue
            # Before the first row comes the last slot, which is always flagged until a ring overwrites it.
            before = place - 1 if place > 0 else slots - 1
            if not (as_uint8(address(terminated, before))[0] or as_uint8(address(truncated, before))[0]):
                place = before
    return stacks


@compiled()
def _read(
    index: np.ndarray,
    stop: int,
    capacity: int,
    slots: int,
    ends: np.ndarray,
    columns: np.ndarray,
    n_step: int,
    gamma: float,
    frame_stack: int,
    small: np.ndarray,
    large: np.ndarray,
) -> None:
    rows, places, oldest = np.empty(len(index), np.int64), np.empty((3, len(index)), np.int64), stop - capacity
    for i in range(len(index)):
        rows[i] = index[i] if oldest <= 0 else oldest + (index[i] - oldest) % capacity
    _follow(rows, stop, slots, ends, columns, n_step, gamma, places, np.int64(small.ctypes.data))
    frames, next_frames = places[0], places[1]
    if frame_stack > 1:
        frames = _look_back(frames, slots, ends, columns, frame_stack)
        next_frames = _look_back(next_frames, slots, ends, columns, frame_stack)
    for which in range(len(WALKED), len(columns)):
        role, offset = columns[which, ROLE], columns[which, OFFSET]
        if role == FRAMES:
            gather(columns, which, frames, next_frames, np.int64(large.ctypes.data) + offset)
        else:
            gather(columns, which, places[0], places[1 if role == MASKS else 2], np.int64(small.ctypes.data) + offset)


def delivered_dtype(name: str, leaf: Leaf) -> np.dtype:
    """What PyTorch code expects: float32, int64 for ids, bool for masks, and small integers as they are."""
    dtype = np.dtype(leaf.dtype)
    if name == "action_mask":
        return np.dtype(bool)
    if dtype.kind == "f":
        return np.dtype(np.float32)
    return dtype if isinstance(leaf, Box) and dtype.itemsize == 1 else np.dtype(np.int64)


class _Layout:
    """Where the fields of `count` rows lie. Frames have a buffer of their own, so that keeping a reward is cheap."""

    def __init__(self, table: Table, count: int, frame_stack: int) -> None:
        self.count, self.sizes = count, [10 * count, 0]
        self.finals = [(name, column) for name, column in table.columns.items() if name.startswith("final_")]
        self.casts: list[tuple[str, np.dtype]] = []  # the rare ones that are left to NumPy
        self.fields: list[tuple[str, tuple[int, ...], np.dtype, int, int]] = [
            ("reward", (count,), np.dtype(np.float32), 0, 0),
            ("discount", (count,), np.dtype(np.float32), 0, 4 * count),
            ("has_next_action", (count,), np.dtype(bool), 0, 8 * count),
            ("truncated", (count,), np.dtype(bool), 0, 9 * count),
        ]
        walked = [table.columns[name] for name in WALKED]
        described = [[*describe(column, column, column.dtype)[0], 0, 0] for column in walked]
        observed = table.schema.observed()
        for name, leaf in (observed | table.schema.actions()).items():
            role = MASKS if name == "action_mask" else FRAMES if name in observed else ACTIONS
            column, wanted, buffer = table.columns[name], delivered_dtype(name, leaf), int(role == FRAMES)
            entries, dtype = describe(column, table.columns.get(f"final_{name}", column), wanted)
            stack = (frame_stack,) if role == FRAMES and frame_stack > 1 else ()
            offset, size = -(-self.sizes[buffer] // 64) * 64, count * math.prod(stack) * entries[-1]
            described.append([*entries, role, offset])
            for field, start in [(name, offset), (f"next_{name}", offset + size)]:
                self.fields.append((field, (count, *stack, *column.shape), dtype, buffer, start))
                self.casts += [(field, wanted)] if dtype != wanted else []
            self.sizes[buffer] = offset + 2 * size
        self.columns = np.array(described, np.int64)


@dataclass
class Windows:
    table: Table
    n_step: int
    gamma: float
    frame_stack: int = 1

    def __post_init__(self) -> None:
        self._layout: _Layout | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the layout, which holds addresses."""
        return Windows, (self.table, self.n_step, self.gamma, self.frame_stack)

    def batches_at_once(self, batch_size: int) -> int:
        """Enough to spread the cost of a call, and few enough to stay in the processor's cache."""
        schema = self.table.schema
        row_bytes = sum(self.table.columns[name].row_bytes for name in schema.observed() | schema.actions())
        return min(max((1 << 20) // (2 * batch_size * row_bytes * self.frame_stack), 1), 128)

    def read(self, index: np.ndarray) -> Columns:
        """The fields of a `Batch`, except `weight`, for the rows at these positions."""
        table, layout = self.table, self._layout
        if layout is None or layout.count != len(index):
            layout = self._layout = _Layout(table, len(index), self.frame_stack)
        for name, column in layout.finals:
            if table.columns[name] is not column:  # a ring has moved its final observations
                layout = self._layout = _Layout(table, len(index), self.frame_stack)
                break
        buffers = small, large = np.empty(layout.sizes[0], np.uint8), np.empty(layout.sizes[1], np.uint8)
        _read(
            index,
            table.stop,
            table.capacity,
            table.slots,
            table.ends,
            layout.columns,
            self.n_step,
            self.gamma,
            self.frame_stack,
            small,
            large,
        )
        fields: Columns = {"index": index}
        for name, shape, dtype, buffer, offset in layout.fields:
            fields[name] = np.ndarray(shape, dtype, buffers[buffer], offset)
        for name, dtype in layout.casts:
            fields[name] = fields[name].astype(dtype)
        return fields
