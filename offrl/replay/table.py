"""Rows of transitions in memory, laid out alike for a store and for a ring buffer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from offrl.data import cache
from offrl.data.schema.schema import Schema
from offrl.data.store import maps
from offrl.data.store.maps import MappedColumn, map_column
from offrl.data.store.memory_limit import available_memory
from offrl.data.store.memory_map import expect_random_reads
from offrl.data.store.reader import Store
from offrl.errors import OffrlError

MOST_FRAMES = 32  # that can be stacked
MOST_OF_MEMORY = 0.8  # the share that a store can count on; the process needs the rest

Value = TypeVar("Value")


@dataclass
class Table:
    """The columns of a store or a ring buffer, as samplers and windows read them.

    Rows are numbered from the first that was ever added, and row `r` lies at place `r % slots`. Samplers know it by
    its position, `r % capacity`.
    """

    schema: Schema
    columns: dict[str, MappedColumn]
    ends: np.ndarray  # the row after each episode's last, ascending, in step with the `final_` columns
    capacity: int  # the most rows that can be drawn from
    slots: int  # the rows that the columns have room for
    stop: int  # the row after the newest
    store: Store | None = None  # None for a ring buffer
    exceeds_memory: bool = False

    def __len__(self) -> int:
        return min(self.stop, self.capacity)

    @property
    def oldest(self) -> int:
        """The first row that can still be drawn."""
        return self.stop - len(self)

    def rows_at(self, index: np.ndarray) -> np.ndarray:
        """Return the rows that are now at these positions."""
        return self.oldest + (index - self.oldest) % self.capacity

    def episodes_around(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first row of each row's episode, even if a ring has lost it, and the row after its last so far."""
        episodes = np.searchsorted(self.ends, rows, side="right")
        starts = np.zeros_like(rows)
        follows_another = episodes > 0
        starts[follows_another] = self.ends[episodes[follows_another] - 1]
        stops = np.full_like(rows, self.stop)
        has_ended = episodes < len(self.ends)
        stops[has_ended] = self.ends[episodes[has_ended]]
        return starts, stops

    def row_bytes(self) -> int:
        return sum(column.row_bytes for name, column in self.columns.items() if not name.startswith("final_"))

    def remembered(self, what: Any, compute: Callable[[], Value]) -> Value:
        """Compute a statistic of the rows, as plain values. That of a large store is kept in the cache under `what`."""
        if self.store is None or len(self) * self.row_bytes() < maps.FEWEST_BYTES_TO_REMEMBER:
            return compute()
        key = [what, self.store.header.fingerprint(), np.__version__]
        return cache.remembered(key, self.store.path, compute)


class Part:
    """Some episodes of a store's table, with their rows counted from 0."""

    def __init__(self, table: Table, episodes: np.ndarray) -> None:
        lengths = np.diff(table.ends, prepend=0)[episodes]
        self._ends = lengths.cumsum()
        self._shifts = table.ends[episodes] - self._ends
        rows = int(self._ends[-1])
        self.extent = replace(table, capacity=rows, stop=rows)
        """A table of the part's length, for a sampler to take its size from."""

    def rows(self, index: np.ndarray) -> np.ndarray:
        """Turn positions in the part into rows of the whole table."""
        return index + self._shifts[np.searchsorted(self._ends, index, side="right")]


def map_store(store: Store) -> Table:
    """Map a store's columns into memory, so that rows are read from the disk only when they are drawn."""
    header = store.header
    if header.rows == 0:
        raise OffrlError(f"{store.path} has no transitions. Add some with `offrl collect --append`.")

    columns = {name: map_column(store, name) for name in header.columns if name != "propensity"}
    ends = np.concatenate(columns.pop("episode_end").chunks)
    chunks = [chunk for column in columns.values() for chunk in column.chunks]
    exceeds_memory = sum(chunk.nbytes for chunk in chunks) > MOST_OF_MEMORY * available_memory()
    if exceeds_memory:
        expect_random_reads(chunks)

    return Table(
        schema=header.schema,
        columns=columns,
        ends=ends,
        capacity=header.rows,
        slots=header.rows,
        stop=header.rows,
        store=store,
        exceeds_memory=exceeds_memory,
    )
