"""Whether datasets, environments and policies belong together."""

from collections.abc import Container

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.errors import OffrlError


def check_match(have: Schema, owner: object, want: Schema, other: object, inferred: Container[str] = ()) -> None:
    """Refuse unless values of `have` mean the same under `want`.

    An `inferred` space was guessed from values, so it may be narrower than the true one.
    """
    if have.labels() != want.labels():
        remedy = (
            "Merge the logs, and train on that" if have.labels() and want.labels() else "Convert the log with --env"
        )
        raise OffrlError(f"{owner} does not match {other}: their ids stand for different labels. {remedy}.")
    if have.encoding and want.encoding and have.encoding.layout() != want.encoding.layout():
        raise OffrlError(
            f"{owner} does not match {other}: their features differ in name or order. Convert both with one --mapping."
        )
    for name, what, mine, theirs in [
        ("obs", "observations", have.observation_space, want.observation_space),
        ("action", "actions", have.action_space, want.action_space),
    ]:
        is_masked = name == "action" and (have.has_mask or want.has_mask)  # a mask names every action
        if not _fits(mine, theirs, name, name in inferred and not is_masked):
            names = [spaces.describe(space) for space in (mine, theirs)]
            names = [" ".join(str(space).split()) for space in (mine, theirs)] if names[0] == names[1] else names
            raise OffrlError(
                f"{owner} does not match {other}: its {what} are {names[0]}, not {names[1]}. "
                "Use data, runs and environments with the same spaces."
            )


def _fits(have: Space, want: Space, name: str, may_be_narrower: bool) -> bool:
    mine, theirs = spaces.leaves(have, name), spaces.leaves(want, name)
    return mine.keys() == theirs.keys() and all(
        _leaf_fits(mine[key], theirs[key], name == "action", may_be_narrower) for key in mine
    )


def _leaf_fits(have: spaces.Leaf, want: spaces.Leaf, bounds_matter: bool, may_be_narrower: bool) -> bool:
    if have.shape != want.shape:
        return False
    if isinstance(have, Box) and isinstance(want, Box):
        if not bounds_matter:
            return spaces.is_image(have) == spaces.is_image(want)
        mine, theirs = (have.low, have.high), (want.low, want.high)
    elif (ids := spaces.id_range(have)) and (other_ids := spaces.id_range(want)):
        mine, theirs = ids, other_ids
    else:  # whole numbers were taken for amounts, or for ids, for want of knowing better
        return (
            may_be_narrower
            and not bounds_matter
            and np.dtype(have.dtype).kind in "biu"
            and not isinstance(want, Discrete)
        )
    close = [np.isclose(one, other) for one, other in zip(mine, theirs, strict=True)]
    if may_be_narrower:
        close = [close[0] | (mine[0] >= theirs[0]), close[1] | (mine[1] <= theirs[1])]
    return bool(close[0].all() and close[1].all())
