"""A rule is a user's plain function, from a table of a log's features to an action for each row."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.data.tables.raw_rows import mask_columns, mask_fields
from offrl.data.tables.writing import feature_table
from offrl.errors import OffrlError
from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged
from offrl.importing import import_file, import_named
from offrl.models.acting.given_actions import given_actions

if TYPE_CHECKING:
    import pandas as pd

Rule: TypeAlias = Callable[["pd.DataFrame"], Any]


def import_rule(name: str) -> Rule:
    """Import `module:function` or `file.py:function`. The name must come from the caller."""
    place, _, attribute = name.rpartition(":")
    module = import_file(Path(place)) if place.endswith(".py") else import_named(place)
    rule = getattr(module, attribute, None)
    if not callable(rule):
        raise OffrlError(f'{place} has no function called "{attribute}". Check the name after the colon.')
    return rule


def decisions_of_rule(rule: Rule, name: str, logged: Logged) -> Decisions:
    schema = logged.schema

    def choose(state: spaces.Columns) -> np.ndarray:
        rows = _as_logged(schema, state)
        count = len(rows)
        answer = rule(rows)
        try:
            actions, is_single = given_actions(schema, logged.codec, _shaped(schema, answer))
        except OffrlError as error:
            raise OffrlError(f"{name} returned something that is no action of {logged.name}. {error}") from None
        if is_single or len(actions) != count:
            raise OffrlError(f"{name} got {count:,} rows, and must return an action for each.")
        if schema.has_mask:
            _check_allowed(actions, state["action_mask"], name, schema)
        return actions

    return Decisions.of_function(choose, logged, origins={})


def _check_allowed(actions: np.ndarray, mask: np.ndarray, name: str, schema: Schema) -> None:
    is_allowed = mask[np.arange(len(mask)), actions.astype(np.int64)] | ~mask.any(axis=1)
    if not is_allowed.all():
        column = mask_fields(schema)[0].name
        raise OffrlError(f'{name} chose actions that the mask forbids. It must heed the columns such as "{column}".')


def _as_logged(schema: Schema, state: spaces.Columns) -> "pd.DataFrame":
    """Make a table of states. A logged 0.45 is 0.45 again, and not the float32 nearest to it."""
    columns = feature_table(schema, state)
    for name, column in columns.items():
        if pa.types.is_float32(column.type):
            columns[name] = column.cast(pa.string()).cast(pa.float64())
    for field in schema.encoding.features if schema.encoding else ():
        column = columns[field.name]
        if field.is_flag and not field.has_gaps and not field.width and np.isin(column, (0, 1)).all():
            columns[field.name] = column.cast(pa.bool_())
    columns |= {name: pa.array(part.tolist()) for name, part in mask_columns(schema, state).items()}
    return pa.table(columns).to_pandas()


def _shaped(schema: Schema, answer: Any) -> Any:
    """Let one number a row stand for a vector of one."""
    leaf = schema.actions().get("action")
    if leaf is not None and spaces.shape_of(leaf) == (1,) and np.ndim(answer) == 1:
        return np.asarray(answer)[:, None]
    return answer
