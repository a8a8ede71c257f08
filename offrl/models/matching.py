"""Whether datasets, environments and policies belong together."""

from collections.abc import Container
from typing import TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.errors import OffrlError
from offrl.learners.registry import ALGORITHMS, Algorithm

Bounds: TypeAlias = tuple[np.ndarray, np.ndarray]  # the lowest and the highest values


def check_match(have: Schema, owner: object, want: Schema, other: object, inferred: Container[str] = ()) -> None:
    """Refuse unless values of `have` mean the same under `want`. Messages call the two `owner` and `other`.

    An `inferred` space was guessed from values, so it may be narrower than the true one.
    """
    mismatch = _mismatch(have, want, inferred)
    if mismatch:
        raise OffrlError(f"{owner} does not match {other}: {mismatch}")


def check_can_learn(algorithm: Algorithm, data: Schema, owner: object) -> None:
    """Refuse data that lacks what the algorithm learns from."""
    if algorithm.learner.NEEDS_REWARD:
        check_has_reward(data, owner, algorithm.name)


def check_has_reward(data: Schema, owner: object, purpose: str) -> None:
    """Refuse data that has no reward, and say what works without one. `purpose` names what needs it."""
    if not data.has_reward:
        able = " or ".join(name for name, other in ALGORITHMS.items() if not other.learner.NEEDS_REWARD)
        raise OffrlError(
            f"{owner} has no reward, which {purpose} needs. Imitate its actions with {able}, which `offrl evaluate` "
            "can score in an environment, or convert it again with a column for --reward."
        )


def check_takes_gaps(policy: Schema, data: Schema, owner: object) -> None:
    """Refuse data with gaps for a policy that came from no log, and so has nothing to stand in for them."""
    if data.gaps and policy.encoding is None:
        raise OffrlError(
            f"{owner} has gaps, and only a policy that was trained on a log takes those. "
            "Fill them, or convert it with --drop-incomplete."
        )


def _mismatch(have: Schema, want: Schema, inferred: Container[str]) -> str | None:
    """Describe the first difference that matters, and what to do about it."""
    if have.labels() != want.labels():
        if have.labels() and want.labels():
            return "their ids stand for different labels. Merge the logs, and train on that."
        return "their ids stand for different labels. Convert the log with --env."
    if have.encoding and want.encoding and have.encoding.layout() != want.encoding.layout():
        return "their features differ in name or order. Convert both with one --mapping."

    observations = have.observation_space
    if have.encoding and have.encoding.texts:  # the labels are the same, and either side may have gaps in them
        assert isinstance(observations, Dict) and isinstance(want.observation_space, Dict)
        observations = Dict(observations.spaces | {"labels": want.observation_space["labels"]})
    if not _fits(observations, want.observation_space, "obs", may_be_narrower="obs" in inferred):
        return _describe_spaces("observations", have.observation_space, want.observation_space)
    is_masked = have.has_mask or want.has_mask  # a mask names every action
    if not _fits(
        have.action_space, want.action_space, "action", may_be_narrower="action" in inferred and not is_masked
    ):
        return _describe_spaces("actions", have.action_space, want.action_space)
    return None


def _describe_spaces(what: str, have: Space, want: Space) -> str:
    found = spaces.describe(have)
    wanted = spaces.describe(want)
    if found == wanted:  # the short form hides the difference
        found = " ".join(str(have).split())
        wanted = " ".join(str(want).split())
    return f"its {what} are {found}, not {wanted}. Use data, runs and environments with the same spaces."


def _fits(have: Space, want: Space, name: str, may_be_narrower: bool) -> bool:
    have_leaves = spaces.leaves(have, name)
    want_leaves = spaces.leaves(want, name)
    if have_leaves.keys() != want_leaves.keys():
        return False
    is_action = name == "action"
    return all(_leaf_fits(leaf, want_leaves[key], is_action, may_be_narrower) for key, leaf in have_leaves.items())


def _leaf_fits(have: spaces.Leaf, want: spaces.Leaf, is_action: bool, may_be_narrower: bool) -> bool:
    if have.shape != want.shape:
        return False
    if isinstance(have, Box) and isinstance(want, Box):
        if is_action:
            return _bounds_fit((have.low, have.high), (want.low, want.high), may_be_narrower)
        return spaces.is_image(have) == spaces.is_image(want)  # the bounds of observations do not matter

    have_ids = spaces.id_range(have)
    want_ids = spaces.id_range(want)
    if have_ids and want_ids:
        return _bounds_fit(have_ids, want_ids, may_be_narrower)

    # Whole numbers were taken for amounts, or for ids, for want of knowing better.
    is_whole = np.dtype(have.dtype).kind in "biu"
    return may_be_narrower and is_whole and not is_action and not isinstance(want, Discrete)


def _bounds_fit(have: Bounds, want: Bounds, may_be_narrower: bool) -> bool:
    have_low, have_high = have
    want_low, want_high = want
    low_fits = np.isclose(have_low, want_low)
    high_fits = np.isclose(have_high, want_high)
    if may_be_narrower:
        low_fits = low_fits | (have_low >= want_low)
        high_fits = high_fits | (have_high <= want_high)
    return bool(low_fits.all() and high_fits.all())
