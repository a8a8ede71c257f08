"""A bounded sample of a log, and how much of its actions and outcomes the features explain."""

from functools import cached_property

import numpy as np

from offrl.data.checks.trees import Binned, predictions
from offrl.data.checks.variables import variables_of
from offrl.data.schema import limits, spaces
from offrl.data.store.reader import Store

MOST_ROWS = 32_000
STRETCHES = 16  # of consecutive rows, spread evenly over the store
OUTLIERS = 0.001  # of the rewards at each side, which are clipped


def _names(store: Store) -> list[str]:
    schema = store.header.schema
    images = [name for name, leaf in schema.observed().items() if spaces.is_image(leaf)]
    return [name for name in schema.row_types() if name not in images]


def sample_rows(store: Store) -> int:
    """Return how many rows a sample of the store has. Wide ones are fewer."""
    row_bytes = sum(store.header.columns[name].row_bytes for name in _names(store))
    return min(store.header.rows, MOST_ROWS, limits.block_rows(row_bytes))


class Sample:
    """Models are fitted to the rows of every other episode, and the rest are `tested`. Errors are of all rows."""

    def __init__(self, store: Store) -> None:
        header = store.header
        self.schema = header.schema
        names = _names(store)
        size = sample_rows(store) // STRETCHES
        starts = np.linspace(0, header.rows - size, STRETCHES).astype(np.int64)
        self.rows = (starts[:, None] + np.arange(size)).ravel()
        self.columns = {name: np.concatenate([store.read(name, at, at + size) for at in starts]) for name in names}

        has_ended = self.columns["terminated"] | self.columns["truncated"]
        self.follows = np.append(False, ~has_ended[:-1] & (np.diff(self.rows) == 1))
        """Whether the row before is the step before."""
        self.episode = np.cumsum(~self.follows) - 1  # a stretch begins a new one
        self.step = np.arange(len(self.rows)) - np.flatnonzero(~self.follows)[self.episode]
        self.tested = self.episode % 2 == 1

        self.features, self.variables = variables_of(self.schema, "obs", self.columns)
        self.actions, actions = variables_of(self.schema, "action", self.columns)
        self.is_one_choice = len({action.name for action in actions}) == 1 and actions[0].label is not None
        self.has_listed_action = self.actions.any(axis=1)  # of one choice among many, only the commonest are listed
        self.feature_bins = Binned.of(self.features).bins
        self.action_bins = Binned.of(self.actions).bins

    def errors(self, targets: np.ndarray, *bins: np.ndarray) -> np.ndarray:
        """Return what these `bins` leave unexplained of `targets`, (rows, outputs)."""
        return targets - predictions(np.hstack(bins), targets, ~self.tested)

    def unexplained(self, errors: np.ndarray, targets: np.ndarray) -> float:
        """Return the share of the targets' variance that is in the errors, among the tested rows."""
        return float(np.square(errors[self.tested]).mean(axis=0).sum() / (targets.var(axis=0).sum() or np.inf))

    @cached_property
    def action_errors(self) -> np.ndarray:
        actions = self.actions if self.is_one_choice else _standardised(self.actions)
        return self.errors(actions, self.feature_bins)

    @cached_property
    def outcomes(self) -> dict[str, np.ndarray]:
        """What came of each row, standardised, by its name in a message. One that hardly ever varies is left out."""
        reward = self.columns["reward"].astype(np.float64)
        found = {"the reward": reward.clip(*np.quantile(reward, [OUTLIERS, 1 - OUTLIERS]))}
        found["whether the episode ends"] = self.columns["terminated"].astype(np.float64)
        return {
            name: _standardised(values[:, None])
            for name, values in found.items()
            if np.count_nonzero(values != np.median(values)) >= 100
        }

    @cached_property
    def outcome_errors(self) -> dict[str, np.ndarray]:
        """What the features and the action leave unexplained of each outcome."""
        bins = (self.feature_bins, self.action_bins)
        return {name: self.errors(values, *bins)[:, 0] for name, values in self.outcomes.items()}

    def mean_and_error(self, values: np.ndarray, among: np.ndarray | bool = True) -> tuple[float, float]:
        """Return the mean over the tested rows, and its standard error. An episode's rows need not be independent."""
        rows = self.tested & among
        if rows.sum() < 2:
            return 0.0, np.inf
        mean = values[rows].mean()
        by_episode = np.bincount(self.episode[rows], values[rows] - mean)
        return float(mean), float(np.sqrt(by_episode @ by_episode) / rows.sum())


def _standardised(values: np.ndarray) -> np.ndarray:
    return (values - values.mean(axis=0)) / np.where(values.std(axis=0) > 0, values.std(axis=0), 1)
