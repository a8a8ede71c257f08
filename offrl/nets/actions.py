"""The codec between an action space and a learner's actions, which are of one of these kinds:

- discrete: an id in 0..n-1, which for a space of several parts numbers their combinations;
- factored: an id for each part, where those combinations are too many;
- continuous, or unbounded if a bound is lacking: a flat vector in -1..1;
- mixed: a float vector of each discrete part's id, and then the continuous dimensions.
"""

import math
from collections.abc import Container, Iterator, Mapping

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from offrl.data.schema import spaces
from offrl.data.schema.spaces import Columns, Leaf
from offrl.nets.choices import Choice, Choices
from offrl.nets.exploration import draw, uniform

# These decide the shapes of networks, so saved runs depend on them.
MOST_COMBINATIONS = 256  # of several discrete parts, for a learner to see them as one
MOST_NARROW_LEVELS = 32  # a wider integer Box is continuous for the learners that take such actions
MOST_BOX_LEVELS = 1024  # a wider one is never discrete
LARGEST_EXACT = 2.0**53  # of the whole numbers in a float64


class Ids:
    """Codes one column as ids from 0, with one for each of its values. A value past a bound counts as on it."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        self.shape = spaces.shape_of(leaf)
        bounds = (leaf.low, leaf.high) if isinstance(leaf, Box) else spaces.id_range(leaf)
        assert bounds is not None
        self.low, self.high = (np.broadcast_to(bound, self.shape).astype(np.int64).ravel() for bound in bounds)
        self.size = len(self.low)

    def holds(self, values: np.ndarray) -> bool:
        """Say whether all of these rows are within its bounds."""
        rows = values.reshape(len(values), self.size)
        return bool(((rows >= self.low) & (rows <= self.high)).all())

    def to_learner(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(values), self.size).astype(np.int64).clip(self.low, self.high) - self.low

    def to_env(self, ids: np.ndarray) -> np.ndarray:
        return (ids.astype(np.int64) + self.low).astype(self.leaf.dtype).reshape(len(ids), *self.shape)


class Amounts:
    """Scales each dimension of one Box by its own bounds. One that lacks a bound is left as it is.

    Whole numbers are rounded, and each has an equal share of -1..1.
    """

    def __init__(self, leaf: Box) -> None:
        self.leaf = leaf
        self.shape = spaces.shape_of(leaf)
        self.is_whole = _is_whole(leaf)
        self.low = leaf.low.astype(np.float64).ravel()
        self.high = leaf.high.astype(np.float64).ravel()
        self.size = len(self.low)

        has_bounds = np.isfinite(self.low) & np.isfinite(self.high)
        if self.is_whole and leaf.low.itemsize >= 4:  # Gymnasium writes infinity as the type's own limit
            limits = np.iinfo(leaf.low.dtype.name)
            has_bounds = (self.low > -limits.max) & (self.high < limits.max)
            self.low = self.low.clip(min=-LARGEST_EXACT)
            self.high = self.high.clip(max=LARGEST_EXACT)
        self.has_bounds = has_bounds
        self.bounded = bool(has_bounds.all())
        margin = 0.5 if self.is_whole else 0
        low = np.where(has_bounds, self.low - margin, -1)
        high = np.where(has_bounds, self.high + margin, 1)
        self.centre = (high + low) / 2
        self.radius = np.where(high > low, (high - low) / 2, 1)
        self.focus: np.ndarray | None = None

    def focus_on(self, focus: np.ndarray) -> None:
        """Let -1..1 stand for the range from `focus[0]` to `focus[1]`, where that is not NaN. It replaces bounds."""
        self.focus = focus
        low, high = focus
        is_focused = ~np.isnan(low)
        self.centre = np.where(is_focused, (high + low) / 2, self.centre)
        self.radius = np.where(is_focused, (high - low) / 2, self.radius)
        self.low, self.high = np.where(is_focused & self.has_bounds, focus, [self.low, self.high])

    def to_learner(self, values: np.ndarray) -> np.ndarray:
        values = values.reshape(len(values), self.size)
        if self.focus is not None:  # a wild action counts as the nearest that the policy can take
            values = values.clip(self.low, self.high)
        return ((values - self.centre) / self.radius).astype(np.float32)

    def unrounded(self, amounts: np.ndarray) -> np.ndarray:
        """Return a learner's amounts in the space's units and within its bounds, as flat float64 rows."""
        return np.minimum(np.maximum(amounts * self.radius + self.centre, self.low), self.high)

    def to_env(self, amounts: np.ndarray) -> np.ndarray:
        values = self.unrounded(amounts)
        if self.is_whole:
            values = values.round()
        return values.astype(self.leaf.dtype).reshape(len(amounts), *self.shape)


class Codec:
    """Turns the columns of an action space into a learner's actions, and back.

    With `rounds`, an integer Box holds amounts, and otherwise ids.
    """

    def __init__(self, space: Space, rounds: bool = False) -> None:
        self.ids: dict[str, Ids] = {}
        self.amounts: dict[str, Amounts] = {}
        for name, leaf in spaces.leaves(space, "action").items():
            if isinstance(leaf, Box) and (rounds or not _is_whole(leaf)):
                self.amounts[name] = Amounts(leaf)
            else:
                self.ids[name] = Ids(leaf)
        self.parts: Mapping[str, Ids | Amounts] = self.ids | self.amounts
        """By column, in the order that a learner has them."""
        self._discrete_start = int(space.start) if isinstance(space, Discrete) else None  # a shortcut for every step

        self.part_levels = tuple(int(count) for part in self.ids.values() for count in part.high - part.low + 1)
        """How many levels each discrete part has."""
        self.dimensions = sum(part.size for part in self.amounts.values())
        self.bounded = all(part.bounded for part in self.amounts.values())
        self.kind = self._kind()
        """As in `Learner.ACTIONS`."""
        is_one_id = self.kind == "discrete"
        self.choices = Choices(() if is_one_id else self.part_levels)
        self.size = math.prod(self.part_levels) if is_one_id else sum(self.part_levels) + self.dimensions
        """How many scores a policy gives."""

    def _kind(self) -> str:
        if not self.ids:
            return "continuous" if self.bounded else "unbounded"
        if self.amounts:
            return "mixed"
        is_small = len(self.part_levels) == 1 or math.prod(self.part_levels) <= MOST_COMBINATIONS
        return "discrete" if is_small else "factored"

    def to_learner(self, columns: Columns) -> np.ndarray:
        if self._discrete_start is not None:
            return columns["action"] - self._discrete_start if self._discrete_start else columns["action"]
        parts = [part.to_learner(columns[name]) for name, part in self.parts.items()]
        if self.kind == "discrete":
            return np.ravel_multi_index(tuple(np.hstack(parts).T), self.part_levels)
        return parts[0] if len(parts) == 1 else np.hstack(parts, dtype=np.float32 if self.amounts else np.int64)

    def to_env(self, actions: np.ndarray) -> Columns:
        if self._discrete_start is not None:
            if self._discrete_start:
                actions = actions + self._discrete_start
            return {"action": actions.astype(self.ids["action"].leaf.dtype, copy=False)}
        return {name: self.parts[name].to_env(values) for name, values in self.by_column(actions).items()}

    def by_column(self, actions: np.ndarray) -> Columns:
        """Divide a learner's actions into each column's ids or amounts."""
        if self.kind == "discrete":
            actions = np.stack(np.unravel_index(actions, self.part_levels), axis=1)
        columns = {}
        start = 0
        for name, part in self.parts.items():
            columns[name] = actions[:, start : start + part.size]
            start += part.size
        return columns

    def greedy(self, scores: np.ndarray) -> np.ndarray:
        """Return the learner's actions that a policy's scores stand for."""
        if self.kind == "discrete":
            return scores.argmax(axis=1)
        if not self.ids:
            return scores
        logits, amounts = self.choices.split_scores(scores)
        ids, _ = self.choices.draw(lambda group: (group.argmax(axis=1), None), logits)
        return np.hstack([ids, amounts], dtype=np.float32) if self.amounts else ids

    def random(self, rows: int, mask: np.ndarray | None, rng: np.random.Generator) -> Choice:
        """Draw a learner's actions uniformly, among those that any `mask` allows."""
        if not self.amounts:
            allowed = np.ones((rows, self.size)) if mask is None else mask
            return self.choices.draw(lambda group: draw(uniform(group), rng), allowed)
        return self.example((rows,), rng) if self.ids else rng.uniform(-1, 1, (rows, self.size)), None

    def example(self, leading: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Make up a learner's actions, in an array that begins with the `leading` axes."""
        if self.kind == "discrete":
            return rng.integers(self.size, size=leading)
        amounts = rng.uniform(-1, 1, (*leading, self.dimensions)).astype(np.float32)
        if not self.ids:
            return amounts
        ids = rng.integers(self.part_levels, size=(*leading, len(self.part_levels)))
        return np.concatenate([ids, amounts], axis=-1, dtype=np.float32) if self.amounts else ids

    def agreement(self, chosen: np.ndarray, logged: np.ndarray) -> dict[str, float]:
        """Measure how often a learner's ids are the logged ones, and how far its amounts are from those."""
        if not self.amounts:
            return {"action_match": float(np.mean(chosen == logged))}
        count = len(self.part_levels)
        difference = chosen - logged
        metrics = {"action_match": float(np.mean(difference[..., :count] == 0))} if count else {}
        return metrics | {"action_error": float(np.mean(np.abs(difference[..., count:])))}


def codecs(space: Space) -> Iterator[Codec]:
    """Yield the ways to show a space to a learner, the best first. Only a space with an integer Box has two."""
    leaves = spaces.leaves(space, "action").values()
    boxes = [leaf for leaf in leaves if isinstance(leaf, Box) and _is_whole(leaf)]
    most_levels = max(((box.high.astype(np.float64) - box.low).max() + 1 for box in boxes), default=0)
    if most_levels <= MOST_NARROW_LEVELS:
        yield Codec(space)
    if boxes:
        yield Codec(space, rounds=True)
    if MOST_NARROW_LEVELS < most_levels <= MOST_BOX_LEVELS:
        yield Codec(space)


def find_codec(space: Space, kinds: Container[str]) -> Codec | None:
    """Return the best codec for a learner that takes these `kinds` of action, if there is one."""
    return next((codec for codec in codecs(space) if codec.kind in kinds), None)


def _is_whole(box: Box) -> bool:
    return box.low.dtype.kind != "f"
