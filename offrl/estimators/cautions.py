"""Words the reasons to doubt an estimate, short of discarding it."""

from collections.abc import Iterator

import numpy as np

from offrl.errors import Caution
from offrl.estimators.intervals import Interval
from offrl.estimators.logged import Logged
from offrl.estimators.registry import ESTIMATORS
from offrl.estimators.support import MOST_UNSUPPORTED

AMPLE_EPISODES = 100
LEAST_DISAGREEMENT = 0.05  # of the spread of values
# Propensities are wrong if they imply more actions than there are, by this factor and by so many standard errors.
IMPLIED_ACTIONS_FACTOR = 1.1
IMPLIED_ACTIONS_ERRORS = 4


def of_support(unsupported: float) -> Iterator[Caution]:
    if unsupported > MOST_UNSUPPORTED:
        yield Caution(
            code="unsupported_actions",
            message=(
                f"The data does not support the policy's action in {unsupported:.0%} of its states: nothing "
                "like it was tried in similar ones. The estimate extrapolates there, beyond what its interval shows."
            ),
            remedy="Prefer a policy that keeps nearer to the data, or log more varied actions.",
        )


def of_agreement(logged: Logged, trusted: dict[str, Interval], headline: str) -> Iterator[Caution]:
    """Yield a caution if no other of the `trusted` estimates is there to check the headline, or one misses it."""
    if len(trusted) == 1:
        yield Caution(
            code="low_effective_sample",
            message="The effective sample size is low: too few rows are like this policy's to check the fitted value.",
            remedy="Log more, or more varied actions, or look less far ahead.",
        )
    least_gap = LEAST_DISAGREEMENT * logged.typical_value.spread
    own = trusted[headline]
    apart = [
        name for name, other in trusted.items() if not other.overlaps(own) and abs(other.value - own.value) > least_gap
    ]
    if apart:
        claims = [f"{ESTIMATORS[name].phrase} gives {trusted[name].value:.4g}" for name in (headline, *apart)]
        yield Caution(
            code="estimators_disagree",
            message=f"The estimators disagree: {', and '.join(claims)}.",
            remedy="Look for a feature that the log lacks, or for wrong propensities.",
        )


def of_evidence(logged: Logged) -> Iterator[Caution]:
    """Yield a caution if there are few episodes, or few whose return differs from the usual one."""
    returns = logged.sum_by_episode(logged.reward)
    squares = (returns - np.median(returns)) ** 2
    squares /= squares.max() or 1
    informative = squares.sum() ** 2 / ((squares**2).sum() or 1)  # with k rare rewards it is k
    if len(returns) < AMPLE_EPISODES:
        cause = f"there are only {len(returns)} episodes"
    elif logged.group_count < AMPLE_EPISODES:
        cause = f"the episodes fall into only {logged.group_count} groups"
    elif informative < min(AMPLE_EPISODES, len(returns) / 10):
        cause = f"about {informative:.0f} of the {len(returns):,} episodes differ much in return"
    else:
        return
    yield Caution(code="thin_evidence", message=f"The evidence is thin: {cause}.", remedy="Log more episodes.")


def of_propensities(logged: Logged, known: np.ndarray) -> Iterator[Caution]:
    """Yield a caution if logged propensities are missing, or cannot be right."""
    if not logged.action_count:
        return
    missing = int(np.isnan(known).sum())
    if missing:
        share = "all" if missing == len(known) else f"{missing:,}"
        yield Caution(
            code="fitted_propensities",
            message=f"In {share} of the rows, the chance of the logged action comes from a fitted logging policy.",
            remedy="Log that chance, the propensity, for estimates that assume less.",
        )
        return

    # The mean of 1 / propensity is the number of actions that could have been taken.
    inverse = 1 / known
    least_implied = inverse.mean() - IMPLIED_ACTIONS_ERRORS * inverse.std() / np.sqrt(len(known))
    if least_implied > IMPLIED_ACTIONS_FACTOR * logged.action_count:
        yield Caution(
            code="wrong_propensities",
            message=f"The propensities are too small to be the chances of {logged.action_count} actions.",
            remedy="Check that column, or convert the log with --propensity none.",
        )


def of_cuts(logged: Logged) -> Caution:
    if logged.gamma == 1 and not logged.horizon:
        message = (
            f"With gamma 1 a value lasts to an episode's end, and {logged.beyond_cuts:.0%} were cut off before it."
        )
        return Caution(code="cut_off", message=message, remedy="For a plain total, pass --horizon.")
    return Caution(
        code="cut_off",
        message=f"Episodes were cut off with {logged.beyond_cuts:.0%} of the horizon to go.",
        remedy="Estimates go on past that, so go by the lift, and not by what the logging policy was seen to earn.",
    )
