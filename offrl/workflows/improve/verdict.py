"""What an estimate and its warnings allow one to conclude."""

import math
from collections.abc import Collection, Sequence
from typing import Any

from offrl.errors import Caution

# With one of these, an interval means nothing.
DECISIVE = (
    "impossible_estimate",
    "not_converged",
    "low_effective_sample",
    "unsupported_actions",
    "too_few_episodes",
    "poor_overlap",
    "wrong_propensities",
    "possible_leak",
    "unlogged_influence",
)
FEWEST_EPISODES = 30  # to judge on; resampling fewer gives intervals that are too narrow
MOST_UNSUPPORTED = 0.2  # of the states; up to here, it is only a warning
NEGLIGIBLE = 0.01  # of the logging policy's value
ERRORS_TO_CONFIRM = 1.96 + 0.84  # for a two-sided test at 5% to find a difference 80% of the time


def of_episodes(episodes: int) -> list[Caution]:
    if episodes >= FEWEST_EPISODES:
        return []
    message = f"Only {episodes} episodes were left to judge on, and a verdict needs {FEWEST_EPISODES}."
    remedy = "Log more, or cut long episodes into stretches, as with a column for the week in --episode."
    return [Caution(code="too_few_episodes", message=message, remedy=remedy)]


def obstacles(entry: dict[str, Any], cautions: Sequence[Caution], accepted: Collection[str]) -> list[Caution]:
    """Return the cautions that rule out a verdict on the estimate `entry`."""
    harmless = set(accepted)
    if entry["unsupported"] <= MOST_UNSUPPORTED:
        harmless.add("unsupported_actions")
    is_weighted = entry["effective_episodes"] is not None and entry["estimator"] != "fqe"
    if is_weighted and all(caution["code"] != "fitted_propensities" for caution in cautions):
        harmless.add("unlogged_influence")  # the decisions' true chances allow for whatever swayed them
    return [caution for caution in cautions if caution["code"] in DECISIVE and caution["code"] not in harmless]


def decide(entry: dict[str, Any], logged: float | None, has_obstacles: bool) -> str:
    if has_obstacles or entry["lift_low"] is None or logged is None:
        return "cannot-tell"
    if entry["lift_low"] > 0:
        return "better"
    return "not-better" if entry["lift_high"] <= NEGLIGIBLE * abs(logged) else "unclear"


def in_a_sentence(verdict: str, entry: dict[str, Any], logged: float | None, found: Sequence[Caution]) -> str:
    """Say the verdict. `found` are its obstacles."""
    if verdict == "cannot-tell":
        cause = found[0]["message"] if found else "The estimate failed."
        return f"This log cannot tell whether a new policy would be better. {cause}"
    lift, low, high = (entry[name] for name in ("lift", "lift_low", "lift_high"))
    extent = f"between {low:+.3g} and {high:+.3g}"
    if verdict == "not-better":
        return f"The new policy is no better than today's: it would change the value of an episode by {extent}."
    if verdict == "unclear":
        return f"It is unclear whether the new policy is better: it would change the value of an episode by {extent}."
    share = f", or {lift / abs(logged):.0%}" if logged and lift < 10 * abs(logged) else ""
    return f"The new policy is better than today's, by about {lift:.3g} an episode{share} (likely {extent})."


def episodes_to_confirm(lift: float | None, behaviour: dict[str, Any]) -> int | None:
    """Return how many episodes each arm of an A/B test needs to find a `lift`, if returns vary as in the log."""
    if lift is None or lift <= 0:
        return None
    spread = behaviour["std"] / max(1 - behaviour["beyond_cuts"], 0.01)  # the log shows only a part of each return
    return max(math.ceil(2 * (ERRORS_TO_CONFIRM * spread / lift) ** 2), FEWEST_EPISODES)
