"""Reading actions as users give them: values of the action space, or a log's labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from offrl.data.schema import spaces
from offrl.data.schema.encoding import Encoding
from offrl.data.schema.schema import Schema
from offrl.data.schema.values import BadValueError, as_numbers, checked
from offrl.errors import OffrlError, unknown
from offrl.nets.actions import Codec


def given_actions(schema: Schema, codec: Codec, action: Any) -> tuple[np.ndarray, bool]:
    """Check one action or a batch, and return a batch of the learner's. Also say whether it was a single one."""
    if schema.encoding:
        action = _stored(schema.encoding, action)

    leaves = schema.actions()
    columns = {}
    batch_sizes = set()  # None stands for a single action
    for name, given in spaces.flatten(schema.action_space, action, "action").items():
        values = as_numbers(name, given)
        shape = spaces.shape_of(leaves[name])
        _check_shape(name, values, shape)
        batch_sizes.add(None if values.shape == shape else len(values))
        columns[name] = values.reshape(-1, *shape)
    if len(batch_sizes) > 1:
        raise OffrlError("The parts of action have different numbers of rows.")

    try:
        columns = checked(schema, columns, np.arange(len(columns[name])))
    except BadValueError as error:
        raise OffrlError(f'"{error.column}" {error.problem}.') from None
    for name, part in codec.ids.items():
        if not part.holds(columns[name]):
            raise OffrlError(f'"{name}" is outside the bounds of {part.leaf}, and has no value there.')
    actions = codec.to_learner(columns)
    return actions.astype(np.float32 if codec.amounts else np.int64), batch_sizes == {None}


def _stored(encoding: Encoding, action: Any) -> Any:
    """Turn a log's labels into the ids of its store. This undoes `Encoding.logged_actions`."""
    if encoding.levels:
        labels = np.asarray(action, object)
        _check_shape("action", labels, (len(encoding.levels),))
        rows = labels.reshape(-1, len(encoding.levels))
        parts = [_ids(column, known) for column, known in zip(rows.T, encoding.levels, strict=True)]
        return np.stack(parts, axis=1).reshape(labels.shape)
    if encoding.choices:
        labels = np.asarray(action, object)
        width = len(encoding.choices[0])
        if width == 1:
            _check_shape("action", labels, ())
            return _ids(labels.ravel(), [label for (label,) in encoding.choices]).reshape(labels.shape)
        _check_shape("action", labels, (width,))
        return _ids(list(map(tuple, labels.reshape(-1, width))), encoding.choices).reshape(labels.shape[:-1])
    return action


def _ids(labels: Sequence[Any] | np.ndarray, known: Sequence[Any]) -> np.ndarray:
    id_of = {label: index for index, label in enumerate(known)}
    for label in labels:
        if label not in id_of:
            raise unknown("action", str(label), list(map(str, known)))
    return np.array([id_of[label] for label in labels], np.int64)


def _check_shape(name: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
    if shape not in (values.shape, values.shape[1:]):
        raise OffrlError(f'"{name}" has the shape {values.shape}. Pass {shape}, or a batch of that shape.')
