"""Runs all estimators of a policy's value, chooses the headline among them, and says what speaks against it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from offrl.estimators.decisions import Decisions
from offrl.estimators.fitted import ValueFitter
from offrl.estimators.importance import Weights, fitted_propensities
from offrl.estimators.intervals import Interval, bootstrap
from offrl.estimators.logged import Logged
from offrl.estimators.registry import ESTIMATORS, Evidence
from offrl.estimators.support import MOST_UNSUPPORTED, Support, faults
from offrl.seeds import derive_seed

ENOUGH_EPISODES = 100  # effective ones for importance weights to be trusted, and informative ones for ample evidence
MOST_BEYOND_CUTS = 0.02  # of the horizon, for a log to count as showing whole episodes
# Propensities are wrong if they imply more actions than there are, by this factor and by so many standard errors.
IMPLIED_ACTIONS_FACTOR = 1.1
IMPLIED_ACTIONS_ERRORS = 4


@dataclass(frozen=True)
class Score:
    """Holds all that was estimated of one policy."""

    estimators: dict[str, Interval]  # by their keys in ESTIMATORS, and only those that apply
    effective_episodes: float | None  # None for continuous actions
    unsupported: float  # the share of states in which the data has nothing like the policy's action
    is_settled: bool
    is_tabular: bool


class Scorer:
    """Scores policies on one log. `propensity` is NaN where it was not logged, and `settings` are the network's."""

    def __init__(
        self, logged: Logged, propensity: np.ndarray, seed: int, refits: int | None, settings: dict[str, Any]
    ) -> None:
        self._logged = logged
        self._seed = seed
        self._logged_propensity = propensity
        self._knows_propensities = bool(logged.action_count) and not np.isnan(propensity).any()
        self._fitter = ValueFitter(logged, seed, refits, settings)
        self._support = Support(logged, np.random.default_rng(derive_seed(seed, "support")))

    @cached_property
    def _propensity(self) -> np.ndarray:
        """The logged propensities, with fitted ones in their gaps."""
        known = self._logged_propensity
        if self._knows_propensities:
            return known
        return np.where(np.isnan(known), fitted_propensities(self._logged, self._seed), known)

    def score(self, decisions: Decisions) -> Score:
        """Run every estimator that applies to the policy."""
        is_discrete = bool(self._logged.action_count)
        fitted = self._fitter(decisions, with_rows=is_discrete)
        weights = Weights(self._logged, decisions, self._propensity, self._seed) if is_discrete else None
        evidence = Evidence(self._logged, decisions, fitted, weights, self._seed)
        intervals = {name: estimator.estimate(evidence) for name, estimator in ESTIMATORS.items()}
        return Score(
            estimators={name: interval for name, interval in intervals.items() if interval is not None},
            effective_episodes=weights.effective_episodes() if weights else None,
            unsupported=self._support.unsupported_share(decisions),
            is_settled=fitted.is_settled,
            is_tabular=self._fitter.is_tabular(decisions.frame_stack),
        )

    def headline(self, scores: list[Score]) -> str:
        """Choose the estimator to rank by. It is one for all policies, so that their values compare."""
        if any(score.is_tabular or (score.effective_episodes or 0) < ENOUGH_EPISODES for score in scores):
            return "fqe"
        shows_whole_episodes = self._logged.beyond_cuts <= MOST_BEYOND_CUTS
        return "dr" if self._knows_propensities and shows_whole_episodes else "fqe"

    def faults(self, score: Score, headline: str) -> list[str]:
        """Return the reasons why the headline estimate means nothing."""
        is_settled = score.is_settled or headline != "fqe"
        return faults(self._logged, score.estimators[headline].value, is_settled, score.unsupported)

    def warnings(self, score: Score, headline: str) -> list[str]:
        """Return the reasons to doubt the headline estimate, short of discarding it."""
        warnings = []
        if score.unsupported > MOST_UNSUPPORTED:
            warnings.append(
                f"The data does not support the policy's action in {score.unsupported:.0%} of its states: nothing "
                "like it was tried in similar ones. The estimate extrapolates there, beyond what its interval shows."
            )
        effective = score.effective_episodes
        if effective is not None and effective < ENOUGH_EPISODES:
            warnings.append(
                f"The effective sample size is low: the log is worth {effective:.0f} of this policy's own episodes, "
                "too few for importance sampling to check the fitted value."
            )
        else:
            warnings += _disagreement(score.estimators, headline)
        return warnings + self._evidence_warnings + self._propensity_warnings

    @cached_property
    def _evidence_warnings(self) -> list[str]:
        """A warning if there are few episodes, or few whose return differs from the usual one."""
        returns = self._logged.sum_by_episode(self._logged.reward)
        if len(returns) < ENOUGH_EPISODES:
            return [f"The evidence is thin: there are only {len(returns)} episodes."]

        squares = (returns - np.median(returns)) ** 2
        squares /= squares.max() or 1
        informative = squares.sum() ** 2 / ((squares**2).sum() or 1)  # with k rare rewards it is k
        if informative < min(ENOUGH_EPISODES, len(returns) / 10):
            return [
                f"The evidence is thin: about {informative:.0f} of the {len(returns):,} episodes differ much in return."
            ]
        return []

    @cached_property
    def _propensity_warnings(self) -> list[str]:
        """A warning if logged propensities are missing, or cannot be right."""
        action_count = self._logged.action_count
        if not action_count:
            return []
        known = self._logged_propensity
        missing = int(np.isnan(known).sum())
        if missing:
            return [f"{missing:,} of {len(known):,} rows lack a propensity, and get that of a fitted logging policy."]

        # The mean of 1 / propensity is the number of actions that could have been taken.
        inverse = 1 / known
        least_implied = inverse.mean() - IMPLIED_ACTIONS_ERRORS * inverse.std() / np.sqrt(len(known))
        if least_implied > IMPLIED_ACTIONS_FACTOR * action_count:
            return [f"The propensities are too small to be the chances of {action_count} actions. Check that column."]
        return []

    def behaviour(self) -> dict[str, Any]:
        """Return what the logging policy was seen to earn. `continued` adds the fitted value beyond the cuts."""
        logged = self._logged
        observed = bootstrap(logged, self._seed, lambda counts: np.average(logged.returns, weights=counts))
        continued = None
        warnings = list(self._evidence_warnings)
        if logged.beyond_cuts > MOST_BEYOND_CUTS:
            fitted = self._fitter(Decisions.of_log(logged))
            continued = Interval(fitted.value, fitted.draws).to_json()
            warnings.append(
                f"Episodes were cut off with {logged.beyond_cuts:.0%} of the horizon to go. Estimates go on past a "
                "time limit, so compare them with the logging policy's continued value."
            )
        return {**observed.to_json(), "continued": continued, "warnings": warnings}


def _disagreement(intervals: dict[str, Interval], headline: str) -> list[str]:
    """Return a warning if any estimator's interval misses the headline's."""
    apart = [name for name, interval in intervals.items() if not interval.overlaps(intervals[headline])]
    if not apart:
        return []
    claims = [f"{ESTIMATORS[name].phrase} gives {intervals[name].value:.4g}" for name in (headline, *apart)]
    return [f"The estimators disagree: {', and '.join(claims)}. The features or propensities may be incomplete."]
