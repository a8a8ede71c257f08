"""Fits a policy's value, and refits it on resampled episodes to show how far it could be off."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Discrete

from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged
from offrl.estimators.network import NetworkFit
from offrl.estimators.tabular import TableFit
from offrl.seeds import derive_seed

MOST_ROW_FITS = 20  # that the values of single rows are averaged over
SEEN_ROW_WEIGHT = 1e-6  # of a fit that saw the row, so that a row that every fit saw takes their mean


class RowValues(NamedTuple):
    """Holds the values of each row's state, logged action and successor, from fits that did not see the row."""

    state: np.ndarray
    action: np.ndarray
    next_state: np.ndarray


@dataclass(frozen=True)
class Fitted:
    """Holds the result of fitted Q evaluation for one policy."""

    value: float
    draws: np.ndarray
    """A value for each refit. Those of different policies come from the same resamples."""
    is_settled: bool
    """Whether at least half of the refits converged."""
    rows: RowValues | None
    """With `Logged.steps_left`."""
    spread_rows: RowValues | None
    """With `Logged.spread_steps_left`."""


class ValueFitter:
    """Runs fitted Q evaluation on one log, for one policy after another. `settings` are those of the network."""

    def __init__(self, logged: Logged, seed: int, refits: int | None = None, settings: Mapping[str, Any] = {}) -> None:
        self._logged = logged
        self._seed = seed
        self._refits = refits
        self._settings = settings
        self._fits: dict[int, NetworkFit | TableFit] = {}  # by frame stack

    def is_tabular(self, frame_stack: int) -> bool:
        has_state_ids = isinstance(self._logged.schema.observation_space, Discrete)
        return has_state_ids and bool(self._logged.action_count) and frame_stack == 1

    def __call__(self, decisions: Decisions, with_rows: bool = False) -> Fitted:
        logged = self._logged
        fit = self._fit_for(decisions.frame_stack)
        firsts = (logged.firsts, logged.steps_left[logged.firsts])
        lefts = [logged.steps_left, logged.spread_steps_left] if logged.horizon else [logged.steps_left]
        row_means = [_RowMeans(logged, left) for left in lefts if with_rows]

        draws = []
        settled = []
        for number in range(self._refits or fit.REFITS):
            seed = derive_seed(self._seed, "refit", number)
            counts = logged.resample(np.random.default_rng(seed))
            settled.append(fit.fit(decisions, counts, seed))
            draws.append(np.average(fit.values(*firsts), weights=counts))
            if number < MOST_ROW_FITS:
                for means in row_means:
                    means.add(fit, counts)

        if isinstance(fit, TableFit):
            fit.fit(decisions, np.ones(logged.episodes, np.int64), seed=0)
            value = fit.values(*firsts).mean()
        else:
            value = np.mean(draws)  # the noise of one network's training is about as large as the data's own
        is_settled = bool(np.mean(settled) >= 0.5)
        rows: list[RowValues | None] = [means.result() for means in row_means]
        rows = rows or [None]
        return Fitted(float(value), np.array(draws), is_settled, rows[0], rows[-1])

    def _fit_for(self, frame_stack: int) -> NetworkFit | TableFit:
        if frame_stack not in self._fits:
            if self.is_tabular(frame_stack):
                self._fits[frame_stack] = TableFit(self._logged)
            else:
                self._fits[frame_stack] = NetworkFit(self._logged, frame_stack, self._settings)
        return self._fits[frame_stack]


class _RowMeans:
    """Averages each row's values over the refits whose resample left its episode out."""

    def __init__(self, logged: Logged, left: np.ndarray) -> None:
        self._logged = logged
        self._left = left
        self._sums = np.zeros((len(RowValues._fields), len(logged)))
        self._weights = np.zeros(len(logged))

    def add(self, fit: NetworkFit | TableFit, counts: np.ndarray) -> None:
        rows = np.arange(len(self._logged))
        next_values = fit.values(rows, np.maximum(self._left - 1, 0), at_next=True)
        values = RowValues(fit.values(rows, self._left), fit.logged_values(self._left), next_values)
        weight = np.where(counts[self._logged.episode] == 0, 1, SEEN_ROW_WEIGHT)
        self._sums += weight * np.stack(values)
        self._weights += weight

    def result(self) -> RowValues:
        return RowValues(*self._sums / self._weights)
