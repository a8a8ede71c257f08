"""Spreads observations or actions out into a matrix of numbers, whose columns have the log's own names."""

from typing import NamedTuple

import numpy as np

from offrl.data.schema import spaces
from offrl.data.schema.naming import Names
from offrl.data.schema.schema import Schema

MOST_VALUES = 48  # of a row; any further ones are left out
MOST_LABELS = 8  # of one value, the commonest


class Variable(NamedTuple):
    """A number, or with a `label` whether a column has that."""

    name: str
    label: str | None = None


def variables_of(schema: Schema, part: str, columns: spaces.Columns) -> tuple[np.ndarray, list[Variable]]:
    """Return a matrix of the "obs" or the "action" in `columns`, without images, and what its columns are."""
    names = Names(schema, part)
    places = [
        (name, index)
        for name, leaf in names.leaves.items()
        if not spaces.is_image(leaf)
        for index in range(min(columns[name][0].size, MOST_VALUES))
    ]
    rows = len(next(iter(columns.values())))
    matrix = [np.zeros((rows, 0))]
    variables = []
    for name, index in places[:MOST_VALUES]:
        values = columns[name].reshape(rows, -1)[:, [index]]
        title = names.name(name, index)
        if spaces.id_range(names.leaves[name]) is None:
            matrix.append(values)
            variables.append(Variable(title))
            continue
        ids, counts = np.unique(values, return_counts=True)
        commonest = ids[np.argsort(-counts, kind="stable")[:MOST_LABELS]]
        matrix.append(values == commonest)
        variables += [Variable(title, names.value(name, index, value)) for value in commonest]
    return np.concatenate(matrix, axis=1, dtype=np.float64), variables
