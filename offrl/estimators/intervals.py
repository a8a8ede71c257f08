"""A figure with its 95% interval."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

RESAMPLES = 400  # for estimators that need no fit


@dataclass(frozen=True)
class Interval:
    value: float
    draws: np.ndarray
    """The figure on each resample of the episodes."""

    @property
    def bounds(self) -> tuple[float, float]:
        """By Student's t. With many draws it reaches their percentiles too, as rare rewards skew them."""
        count = len(self.draws)
        if not np.isfinite([self.value, *self.draws]).all():
            return math.nan, math.nan
        half = stdtrit(count - 1, 0.975) * self.draws.std(ddof=1) * math.sqrt(1 + 1 / count)
        low, high = np.percentile(self.draws, [2.5, 97.5]) if count >= 100 else (self.value, self.value)
        return float(min(self.value - half, low)), float(max(self.value + half, high))

    def overlaps(self, other: "Interval") -> bool:
        return self.bounds[0] <= other.bounds[1] and other.bounds[0] <= self.bounds[1]

    def exceeds(self, other: "Interval") -> bool:
        """Clearly, going by the differences on the same resamples."""
        return (
            Interval(self.value - other.value, self.draws - other.draws).bounds[0] > 0
            if len(self.draws) == len(other.draws)
            else self.bounds[0] > other.bounds[1]
        )

    def to_json(self) -> dict[str, float | None]:
        figures = dict(zip(("value", "low", "high"), (self.value, *self.bounds), strict=True))
        return {name: figure if math.isfinite(figure) else None for name, figure in figures.items()}
