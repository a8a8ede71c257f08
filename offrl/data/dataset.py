"""The dataset that users hold: transitions, episodes and summaries of a store."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space

from offrl import files
from offrl.data.buckets.fetch import fetch
from offrl.data.schema import spaces
from offrl.data.store.reader import Store
from offrl.files import PathLike

if TYPE_CHECKING:
    import pandas as pd

MOST_TABLE_COLUMNS = 256  # a wider array, such as an image, takes one table column and not one for each value


class Dataset:
    """A read-only view of a store as it was when opened. Get one from `open_dataset` or `from_arrays`."""

    def __init__(self, path: PathLike, _origin: PathLike | None = None) -> None:
        self._store = Store(fetch(path), copy_of=None if _origin is None else fetch(_origin))
        self._schema = self._store.header.schema
        self._absolute = self._store.location.url or self._store.path.absolute()

    def __reduce__(self) -> tuple[type["Dataset"], tuple[PathLike, str | None]]:
        """Pickle it as its path or URL, so that a copy opens the store as it is then."""
        is_copy = self._store.origin is not self._store.location
        return Dataset, (self._absolute, self._store.address if is_copy else None)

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
        """Identifies the data, whatever the format, compression or path."""
        return self._store.header.fingerprint()

    @property
    def episodes(self) -> "pd.DataFrame":
        """A row for each episode: `start`, `length`, `return`, and how it ended.

        An episode whose last step carries both flags counts as `terminated` only.
        """
        import pandas as pd

        return pd.DataFrame(self._store.episodes).rename_axis("episode")

    def transitions(self, start: int = 0, stop: int | None = None) -> dict[str, Any]:
        """Rows `start` to `stop`, counted as in a slice, as NumPy arrays.

        The keys are `obs action reward next_obs terminated truncated`, and `propensity`, `action_mask` and
        `next_action_mask` where stored. Values of Dict and Tuple spaces are dicts and tuples of arrays.
        """
        columns = self._store.transitions(start, stop)
        nested = {"obs": self.observation_space, "action": self.action_space, "next_obs": self.observation_space}
        fields = dict.fromkeys(name.partition("/")[0] for name in columns)
        return {
            field: spaces.unflatten(nested[field], columns, field) if field in nested else columns[field]
            for field in fields
        }

    def to_pandas(self, start: int = 0, stop: int | None = None) -> "pd.DataFrame":
        """Transitions as a table, after `episode` and `step`. A vector becomes `obs_0`, `obs_1` and so on."""
        import pandas as pd

        rows = np.arange(*slice(start, stop).indices(len(self)))
        episode = np.searchsorted(self._store.ends, rows, side="right")
        table = [("episode", episode), ("step", rows - np.concatenate([[0], self._store.ends])[episode])]
        for name, values in self._store.transitions(start, stop).items():
            name, width = name.replace("/", "."), int(np.prod(values.shape[1:]))
            if values.ndim == 1:
                table.append((name, values))
            elif width <= MOST_TABLE_COLUMNS:
                table += [(f"{name}_{i}", part) for i, part in enumerate(values.reshape(len(rows), width).T)]
            else:
                table.append((name, np.fromiter(values, object, len(values))))
        return pd.concat([pd.Series(values, rows, name=name) for name, values in table], axis=1)


def store_of(data: Dataset) -> Store:
    """The store behind a dataset. A public function calls this once, and passes the store on."""
    return data._store


def _histogram(values: np.ndarray) -> dict[str, list[float]]:
    low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    # Values that differ only by rounding leave no room for edges between them.
    bins = 1 if np.isclose(low, high, rtol=1e-9, atol=0) else min(10, len(np.unique(values)))
    counts, edges = np.histogram(values, np.linspace(low, high, bins + 1))
    return {"edges": edges.tolist(), "counts": counts.tolist()}


def summary(data: Dataset) -> dict[str, Any]:
    store, episodes, reading = store_of(data), store_of(data).episodes, store_of(data).header.reading()
    returns = episodes["return"]
    statistics: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "median": np.median, "max": np.max}
    return {
        "path": store_of(data).address,
        "format": reading["format"] if reading and store.origin is not store.location else store.backend.NAME,
        "env": store.header.env.id if store.header.env else None,
        "observation_space": spaces.describe(data.observation_space),
        "action_space": spaces.describe(data.action_space),
        "transitions": len(data),
        "episodes": len(returns),
        "terminated": int(episodes["terminated"].sum()),
        "truncated": int(episodes["truncated"].sum()),
        "reward_sum": float(returns.sum()),
        **{f"return_{name}": float(of(returns)) if len(data) else None for name, of in statistics.items()},
        "return_histogram": _histogram(returns),
        "has_propensity": store.header.schema.has_propensity,
        "has_mask": store.header.schema.has_mask,
        "compressed": any(column.compressed for column in store.header.columns.values()),
        "bytes": files.size_on_disk(data.path),
        "fingerprint": data.fingerprint,
        "columns": store.header.schema.encoding and store.header.schema.encoding.to_json(),
        "reading": reading,
    }
