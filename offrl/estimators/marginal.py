"""The marginalised doubly robust estimator (Kallus and Uehara, 2020; Uehara et al., 2020).

It corrects a fitted value by the fit's errors, each weighted by how often the policy would meet that row's state and
action. Those weights do not multiply along an episode, so they stay usable over long ones, and for continuous actions.
They are linear in random features, and make the log's flow of each feature from step to step match the policy's.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offrl.data.schema.spaces import Columns
from offrl.estimators.decisions import Decisions
from offrl.estimators.fitted import Fitted
from offrl.estimators.intervals import Interval, bootstrap
from offrl.estimators.logged import Logged
from offrl.estimators.points import Points
from offrl.seeds import derive_seed

MOST_WIDTH = 1024  # of a state's vector
MOST_LINEAR_FEATURES = 64
MOST_RANDOM_FEATURES = 128
ROWS_PER_FEATURE = 20
RIDGE = 40.0  # in rows
MOST_LEVERAGE = 0.8
USUAL_STEPS = 0.9  # the quantile of the rows' steps, beyond which all count as the same


@dataclass(frozen=True)
class Marginal:
    interval: Interval
    effective_rows: float
    """How many equally weighted rows would be as informative."""


class _Block(NamedTuple):
    """Holds some rows. Their features are of shape (rows, features)."""

    rows: np.ndarray
    weighted: np.ndarray  # the features, times the row's ratio
    flow: np.ndarray  # the features, less the discounted ones of the successor


def marginalised(
    logged: Logged, decisions: Decisions, fitted: Fitted, ratio: np.ndarray, points: Points, seed: int
) -> Marginal | None:
    """Estimate a policy's value, unless the states are too wide or it never acts as logged.

    `ratio` is how much likelier it is to take each row's discrete action than the logging policy was.
    """
    rows = np.flatnonzero(ratio)
    if points.width > MOST_WIDTH or not len(rows):
        return None
    assert fitted.rows and fitted.spread_rows
    features = _Features(logged, decisions, fitted, points, len(rows), seed)
    errors = logged.reward + logged.discount * fitted.spread_rows.next_state - fitted.spread_rows.action
    start = sum(block.sum(axis=0) for block in features.at_starts()) / logged.episodes

    # Least-squares TD: `shift` is the linear change of the fitted values that leaves no error along any feature.
    flows = np.diag(RIDGE * (np.arange(features.count) > 0))  # the constant is not held back
    error_sums = np.zeros(features.count)
    for block in features.blocks(rows, ratio):
        flows += block.weighted.T @ block.flow
        error_sums += block.weighted.T @ errors[block.rows]
    inverse = np.linalg.pinv(flows)
    shift = inverse @ error_sums

    weights = np.zeros(len(logged))
    residuals = np.zeros(len(logged))  # each as it would be, had its own row been left out
    for block in features.blocks(rows, ratio):
        influence = block.weighted @ inverse.T
        weights[block.rows] = influence @ start
        leverage = (influence * block.flow).sum(axis=1).clip(0, MOST_LEVERAGE)
        residuals[block.rows] = (errors[block.rows] - block.flow @ shift) / (1 - leverage)

    starts = fitted.rows.state[logged.firsts] + np.concatenate([block @ shift for block in features.at_starts()])
    corrections = logged.episodes * logged.sum_by_episode(weights * residuals)
    by_episode = starts + corrections - corrections.mean()
    interval = bootstrap(logged, seed, lambda counts: np.average(by_episode, weights=counts))
    return Marginal(interval, float(weights.sum() ** 2 / (weights @ weights or 1)))


class _Features:
    """Describes a state, its time, its fitted value, and how far a continuous action is from the policy's."""

    def __init__(
        self, logged: Logged, decisions: Decisions, fitted: Fitted, points: Points, rows: int, seed: int
    ) -> None:
        assert fitted.rows and fitted.spread_rows
        self._logged = logged
        self._points = points
        self._start_values = fitted.rows.state
        self._values = fitted.spread_rows.state if logged.action_count else fitted.spread_rows.action
        self._next_values = fitted.spread_rows.next_state
        self._last_step = np.quantile(logged.step, USUAL_STEPS, method="higher")
        self._gaps = np.zeros((len(logged), 0))
        if not logged.action_count and not decisions.is_logger:
            self._gaps = (logged.action - decisions.action) / np.maximum(logged.action.std(axis=0), 1e-6)

        rng = np.random.default_rng(derive_seed(seed, "features"))
        most = rows // ROWS_PER_FEATURE
        kept = min(points.width, MOST_LINEAR_FEATURES, most)
        self._projection = np.linalg.qr(rng.standard_normal((points.width, kept)))[0]
        random = min(MOST_RANDOM_FEATURES, most)
        dimensions = self._gaps.shape[1]
        self._from_state = rng.standard_normal((kept + 2, random)) / np.sqrt(kept + 2)
        self._bias = rng.standard_normal(random) / 2
        self._from_gap = rng.standard_normal((dimensions, random)) / np.sqrt(2 * dimensions or 1)
        self.count = 1 + kept + 2 + 2 * dimensions + random

    def at_starts(self) -> Iterator[np.ndarray]:
        """Yield the features of the episodes' first states and the policy's actions there, in blocks."""
        logged = self._logged
        for rows, state in logged.states(logged.firsts):
            yield self._of(state, self._start_values[rows], self._time(0 * rows, logged.steps_left[rows]))

    def blocks(self, rows: np.ndarray, ratio: np.ndarray) -> Iterator[_Block]:
        logged = self._logged
        pairs = zip(logged.states(rows), logged.states(rows, at_next=True), strict=True)
        for (block, state), (_, next_state) in pairs:
            step = logged.step[block]
            left = logged.spread_steps_left[block]
            now = self._of(state, self._values[block], self._time(step, left), self._gaps[block])
            after = self._of(next_state, self._next_values[block], self._time(step + 1, left - 1))
            discount = logged.discount[block] * (left != 1)
            yield _Block(block, ratio[block, None] * now, now - discount[:, None] * after)

    def _time(self, step: np.ndarray, left: np.ndarray) -> np.ndarray:
        """Return how far on a row is, from 0 to 1. A step can stand in for what changes with time and is not logged."""
        if self._logged.horizon:
            return 1 - left / self._logged.horizon
        return np.log1p(np.minimum(step, self._last_step)) / np.log1p(max(self._last_step, 1))

    def _of(self, state: Columns, values: np.ndarray, time: np.ndarray, gaps: np.ndarray | None = None) -> np.ndarray:
        typical = self._logged.typical_value
        if gaps is None:
            gaps = np.zeros((len(values), self._gaps.shape[1]))
        projected = self._points(state).numpy() @ self._projection
        linear = np.column_stack([projected, (values - typical.mean) / typical.spread, 2 * time - 1])
        random = np.maximum(linear @ self._from_state + gaps @ self._from_gap + self._bias, 0)
        return np.column_stack([np.ones(len(values)), linear, gaps, gaps**2, random])
