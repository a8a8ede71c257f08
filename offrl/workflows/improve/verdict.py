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
FEWEST_JUDGED = 30  # episodes, or groups of them; resampling fewer gives intervals that are too narrow
DECISIVE_UNSUPPORTED = 0.4  # of the states; up to here, it warns and widens the interval
NEGLIGIBLE = 0.01  # of the logging policy's value
ERRORS_TO_CONFIRM = 1.96 + 0.84  # for a two-sided test at 5% to find a difference 80% of the time
SMALLEST_ARM = 30  # episodes of an A/B test; with fewer, its means are not normal enough
TESTED_SHARE = 0.95  # of the discounted future, that an A/B test should cover
MORE_EPISODES = (
    "Log more. If little carries over from one week to the next, you can also add a column for the week to --episode."
)


def of_episodes(episodes: int, groups: int) -> list[Caution]:
    if groups >= FEWEST_JUDGED:
        return []
    noun = "episodes" if groups == episodes else "groups of episodes"
    message = f"A verdict needs {FEWEST_JUDGED} {noun} to judge on, and has {groups}."
    remedy = MORE_EPISODES if groups == episodes else "Log more groups, or name smaller ones."
    return [Caution(code="too_few_episodes", message=message, remedy=remedy)]


def obstacles(entry: dict[str, Any], cautions: Sequence[Caution], accepted: Collection[str]) -> list[Caution]:
    """Return the cautions that rule out a verdict on the estimate `entry`."""
    harmless = set(accepted)
    if entry["unsupported"] <= DECISIVE_UNSUPPORTED:
        harmless.add("unsupported_actions")
    is_weighted = entry["effective_episodes"] is not None and entry["estimator"] != "fqe"
    if is_weighted and all(caution["code"] != "fitted_propensities" for caution in cautions):
        harmless.add("unlogged_influence")  # the decisions' true chances allow for whatever swayed them
    return [caution for caution in cautions if caution["code"] in DECISIVE and caution["code"] not in harmless]


def _is_contradicted(entry: dict[str, Any]) -> bool:
    """Say whether one trusted estimator is sure of a gain, and another of a loss."""
    trusted = [
        found for found in entry["estimators"].values() if found["trusted"] and found.get("lift_low") is not None
    ]
    return any(found["lift_low"] > 0 for found in trusted) and any(found["lift_high"] < 0 for found in trusted)


def decide(entry: dict[str, Any], logged: float | None, has_obstacles: bool) -> str:
    if has_obstacles or entry["lift_low"] is None or logged is None:
        return "cannot-tell"
    if _is_contradicted(entry):
        return "unclear"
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
    if _is_contradicted(entry):
        return "It is unclear whether the new policy is better: one estimator finds a gain, and another a loss."
    if verdict == "unclear":
        return f"It is unclear whether the new policy is better: it would change the value of an episode by {extent}."
    share = f", or {lift / abs(logged):.0%}" if logged and lift < 10 * abs(logged) else ""
    return f"The new policy is better than today's, by about {lift:.3g} an episode{share} (likely {extent})."


def episodes_to_confirm(lift: float | None, behaviour: dict[str, Any]) -> int | None:
    """Return how many episodes each arm of an A/B test needs to find a `lift`, if returns vary as in the log."""
    if lift is None or lift <= 0:
        return None
    spread = behaviour["std"] / max(1 - behaviour["beyond_cuts"], 0.01)  # the log shows only a part of each return
    return max(math.ceil(2 * (ERRORS_TO_CONFIRM * spread / lift) ** 2), SMALLEST_ARM)


def steps_to_confirm(gamma: float) -> int:
    """Return for how many decisions an A/B test must follow an episode."""
    bounded = min(max(gamma, 1e-9), 0.999)
    return math.ceil(math.log(1 - TESTED_SHARE) / math.log(bounded))
