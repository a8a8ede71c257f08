"""Codecs between an environment's actions and a learner's, which are 0..n-1 or a flat vector in -1..1."""

import numpy as np
from gymnasium.spaces import Box, Discrete

from offrl.data.schema.spaces import Columns


class DiscreteActions:
    """Shifts the ids of a Discrete space, so that a learner sees them start at 0."""

    bounded = True

    def __init__(self, space: Discrete) -> None:
        self.size = int(space.n)
        self._start = int(space.start)
        self._dtype = space.dtype

    def to_learner(self, columns: Columns) -> np.ndarray:
        return columns["action"] - self._start if self._start else columns["action"]

    def to_env(self, actions: np.ndarray) -> Columns:
        if self._start:
            actions = actions + self._start
        return {"action": actions.astype(self._dtype, copy=False)}

    def example(self, leading: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Make up a learner's actions, in an array that begins with the `leading` axes."""
        return rng.integers(self.size, size=leading)

    def greedy(self, scores: np.ndarray) -> np.ndarray:
        return scores.argmax(axis=1)


class ContinuousActions:
    """Scales each dimension of a Box by its own bounds. One that lacks a bound is left as it is."""

    def __init__(self, space: Box) -> None:
        self._space = space
        self._low = space.low.astype(np.float64).ravel()
        self._high = space.high.astype(np.float64).ravel()
        self.size = len(self._low)

        has_bounds = np.isfinite(self._low) & np.isfinite(self._high)
        self.bounded = bool(has_bounds.all())
        low = np.where(has_bounds, self._low, -1)
        high = np.where(has_bounds, self._high, 1)
        self._centre = (high + low) / 2
        self._radius = np.where(high > low, (high - low) / 2, 1)

    def scaling(self) -> dict[str, np.ndarray]:
        """Return the constants of `to_env`."""
        return {"centre": self._centre, "radius": self._radius, "low": self._low, "high": self._high}

    def to_learner(self, columns: Columns) -> np.ndarray:
        actions = columns["action"]
        return ((actions.reshape(len(actions), -1) - self._centre) / self._radius).astype(np.float32)

    def to_env(self, actions: np.ndarray) -> Columns:
        scaled = np.minimum(np.maximum(actions * self._radius + self._centre, self._low), self._high)
        return {"action": scaled.astype(self._space.dtype).reshape(len(actions), *self._space.shape)}

    def example(self, leading: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Make up a learner's actions, in an array that begins with the `leading` axes."""
        return rng.uniform(-1, 1, (*leading, self.size)).astype(np.float32)

    def greedy(self, scores: np.ndarray) -> np.ndarray:
        return scores
