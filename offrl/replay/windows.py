"""The reader of n-step windows from a table.

A *window* begins at a row and covers `n_step` rows, or fewer if its episode or the table ends first. It is read as one
transition: the first row's observation and action, the discounted sum of the rewards, and the state after the last.

A *place* says where a state is kept: a row's slot if it is 0 or more, and `~e` for the final observation
of the table's episode `e`.
"""

import dataclasses
import math
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box

from offrl.data.schema.spaces import Columns, Leaf
from offrl.pointers import as_float32, as_float64, as_uint8, compiled, prefetch
from offrl.replay.gather import LOOKAHEAD, OFFSET, ROLE, Description, address, describe, gather, rows_of
from offrl.replay.scaling import RewardScaling
from offrl.replay.table import Table

WALKED = ("reward", "terminated", "truncated")  # the first of the described columns, which decide where a window ends
REWARD, TERMINATED, TRUNCATED = range(len(WALKED))
FRAMES, MASKS, ACTIONS = range(3)  # the roles of the others
OBS, NEXT_OBS, NEXT_ACTION = range(3)  # the three places that a window has

SMALL, LARGE = range(2)  # the buffers of a read. Frames have the large one, so that keeping a reward is cheap.
CACHE_LINE = 64  # bytes
BYTES_AT_ONCE = 1 << 20  # few enough to stay in the processor's cache
MOST_BATCHES_AT_ONCE = 128


@compiled()
def _follow(
    rows: np.ndarray,
    stop: int,
    slots: int,
    ends: np.ndarray,
    columns: np.ndarray,
    n_step: int,
    gamma: float,
    scaling: tuple[float, float, float],
    places: np.ndarray,
    out: int,
) -> None:
    """Walk forward from each row to the end of its window, and fill in the window's `places`.

    At the address `out` it writes four arrays in turn: reward and discount (float32), has_next_action and truncated.
    `scaling` has the fields of a `RewardScaling`, which applies before rewards are rounded.
    """
    shift, scale, centre = scaling
    rewards = rows_of(columns, REWARD)
    terminated = rows_of(columns, TERMINATED)
    truncated = rows_of(columns, TRUNCATED)
    count = len(rows)
    floats = as_float32(out)  # reward, then discount
    flags = as_uint8(out + 8 * count)  # has_next_action, then truncated
    for i in range(count):
        places[OBS, i] = rows[i] if rows[i] < slots else rows[i] % slots  # dividing is slow, and a store never needs it

    for i in range(-LOOKAHEAD, count):
        if i + LOOKAHEAD < count:
            ahead = places[OBS, i + LOOKAHEAD]
            prefetch(address(rewards, ahead))
            prefetch(address(rewards, ahead) + 8 * (n_step - 1))
            prefetch(address(terminated, ahead))
            prefetch(address(truncated, ahead))
        if i < 0:
            continue

        row = rows[i]
        slot = places[OBS, i]
        total = 0.0
        discount = 1.0
        ended = False
        for _ in range(n_step):
            total += discount * (as_float64(address(rewards, slot))[0] + shift)
            discount *= gamma
            ended = as_uint8(address(truncated, slot))[0] != 0
            flags[count + i] = ended
            if as_uint8(address(terminated, slot))[0]:
                discount = 0.0
                ended = True
            row += 1
            slot = slot + 1 if slot + 1 < slots else 0
            if ended or row == stop:
                break

        episode = 0
        candidates = len(ends) if ended else 0
        while candidates > 1:  # a binary search for the episode that ends at `row`
            half = candidates >> 1
            episode = episode + half if ends[episode + half] <= row else episode
            candidates -= half

        goes_on = not ended and row < stop
        flags[i] = goes_on
        floats[i] = (total - centre * (1 - discount)) * scale
        floats[count + i] = discount
        places[NEXT_OBS, i] = ~episode if ended else slot
        places[NEXT_ACTION, i] = slot if goes_on else places[OBS, i]


