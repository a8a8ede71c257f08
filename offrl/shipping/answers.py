"""Computes a policy's answers to a table's rows, as named columns in the log's labels and units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import spaces
from offrl.data.schema.encoding import name_key
from offrl.data.schema.schema import Schema
from offrl.data.schema.values import BadValueError
from offrl.data.tables.contents.batches import Rows
from offrl.data.tables.raw_rows import RowEncoder
from offrl.models.gaps import Gaps
from offrl.models.model import Model
from offrl.models.ranges import Ranges
from offrl.shipping.graph import Graph

ROWS_AT_ONCE = 4096  # bounds the memory that hidden layers take
_PREFIXES = {"q_values": "q", "probabilities": "probability"}


class Answers:
    """Gives the columns that `predict` adds to a block of rows, and counts what it meets on the way."""

    def __init__(self, graph: Graph, ranges: Ranges | None, encoder: RowEncoder, reading: Reading) -> None:
        self._graph = graph
        self._ranges = ranges
        self._encoder = encoder
        self._reading = reading
        self._schema = graph.model.schema
        self._names_by_leaf = encoder.names_by_leaf()
        self._gaps = Gaps(self._schema)
        self.can_flag = ranges is not None or self._schema.encoding is not None
        self.rows = 0
        self.unfamiliar = 0
        self.without_legal_action = 0

    def __call__(self, rows: Rows) -> dict[str, pa.Array]:
        columns, novel_feature = self._encoder(rows)
        state = self._state(columns, rows.numbers)
        blocks = [
            self._graph.answer({name: part[start : start + ROWS_AT_ONCE] for name, part in state.items()})
            for start in range(0, len(rows.numbers), ROWS_AT_ONCE)
        ]
        outputs = {name: np.concatenate([block[name] for block in blocks]) for name in self._graph.outputs}

        table = _action_columns(self._schema, {name: outputs.pop(name) for name in self._schema.actions()})
        for name, values in outputs.items():
            for label, column in zip(_action_labels(self._graph.model), values.T, strict=True):
                table[f"{_PREFIXES[name]}_{label}"] = pa.array(column)
        self.rows += len(rows.numbers)
        return table | self._unfamiliar_columns(columns, novel_feature)

    def _state(self, columns: spaces.Columns, row_numbers: np.ndarray) -> spaces.Columns:
        """Check the encoded rows, and return them as the graph's inputs."""
        self._check_fit_float32(columns, row_numbers)
        try:
            state = self._gaps.checked(columns, row_numbers)
        except BadValueError as error:
            names = self._names_by_leaf[error.column]
            where = f'column "{names[0]}"' if len(names) == 1 else f'one of "{names[0]}" to "{names[-1]}"'
            raise self._reading.error(error.row, f"{where} {error.problem}. Correct it.") from None

        if self._schema.has_mask:
            all_allowed = np.ones((len(row_numbers), self._graph.model.actions.size))
            mask = state.get("action_mask", all_allowed) != 0
            is_empty = ~mask.any(axis=1, keepdims=True)
            self.without_legal_action += int(is_empty.sum())
            state["action_mask"] = mask | is_empty  # as `convert` reads a row of zeros
        return {name: state[name].astype(dtype) for name, dtype in self._graph.dtypes.items()}

    def _check_fit_float32(self, columns: spaces.Columns, row_numbers: np.ndarray) -> None:
        for leaf, names in self._names_by_leaf.items():
            values = columns[leaf].reshape(len(row_numbers), -1)
            is_too_large = np.abs(values) > np.finfo(np.float32).max
            if is_too_large.any():
                row, place = np.argwhere(is_too_large)[0]
                problem = f'column "{names[place]}" is {values[row, place]}, which is too large. Correct it.'
                raise self._reading.error(row_numbers[row], problem)

    def _unfamiliar_columns(self, columns: spaces.Columns, novel_feature: np.ndarray) -> dict[str, pa.Array]:
        """Say which rows are new to the policy and by which feature, if the run can tell."""
        if not self.can_flag:
            return {}
        feature = pa.array(novel_feature, pa.string())
        if self._ranges is not None:
            farthest = self._ranges.unfamiliar_features(columns)  # -1 for a familiar row
            names = pa.array([name for leaf in self._ranges.leaves for name in self._names_by_leaf[leaf]])
            feature = pc.coalesce(feature, names.take(pa.array(farthest, mask=farthest < 0)))
        self.unfamiliar += len(feature) - feature.null_count
        return {"unfamiliar": feature.is_valid(), "unfamiliar_feature": feature}


def _action_labels(model: Model) -> list[str]:
    """Return a name for each discrete action, which joins its parts: the log's labels, or else their values."""
    schema = model.schema
    every_action = model.actions.to_env(np.arange(model.actions.size))
    columns = _action_columns(schema, {name: every_action[name].astype(np.int64) for name in schema.actions()})
    parts = [column.to_pylist() for column in columns.values()]
    is_labelled = schema.encoding and schema.encoding.choices
    choices = schema.choices() if is_labelled else zip(*parts, strict=True)
    return _distinct(["_".join(map(str, choice)) for choice in choices])


def _distinct(names: list[str]) -> list[str]:
    """Add a number to each of the names if any two are the same."""
    if len(set(names)) == len(names):
        return names
    return [f"{name}_{place}" for place, name in enumerate(names)]


def _action_columns(schema: Schema, columns: spaces.Columns) -> dict[str, pa.Array]:
    """Return the actions as the column `action`, or as one `action_NAME` for each of their parts."""
    if "action" not in columns:
        return _nested_action_columns(columns)
    actions = columns["action"]
    encoding = schema.encoding
    if encoding and encoding.choices:
        parts = [pa.array(labels).take(actions) for labels in zip(*encoding.choices, strict=True)]
    elif encoding and encoding.levels:
        parts = [pa.array(labels).take(ids) for labels, ids in zip(encoding.levels, actions.T, strict=True)]
    else:
        parts = [pa.array(part) for part in actions.reshape(len(actions), -1).T]

    logged_names = [field.name for field in encoding.actions if not field.width] if encoding else []
    if len(parts) == 1 and (logged_names or actions.ndim == 1):
        return {"action": parts[0]}
    suffixes = logged_names if len(logged_names) == len(parts) else map(str, range(len(parts)))
    names = [name if name_key(name).startswith("action_") else f"action_{name}" for name in suffixes]
    return dict(zip(_distinct(names), parts, strict=True))


def _nested_action_columns(columns: spaces.Columns) -> dict[str, pa.Array]:
    """Return the leaves of Dict or Tuple actions as `action.KEY`, or as `action.KEY_0` and so on for an array."""
    names = []
    parts = []
    for path, values in columns.items():
        name = path.replace("/", ".")
        for place, part in enumerate(values.reshape(len(values), -1).T):
            names.append(name if values.ndim == 1 else f"{name}_{place}")
            parts.append(pa.array(part))
    return dict(zip(_distinct(names), parts, strict=True))


def rename_clashes(names: Sequence[Any], added: Sequence[str]) -> list[Any]:
    """Return the input's column names, with `logged_` before each that is among the `added` ones.

    Names that differ only in case clash too, because many tools ignore it.
    """
    needed = {name.casefold() for name in added}
    taken = needed | {str(name).casefold() for name in names}
    result = []
    for name in names:
        if str(name).casefold() in needed:
            while name.casefold() in taken:
                name = f"logged_{name}"
            taken.add(name.casefold())
        result.append(name)
    return result
