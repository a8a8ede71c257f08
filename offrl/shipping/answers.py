"""A policy's answers to a table's rows, as named columns in the log's labels and units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Discrete

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import spaces
from offrl.data.schema.encoding import name_key
from offrl.data.schema.schema import Schema
from offrl.data.schema.values import BadValueError, checked
from offrl.data.tables.batches import Rows
from offrl.data.tables.raw_rows import RowEncoder
from offrl.models.ranges import Ranges
from offrl.replay.windows import delivered_dtype
from offrl.shipping.graph import Graph

ROWS_AT_ONCE = 4096  # bounds the memory that hidden layers take
_PREFIXES = {"q_values": "q", "probabilities": "probability"}


class Answers:
    def __init__(self, graph: Graph, features: Ranges | None, encoder: RowEncoder, reading: Reading) -> None:
        self._graph, self._features, self._encoder, self._reading = graph, features, encoder, reading
        self._schema, self._names = graph.model.schema, encoder.names_by_leaf()
        self.rows = self.unfamiliar = self.without_legal_action = 0

    def __call__(self, rows: Rows) -> dict[str, pa.Array]:
        columns = self._encoder(rows)
        state = self._state(columns, rows.numbers)
        blocks = [
            self._graph.answer({name: part[start : start + ROWS_AT_ONCE] for name, part in state.items()})
            for start in range(0, len(rows.numbers), ROWS_AT_ONCE)
        ]
        outputs = {name: np.concatenate([block[name] for block in blocks]) for name in self._graph.outputs}
        table = _actions(self._schema, outputs.pop("action"))
        for name, values in outputs.items():
            names = [f"{_PREFIXES[name]}_{label}" for label in _labels(self._schema)]
            table |= dict(zip(names, map(pa.array, values.T), strict=True))
        self.rows += len(rows.numbers)
        return table | self._flags(columns)

    def _state(self, columns: spaces.Columns, numbers: np.ndarray) -> spaces.Columns:
        for leaf, names in self._names.items():
            values = columns[leaf].reshape(len(numbers), -1)
            if (huge := np.abs(values) > np.finfo(np.float32).max).any():
                row, place = np.argwhere(huge)[0]
                problem = f'column "{names[place]}" is {values[row, place]}, which is too large. Correct it.'
                raise self._reading.error(numbers[row], problem)
        try:
            state = checked(self._schema, columns, numbers)
        except BadValueError as error:
            names = self._names[error.column]
            where = f'column "{names[0]}"' if len(names) == 1 else f'one of "{names[0]}" to "{names[-1]}"'
            raise self._reading.error(error.row, f"{where} {error.problem}. Correct it.") from None
        if self._schema.has_mask:
            mask = state.get("action_mask", np.ones((len(numbers), self._graph.model.actions.size))) != 0
            is_empty = ~mask.any(axis=1, keepdims=True)
            self.without_legal_action += int(is_empty.sum())
            state["action_mask"] = mask | is_empty  # as `convert` reads a row of zeros
        return {name: state[name].astype(delivered_dtype(name, leaf)) for name, leaf in self._schema.observed().items()}

    def _flags(self, columns: spaces.Columns) -> dict[str, pa.Array]:
        if self._features is None:
            return {}
        places = self._features.offenders(columns)
        names = pa.array([name for leaf in self._features.leaves for name in self._names[leaf]])
        self.unfamiliar += int((places >= 0).sum())
        return {
            "unfamiliar": pa.array(places >= 0),
            "unfamiliar_feature": names.take(pa.array(places, mask=places < 0)),
        }


def _labels(schema: Schema) -> list[str]:
    space = schema.action_space
    assert isinstance(space, Discrete)
    if schema.encoding and schema.encoding.choices:
        return _distinct(["_".join(map(str, choice)) for choice in schema.encoding.choices])
    return [str(int(space.start) + place) for place in range(int(space.n))]


def _distinct(names: list[str]) -> list[str]:
    return names if len(set(names)) == len(names) else [f"{name}_{place}" for place, name in enumerate(names)]


def _actions(schema: Schema, actions: np.ndarray) -> dict[str, pa.Array]:
    encoding = schema.encoding
    parts: list[Any]
    if encoding and encoding.choices:
        parts = [pa.array(values).take(actions) for values in zip(*encoding.choices, strict=True)]
    else:
        parts = [pa.array(part) for part in actions.reshape(len(actions), -1).T]
    logged = [field.name for field in encoding.actions if not field.width] if encoding else []
    if len(parts) == 1 and (logged or actions.ndim == 1):
        return {"action": parts[0]}
    suffixes = logged if len(logged) == len(parts) else map(str, range(len(parts)))
    names = [name if name_key(name).startswith("action_") else f"action_{name}" for name in suffixes]
    return dict(zip(_distinct(names), parts, strict=True))


def stepped_aside(names: Sequence[Any], added: Sequence[str]) -> list[Any]:
    """The input's names, with `logged_` before each that the answers need. Many tools ignore a name's case."""
    needed = {name.casefold() for name in added}
    taken, result = needed | {str(name).casefold() for name in names}, []
    for name in names:
        if str(name).casefold() in needed:
            while name.casefold() in taken:
                name = f"logged_{name}"
            taken.add(name.casefold())
        result.append(name)
    return result
