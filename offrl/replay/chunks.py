"""Action chunks: the actions of several steps in a row, taken together as one."""

import numpy as np

from offrl.data.schema.spaces import Columns
from offrl.replay.gather import take
from offrl.replay.table import Table
from offrl.replay.windows import delivered, delivered_dtype


def chunk_actions(table: Table, index: np.ndarray, length: int, window: int) -> Columns:
    """Read the actions of `length` steps from each of these positions, and as `next_` those from `window` steps on.

    Each column has the steps of one chunk after another. An episode's last action stands in for any past its end.
    """
    rows = table.rows_at(index)
    _, stops = table.episodes_around(rows)
    fields = {}
    for prefix, ahead in [("", 0), ("next_", window)]:
        steps = np.minimum(rows[:, None] + ahead + np.arange(length), stops[:, None] - 1)  # (B, length)
        slots = steps.ravel() % table.slots
        for name, leaf in table.schema.actions().items():
            fields[prefix + name] = delivered(take(table.columns[name], slots), delivered_dtype(name, leaf), None)
    return fields
