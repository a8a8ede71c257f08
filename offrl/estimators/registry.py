"""Lists the estimators. A new one is a function here and an entry in `ESTIMATORS`.

For example, this one suits a log of single decisions. It takes the mean reward of the rows where the policy agrees:

    from offrl.estimators.intervals import bootstrap

    def _replay(evidence: Evidence) -> Interval | None:
        logged = evidence.logged
        if not logged.action_count or logged.lengths.max() > 1 or evidence.decisions.action is None:
            return None
        agrees = evidence.decisions.action == evidence.decisions.logged_actions(logged)
        return bootstrap(logged, evidence.seed, lambda counts: np.average(logged.reward, weights=counts * agrees))

    "replay": Estimator("replay", _replay),
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from offrl.estimators.decisions import Decisions
from offrl.estimators.fitted import Fitted, RowValues
from offrl.estimators.importance import Weights, doubly_robust, importance_sampling
from offrl.estimators.intervals import RESAMPLES, Interval
from offrl.estimators.logged import Logged
from offrl.estimators.marginal import Marginal


@dataclass(frozen=True)
class Evidence:
    """Holds what is known of one policy on one log. It is computed once, and given to every estimator."""

    logged: Logged
    decisions: Decisions
    fitted: Fitted
    weights: Weights | None  # None for continuous actions
    marginal: Marginal | None
    seed: int


@dataclass(frozen=True)
class Estimator:
    """Estimates a policy's discounted return. `estimate` returns None where the method does not apply."""

    phrase: str  # what warnings call it
    estimate: Callable[[Evidence], Interval | None]


def _fitted_q(evidence: Evidence) -> Interval:
    return Interval(evidence.fitted.value, evidence.fitted.draws)


def _marginalised(evidence: Evidence) -> Interval | None:
    return evidence.marginal.interval if evidence.marginal else None


def _weighted(method: Callable[[Logged, Weights, RowValues], Interval]) -> Callable[[Evidence], Interval | None]:
    """Adapt a method that needs importance weights, and so discrete actions and an episode that begins alike."""

    def estimate(evidence: Evidence) -> Interval | None:
        fitted = evidence.fitted
        if evidence.weights is None or evidence.weights.is_empty or fitted.rows is None:
            return None
        interval = method(evidence.logged, evidence.weights, fitted.rows)
        # What follows a cut is the fit's, and is as uncertain.
        tail = evidence.logged.beyond_cuts * np.resize(fitted.draws - fitted.draws.mean(), RESAMPLES)
        return Interval(interval.value, interval.draws + tail)

    return estimate


ESTIMATORS = {  # by their keys in results and in estimates.json
    "fqe": Estimator("fitted Q evaluation", _fitted_q),
    "is": Estimator("importance sampling", _weighted(importance_sampling)),
    "dr": Estimator("the doubly robust estimate", _weighted(doubly_robust)),
    "mdr": Estimator("the marginalised doubly robust estimate", _marginalised),
}
