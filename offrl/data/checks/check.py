"""Verifying a dataset, and looking for what is sound but suspicious."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from offrl.data.checks.findings import suspicions
from offrl.data.dataset import Dataset, store_of
from offrl.data.open import open_to_look
from offrl.data.schema.spaces import Columns
from offrl.data.schema.values import BadValueError, checked
from offrl.data.store.copying import stored_blocks
from offrl.data.store.header import damaged
from offrl.data.store.reader import Store
from offrl.files import PathLike


def check(data: Dataset | PathLike) -> dict[str, Any]:
    """Verify every checksum, the episodes' structure and all values, and raise an `OffrlError` that names any damage.

    Returns `path`, `transitions`, `episodes` and `warnings`. A warning has a `kind`, a `message`, a `count`, and the
    first thousand of the `rows`, `features` or `actions` that it is about. Rows are the dataset's, counted from 0.
    """
    dataset, _ = open_to_look(data)
    store = store_of(dataset)
    for name in store.header.columns:
        store.verify(name)
    warnings = suspicions(store, _sound_blocks(store))
    counts = {"transitions": len(dataset), "episodes": store.header.episodes}
    return {"path": store_of(dataset).address, **counts, "warnings": warnings}


def _sound_blocks(store: Store) -> Iterator[tuple[int, Columns]]:
    schema, start = store.header.schema, 0
    for rows, finals in stored_blocks(store):
        numbers = np.arange(start, start + len(rows["reward"]))
        ends = numbers[rows["terminated"] | rows["truncated"]]
        try:
            for columns, where in [(rows, numbers), ({f"final_{name}": part for name, part in finals.items()}, ends)]:
                # A bool is a byte, which can hold more than 0 and 1.
                as_stored = {name: part.view("u1") if part.dtype == bool else part for name, part in columns.items()}
                checked(schema, as_stored, where)
        except BadValueError as error:
            raise damaged(store.path, f'in row {error.row}, "{error.column}" {error.problem}') from None
        yield start, rows
        start += len(numbers)
