"""What the user calls the values of an observation or an action: a log's own names and labels, if it had any."""

import math
from typing import Any, NamedTuple

import numpy as np

from offrl.data.schema import spaces
from offrl.data.schema.encoding import LABELS, NO_LABEL, Field, size_of
from offrl.data.schema.schema import Schema

MOST_TABLE_COLUMNS = 256  # a wider array, such as an image, takes one table column and not one for each value


class _LogColumn(NamedTuple):
    """Where one stored value came from in a log."""

    name: str  # with an index, if the field is a list
    field: Field


def _columns_of(field: Field) -> list[_LogColumn]:
    if field.width is None:
        return [_LogColumn(field.name, field)]
    return [_LogColumn(f"{field.name}[{index}]", field) for index in range(field.width)]


def _log_columns(schema: Schema, part: str) -> dict[str, list[_LogColumn]]:
    """Find the log's column for each value of each leaf of "obs" or "action". It is empty if there are none."""
    encoding = schema.encoding
    if encoding is None:
        return {}
    space = schema.space(part)
    fields = encoding.features if part == "obs" else encoding.actions
    if part == "action" and encoding.levels:
        return {"action": [column for field in fields for column in _columns_of(field)]}
    texts = [_LogColumn(field.name, field) for field in fields if field.labels is not None]
    if len(texts) + sum(field.size for field in fields) != size_of(space):
        return {}
    numbers = [column for field in fields if field.labels is None for column in _columns_of(field)]

    columns = {}
    for name, leaf in spaces.leaves(space, part).items():
        if texts and name == LABELS:
            columns[name] = texts
        else:
            size = math.prod(spaces.shape_of(leaf))
            columns[name] = numbers[:size]
            numbers = numbers[size:]
    return columns


class Names:
    """Names the values of "obs" or of "action" for messages. A value is given by its leaf and its flat index there."""

    def __init__(self, schema: Schema, part: str) -> None:
        self.leaves = spaces.leaves(schema.space(part), part)
        self._logged = _log_columns(schema, part)

    def name(self, leaf: str, index: int) -> str:
        """Name a value by its column in the log, or else like `obs[2, 0]`."""
        if logged := self._logged.get(leaf):
            return logged[index].name
        place = np.unravel_index(index, spaces.shape_of(self.leaves[leaf]))
        return f"{leaf}[{', '.join(map(str, place))}]" if place else leaf

    def value(self, leaf: str, index: int, value: Any) -> str:
        """Show a stored value as its label in the log, or else as a number."""
        logged = self._logged.get(leaf)
        labels = logged[index].field.labels if logged else None
        if np.isnan(value) or (labels is not None and value == NO_LABEL):
            return "missing"
        if labels:
            return f'"{labels[value.item()]}"'
        return str(value).removesuffix(".0")
