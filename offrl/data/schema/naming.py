"""What the user calls the values of an observation or an action: a log's own names and labels, if it had any."""

import math
from typing import Any

import numpy as np

from offrl.data.schema import spaces
from offrl.data.schema.encoding import Field, size_of
from offrl.data.schema.schema import Schema


def _log_columns(schema: Schema, part: str) -> dict[str, list[tuple[str, Field]]]:
    """For each leaf of "obs" or "action", the name and field that each of its values has in the log, if it had one."""
    if (encoding := schema.encoding) is None:
        return {}
    space = schema.observation_space if part == "obs" else schema.action_space
    fields = encoding.features if part == "obs" else encoding.actions
    texts = [(field.name, field) for field in fields if field.labels is not None]
    if len(texts) + sum(field.size for field in fields) != size_of(space):
        return {}
    numbers = [
        (field.name if field.width is None else f"{field.name}[{index}]", field)
        for field in fields
        for index in range(field.size)
    ]
    columns = {}
    for name, leaf in spaces.leaves(space, part).items():
        if texts and name == "obs/labels":
            columns[name] = texts
        else:
            size = math.prod(spaces.shape_of(leaf))
            columns[name], numbers = numbers[:size], numbers[size:]
    return columns


class Names:
    def __init__(self, schema: Schema, part: str) -> None:
        self.leaves = spaces.leaves(schema.observation_space if part == "obs" else schema.action_space, part)
        self._logged = _log_columns(schema, part)

    def name(self, leaf: str, index: int) -> str:
        if logged := self._logged.get(leaf):
            return logged[index][0]
        place = np.unravel_index(index, spaces.shape_of(self.leaves[leaf]))
        return f"{leaf}[{', '.join(map(str, place))}]" if place else leaf

    def value(self, leaf: str, index: int, value: Any) -> str:
        labels = logged[index][1].labels if (logged := self._logged.get(leaf)) else None
        return f'"{labels[value.item()]}"' if labels else str(value).removesuffix(".0")
