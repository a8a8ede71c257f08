"""Finding one schema for the rows of several stores, and translating their ids into it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from offrl.data.schema import spaces
from offrl.data.schema.encoding import LABELS, NO_LABEL, Encoding, Field
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.store.reader import Store
from offrl.errors import OffrlError

_MOST_FEATURES_SHOWN = 8


def merged_schema(stores: Sequence[Store]) -> tuple[Schema, tuple[str, ...]]:
    """Return a schema that holds the rows of all `stores`, and which of its spaces are still only inferred."""
    first, *others = stores
    schema = first.header.schema
    inferred = first.header.inferred
    for other in others:
        try:
            schema = _merge_schemas(schema, other.header.schema, inferred, other.header.inferred)
        except OffrlError as cause:
            raise OffrlError(f"Cannot merge {other.origin.path} with {first.origin.path}: {cause}.") from None
        inferred = tuple(name for name in inferred if name in other.header.inferred)
    return schema, inferred


def _merge_schemas(one: Schema, other: Schema, inferred: Sequence[str], other_inferred: Sequence[str]) -> Schema:
    if one.has_mask != other.has_mask:
        raise OffrlError("only one has action masks")
    if one.has_reward != other.has_reward:
        raise OffrlError("only one has rewards. Convert both with --reward none to merge them without")
    encoding = _merge_encodings(_with_choices(one, other), _with_choices(other, one))

    def merge_spaces(part: str) -> Space:
        declared = []
        if part not in inferred:
            declared.append(one.space(part))
        if part not in other_inferred:
            declared.append(other.space(part))
        return _merge_spaces(part, one.space(part), other.space(part), declared)

    observations = merge_spaces("obs")
    actions = merge_spaces("action")

    if encoding and encoding.texts:
        assert isinstance(observations, Dict)
        observations = Dict(observations.spaces | {"labels": encoding.label_space()})
    if encoding and encoding.choices:
        actions = Discrete(len(encoding.choices))
        if encoding.choices == _ids_as_choices(actions):
            encoding = replace(encoding, choices=None)
    if encoding and encoding.levels:
        actions = MultiDiscrete([len(values) for values in encoding.levels])
    if one.has_mask and not one.action_space == other.action_space == actions:
        raise OffrlError("their masks are for different actions")
    has_propensity = one.has_propensity or other.has_propensity
    return Schema(observations, actions, one.has_mask, has_propensity, encoding, one.has_reward)


def _ids_as_choices(space: Space) -> tuple[tuple[int], ...]:
    """Make the table of choices in which each action stands for its own index. It is empty for a Box."""
    return tuple((index,) for index in range(getattr(space, "n", 0)))


def _with_choices(schema: Schema, other: Schema) -> Encoding | None:
    """Return the encoding of `schema`, with a table of choices if `other` has one. On their own, ids need none."""
    encoding = schema.encoding
    if encoding is None or encoding.choices:
        return encoding
    if other.encoding and other.encoding.choices and isinstance(schema.action_space, Discrete):
        return replace(encoding, choices=tuple(schema.choices()))
    return encoding


def _merge_encodings(one: Encoding | None, other: Encoding | None) -> Encoding | None:
    """Make an encoding with the labels of both, or raise if they differ in more than labels."""
    if one is None or other is None:
        known = one or other
        if known and known.labels():
            raise OffrlError("only one has labels in place of ids")
        return known and replace(known, levels=None)  # the other's ids may go further
    if one.layout() != other.layout():
        raise OffrlError(
            f"their features differ in name, kind or order: {_feature_names(other)}, and {_feature_names(one)}"
        )
    if _action_kinds(one) != _action_kinds(other):
        raise OffrlError("their actions are of different kinds")

    features = tuple(map(_merge_fields, one.features, other.features))
    choices = tuple(sorted({*one.choices, *other.choices})) if one.choices and other.choices else None
    return replace(one, features=features, choices=choices, levels=_merge_levels(one, other))


def _merge_levels(one: Encoding, other: Encoding) -> tuple[tuple[Any, ...], ...] | None:
    if not (one.levels and other.levels):
        return None
    return tuple(tuple(sorted({*mine, *theirs})) for mine, theirs in zip(one.levels, other.levels, strict=True))


def _feature_names(encoding: Encoding) -> str:
    return ", ".join(field.name for field in encoding.features[:_MOST_FEATURES_SHOWN])


def _action_kinds(encoding: Encoding) -> tuple[list[bool], list[bool]]:
    """Tell for each action column whether it holds text: by the table of choices, and by the levels."""
    first_choice = encoding.choices[0] if encoding.choices else ()
    first_levels = [values[0] for values in encoding.levels or ()]
    return [isinstance(value, str) for value in first_choice], [isinstance(value, str) for value in first_levels]


def _merge_fields(one: Field, other: Field) -> Field:
    labels = None if one.labels is None else tuple(sorted({*one.labels, *(other.labels or ())}))
    return replace(one, labels=labels, has_gaps=one.has_gaps or other.has_gaps)


def _merge_spaces(part: str, one: Space, other: Space, declared: list[Space]) -> Space:
    """Merge two spaces of "obs" or "action". Those that were `declared` stand, and inferred ones grow as needed."""
    wide = _widened(one, other)
    if wide is not None:
        if not declared:
            return wide
        if all(space == wide for space in declared):
            return declared[0]
        if part == "obs" and len(declared) == 1 and _holds_observations(declared[0], wide):
            return declared[0]

    expected = spaces.describe(one)
    found = spaces.describe(other)
    subject = "observations" if part == "obs" else "actions"
    detail = "have other bounds" if found == expected else f"are {found}, not {expected}"
    raise OffrlError(f"its {subject} {detail}")


def _holds_observations(declared: Space, wide: Space) -> bool:
    """Say whether the observations of `wide` can be stored as those of `declared`.

    Observations are never held to a Box's bounds, and inferred ones have none. A narrower dtype would round them.
    """
    wanted = spaces.leaves(wide, "obs")
    return all(
        leaf.dtype == wanted[name].dtype if isinstance(leaf, Box) else leaf == wanted[name]
        for name, leaf in spaces.leaves(declared, "obs").items()
    )


def _widened(one: Any, other: Any) -> Space | None:
    """Find the smallest space that holds the values of both. Return None if they differ in kind or shape."""
    if one == other:
        return one
    if type(one) is not type(other) or one.shape != other.shape:
        return None
    if isinstance(one, Dict):
        if one.keys() != other.keys():
            return None
        by_key: dict[str, Any] = {key: _widened(child, other[key]) for key, child in one.items()}
        return None if None in by_key.values() else Dict(list(by_key.items()))
    if isinstance(one, Tuple):
        if len(one) != len(other):
            return None
        children: list[Any] = list(map(_widened, one, other))
        return None if None in children else Tuple(children)
    return _widened_leaf(one, other)


def _widened_leaf(one: Any, other: Any) -> Space:
    dtype = np.result_type(one.dtype, other.dtype)
    one_low, one_high = spaces.id_range(one) or (one.low, one.high)
    other_low, other_high = spaces.id_range(other) or (other.low, other.high)
    low = np.asarray(np.minimum(one_low, other_low))
    high = np.asarray(np.maximum(one_high, other_high))
    if isinstance(one, Box):
        return Box(low.astype(dtype), high.astype(dtype), one.shape, dtype.type)
    if isinstance(one, Discrete):
        return Discrete(int(high - low + 1), start=int(low), dtype=dtype.type)
    return MultiDiscrete(high - low + 1, start=low, dtype=dtype.type)


def unknown_action(old: Schema, new: Schema) -> str | None:
    """Describe an action of `old` that `new` lacks, if there is one."""
    old_encoding = _with_choices(old, new)
    new_encoding = _with_choices(new, old)
    _merge_encodings(old_encoding, new_encoding)  # refuses other features
    assert old_encoding and new_encoding

    if actions := set(old_encoding.choices or ()) - set(new_encoding.choices or ()):
        return f"the action {', '.join(map(str, min(actions)))}"
    for old_values, new_values in zip(old_encoding.levels or (), new_encoding.levels or (), strict=True):
        if values := set(old_values) - set(new_values):
            return f'the action "{min(values)}"'
    return None


def translate_ids(columns: Columns, old: Schema, new: Schema) -> Columns:
    """Give columns of `old` the ids that their labels have in `new`, which must know all actions.

    A feature's label that it lacks becomes `NO_LABEL`.
    """
    if old.labels() == new.labels():
        return columns
    encoding = _with_choices(old, new)
    assert encoding and new.encoding
    columns = dict(columns)

    if encoding.texts:
        features = zip(encoding.texts, new.encoding.texts, columns[LABELS].T, strict=True)
        translated = [
            np.append(_positions(old_field.labels, new_field.labels), NO_LABEL)[ids]  # NO_LABEL indexes the last entry
            for old_field, new_field, ids in features
        ]
        columns[LABELS] = np.stack(translated, axis=1)

    if encoding.choices:
        choices = new.encoding.choices or _ids_as_choices(new.action_space)
        new_ids = _positions(encoding.choices, choices)
        if "action" in columns:
            columns["action"] = new_ids[columns["action"]]
        if "action_mask" in columns:
            masks = np.zeros((len(columns["action_mask"]), len(choices)), np.int8)
            masks[:, new_ids] = columns["action_mask"]
            columns["action_mask"] = masks

    if encoding.levels and new.encoding.levels and "action" in columns:
        parts = zip(encoding.levels, new.encoding.levels, columns["action"].T, strict=True)
        columns["action"] = np.stack([_positions(mine, theirs)[ids] for mine, theirs, ids in parts], axis=1)
    return columns


def _positions(labels: Any, among: Any) -> np.ndarray:
    """Find the index that each of `labels` has in `among`, or else `NO_LABEL`."""
    index_of = {label: index for index, label in enumerate(among)}
    return np.array([index_of.get(label, NO_LABEL) for label in labels], np.int64)
