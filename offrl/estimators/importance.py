"""Weighted per-decision importance sampling (Precup et al., 2000) and doubly robust (Thomas and Brunskill, 2016)."""

import numpy as np
import torch

from offrl.estimators.decisions import Decisions
from offrl.estimators.fitted import RowValues
from offrl.estimators.intervals import RESAMPLES, Interval
from offrl.estimators.logged import Logged
from offrl.estimators.network import Fitter
from offrl.learners.bc import BC
from offrl.seeds import derive_seed

LARGEST_LOG_WEIGHT = 300.0  # its square still fits a float


def fitted_propensities(logged: Logged, seed: int) -> np.ndarray:
    """Of the logged actions, under a clone of the logging policy that trains too briefly to learn rows by heart."""
    assert logged.choices
    fitter, rows = Fitter(BC, logged, {"hidden": (64, 64), "batch_size": 128, "lr": 3e-3}), np.arange(len(logged))
    fitter.train(rows, np.random.default_rng(derive_seed(seed, "clone")), min(max(len(rows) // 16, 200), 4000), True)
    chances = []
    for part, state in logged.states(rows):
        scores = torch.from_numpy(fitter.model.eval().scores(state))
        chances.append(scores.softmax(dim=1).numpy()[np.arange(len(part)), logged.action[part]])
    return np.maximum(np.concatenate(chances), 0.01 / logged.choices)


class Weights:
    """How much likelier the policy is than the logging policy to have acted as logged, up to and with each row."""

    def __init__(self, logged: Logged, decisions: Decisions, propensity: np.ndarray, seed: int) -> None:
        assert logged.choices
        self._logged, self._seed = logged, seed
        chance = np.concatenate(
            [
                decisions.chances(rows, state.get("action_mask"), logged.choices)[
                    np.arange(len(rows)), logged.action[rows]
                ]
                for rows, state in logged.states(np.arange(len(logged)))
            ]
        )

        def so_far(values: np.ndarray) -> np.ndarray:
            total = values.cumsum()
            return total - (total - values)[logged.firsts][logged.episode]

        self._rows = np.flatnonzero(so_far((chance == 0).astype(np.int64)) == 0)  # all others weigh nothing
        log_weight = so_far(np.log(np.where(chance > 0, chance, propensity) / propensity))[self._rows]
        self._weight = np.exp(log_weight.clip(-LARGEST_LOG_WEIGHT, LARGEST_LOG_WEIGHT))
        self._step, self._episode = logged.step[self._rows], logged.episode[self._rows]
        self._is_last = self._rows == logged.lasts[self._episode]
        self._horizon = int(logged.lengths.max())

    def _by_step(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._step, values, self._horizon)

    def effective_episodes(self) -> float:
        """How many of the policy's own episodes would be as informative.

        At step t, a share `alive` of them would still be going, and the log shows those with an effective size of
        `(sum w)^2 / sum w^2`. The result is the harmonic mean of `size / alive` over the discounted steps. Once the log
        has no episode left that acted as the policy does, those still going count as shown by one.
        """
        gamma, total = self._logged.gamma, np.append(self._by_step(self._weight), 0)
        ending, squares = (
            np.append(self._by_step(self._weight * self._is_last), 0),
            np.append(self._by_step(self._weight**2), 0),
        )
        alive = np.append(1, (1 - ending / np.where(total > 0, total, 1)).cumprod()[:-1])
        size = np.maximum(total**2 / np.where(squares > 0, squares, 1), 1)
        mass = alive * gamma ** np.arange(len(alive))
        mass[-1] *= 1 / (1 - gamma) if gamma < 1 else self._horizon  # all steps past the log's longest episode
        return float(1 / np.average(alive / size, weights=mass))

    @property
    def is_empty(self) -> bool:
        """Whether no episode even began as the policy would."""
        return not len(self._rows)

    def _total(self, per_row: np.ndarray, counts: np.ndarray) -> float:
        """The discounted sum over steps of the weighted mean. An episode that is over keeps its weight, and adds 0."""
        weight = self._weight * counts[self._episode]
        over = np.append(0, self._by_step(weight * self._is_last).cumsum()[:-1])
        totals = self._by_step(weight) + over
        means = self._by_step(weight * per_row) / np.where(totals > 0, totals, 1)
        return float(means @ self._logged.gamma ** np.arange(self._horizon))

    def estimate(self, per_row: np.ndarray, per_episode: np.ndarray) -> Interval:
        """Of the mean of `per_episode`, plus the policy's discounted sum of `per_row`."""
        rng, per_row = np.random.default_rng(derive_seed(self._seed, "resamples")), per_row[self._rows]

        def figure(counts: np.ndarray) -> float:
            return float(np.average(per_episode, weights=counts)) + self._total(per_row, counts)

        draws = [figure(self._logged.resample(rng)) for _ in range(RESAMPLES)]
        return Interval(figure(np.ones(len(per_episode))), np.array(draws))


def importance_sampling(logged: Logged, weights: Weights, fitted: RowValues) -> Interval:
    """It trusts the fit only for what follows an episode that was cut off."""
    rewards = logged.reward.copy()
    rewards[logged.cut] += logged.gamma * fitted.following[logged.cut]
    return weights.estimate(rewards, np.zeros(len(logged.lengths)))


def doubly_robust(logged: Logged, weights: Weights, fitted: RowValues) -> Interval:
    """The fitted value, corrected by the weighted errors of the fit."""
    state, action, following = fitted
    return weights.estimate(
        logged.reward + logged.gamma * ~logged.terminated * following - action, state[logged.firsts]
    )
