"""Finds spaces for files that have none: those of `--env`, or else ones inferred from the values."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from offrl.data.formats.arrays import parts
from offrl.data.formats.arrays.lazy import Array, Segment
from offrl.data.ingest import actions, inference
from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits, spaces
from offrl.data.schema.schema import Schema
from offrl.errors import OffrlError

Segments: TypeAlias = Callable[[], Iterable[Segment]]
"""Goes through the source anew at each call. Observations are `obs`, or parts such as `obs/0` and `obs/key`."""

MOST_COUNTED_IDS = 1 << 16
_FIRST_ROWS = 4 * actions.MOST_EVIDENT_IDS  # mostly enough to show that actions are too many to list


def schema_for(reading: Reading, segments: Segments) -> tuple[Schema, tuple[str, ...]]:
    """Return the schema, and which of its spaces are inferred."""
    sample = next((segment for segment in segments() if len(segment["action"])), None)
    if sample is None:
        raise OffrlError(f"{reading.name} gives no transitions: it has no rows.")
    obs_shapes = {name: array.shape[1:] for name, array in sample.items() if name.partition("/")[0] == "obs"}
    values = sum(math.prod(shape) for shape in obs_shapes.values())
    limits.within(values, limits.MOST_VALUES, reading.name, "values in an observation")
    has_mask = "action_mask" in sample

    if reading.env:
        observation_space = reading.env.schema.observation_space
        action_space = reading.env.schema.action_space
        check_fit(reading, "observations", list(obs_shapes.values()), observation_space)
        check_fit(reading, "actions", [sample["action"].shape[1:]], action_space)
        check_action_type(reading, action_space, "--env")
    else:
        leaves = {tuple(name.split("/")[1:]): _observation_space(name, sample[name], segments) for name in obs_shapes}
        observation_space = parts.nested(leaves)
        action_space = _action_space(reading, sample["action"], segments)
        if has_mask and isinstance(action_space, Discrete):
            action_space = Discrete(sample["action_mask"].shape[-1])

    if has_mask and not isinstance(action_space, Discrete):
        raise OffrlError(f"{sample['action_mask'].label} needs discrete actions. Leave it out of the file.")
    schema = Schema(observation_space, action_space, has_mask, "propensity" in sample, has_reward="reward" in sample)
    inferred = () if reading.env else ("obs", "action")
    return schema, inferred


def fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Say whether rows of one shape can stand for the other. A scalar and a vector of one value can."""
    return shape == wanted or {shape, wanted} == {(), (1,)}


def check_fit(reading: Reading, what: str, shapes: list[tuple[int, ...]], space: Space) -> None:
    """Raise unless a source's parts, of these `shapes`, fit the leaves of an environment's space."""
    wanted = [spaces.shape_of(leaf) for leaf in spaces.leaves(space, what).values()]
    if len(shapes) != len(wanted) or not all(map(fits, shapes, wanted)):
        raise OffrlError(
            f"{reading.name} has {what} of the shape {', '.join(map(str, shapes))}, and the environment's are "
            f"{spaces.describe(space)}. Pass the --env that the data came from, or none."
        )


def check_action_type(reading: Reading, space: Space, owner: str) -> None:
    """Raise if `--actions` contradicts the action space that `owner` gives."""
    is_continuous = any(isinstance(leaf, Box) for leaf in spaces.leaves(space, "action").values())
    kind = "continuous" if is_continuous else "discrete"
    if reading.options.actions not in (None, kind):
        raise OffrlError(
            f"{reading.name}: {owner} says that actions are {spaces.describe(space)}. Leave out --actions."
        )


