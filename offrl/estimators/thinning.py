"""Takes out the excess of terminations that a log has where its cut-off episodes lost their last rows."""

import numpy as np

from offrl.data.store.lost_rows import LostRows


def excess_endings(lengths: np.ndarray, terminated: np.ndarray, lost: LostRows) -> np.ndarray:
    """Mark the episodes whose terminating row is to be left out.

    At each step, some share of the rows that did not terminate was lost. The same share of those that did is marked,
    evenly spread. What remains is as if each log had been cut a row earlier, whatever happened in that row.
    """
    steps = int(lengths.max()) + 1
    lost_at = lost.per_cut * np.bincount(lengths[~terminated], minlength=steps)
    lost_at[0] = lost.per_episode * len(lengths)
    ongoing_rows = lengths - terminated  # of each episode
    kept_at = len(lengths) - np.bincount(ongoing_rows, minlength=steps).cumsum()
    lost_share = lost_at / np.maximum(lost_at + kept_at, 1e-12)

    ending = np.flatnonzero(terminated)
    ending = ending[np.argsort(lengths[ending], kind="stable")]
    due = np.floor(lost_share[lengths[ending] - 1].cumsum() + 0.5)  # how many are marked so far
    is_excess = np.zeros(len(lengths), bool)
    is_excess[ending] = np.diff(due, prepend=0) > 0
    return is_excess
