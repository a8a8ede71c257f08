"""Weighted per-decision importance sampling (Precup et al., 2000) and doubly robust (Thomas and Brunskill, 2016)."""

import numpy as np
import torch

from offrl.estimators.decisions import Decisions
from offrl.estimators.fitted import RowValues
from offrl.estimators.intervals import Interval, bootstrap
from offrl.estimators.logged import Logged
from offrl.estimators.network import LearnerFitter
from offrl.learners.bc import BC
from offrl.seeds import derive_seed

LARGEST_LOG_WEIGHT = 300.0  # its square still fits a float
CLONE_SETTINGS = {"hidden": (64, 64), "batch_size": 128, "lr": 3e-3}
ROWS_PER_CLONE_UPDATE = 16
FEWEST_CLONE_UPDATES = 200
MOST_CLONE_UPDATES = 4000
LEAST_FITTED_PROPENSITY = 0.01  # as a share of the uniform policy's


class Clone(BC):
    """Imitates the logging policy, and sees its actions as single ids even where `BC` would not."""

    ACTIONS = ("discrete",)


def fitted_propensities(logged: Logged, seed: int) -> np.ndarray:
    """Return the probability of each logged action under a clone of the logging policy.

    The clone trains too briefly to learn rows by heart.
    """
    assert logged.action_count
    fitter = LearnerFitter(Clone, logged, CLONE_SETTINGS)
    rows = np.arange(len(logged))
    updates = min(max(len(rows) // ROWS_PER_CLONE_UPDATE, FEWEST_CLONE_UPDATES), MOST_CLONE_UPDATES)
    fitter.train(rows, np.random.default_rng(derive_seed(seed, "clone")), updates, anneals=True)

    propensities = []
    for block, state in logged.states(rows):
        scores = torch.from_numpy(fitter.model.eval().scores(state))
        probabilities = scores.softmax(dim=1).numpy()
        propensities.append(probabilities[np.arange(len(block)), logged.action[block]])
    return np.maximum(np.concatenate(propensities), LEAST_FITTED_PROPENSITY / logged.action_count)


class Weights:
    """Holds the product of the `ratio`s of an episode's rows, up to and with each."""

    def __init__(self, logged: Logged, ratio: np.ndarray, seed: int) -> None:
        self._logged = logged
        self._seed = seed
        self._longest = int(logged.lengths.max())

        departures = _sum_so_far(logged, (ratio == 0).astype(np.int64))
        self._rows = np.flatnonzero(departures == 0)  # all others weigh nothing, and the arrays below leave them out
        log_weight = _sum_so_far(logged, np.log(np.where(ratio > 0, ratio, 1)))[self._rows]
        self._weight = np.exp(log_weight.clip(-LARGEST_LOG_WEIGHT, LARGEST_LOG_WEIGHT))
        self._step = logged.step[self._rows]
        self._episode = logged.episode[self._rows]
        self._is_last = self._rows == logged.lasts[self._episode]

    @property
    def is_empty(self) -> bool:
        """Whether no episode even began as the policy would."""
        return len(self._rows) == 0

    def effective_episodes(self) -> float:
        """Return how many of the policy's own episodes would be as informative as the log.

        At step t, a share `alive` of them would still be going, and the log shows those with an effective size of
        `(sum w)^2 / sum w^2`. The result is the harmonic mean of `size / alive` over the discounted steps. Once the log
        has no episode left that acted as the policy does, those still going count as shown by one.
        """
        gamma = self._logged.gamma
        total = np.append(self._sum_by_step(self._weight), 0)
        ending = np.append(self._sum_by_step(self._weight * self._is_last), 0)
        squares = np.append(self._sum_by_step(self._weight**2), 0)

        alive = np.append(1, (1 - ending / np.where(total > 0, total, 1)).cumprod()[:-1])
        size = np.maximum(total**2 / np.where(squares > 0, squares, 1), 1)
        mass = alive * self._logged.step_weights(np.arange(len(alive)))
        mass[-1] *= 1 / (1 - gamma) if gamma < 1 else self._longest  # all steps past the log's longest episode
        return float(1 / np.average(alive / size, weights=mass))

    def estimate(self, per_row: np.ndarray, per_episode: np.ndarray) -> Interval:
        """Estimate the mean of `per_episode` plus the policy's discounted sum of `per_row`."""
        per_weighted_row = per_row[self._rows]

        def statistic(counts: np.ndarray) -> float:
            return float(np.average(per_episode, weights=counts)) + self._discounted_sum(per_weighted_row, counts)

        return bootstrap(self._logged, self._seed, statistic)

    def _discounted_sum(self, values: np.ndarray, counts: np.ndarray) -> float:
        """Sum each step's weighted mean, discounted. An episode that is over keeps its weight, and adds 0."""
        weight = self._weight * counts[self._episode]
        over = np.append(0, self._sum_by_step(weight * self._is_last).cumsum()[:-1])
        totals = self._sum_by_step(weight) + over
        means = self._sum_by_step(weight * values) / np.where(totals > 0, totals, 1)
        return float(means @ self._logged.step_weights(np.arange(self._longest)))

    def _sum_by_step(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._step, values, self._longest)


def probability_of_logged_actions(logged: Logged, decisions: Decisions) -> np.ndarray:
    assert logged.action_count
    blocks = []
    for rows, state in logged.states(np.arange(len(logged))):
        probabilities = decisions.probabilities(rows, state.get("action_mask"), logged.action_count)
        blocks.append(probabilities[np.arange(len(rows)), logged.action[rows]])
    return np.concatenate(blocks)


def _sum_so_far(logged: Logged, values: np.ndarray) -> np.ndarray:
    """Return the running sum of the rows' values, which starts again with each episode."""
    total = values.cumsum()
    before_episode = (total - values)[logged.firsts]
    return total - before_episode[logged.episode]


def importance_sampling(logged: Logged, weights: Weights, fitted: RowValues) -> Interval:
    """Sum the weighted rewards. It trusts the fit only for what follows an episode that was cut off."""
    rewards = logged.reward.copy()
    rewards[logged.cuts] += logged.gamma * fitted.next_state[logged.cuts]
    return weights.estimate(rewards, np.zeros(logged.episodes))


def doubly_robust(logged: Logged, weights: Weights, fitted: RowValues) -> Interval:
    """Correct the fitted value by the weighted errors of the fit."""
    td_errors = logged.reward + logged.discount * fitted.next_state - fitted.action
    return weights.estimate(td_errors, fitted.state[logged.firsts])