@compiled()
def _look_back(places: np.ndarray, slots: int, ends: np.ndarray, columns: np.ndarray, depth: int) -> np.ndarray:
    """Return the places of the `depth` frames up to each place. An episode's first frame fills what is missing."""
    terminated = rows_of(columns, TERMINATED)
    truncated = rows_of(columns, TRUNCATED)
    stacks = np.empty(len(places) * depth, np.int64)
    for i in range(len(places)):
        place = places[i]
        for frame in range(depth - 1, -1, -1):
            stacks[i * depth + frame] = place
            if place < 0:  # before a final observation comes its episode's last row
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
    scaling: tuple[float, float, float],
    frame_stack: int,
    small: np.ndarray,
    large: np.ndarray,
) -> None:
    """Fill the two buffers with the windows at the positions `index`, as `_Layout` lays them out."""
    rows = np.empty(len(index), np.int64)
    places = np.empty((3, len(index)), np.int64)
    oldest = stop - capacity
    for i in range(len(index)):
        rows[i] = index[i] if oldest <= 0 else oldest + (index[i] - oldest) % capacity
    _follow(rows, stop, slots, ends, columns, n_step, gamma, scaling, places, np.int64(small.ctypes.data))

    frames, next_frames = places[OBS], places[NEXT_OBS]
    if frame_stack > 1:
        frames = _look_back(frames, slots, ends, columns, frame_stack)
        next_frames = _look_back(next_frames, slots, ends, columns, frame_stack)

    for which in range(len(WALKED), len(columns)):
        role = columns[which, ROLE]
        offset = columns[which, OFFSET]
        if role == FRAMES:
            gather(columns, which, frames, next_frames, np.int64(large.ctypes.data) + offset)
        else:
            following = NEXT_OBS if role == MASKS else NEXT_ACTION
            gather(columns, which, places[OBS], places[following], np.int64(small.ctypes.data) + offset)


def delivered_dtype(name: str, leaf: Leaf) -> np.dtype:
    """Return the dtype that PyTorch code expects: float32, int64 for ids, bool for masks, bytes as they are."""
    dtype = np.dtype(leaf.dtype)
    if name == "action_mask":
        return np.dtype(bool)
    if dtype.kind == "f":
        return np.dtype(np.float32)
    return dtype if isinstance(leaf, Box) and dtype.itemsize == 1 else np.dtype(np.int64)


def delivered(values: np.ndarray, dtype: np.dtype, origin: np.ndarray | None) -> np.ndarray:
    """Return raw values in the dtype that PyTorch code expects. Any `origin` is subtracted before they are rounded."""
    return (values if origin is None else values - origin).astype(dtype, copy=False)


# A field's name, shape, dtype, buffer and offset in bytes. Every read unpacks these, and a plain tuple is the fastest.
_Field: TypeAlias = tuple[str, tuple[int, ...], np.dtype, int, int]


