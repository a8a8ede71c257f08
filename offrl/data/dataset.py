"""The dataset that users hold: transitions, episodes and summaries of a store."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space

from offrl import files
from offrl.data.buckets.fetch import fetch
from offrl.data.schema import spaces
from offrl.data.schema.naming import MOST_TABLE_COLUMNS
from offrl.data.store.reader import Store
from offrl.files import PathLike

if TYPE_CHECKING:
    import pandas as pd

_MOST_HISTOGRAM_BINS = 10


class Dataset:
    """A read-only view of a store as it was when opened. Get one from `open_dataset` or `from_arrays`."""

    def __init__(self, path: PathLike, _origin: PathLike | None = None) -> None:
        location = fetch(path)
        origin = None if _origin is None else fetch(_origin)
        self._store = Store(location, copy_of=origin)
        self._schema = self._store.header.schema
        self._absolute = self._store.location.url or self._store.path.absolute()

    def __reduce__(self) -> tuple[type["Dataset"], tuple[PathLike, str | None]]:
        """Pickle it as its path or URL, so that a copy opens the store as it is then."""
        origin = self._store.address if self._store.is_converted_copy else None
        return Dataset, (self._absolute, origin)

    def __len__(self) -> int:
        return self._store.header.rows

    def __repr__(self) -> str:
        return f"<Dataset {self._store.address}: {len(self):,} transitions, {self._store.header.episodes:,} episodes>"

    @property
    def path(self) -> Path:
        """Where it lies on this machine: in the cache, if it was opened by URL."""
        return self._store.origin.path

    @property
    def observation_space(self) -> Space:
        return self._schema.observation_space

    @property
    def action_space(self) -> Space:
        return self._schema.action_space

    @property
    def fingerprint(self) -> str:
        """A hash that identifies the data, whatever the format, compression or path."""
        return self._store.header.fingerprint()

    @property
    def episodes(self) -> "pd.DataFrame":
        """A table with a row for each episode: `start`, `length`, `return`, and how it ended.

        An episode whose last step carries both flags counts as `terminated` only. Data with no reward has no `return`.
        """
        import pandas as pd

        table = pd.DataFrame(self._store.episodes).rename_axis("episode")
        return table if self._schema.has_reward else table.drop(columns="return")

    def transitions(self, start: int = 0, stop: int | None = None) -> dict[str, Any]:
        """Read rows `start` to `stop`, counted as in a slice, as NumPy arrays.

        The keys are `obs action next_obs terminated truncated`, and `reward`, `propensity`, `action_mask` and
        `next_action_mask` where stored. Values of Dict and Tuple spaces are dicts and tuples of arrays.
        """
        return self._without_absent_reward(nested_transitions(self._store, start, stop))

    def to_pandas(self, start: int = 0, stop: int | None = None) -> "pd.DataFrame":
        """Read transitions as a table, after `episode` and `step`. A vector becomes `obs_0`, `obs_1` and so on."""
        import pandas as pd

        rows = np.arange(*slice(start, stop).indices(len(self)))
        episode = np.searchsorted(self._store.ends, rows, side="right")
        episode_starts = np.concatenate([[0], self._store.ends])
        table = [("episode", episode), ("step", rows - episode_starts[episode])]
        for name, values in self._without_absent_reward(self._store.transitions(start, stop)).items():
            table += _table_columns(name.replace("/", "."), values)
        return pd.concat([pd.Series(values, rows, name=name) for name, values in table], axis=1)

    def _without_absent_reward(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Leave out the zeros that a store with no reward holds in its place."""
        return {name: values for name, values in columns.items() if name != "reward" or self._schema.has_reward}


def store_of(data: Dataset) -> Store:
    """Return the store behind a dataset. A public function calls this once, and passes the store on."""
    return data._store


def nested_transitions(store: Store, start: int, stop: int | None) -> dict[str, Any]:
    """Read rows of a store, with the columns of Dict and Tuple spaces put together as dicts and tuples."""
    schema = store.header.schema
    space_of = {"obs": schema.observation_space, "action": schema.action_space, "next_obs": schema.observation_space}
    columns = store.transitions(start, stop)
    fields = dict.fromkeys(name.partition("/")[0] for name in columns)
    return {
        field: spaces.unflatten(space_of[field], columns, field) if field in space_of else columns[field]
        for field in fields
    }


def _table_columns(name: str, values: np.ndarray) -> list[tuple[str, np.ndarray]]:
    """Turn a stored column into named columns of one dimension."""
    if values.ndim == 1:
        return [(name, values)]
    width = int(np.prod(values.shape[1:]))
    if width > MOST_TABLE_COLUMNS:
        return [(name, np.fromiter(values, object, len(values)))]
    return [(f"{name}_{index}", part) for index, part in enumerate(values.reshape(len(values), width).T)]


def _histogram(values: np.ndarray) -> dict[str, list[float]]:
    low = values.min() if len(values) else 0.0
    high = values.max() if len(values) else 0.0
    # Values that differ only by rounding leave no room for edges between them.
    all_equal = np.isclose(low, high, rtol=1e-9, atol=0)
    bins = 1 if all_equal else min(_MOST_HISTOGRAM_BINS, len(np.unique(values)))
    counts, edges = np.histogram(values, np.linspace(low, high, bins + 1))
    return {"edges": edges.tolist(), "counts": counts.tolist()}


def _return_statistics(returns: np.ndarray) -> dict[str, float | None]:
    statistics: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "median": np.median, "max": np.max}
    return {f"return_{name}": float(compute(returns)) if len(returns) else None for name, compute in statistics.items()}


def summary(store: Store) -> dict[str, Any]:
    """Describe a store in plain values: its spaces, counts, returns and size, and how it was read."""
    header = store.header
    schema = header.schema
    reading = header.reading()
    returns = store.episodes["return"] if schema.has_reward else np.zeros(0)
    return {
        "path": store.address,
        "format": reading["format"] if reading and store.is_converted_copy else store.backend.NAME,
        "env": header.env.id if header.env else None,
        "observation_space": spaces.describe(schema.observation_space),
        "action_space": spaces.describe(schema.action_space),
        "transitions": header.rows,
        "episodes": header.episodes,
        "terminated": int(store.episodes["terminated"].sum()),
        "truncated": int(store.episodes["truncated"].sum()),
        "reward_sum": float(returns.sum()) if schema.has_reward else None,
        **_return_statistics(returns),
        "return_histogram": _histogram(returns),
        "has_reward": schema.has_reward,
        "has_propensity": schema.has_propensity,
        "has_mask": schema.has_mask,
        "compressed": any(column.compressed for column in header.columns.values()),
        "bytes": files.size_on_disk(store.origin.path),
        "fingerprint": header.fingerprint(),
        "columns": schema.encoding.to_json() if schema.encoding else None,
        "reading": reading,
    }
