"""Between an environment's actions and a learner's, which are 0..n-1 or a flat vector in -1..1."""

import numpy as np
from gymnasium.spaces import Box, Discrete


class DiscreteActions:
    bounded = True

    def __init__(self, space: Discrete) -> None:
        self.size, self._start, self._dtype = int(space.n), int(space.start), space.dtype

    def to_learner(self, actions: np.ndarray) -> np.ndarray:
        return actions - self._start if self._start else actions

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        return (actions + self._start if self._start else actions).astype(self._dtype, copy=False)

    def greedy(self, scores: np.ndarray) -> np.ndarray:
        return scores.argmax(axis=1)


class ContinuousActions:
    """Each dimension is scaled by its own bounds. One that lacks a bound is left as it is."""

    def __init__(self, space: Box) -> None:
        self._space = space
        self._low, self._high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        bounded = np.isfinite(self._low) & np.isfinite(self._high)
        low, high = np.where(bounded, self._low, -1), np.where(bounded, self._high, 1)
        self._centre, self._radius = (high + low) / 2, np.where(high > low, (high - low) / 2, 1)
        self.size, self.bounded = len(low), bool(bounded.all())

    def scaling(self) -> dict[str, np.ndarray]:
        """The constants of `to_env`."""
        return {"centre": self._centre, "radius": self._radius, "low": self._low, "high": self._high}

    def to_learner(self, actions: np.ndarray) -> np.ndarray:
        return ((actions.reshape(len(actions), -1) - self._centre) / self._radius).astype(np.float32)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        scaled = np.minimum(np.maximum(actions * self._radius + self._centre, self._low), self._high)
        return scaled.astype(self._space.dtype).reshape(len(actions), *self._space.shape)

    def greedy(self, scores: np.ndarray) -> np.ndarray:
        return scores
