"""One schema for the rows of several stores."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from offrl.data.schema import spaces
from offrl.data.schema.encoding import Encoding
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.store.header import Header
from offrl.errors import OffrlError


def joined(sources: Sequence[tuple[object, Header]]) -> tuple[Schema, tuple[str, ...]]:
    """For named headers: a schema that holds the rows of all, and which of its spaces are still only inferred."""
    first, header = sources[0]
    schema, inferred = header.schema, set(header.inferred)
    for name, other in sources[1:]:
        try:
            schema = _schema(schema, other.schema, inferred, set(other.inferred))
        except OffrlError as cause:
            raise OffrlError(f"Cannot merge {name} with {first}: {cause}.") from None
        inferred &= set(other.inferred)
    return schema, tuple(name for name in header.inferred if name in inferred)


def _schema(one: Schema, other: Schema, inferred: set[str], also_inferred: set[str]) -> Schema:
    if one.has_mask != other.has_mask:
        raise OffrlError("only one has action masks")
    encoding = united(_spelled_out(one, other), _spelled_out(other, one))
    observations = _space(
        "obs", one.observation_space, other.observation_space, "obs" in inferred, "obs" in also_inferred
    )
    actions = _space("action", one.action_space, other.action_space, "action" in inferred, "action" in also_inferred)
    if encoding and encoding.texts:
        assert isinstance(observations, Dict)
        observations = Dict(observations.spaces | {"labels": encoding.label_space()})
    if encoding and encoding.choices:
        actions = Discrete(len(encoding.choices))
        if encoding.choices == tuple((index,) for index in range(actions.n)):
            encoding = replace(encoding, choices=None)
    if one.has_mask and not one.action_space == other.action_space == actions:
        raise OffrlError("their masks are for different actions")
    return Schema(observations, actions, one.has_mask, one.has_propensity or other.has_propensity, encoding)


def _spelled_out(schema: Schema, beside: Schema) -> Encoding | None:
    """Ids from 0 need no table of choices, until they meet a log that has one."""
    encoding, space = schema.encoding, schema.action_space
    if (
        encoding
        and not encoding.choices
        and beside.encoding
        and beside.encoding.choices
        and isinstance(space, Discrete)
    ):
        return replace(encoding, choices=tuple(schema.choices()))
    return encoding


def united(one: Encoding | None, other: Encoding | None) -> Encoding | None:
    """An encoding with the labels of both."""
    if one is None or other is None:
        if (known := one or other) and known.labels():
            raise OffrlError("only one has labels in place of ids")
        return known
    if one.layout() != other.layout():
        names = [", ".join(field.name for field in side.features[:8]) for side in (one, other)]
        raise OffrlError(f"their features differ in name, kind or order: {names[1]}, and {names[0]}")
    features = tuple(
        mine if mine.labels is None else replace(mine, labels=tuple(sorted({*mine.labels, *(theirs.labels or ())})))
        for mine, theirs in zip(one.features, other.features, strict=True)
    )
    kinds = [side.choices and [isinstance(part, str) for part in side.choices[0]] for side in (one, other)]
    if kinds[0] != kinds[1]:
        raise OffrlError("their actions are of different kinds")
    choices = tuple(sorted({*one.choices, *other.choices})) if one.choices and other.choices else None
    return replace(one, features=features, choices=choices)


def _space(name: str, one: Space, other: Space, is_inferred: bool, also_inferred: bool) -> Space:
    """A declared space stands. Inferred ones grow to hold each other's values."""
    wide = _widened(one, other)
    declared = [space for space, guessed in [(one, is_inferred), (other, also_inferred)] if not guessed]
    if wide is not None and (
        all(space == wide for space in declared) or (name == "obs" and len(declared) == 1 and _holds(declared[0], wide))
    ):
        return declared[0] if declared else wide
    shown = [spaces.describe(space) for space in (other, one)]
    detail = "have other bounds" if shown[0] == shown[1] else f"are {shown[0]}, not {shown[1]}"
    raise OffrlError(f"its {'observations' if name == 'obs' else 'actions'} {detail}")


def _holds(declared: Space, wide: Space) -> bool:
    """Observations are never held to a Box's bounds, and inferred ones have none. A narrower dtype would round them."""
    wanted = spaces.leaves(wide, "obs")
    return all(
        leaf.dtype == wanted[name].dtype if isinstance(leaf, Box) else leaf == wanted[name]
        for name, leaf in spaces.leaves(declared, "obs").items()
    )


def _widened(one: Any, other: Any) -> Space | None:
    if one == other:
        return one
    if type(one) is not type(other) or one.shape != other.shape:
        return None
    if isinstance(one, Dict | Tuple):
        keys: Any = list(one.keys()) if isinstance(one, Dict) else range(len(one))
        if len(one) != len(other) or (isinstance(one, Dict) and one.keys() != other.keys()):
            return None
        parts: dict[Any, Any] = {key: _widened(one[key], other[key]) for key in keys}
        if None in parts.values():
            return None
        return Dict(list(parts.items())) if isinstance(one, Dict) else Tuple(parts.values())
    dtype = np.result_type(one.dtype, other.dtype)
    lows, highs = zip(*(spaces.id_range(leaf) or (leaf.low, leaf.high) for leaf in (one, other)), strict=True)
    low, high = np.asarray(reduce(np.minimum, lows)), np.asarray(reduce(np.maximum, highs))
    if isinstance(one, Box):
        return Box(low.astype(dtype), high.astype(dtype), one.shape, dtype.type)
    if isinstance(one, Discrete):
        return Discrete(int(high - low + 1), start=int(low), dtype=dtype.type)
    return MultiDiscrete(high - low + 1, start=low, dtype=dtype.type)


def unknown_label(old: Schema, new: Schema) -> str | None:
    """A label of `old` that `new` lacks, in words."""
    mine, theirs = _spelled_out(old, new), _spelled_out(new, old)
    united(mine, theirs)  # refuses other features
    assert mine and theirs
    for was, now in zip(mine.texts, theirs.texts, strict=True):
        if stray := sorted(set(was.labels or ()) - set(now.labels or ())):
            return f'"{stray[0]}" in "{was.name}"'
    actions = sorted(set(mine.choices or ()) - set(theirs.choices or ()))
    return f"the action {', '.join(map(str, actions[0]))}" if actions else None


def translated(columns: Columns, old: Schema, new: Schema) -> Columns:
    """Columns of `old` with the ids that their labels have in `new`, which must know them all."""
    if old.labels() == new.labels():
        return columns
    old = replace(old, encoding=_spelled_out(old, new))
    assert old.encoding and new.encoding
    columns = dict(columns)
    if old.encoding.texts:
        pairs = zip(old.encoding.texts, new.encoding.texts, columns["obs/labels"].T, strict=True)
        columns["obs/labels"] = np.stack([_ids(was.labels, now.labels)[ids] for was, now, ids in pairs], axis=1)
    choices = new.encoding.choices or [(index,) for index in range(getattr(new.action_space, "n", 0))]
    if old.encoding.choices and "action" in columns:
        columns["action"] = _ids(old.encoding.choices, choices)[columns["action"]]
    if old.encoding.choices and "action_mask" in columns:
        masks = np.zeros((len(columns["action_mask"]), len(choices)), np.int8)
        masks[:, _ids(old.encoding.choices, choices)] = columns["action_mask"]
        columns["action_mask"] = masks
    return columns


def _ids(labels: Any, among: Any) -> np.ndarray:
    places = {label: index for index, label in enumerate(among)}
    return np.array([places[label] for label in labels])
