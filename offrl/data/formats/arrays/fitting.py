"""Spaces for files that have none: those of `--env`, or else inferred from the values."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from offrl.data.formats.arrays import parts
from offrl.data.formats.arrays.lazy import Segment
from offrl.data.ingest import actions, inference
from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits, spaces
from offrl.data.schema.schema import Schema
from offrl.errors import OffrlError

Segments: TypeAlias = Callable[[], Iterable[Segment]]
"""Goes through the source anew at each call. Observations are `obs`, or parts such as `obs/0` and `obs/key`."""

MOST_COUNTED_IDS = 1 << 16


def schema_for(reading: Reading, segments: Segments) -> tuple[Schema, tuple[str, ...]]:
    """The schema, and which of its spaces are inferred."""
    sample = next((segment for segment in segments() if len(segment["reward"])), None)
    if sample is None:
        raise OffrlError(f"{reading.name} gives no transitions: it has no rows.")
    names = [name for name in sample if name.partition("/")[0] == "obs"]
    values = sum(math.prod(sample[name].shape[1:]) for name in names)
    limits.within(values, limits.MOST_VALUES, reading.name, "values in an observation")
    if reading.env:
        observed, acted = reading.env.schema.observation_space, reading.env.schema.action_space
        check_fit(reading, "observations", [sample[name].shape[1:] for name in names], observed)
        check_fit(reading, "actions", [sample["action"].shape[1:]], acted)
        check_action_type(reading, acted, "--env")
    else:
        leaves = {tuple(name.split("/")[1:]): _observation_space(name, sample, segments) for name in names}
        observed = parts.nested(leaves)
        acted = _action_space(reading, sample, segments)
        if "action_mask" in sample and isinstance(acted, Discrete):
            acted = Discrete(sample["action_mask"].shape[-1])
    if "action_mask" in sample and not isinstance(acted, Discrete):
        raise OffrlError(f"{sample['action_mask'].label} needs discrete actions. Leave it out of the file.")
    inferred = () if reading.env else ("obs", "action")
    return Schema(observed, acted, "action_mask" in sample, "propensity" in sample), inferred


def fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    return shape == wanted or {shape, wanted} == {(), (1,)}


def check_fit(reading: Reading, what: str, shapes: list[tuple[int, ...]], space: Space) -> None:
    wanted = [spaces.shape_of(leaf) for leaf in spaces.leaves(space, what).values()]
    if len(shapes) != len(wanted) or not all(map(fits, shapes, wanted)):
        raise OffrlError(
            f"{reading.name} has {what} of the shape {', '.join(map(str, shapes))}, and the environment's are "
            f"{spaces.describe(space)}. Pass the --env that the data came from, or none."
        )


def check_action_type(reading: Reading, space: Space, owner: str) -> None:
    continuous = any(isinstance(leaf, Box) for leaf in spaces.leaves(space, "action").values())
    if reading.options.actions == ("discrete" if continuous else "continuous"):
        raise OffrlError(
            f"{reading.name}: {owner} says that actions are {spaces.describe(space)}. Leave out --actions."
        )


def _values(segments: Segments, *names: str) -> Iterator[np.ndarray]:
    """Blocks of these columns, less the padding beside a final observation."""
    for segment in segments():
        for name in filter(segment.__contains__, names):
            start = 0
            for block in segment[name].blocks():
                start, rows = start + len(block), block
                if name == "action" and "obs_only" in segment:
                    rows = block[~segment["obs_only"].read(start - len(block), start)]
                if len(rows):
                    yield rows


def _observation_space(name: str, sample: Segment, segments: Segments) -> Space:
    array = sample[name]
    if len(array.shape) > 1 or array.dtype.kind not in "iu":
        return inference.observation_space(np.empty((0, *array.shape[1:]), array.dtype))
    extremes = array.read(0, 1)
    for block in _values(segments, name, f"next_{name}"):
        extremes = np.array([min(extremes.min(), block.min()), max(extremes.max(), block.max())])
    return inference.observation_space(extremes.astype(array.dtype))


def _action_space(reading: Reading, sample: Segment, segments: Segments) -> Space:
    array = sample["action"]
    shape, is_float = array.shape[1:], array.dtype.kind == "f"
    low, high, whole, rows = np.full(shape, np.inf), np.full(shape, -np.inf), True, 0
    ids: set[float] = set()
    distinct: set[tuple[float, ...]] | None = set()
    for block in _values(segments, "action"):
        block = np.where(np.isfinite(block), block, 0)  # bad values are reported later, with their row
        low, high, rows = np.minimum(low, block.min(axis=0)), np.maximum(high, block.max(axis=0)), rows + len(block)
        whole = whole and bool((block == block.round()).all())
        if whole and len(ids) < MOST_COUNTED_IDS:
            ids.update(np.unique(block).tolist())
        if is_float and distinct is not None:
            distinct = _with_rows(distinct, block.reshape(len(block), -1))

    if is_float:
        discrete = actions.is_discrete(reading, "actions", None if distinct is None else [*distinct], whole, rows)
    else:
        discrete = reading.options.actions != "continuous"
    if not discrete:
        dtype = array.dtype.type if is_float else np.result_type(np.float32, array.dtype).type
        return Box(np.asarray(low, dtype), np.asarray(high, dtype), shape, dtype)
    if not whole or (space := inference.id_space(np.asarray(low), np.asarray(high), len(ids))) is None:
        raise OffrlError(
            f"{array.label} takes values from {low.min():g} to {high.max():g} that do not count up as ids do. "
            "If they are amounts, pass --actions continuous. If they are choices, number them from 0."
        )
    if is_float and not reading.options.actions:
        reading.note("The actions are whole numbers, and are taken as ids. For amounts, pass --actions continuous.")
    return space


def _with_rows(known: set[tuple[float, ...]], block: np.ndarray) -> set[tuple[float, ...]] | None:
    """None once there are too many to list. The first rows mostly show that, without a sort of them all."""
    for part in (block[: 4 * actions.MOST_EVIDENT_IDS], block):
        if len(rows := np.unique(part, axis=0)) > actions.MOST_EVIDENT_IDS:
            return None
    known = known | set(map(tuple, rows.tolist()))
    return known if len(known) <= actions.MOST_EVIDENT_IDS else None
