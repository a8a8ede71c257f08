"""Runs all estimators of a policy's value, and chooses the headline among them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from offrl.errors import Caution, in_words
from offrl.estimators import cautions
from offrl.estimators.decisions import Decisions
from offrl.estimators.fitted import ValueFitter
from offrl.estimators.importance import Weights, fitted_propensities, probability_of_logged_actions
from offrl.estimators.intervals import Interval, bootstrap
from offrl.estimators.logged import Logged
from offrl.estimators.marginal import marginalised
from offrl.estimators.points import Points
from offrl.estimators.registry import ESTIMATORS, Evidence
from offrl.estimators.support import Support, faults
from offrl.seeds import derive_seed

ENOUGH = 100  # effective episodes or rows, for an estimator that weighs them to be trusted
MODEL_ERROR = 0.2  # a standard deviation, as a share of a lift
UNSUPPORTED_ERROR = 0.5  # the same, if the data had nothing like any of the policy's actions
MOST_BEYOND_CUTS = 0.02  # of the horizon, for a log to count as showing whole episodes


@dataclass(frozen=True)
class Score:
    """Holds all that was estimated of one policy."""

    estimators: dict[str, Interval]  # by their keys in ESTIMATORS, and only those that apply
    effective_episodes: float | None  # None for continuous actions
    effective_rows: float | None
    unsupported: float  # the share of states in which the data has nothing like the policy's action
    is_settled: bool
    is_tabular: bool

    @property
    def trusted(self) -> dict[str, Interval]:
        """The estimates that do not rest on a few heavy weights."""
        sizes = {"is": self.effective_episodes, "dr": self.effective_episodes, "mdr": self.effective_rows}
        return {name: found for name, found in self.estimators.items() if (sizes.get(name, ENOUGH) or 0) >= ENOUGH}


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
        self._points = Points(logged, np.random.default_rng(derive_seed(seed, "support")))
        self._support = Support(logged, self._points)

    @cached_property
    def _propensity(self) -> np.ndarray:
        """The logged propensities, with fitted ones in their gaps."""
        known = self._logged_propensity
        if self._knows_propensities:
            return known
        return np.where(np.isnan(known), fitted_propensities(self._logged, self._seed), known)

    @cached_property
    def logger(self) -> Score:
        """The logging policy, scored as any other is, so that differences compare like with like."""
        return self.score(Decisions.of_log(self._logged))

    def score(self, decisions: Decisions) -> Score:
        """Run every estimator that applies to the policy."""
        logged = self._logged
        ratio = np.ones(len(logged))
        if logged.action_count and not decisions.is_logger:
            ratio = probability_of_logged_actions(logged, decisions) / self._propensity
        fitted = self._fitter(decisions, with_rows=True)
        weights = Weights(logged, ratio, self._seed) if logged.action_count else None
        marginal = marginalised(logged, decisions, fitted, ratio, self._points, self._seed)

        evidence = Evidence(logged, decisions, fitted, weights, marginal, self._seed)
        intervals = {name: estimator.estimate(evidence) for name, estimator in ESTIMATORS.items()}
        return Score(
            estimators={name: interval for name, interval in intervals.items() if interval is not None},
            effective_episodes=weights.effective_episodes() if weights else None,
            effective_rows=marginal.effective_rows if marginal else None,
            unsupported=self._support.unsupported_share(decisions),
            is_settled=fitted.is_settled,
            is_tabular=self._fitter.is_tabular(decisions.frame_stack),
        )

    def headline(self, scores: list[Score]) -> str:
        """Choose the estimator to rank by. It is one for all policies, so that their values compare."""
        if any(score.is_tabular for score in scores):
            return "fqe"
        shows_whole_episodes = self._logged.beyond_cuts <= MOST_BEYOND_CUTS
        preferred = ["dr", "mdr"] if self._knows_propensities and shows_whole_episodes else ["mdr"]
        trusted = [score.trusted for score in (*scores, self.logger)]
        return next((name for name in preferred if all(name in found for found in trusted)), "fqe")

    def lift(self, score: Score, estimator: str) -> Interval:
        """Return how much more a policy is worth than the logging policy.

        What a model says of later steps takes the features for the whole state, which they seldom are.
        What it says of actions that the data lacks is a guess.
        """
        logged = self._logged
        is_modelled = estimator in ("fqe", "mdr") and not score.is_tabular
        later_share = logged.discount.mean() * (1 - 1 / logged.horizon if logged.horizon else 1)
        model_error = is_modelled * math.hypot(MODEL_ERROR * later_share, UNSUPPORTED_ERROR * score.unsupported)
        return score.estimators[estimator].minus(self.logger.estimators[estimator], model_error)

    def faults(self, score: Score, headline: str) -> list[Caution]:
        """Return the reasons why the headline estimate means nothing."""
        is_settled = score.is_settled or headline != "fqe"
        return faults(self._logged, score.estimators[headline].value, is_settled, score.unsupported)

    def cautions(self, score: Score, headline: str) -> list[Caution]:
        """Return the reasons to doubt the headline estimate, short of discarding it."""
        return [
            *cautions.of_support(score.unsupported),
            *cautions.of_agreement(self._logged, score.trusted, headline),
            *cautions.of_evidence(self._logged),
            *cautions.of_propensities(self._logged, self._logged_propensity),
        ]

    def behaviour(self, headline: str) -> dict[str, Any]:
        """Return what the logging policy was seen to earn. `continued` is its estimate, if cuts make that differ."""
        logged = self._logged
        observed = bootstrap(logged, self._seed, lambda counts: np.average(logged.returns, weights=counts))
        continued = None
        found = [*self.faults(self.logger, headline), *cautions.of_evidence(logged)]
        if logged.beyond_cuts > MOST_BEYOND_CUTS:
            continued = self.logger.estimators[headline].to_json()
            found.append(cautions.of_cuts(logged))
        return {
            **observed.to_json(),
            "std": float(logged.returns.std()),
            "beyond_cuts": logged.beyond_cuts,
            "continued": continued,
            "warnings": list(map(in_words, found)),
            "cautions": found,
        }
