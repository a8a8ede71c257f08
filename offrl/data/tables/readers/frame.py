"""pandas DataFrames. The named levels of an index count as columns."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.tables.contents.batches import VALUE_BYTES, Rows, rows_of
from offrl.errors import OffrlError

if TYPE_CHECKING:
    import pandas as pd


def read(frame: Any, reading: Reading) -> Iterator[Rows]:
    """Yield the rows, numbered from 0."""
    import pandas as pd

    if not isinstance(frame, pd.DataFrame):
        raise OffrlError(f"The source must be a path, a Dataset or a pandas DataFrame, not {type(frame).__name__}.")
    if not len(frame):
        return

    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    width = sum(max(value.size, 1) if isinstance(value, np.ndarray) else 1 for value in frame.iloc[0])
    size = limits.block_rows(VALUE_BYTES * width)
    for start in range(0, len(frame), size):
        part = frame.iloc[start : start + size]
        if levels:
            part = part.reset_index(levels)
        named = [(_flat_name(name), _values(column)) for name, column in part.items()]
        yield rows_of(named, np.arange(start, start + len(part)), reading.name)._replace(format="pandas")


def _flat_name(name: Any) -> Any:
    """Join the levels of a column's name in a MultiIndex with dots."""
    return ".".join(str(level) for level in name if level != "") if isinstance(name, tuple) else name


def _values(column: "pd.Series") -> pa.Array | list[Any]:
    """Return a column as an Arrow array if Arrow knows its type, and else as Python values."""
    if str(column.dtype).startswith(("period", "interval")):
        column = column.astype(str).where(column.notna())
    elif column.dtype != object:
        with suppress(pa.ArrowException):
            return pa.array(column, from_pandas=True)
    return [None if is_missing else value for value, is_missing in zip(column.tolist(), column.isna(), strict=True)]