def _observation_space(name: str, sample: Array, segments: Segments) -> Space:
    """Infer the space of one part of the observations. All are read only if each is one whole number."""
    if len(sample.shape) > 1 or sample.dtype.kind not in "iu":
        return inference.observation_space(np.empty((0, *sample.shape[1:]), sample.dtype))

    extremes = sample.read(0, 1)
    for segment in segments():
        arrays = [segment[column] for column in (name, f"next_{name}") if column in segment]
        for block in chain.from_iterable(array.blocks() for array in arrays):
            extremes = np.array([min(extremes.min(), block.min()), max(extremes.max(), block.max())])
    return inference.observation_space(extremes.astype(sample.dtype))


def _action_space(reading: Reading, sample: Array, segments: Segments) -> Space:
    """Infer the action space from all the actions of a source."""
    shape = sample.shape[1:]
    is_float = sample.dtype.kind == "f"
    seen = _ActionStatistics(shape, lists_distinct=is_float)
    for block in _action_blocks(segments):
        seen.add(block)

    if is_float:
        distinct = None if seen.distinct is None else list(seen.distinct)
        is_discrete = actions.is_discrete(reading, "actions", distinct, seen.are_whole, seen.rows)
    else:
        is_discrete = reading.options.actions != "continuous"
    if not is_discrete:
        dtype = sample.dtype.type if is_float else np.result_type(np.float32, sample.dtype).type
        return Box(np.asarray(seen.low, dtype), np.asarray(seen.high, dtype), shape, dtype)

    space = inference.id_space(np.asarray(seen.low), np.asarray(seen.high), len(seen.ids)) if seen.are_whole else None
    if space is None:
        raise OffrlError(
            f"{sample.label} takes values from {seen.low.min():g} to {seen.high.max():g} that do not count up as ids "
            "do. If they are amounts, pass --actions continuous. If they are choices, number them from 0."
        )
    if is_float and not reading.options.actions:
        reading.notes.add(
            "The actions are whole numbers, and are taken as ids. For amounts, pass --actions continuous."
        )
    return space


def _action_blocks(segments: Segments) -> Iterator[np.ndarray]:
    """Yield all actions in blocks that are not empty, without the padding beside a final observation."""
    for segment in segments():
        start = 0
        for block in segment["action"].blocks():
            stop = start + len(block)
            if "obs_only" in segment:
                block = block[~segment["obs_only"].read(start, stop)]
            if len(block):
                yield block
            start = stop


class _ActionStatistics:
    """Gathers, a block at a time, what an action space is inferred from."""

    def __init__(self, shape: tuple[int, ...], lists_distinct: bool) -> None:
        self.rows = 0
        self.low = np.full(shape, np.inf)
        self.high = np.full(shape, -np.inf)
        self.are_whole = True
        self.ids: set[float] = set()  # the single values, as long as all are whole
        self.distinct: set[tuple[float, ...]] | None = set() if lists_distinct else None  # None once too many to list

    def add(self, block: np.ndarray) -> None:
        block = np.where(np.isfinite(block), block, 0)  # bad values are reported later, with their row
        self.rows += len(block)
        self.low = np.minimum(self.low, block.min(axis=0))
        self.high = np.maximum(self.high, block.max(axis=0))

        if self.are_whole:
            self.are_whole = bool((block == block.round()).all())
        if self.are_whole and len(self.ids) < MOST_COUNTED_IDS:
            self.ids.update(np.unique(block).tolist())
        if self.distinct is not None:
            self.distinct = _with_distinct_rows(self.distinct, block.reshape(len(block), -1))


def _with_distinct_rows(known: set[tuple[float, ...]], block: np.ndarray) -> set[tuple[float, ...]] | None:
    """Return `known` with a block's rows, or None if they are too many to list."""
    if len(np.unique(block[:_FIRST_ROWS], axis=0)) > actions.MOST_EVIDENT_IDS:  # spares a sort of them all
        return None
    rows = np.unique(block, axis=0)
    if len(rows) > actions.MOST_EVIDENT_IDS:
        return None
    known = known | set(map(tuple, rows.tolist()))
    return known if len(known) <= actions.MOST_EVIDENT_IDS else None