class _Layout:
    """A layout says where the fields of `count` windows lie in the two buffers, and describes the columns to read."""

    def __init__(self, table: Table, count: int, frame_stack: int, origins: Columns) -> None:
        self.count = count
        self._origins = origins
        self.finals = [(name, column) for name, column in table.columns.items() if name.startswith("final_")]
        self.casts: list[tuple[str, np.dtype, np.ndarray | None]] = []  # the rare ones that are left to NumPy
        self.fields: list[_Field] = [  # those that `_follow` writes
            ("reward", (count,), np.dtype(np.float32), SMALL, 0),
            ("discount", (count,), np.dtype(np.float32), SMALL, 4 * count),
            ("has_next_action", (count,), np.dtype(bool), SMALL, 8 * count),
            ("truncated", (count,), np.dtype(bool), SMALL, 9 * count),
        ]
        self.sizes = {SMALL: 10 * count, LARGE: 0}  # bytes

        descriptions = []
        for name in WALKED:
            column = table.columns[name]
            description, _ = describe(column, column, column.dtype)
            descriptions.append(description)
        for name, leaf in table.schema.observed().items():
            role = MASKS if name == "action_mask" else FRAMES
            descriptions.append(self._add_column(table, name, leaf, role, frame_stack))
        for name, leaf in table.schema.actions().items():
            descriptions.append(self._add_column(table, name, leaf, ACTIONS, frame_stack))
        self.columns = np.array(descriptions, np.int64)

    def _add_column(self, table: Table, name: str, leaf: Leaf, role: int, frame_stack: int) -> Description:
        """Make room for a column's two fields, `name` and `next_name`, one after the other."""
        column = table.columns[name]
        wanted = delivered_dtype(name, leaf)
        origin = self._origins.get(name)
        finals = table.columns.get(f"final_{name}", column)
        description, dtype = describe(column, finals, wanted if origin is None else column.dtype)

        buffer = LARGE if role == FRAMES else SMALL
        leading = (self.count, frame_stack) if role == FRAMES and frame_stack > 1 else (self.count,)
        size = math.prod(leading) * description.out_bytes
        offset = math.ceil(self.sizes[buffer] / CACHE_LINE) * CACHE_LINE
        for field, start in [(name, offset), (f"next_{name}", offset + size)]:
            self.fields.append((field, (*leading, *column.shape), dtype, buffer, start))
            if dtype != wanted or origin is not None:
                self.casts.append((field, wanted, origin))
        self.sizes[buffer] = offset + 2 * size
        return description._replace(role=role, offset=offset)


@dataclasses.dataclass
class Windows:
    """Reads the windows that begin at given rows of a table, with `frame_stack` frames in each observation.

    The columns that have `origins` are delivered less those.
    """

    table: Table
    n_step: int
    gamma: float
    frame_stack: int = 1
    origins: Columns = dataclasses.field(default_factory=dict)
    scaling: RewardScaling = dataclasses.field(default_factory=RewardScaling)

    def __post_init__(self) -> None:
        self._layout: _Layout | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave out the layout, which holds addresses."""
        return Windows, (self.table, self.n_step, self.gamma, self.frame_stack, self.origins, self.scaling)

    def batches_at_once(self, batch_size: int) -> int:
        """Return how many batches to read in a call: enough to spread its cost, and few enough to stay cached."""
        schema = self.table.schema
        row_bytes = sum(self.table.columns[name].row_bytes for name in schema.observed() | schema.actions())
        batch_bytes = 2 * batch_size * row_bytes * self.frame_stack  # every field has a `next_` one
        return min(max(BYTES_AT_ONCE // batch_bytes, 1), MOST_BATCHES_AT_ONCE)

    def read(self, index: np.ndarray) -> Columns:
        """Return the fields of a `Batch`, except `weight`, for the rows at these positions."""
        table = self.table
        layout = self._layout
        if layout is None or layout.count != len(index):
            layout = self._layout = _Layout(table, len(index), self.frame_stack, self.origins)
        for name, column in layout.finals:
            if table.columns[name] is not column:  # a ring has moved its final observations
                layout = self._layout = _Layout(table, len(index), self.frame_stack, self.origins)
                break

        small = np.empty(layout.sizes[SMALL], np.uint8)
        large = np.empty(layout.sizes[LARGE], np.uint8)
        _read(
            index,
            table.stop,
            table.capacity,
            table.slots,
            table.ends,
            layout.columns,
            self.n_step,
            self.gamma,
            (self.scaling.shift, self.scaling.scale, self.scaling.centre),
            self.frame_stack,
            small,
            large,
        )

        fields: Columns = {"index": index}
        for name, shape, dtype, buffer, offset in layout.fields:
            fields[name] = np.ndarray(shape, dtype, large if buffer == LARGE else small, offset)
        for name, dtype, origin in layout.casts:
            fields[name] = delivered(fields[name], dtype, origin)
        return fields
