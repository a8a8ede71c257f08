"""A policy's fitted value, with refits on resampled episodes to show how far it could be off."""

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


class RowValues(NamedTuple):
    """Of each row's state, logged action and successor, from fits that did not see the row."""

    state: np.ndarray
    action: np.ndarray
    following: np.ndarray


@dataclass(frozen=True)
class Fitted:
    value: float
    draws: np.ndarray
    """A value for each refit. Those of different policies come from the same resamples."""
    is_settled: bool
    rows: RowValues | None


class ValueFitter:
    def __init__(self, logged: Logged, seed: int, refits: int | None = None, settings: Mapping[str, Any] = {}) -> None:
        self._logged, self._seed, self._refits, self._settings = logged, seed, refits, settings
        self._fits: dict[int, NetworkFit | TableFit] = {}

    def is_tabular(self, frame_stack: int) -> bool:
        return (
            isinstance(self._logged.schema.observation_space, Discrete)
            and bool(self._logged.choices)
            and frame_stack == 1
        )

    def __call__(self, decisions: Decisions, with_rows: bool = False) -> Fitted:
        logged, stack = self._logged, decisions.frame_stack
        if stack not in self._fits:
            self._fits[stack] = (
                TableFit(logged) if self.is_tabular(stack) else NetworkFit(logged, stack, self._settings)
            )
        fit, draws, settled = self._fits[stack], [], []
        sums, weights = np.zeros((3, len(logged) * with_rows)), np.zeros(len(logged) * with_rows)
        for number in range(self._refits or fit.REFITS):
            seed = derive_seed(self._seed, "refit", number)
            counts = logged.resample(np.random.default_rng(seed))
            settled.append(fit.fit(decisions, counts, seed))
            draws.append(np.average(fit.values(logged.firsts), weights=counts))
            if with_rows and number < MOST_ROW_FITS:
                rows = np.arange(len(logged))
                weight = np.where(counts[logged.episode] == 0, 1, 1e-6)  # a row that every fit saw takes their mean
                sums += weight * np.stack([fit.values(rows), fit.logged_values(rows), fit.values(rows, True)])
                weights += weight
        value = np.mean(draws)  # the noise of one network's training is about as large as the data's own
        if isinstance(fit, TableFit):
            fit.fit(decisions, np.ones(len(logged.lengths), np.int64), 0)
            value = fit.values(logged.firsts).mean()
        return Fitted(
            float(value),
            np.array(draws),
            bool(np.mean(settled) >= 0.5),
            RowValues(*sums / weights) if with_rows else None,
        )
