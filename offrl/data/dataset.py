"""The dataset that users hold: transitions, episodes and summaries of a store."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space

from offrl import files
from offrl.data.buckets.location import Source, as_source
from offrl.data.schema import spaces
from offrl.data.store.reader import Store
from offrl.files import PathLike

if TYPE_CHECKING:
    import pandas as pd

MOST_TABLE_COLUMNS = 256  # a wider array, such as an image, takes one table column and not one for each value


class Dataset:
    """A read-only view of a store as it was when opened. Get one from `open_dataset` or `from_arrays`."""

    def __init__(self, path: PathLike, _origin: PathLike | None = None) -> None:
        own = as_source(path)
        with own.named_in_errors():
            self._store = Store(own.path, own.hold)
        self._origin = None if _origin is None else as_source(_origin)  # what the store is a converted copy of
        self._source, self._schema = self._origin or own, self._store.header.schema
        self._absolute = own.url or own.path.absolute()

    def __reduce__(self) -> tuple[type["Dataset"], tuple[PathLike, Source | None]]:
        """It pickles as its path or URL, so a copy opens the store as it is then."""
        return Dataset, (self._absolute, self._origin)

    def __len__(self) -> int:
        return self._store.header.rows

    def __repr__(self) -> str:
        return f"<Dataset {address_of(self)}: {len(self):,} transitions, {self._store.header.episodes:,} episodes>"

    @property
    def path(self) -> Path:
        """Where it lies on this machine: in the cache, if it was opened by URL."""
        return self._source.path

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

    @cached_property
    def _ends(self) -> np.ndarray:
        return self._store.read("episode_end")

    @property
    def episodes(self) -> "pd.DataFrame":
        """A row for each episode: `start`, `length`, `return`, and how it ended.

        An episode whose last step carries both flags counts as `terminated` only.
        """
        import pandas as pd

        return pd.DataFrame(self._episode_columns).rename_axis("episode")

    @cached_property
    def _episode_columns(self) -> spaces.Columns:
        ends = self._ends
        returns, terminated = np.zeros(len(ends)), np.zeros(len(ends), bool)
        for start in range(0, len(self), 1 << 18):
            stop = min(start + (1 << 18), len(self))
            episode = np.searchsorted(ends, np.arange(start, stop), side="right")
            sums = np.bincount(episode - episode[0], self._store.read("reward", start, stop))
            returns[episode[0] : episode[-1] + 1] += sums
            terminated[episode[self._store.read("terminated", start, stop)]] = True
        lengths = np.diff(ends, prepend=0)
        extent = {"start": ends - lengths, "length": lengths}
        return extent | {"return": returns, "terminated": terminated, "truncated": ~terminated}

    def transitions(self, start: int = 0, stop: int | None = None) -> dict[str, Any]:
        """Rows `start` to `stop`, counted as in a slice, as NumPy arrays.

        The keys are `obs action reward next_obs terminated truncated`, and `propensity`, `action_mask` and
        `next_action_mask` where stored. Values of Dict and Tuple spaces are dicts and tuples of arrays.
        """
        columns = self._columns(start, stop)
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
        episode = np.searchsorted(self._ends, rows, side="right")
        table = [("episode", episode), ("step", rows - np.concatenate([[0], self._ends])[episode])]
        for name, values in self._columns(start, stop).items():
            name, width = name.replace("/", "."), int(np.prod(values.shape[1:]))
            if values.ndim == 1:
                table.append((name, values))
            elif width <= MOST_TABLE_COLUMNS:
                table += [(f"{name}_{i}", part) for i, part in enumerate(values.reshape(len(rows), width).T)]
            else:
                table.append((name, np.fromiter(values, object, len(values))))
        return pd.concat([pd.Series(values, rows, name=name) for name, values in table], axis=1)

    def _columns(self, start: int, stop: int | None) -> spaces.Columns:
        start, stop, _ = slice(start, stop).indices(len(self))
        stop = max(start, stop)
        first, last = np.searchsorted(self._ends, [start, stop], side="right")
        observed, columns, successors = self._schema.observed(), {}, {}
        for name, (dtype, _) in self._schema.row_types().items():
            columns[name] = values = self._store.read(name, start, stop).astype(dtype, copy=False)
            if name in observed:
                successors[f"next_{name}"] = following = np.roll(values, -1, axis=0)
                if start < stop < len(self):
                    following[-1:] = self._store.read(name, stop, stop + 1)
                following[self._ends[first:last] - 1 - start] = self._store.read(f"final_{name}", first, last)
        return columns | successors


def store_of(data: Dataset) -> Store:
    """The store behind a dataset, for the rest of offrl. It is not part of the public interface."""
    return data._store


def source_of(data: Dataset) -> Source:
    return data._source


def address_of(data: Dataset) -> str:
    """The URL if it came from one, or else its path."""
    return data._source.address


def episode_columns(data: Dataset) -> spaces.Columns:
    """`Dataset.episodes`, without pandas."""
    return data._episode_columns


def mean_return(data: Dataset) -> float:
    return float(data._episode_columns["return"].mean())


def flat_transitions(data: Dataset, start: int, stop: int) -> spaces.Columns:
    """`Dataset.transitions` by column name: `obs/key`, `next_obs/key`."""
    return data._columns(start, stop)


def sources_of(data: Dataset) -> list[str]:
    """The fingerprints of the stores that it was merged, split or filtered from."""
    return [source["fingerprint"] for entry in data._store.header.provenance for source in entry.get("sources", ())]


def reading_of(data: Dataset) -> dict[str, Any] | None:
    """How the data was read, if it was converted."""
    return next((entry["reading"] for entry in data._store.header.provenance if "reading" in entry), None)


def _histogram(values: np.ndarray) -> dict[str, list[float]]:
    low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
    # Values that differ only by rounding leave no room for edges between them.
    bins = 1 if np.isclose(low, high, rtol=1e-9, atol=0) else min(10, len(np.unique(values)))
    counts, edges = np.histogram(values, np.linspace(low, high, bins + 1))
    return {"edges": edges.tolist(), "counts": counts.tolist()}


def summary(data: Dataset) -> dict[str, Any]:
    store, episodes, reading = store_of(data), data._episode_columns, reading_of(data)
    returns = episodes["return"]
    statistics: dict[str, Any] = {"mean": np.mean, "std": np.std, "min": np.min, "median": np.median, "max": np.max}
    return {
        "path": address_of(data),
        "format": reading["format"] if reading and data._origin else store.backend.NAME,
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
