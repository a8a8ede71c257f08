"""Gives an estimate its 95% interval, by resampling episodes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from offrl.estimators.logged import Logged
from offrl.seeds import derive_seed

RESAMPLES = 400  # for estimators that need no fit
FEWEST_DRAWS_FOR_PERCENTILES = 100


@dataclass(frozen=True)
class Interval:
    """Holds an estimate, and the draws that its interval comes from."""

    value: float
    draws: np.ndarray
    """The estimate on each resample of the episodes."""
    allowance: float = 0.0
    """The standard deviation of an error that no resample shows."""

    @property
    def bounds(self) -> tuple[float, float]:
        """The interval's ends, by Student's t. It reaches the percentiles of many draws too: rare rewards skew them."""
        if not np.isfinite([self.value, *self.draws]).all():
            return math.nan, math.nan
        count = len(self.draws)
        by_chance = stdtrit(count - 1, 0.975) * self.draws.std(ddof=1) * math.sqrt(1 + 1 / count)
        half_width = math.hypot(by_chance, 1.96 * self.allowance)
        low = self.value - half_width
        high = self.value + half_width
        if count >= FEWEST_DRAWS_FOR_PERCENTILES:
            low = min(low, np.percentile(self.draws, 2.5))
            high = max(high, np.percentile(self.draws, 97.5))
        return float(low), float(high)

    def overlaps(self, other: "Interval") -> bool:
        low, high = self.bounds
        other_low, other_high = other.bounds
        return low <= other_high and other_low <= high

    def minus(self, other: "Interval", model_error: float = 0.0) -> "Interval":
        """Return the difference from an estimate on the same resamples, which may be off by `model_error` of itself."""
        difference = self.value - other.value
        shared = min(len(self.draws), len(other.draws))  # a table has more refits than a network, after the same ones
        return Interval(difference, self.draws[:shared] - other.draws[:shared], model_error * abs(difference))

    def exceeds(self, other: "Interval") -> bool:
        """Say whether it is clearly higher, going by the differences on the same resamples."""
        least_difference, _ = self.minus(other).bounds
        return least_difference > 0

    def to_json(self, names: tuple[str, str, str] = ("value", "low", "high")) -> dict[str, float | None]:
        numbers = dict(zip(names, (self.value, *self.bounds), strict=True))
        return {name: number if math.isfinite(number) else None for name, number in numbers.items()}


def bootstrap(logged: Logged, seed: int, statistic: Callable[[np.ndarray], float]) -> Interval:
    """Compute a statistic on the log and on resamples of it. The statistic takes how often each episode counts.

    One seed gives every statistic the same resamples, so that their differences are paired.
    """
    rng = np.random.default_rng(derive_seed(seed, "resamples"))
    draws = [statistic(logged.resample(rng)) for _ in range(RESAMPLES)]
    return Interval(float(statistic(np.ones(logged.episodes))), np.array(draws))
