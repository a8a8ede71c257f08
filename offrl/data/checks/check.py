"""Verifying a dataset, and looking for what is sound but suspicious."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from offrl.data.checks.findings import find_warnings
from offrl.data.checks.spoilers import UNSEEN, find_spoilers, is_log, not_checked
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

    Return `path`, `transitions`, `episodes` and `warnings`. A warning has a `code`, a `message`, a `remedy`, a `count`,
    and the first thousand of any `rows`, `features` or `actions` that it is about. Rows are the dataset's, counted
    from 0. A log is also checked for what spoils it as evidence, and `unseen` says what no check can find.
    """
    dataset, _ = open_to_look(data)
    return check_store(store_of(dataset))


def check_store(store: Store) -> dict[str, Any]:
    for name in store.header.columns:
        store.verify(name)
    return {
        "path": store.address,
        "transitions": store.header.rows,
        "episodes": store.header.episodes,
        "warnings": find_warnings(store, _checked_blocks(store)) + find_spoilers(store),
        "unseen": " ".join([*(found["message"] for found in not_checked(store)), UNSEEN]) if is_log(store) else None,
    }


def _checked_blocks(store: Store) -> Iterator[tuple[int, Columns]]:
    """Yield the number of each block's first row and its rows, once all its values are known to be valid."""
    start = 0
    for rows, finals in stored_blocks(store):
        row_numbers = np.arange(start, start + len(rows["reward"]))
        last_rows = row_numbers[rows["terminated"] | rows["truncated"]]
        _check_values(store, rows, row_numbers)
        _check_values(store, {f"final_{name}": finals[name] for name in store.header.schema.observed()}, last_rows)
        yield start, rows
        start += len(row_numbers)


def _check_values(store: Store, columns: Columns, row_numbers: np.ndarray) -> None:
    # A bool is a byte, which can hold more than 0 and 1.
    as_stored = {name: values.view("u1") if values.dtype == bool else values for name, values in columns.items()}
    try:
        checked(store.header.schema, as_stored, row_numbers)
    except BadValueError as error:
        raise damaged(store.path, f'in row {error.row}, "{error.column}" {error.problem}') from None
