"""Counts the values that are missing from a log's features."""

from collections.abc import Sequence

import numpy as np

from offrl.data.ingest.notes import Notes
from offrl.data.tables.contents.cells import Numbers, Vocabulary

_MOST_SHOWN_COLUMNS = 40

_Readers = Sequence[tuple[str, Numbers | Vocabulary]]


class GapCounts:
    """The number of missing values in each column of the observation and of the next one, among `rows` rows."""

    def __init__(self, features: _Readers, successors: _Readers) -> None:
        self.rows = 0
        self._names = {"obs": [name for name, _ in features], "next_obs": [name for name, _ in successors]}
        self._sizes = np.array([reader.size for _, reader in features])
        self._counts = {role: np.zeros(len(features), np.int64) for role in self._names}

    def add(self, role: str, missing: np.ndarray) -> None:
        """Count the marks in a matrix of shape (rows, values) of "obs" or "next_obs"."""
        self._counts[role] += np.add.reduceat(missing.sum(axis=0), self._sizes.cumsum() - self._sizes)

    def by_feature(self) -> list[bool]:
        """Say for each feature whether it, or its successor, has had a gap."""
        return (self._counts["obs"] + self._counts["next_obs"] > 0).tolist()

    def report(self, notes: Notes) -> None:
        """Put the share that is missing from each column into the account."""
        shares = {
            name: float(count / (size * self.rows))
            for role, names in self._names.items()
            for name, count, size in zip(names, self._counts[role], self._sizes, strict=False)
            if count
        }
        if not shares:
            return
        notes.figures["missing"] = shares
        worst = sorted(shares, key=lambda name: -shares[name])[:_MOST_SHOWN_COLUMNS]
        listed = ", ".join(f'"{name}" {_percent(shares[name])}' for name in worst)
        if len(shares) > len(worst):
            listed += f" and {len(shares) - len(worst):,} more columns"
        notes.add(f"Missing values are kept as gaps: {listed}.")


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 else "under 0.1%"
