"""The online replay buffer: `RingBuffer` checks what a user adds, and `Ring` holds it."""

from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.data.schema.values import as_numbers, checked
from offrl.data.store.maps import MappedColumn
from offrl.errors import OffrlError, whole_number
from offrl.replay.table import MOST_FRAMES, Table

SPARE_EPISODES = 16  # room for final observations, beyond twice those that are held


class RingBuffer:
    """Holds the newest `capacity` transitions of one stream of episodes. Sample from it with a `Loader`."""

    def __init__(self, capacity: int, observation_space: Space, action_space: Space, *, masks: bool = False):
        if masks and not isinstance(action_space, Discrete):
            raise OffrlError("masks=True needs a Discrete action space.")
        self._ring = Ring(whole_number("capacity", capacity), Schema(observation_space, action_space, masks))

    def __len__(self) -> int:
        return len(self._ring.table)

    def add(
        self,
        obs: Any,
        action: Any,
        reward: float,
        next_obs: Any,
        terminated: bool,
        truncated: bool = False,
        *,
        action_mask: Any = None,
        next_action_mask: Any = None,
    ) -> None:
        """Add one transition. If `obs` is not the previous `next_obs`, the previous episode was cut off."""
        schema = self._ring.table.schema
        given = {"reward": reward, "terminated": terminated, "truncated": truncated}
        given |= spaces.flatten(schema.observation_space, obs, "obs")
        given |= spaces.flatten(schema.observation_space, next_obs, "next_obs")
        given |= spaces.flatten(schema.action_space, action, "action")
        if (action_mask is not None) != schema.has_mask or (next_action_mask is not None) != schema.has_mask:
            raise OffrlError("Pass both masks to a buffer made with masks=True, and neither to any other.")
        if schema.has_mask:
            given |= {"action_mask": action_mask, "next_action_mask": next_action_mask}

        columns = {name: as_numbers(name, value)[None] for name, value in given.items()}
        self._ring.extend(checked(schema, columns, np.array([self._ring.table.stop])))


def table_of(buffer: RingBuffer) -> Table:
    return buffer._ring.table


class Ring:
    """Keeps the newest `capacity` rows in arrays that wrap around, and shows them as a `table`.

    It holds each observation once, as a store does. The newest row's successor waits in the next slot, and moves to
    the final observations if the episode ends there.
    """

    def __init__(self, capacity: int, schema: Schema) -> None:
        slots = capacity + MOST_FRAMES  # the oldest row keeps the frames before it
        self._observed = list(schema.observed())
        types = {name: kind for name, kind in schema.row_types().items() if name != "propensity"}
        try:
            self._arrays = {name: np.zeros((slots, *shape), dtype) for name, (dtype, shape) in types.items()}
        except MemoryError:
            raise OffrlError(f"A buffer of {capacity:,} rows does not fit in memory. Use a smaller one.") from None
        self._arrays["truncated"][-1] = True  # no frame comes before the first row

        columns = {name: MappedColumn.over([array]) for name, array in self._arrays.items()}
        self.table = Table(schema, columns, np.zeros(0, np.int64), capacity, slots, stop=0)
        self._hold_finals(self.table.ends, {name: self._arrays[name][:0] for name in self._observed})

    def push(self, step: spaces.Columns, row: int = 0) -> None:
        """Add a transition that is known to be valid and to continue the stream."""
        table = self.table
        slot = table.stop % table.slots
        for name, array in self._arrays.items():
            array[slot] = step[name][row]
        table.stop += 1

        for name in self._observed:
            self._arrays[name][table.stop % table.slots] = step[f"next_{name}"][row]
        if step["terminated"][row] or step["truncated"][row]:
            self._end_episode()

    def extend(self, steps: spaces.Columns) -> None:
        """Add valid transitions, which need not continue the stream."""
        for row in range(len(steps["reward"])):
            slot = self.table.stop % self.table.slots
            continues = all(np.array_equal(self._arrays[name][slot], steps[name][row]) for name in self._observed)
            if not continues:
                self.cut()
            self.push(steps, row)

    def cut(self) -> None:
        """End the open episode, if there is one, as truncated."""
        newest = (self.table.stop - 1) % self.table.slots
        if not (self._arrays["terminated"][newest] or self._arrays["truncated"][newest]):
            self._arrays["truncated"][newest] = True
            self._end_episode()

    def _end_episode(self) -> None:
        """Note that an episode ends with the newest row, and keep its final observation."""
        table = self.table
        if len(table.ends) == len(self._ends):  # full, so drop the episodes that have been overwritten
            overwritten = np.count_nonzero(table.ends <= table.oldest)
            kept = slice(max(overwritten - 1, 0), None)  # the last one's end says where the next began
            self._hold_finals(table.ends[kept], {name: final[kept] for name, final in self._finals.items()})

        count = len(table.ends)
        self._ends[count] = table.stop
        for name, final in self._finals.items():
            final[count] = self._arrays[name][table.stop % table.slots]
        table.ends = self._ends[: count + 1]

    def _hold_finals(self, ends: np.ndarray, finals: spaces.Columns) -> None:
        """Keep these episodes' ends and final observations, with room for as many again."""

        def with_room(values: np.ndarray) -> np.ndarray:
            room = np.zeros((len(values) + SPARE_EPISODES, *values.shape[1:]), values.dtype)
            return np.concatenate([values, room])

        self._ends = with_room(ends)
        self._finals = {name: with_room(final) for name, final in finals.items()}
        self.table.ends = self._ends[: len(ends)]
        self.table.columns |= {f"final_{name}": MappedColumn.over([final]) for name, final in self._finals.items()}

    def newest(self, name: str, count: int) -> np.ndarray:
        """Return a column's newest `count` rows, or all if there are fewer, with the oldest of them first."""
        table = self.table
        rows = np.arange(table.stop - min(count, len(table)), table.stop)
        return self._arrays[name][rows % table.slots]

    def state(self) -> dict[str, Any]:
        table = self.table
        return {
            "stop": table.stop,
            "rows": {name: array[: table.stop + 1] for name, array in self._arrays.items()},
            "ends": table.ends,
            "finals": {name: final[: len(table.ends)] for name, final in self._finals.items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.table.stop = state["stop"]
        for name, rows in state["rows"].items():
            self._arrays[name][: len(rows)] = rows
        self._hold_finals(state["ends"], state["finals"])
