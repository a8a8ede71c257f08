"""Telling wild values, such as a sensor's 99999, from the usual ones of a feature."""

from typing import NamedTuple

import numpy as np

USUAL_SHARE = 0.8  # of a feature's values, the middle ones
WILD_WIDTHS = 50  # of the usual range: a value that is farther outside it is wild
MOST_GLITCHES = 0.001  # of the rows: more wild values than this are taken to be real
WILD_REWARD_WIDTHS = 1000  # a reward that is nearer than this may well be a real prize


class UsualRange(NamedTuple):
    """Where most of each feature's values lie."""

    low: np.ndarray
    high: np.ndarray

    @staticmethod
    def of(sample: np.ndarray) -> "UsualRange":
        """Measure each column of a sample, leaving out NaN."""
        ranges = [_usual(values[~np.isnan(values)]) for values in sample.T.astype(np.float64)]
        return UsualRange(*np.reshape(ranges, (-1, 2)).T)

    def is_wild(self, values: np.ndarray, widths: float = WILD_WIDTHS) -> np.ndarray:
        """Mark the values that are so many `widths` outside their feature's range. One with no width has none."""
        width = self.high - self.low
        return (width > 0) & (np.maximum(self.low - values, values - self.high) > widths * width)


def _usual(values: np.ndarray) -> tuple[float, float]:
    """Return the range of the middle values. If those are all one, as in a sparse count, add that of the others."""
    if not len(values):
        return 0.0, 0.0
    low, high = _middle(values)
    others = values[values != low]
    if low < high or not len(others):
        return low, high
    others_low, others_high = _middle(others)
    return min(low, others_low), max(high, others_high)


def _middle(values: np.ndarray) -> tuple[float, float]:
    """Return two of the values, with `USUAL_SHARE` of them or a little less from the one to the other."""
    ordered = np.sort(values)
    outside = min(int(np.ceil((1 - USUAL_SHARE) / 2 * len(values))), max(len(values) - 2, 0) // 2)
    return ordered[outside], ordered[-1 - outside]
