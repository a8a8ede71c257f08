"""Sequences of consecutive steps of one episode: which rows they cover, and what they hold besides their windows."""

import numpy as np

from offrl.data.schema.spaces import Columns
from offrl.replay.gather import take
from offrl.replay.table import Table
from offrl.replay.windows import delivered, delivered_dtype

MOST_STEPS = 4096  # in a sequence
ZERO_IN_PADDING = ("weight", "reward", "discount", "has_next_action")
ZERO_AT_FIRST_STEP = ("last_action", "last_reward")  # with the columns of a Dict or Tuple, whose names begin so


class Sequences:
    """The sequences of `length` steps that begin up to `lookback` rows before the positions `index` of a table.

    One that reaches its episode's end, or a ring's newest row, is padded by repeating that row.
    """

    def __init__(self, table: Table, index: np.ndarray, length: int, lookback: int) -> None:
        self._table = table
        self._index = index
        drawn = table.rows_at(index)
        starts, stops = table.episodes_around(drawn)
        self.firsts = np.maximum(drawn - lookback, np.maximum(starts, table.oldest))
        """Each sequence's first row."""
        self.lasts = np.minimum(self.firsts + length, stops) - 1
        """Each sequence's last real row."""

        unpadded = self.firsts[:, None] + np.arange(length)  # (B, T)
        rows = np.minimum(unpadded, self.lasts[:, None])
        self._valid = rows == unpadded
        self._steps = rows - starts[:, None]
        self._rows = rows.ravel()

    def positions(self) -> np.ndarray:
        """Return the position in the table of every step, sequence after sequence."""
        return self._rows % self._table.capacity

    def steps_before(self) -> Columns:
        """Read `last_action` and `last_reward` for every step. An episode's first has its own, until `fold`."""
        table = self._table
        slots = (self._rows - (self._steps.ravel() > 0)) % table.slots  # a ring still has the row before its oldest
        fields = {"last_reward": take(table.columns["reward"], slots).astype(np.float32)}
        for name, leaf in table.schema.actions().items():
            fields[f"last_{name}"] = delivered(take(table.columns[name], slots), delivered_dtype(name, leaf), None)
        return fields

    def fold(self, steps: Columns) -> Columns:
        """Turn fields that have a row for every step into those of a batch of sequences. It changes their arrays."""
        shape = self._valid.shape
        fields = {name: part.reshape(*shape, *part.shape[1:]) for name, part in steps.items()}
        is_padding = ~self._valid
        is_first = self._steps == 0
        for name, part in fields.items():
            if name in ZERO_IN_PADDING:
                part[is_padding] = 0
            elif name.startswith(ZERO_AT_FIRST_STEP):
                part[is_first] = 0
        return fields | {"index": self._index, "valid": self._valid, "step": self._steps}
