"""All estimators of one policy's value, the headline among them, and what speaks against it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from offrl.estimators.decisions import Decisions
from offrl.estimators.fitted import ValueFitter
from offrl.estimators.importance import Weights, doubly_robust, fitted_propensities, importance_sampling
from offrl.estimators.intervals import RESAMPLES, Interval
from offrl.estimators.logged import Logged
from offrl.estimators.support import MOST_UNSUPPORTED, Support, faults
from offrl.seeds import derive_seed

ENOUGH = 100  # effective episodes for importance weights to be trusted, and telling episodes for evidence to be ample
MOST_BEYOND_CUTS = 0.02  # of the horizon, for a log to count as showing whole episodes
NAMES = {"fqe": "fitted Q evaluation", "is": "importance sampling", "dr": "the doubly robust estimate"}


@dataclass(frozen=True)
class Score:
    estimators: dict[str, Interval]
    effective_episodes: float | None
    unsupported: float
    is_settled: bool
    is_tabular: bool


class Scorer:
    def __init__(self, logged: Logged, propensity: np.ndarray, seed: int, refits: int | None, settings: dict[str, Any]):
        """`propensity` is NaN where it was not logged."""
        self._logged, self._seed, self._logged_propensity = logged, seed, propensity
        self._fitter = ValueFitter(logged, seed, refits, settings)
        self._support = Support(logged, np.random.default_rng(derive_seed(seed, "support")))
        self.knows_propensities = bool(logged.choices) and not np.isnan(propensity).any()

    @cached_property
    def _propensity(self) -> np.ndarray:
        known = self._logged_propensity
        return (
            known
            if self.knows_propensities
            else np.where(np.isnan(known), fitted_propensities(self._logged, self._seed), known)
        )

    def score(self, decisions: Decisions) -> Score:
        logged = self._logged
        fitted = self._fitter(decisions, with_rows=bool(logged.choices))
        estimators, effective = {"fqe": Interval(fitted.value, fitted.draws)}, None
        if fitted.rows is not None:
            weights = Weights(logged, decisions, self._propensity, self._seed)
            # What follows a cut is the fit's, and is as uncertain.
            tail = logged.beyond_cuts * np.resize(fitted.draws - fitted.draws.mean(), RESAMPLES)
            for name, estimator in () if weights.is_empty else {"is": importance_sampling, "dr": doubly_robust}.items():
                figure = estimator(logged, weights, fitted.rows)
                estimators[name] = Interval(figure.value, figure.draws + tail)
            effective = weights.effective_episodes()
        is_tabular = self._fitter.is_tabular(decisions.frame_stack)
        return Score(estimators, effective, self._support.lacking(decisions), fitted.is_settled, is_tabular)

    def headline(self, scores: list[Score]) -> str:
        """One estimator for all, so that their figures compare."""
        is_ample = all((score.effective_episodes or 0) >= ENOUGH and not score.is_tabular for score in scores)
        return "dr" if self.knows_propensities and is_ample and self._logged.beyond_cuts <= MOST_BEYOND_CUTS else "fqe"

    def faults(self, score: Score, headline: str) -> list[str]:
        is_settled = score.is_settled or headline != "fqe"
        return faults(self._logged, score.estimators[headline].value, is_settled, score.unsupported)

    def doubts(self, score: Score, headline: str) -> list[str]:
        doubts, effective = [], score.effective_episodes
        if score.unsupported > MOST_UNSUPPORTED:
            doubts.append(
                f"The data does not support the policy's action in {score.unsupported:.0%} of its states: nothing "
                "like it was tried in similar ones. The estimate extrapolates there, beyond what its interval shows."
            )
        if effective is not None and effective < ENOUGH:
            doubts.append(
                f"The effective sample size is low: the log is worth {effective:.0f} of this policy's own episodes, "
                "too few for importance sampling to check the fitted value."
            )
        elif odd := [
            name for name, other in score.estimators.items() if not other.overlaps(score.estimators[headline])
        ]:
            figures = [f"{NAMES[name]} gives {score.estimators[name].value:.4g}" for name in (headline, *odd)]
            doubts.append(
                f"The estimators disagree: {', and '.join(figures)}. The features or propensities may be incomplete."
            )
        return doubts + self._thinness + self._propensity_doubts

    @cached_property
    def _thinness(self) -> list[str]:
        returns = self._logged.per_episode(self._logged.reward)
        squares = (returns - np.median(returns)) ** 2
        squares /= squares.max() or 1
        telling = squares.sum() ** 2 / ((squares**2).sum() or 1)  # with k rare rewards it is k
        if len(returns) < ENOUGH:
            return [f"The evidence is thin: there are only {len(returns)} episodes."]
        if telling < min(ENOUGH, len(returns) / 10):
            return [
                f"The evidence is thin: about {telling:.0f} of the {len(returns):,} episodes differ much in return."
            ]
        return []

    @cached_property
    def _propensity_doubts(self) -> list[str]:
        logged, known = self._logged, self._logged_propensity
        if not logged.choices:
            return []
        if lacking := int(np.isnan(known).sum()):
            return [f"{lacking:,} of {len(known):,} rows lack a propensity, and get that of a fitted logging policy."]
        # The mean of 1 / propensity is the number of actions that could have been taken.
        if (1 / known).mean() - 4 * (1 / known).std() / np.sqrt(len(known)) > 1.1 * logged.choices:
            return [f"The propensities are too small to be the chances of {logged.choices} actions. Check that column."]
        return []

    def behaviour(self) -> dict[str, Any]:
        """What the logging policy was seen to earn. `continued` adds the fitted value of what followed the cuts."""
        logged, rng = self._logged, np.random.default_rng(derive_seed(self._seed, "resamples"))
        draws = [np.average(logged.returns, weights=logged.resample(rng)) for _ in range(RESAMPLES)]
        result: dict[str, Any] = Interval(float(logged.returns.mean()), np.array(draws)).to_json()
        result |= {"continued": None, "warnings": list(self._thinness)}
        if logged.beyond_cuts > MOST_BEYOND_CUTS:
            fitted = self._fitter(Decisions.of_log(logged))
            result["continued"] = Interval(fitted.value, fitted.draws).to_json()
            result["warnings"].append(
                f"Episodes were cut off with {logged.beyond_cuts:.0%} of the horizon to go. Estimates go on past a "
                "time limit, so compare them with the logging policy's continued value."
            )
        return result
