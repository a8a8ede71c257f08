"""Logged episodes, as estimators see them."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from gymnasium.spaces import Discrete

from offrl.data.schema import limits
from offrl.data.schema.spaces import Columns
from offrl.errors import OffrlError
from offrl.nets.returns import decayed_sums
from offrl.replay.table import Table
from offrl.replay.windows import Windows


class Logged:
    """All episodes of a table, or the `chosen` ones. Rows are numbered from 0 among those, in order."""

    def __init__(self, table: Table, gamma: float, chosen: np.ndarray | None = None) -> None:
        self.table, self.schema, self.gamma = table, table.schema, gamma
        self.chosen = chosen
        lengths = np.diff(table.ends, prepend=0)
        self.places = np.arange(len(table)) if chosen is None else np.flatnonzero(np.repeat(chosen, lengths))
        """Of the rows, in the table."""
        self.lengths = lengths if chosen is None else lengths[chosen]
        self.lasts = self.lengths.cumsum() - 1
        self.firsts = self.lasts + 1 - self.lengths
        self.episode = np.repeat(np.arange(len(self.lengths)), self.lengths)
        self.step = np.arange(len(self.places)) - self.firsts[self.episode]
        self.reward, self.action, self.terminated = map(self._column, ("reward", "action", "terminated"))
        space = self.schema.action_space
        self.choices = int(space.n) if isinstance(space, Discrete) else None
        """How many actions there are, if they are discrete. They are then ids from 0."""
        if isinstance(space, Discrete):
            self.action = self.action.astype(np.int64) - space.start
        if gamma == 1 and not self.terminated.any():
            raise OffrlError("No episode terminates, so with gamma 1 values have no bound. Pass a lower --gamma.")

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate(self.table.columns[name].chunks)[self.places]

    def __len__(self) -> int:
        return len(self.places)

    def read(self, rows: np.ndarray, frame_stack: int) -> Columns:
        return Windows(self.table, 1, self.gamma, frame_stack).read(self.places[rows])

    def states(
        self, rows: np.ndarray, frame_stack: int = 1, following: bool = False
    ) -> Iterator[tuple[np.ndarray, Columns]]:
        """In blocks: some of `rows`, and their observations and masks, or those of their successors."""
        observed = self.schema.observed()
        size = min(limits.block_rows(frame_stack * sum(self.table.columns[name].row_bytes for name in observed)), 4096)
        for start in range(0, len(rows), size):
            fields = self.read(part := rows[start : start + size], frame_stack)
            yield part, {name: fields["next_" * following + name] for name in observed}

    def per_episode(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.firsts)

    @cached_property
    def returns(self) -> np.ndarray:
        """Each episode's discounted return, as far as it was logged."""
        return self.per_episode(self.gamma**self.step * self.reward)

    @cached_property
    def cut(self) -> np.ndarray:
        """The last rows of the episodes that did not terminate."""
        return self.lasts[~self.terminated[self.lasts]]

    @cached_property
    def beyond_cuts(self) -> float:
        """The mean discount at which episodes were cut off: the share of the horizon that the log does not show."""
        return float((self.gamma ** (self.step[self.cut] + 1.0)).sum() / len(self.lengths))

    @cached_property
    def typical_value(self) -> tuple[float, float]:
        """Roughly, the mean and the spread of the logging policy's values."""
        backwards = self.reward[::-1, None].astype(float)
        sums = decayed_sums(backwards, np.full_like(backwards, self.gamma), np.zeros(1))
        onward = sums[::-1, 0]  # it runs on into later episodes
        left = self.gamma ** (self.lengths[self.episode] - self.step)
        average = self.reward.mean() / (1 - self.gamma * (1 - self.terminated.mean()))
        tails = np.where(self.terminated[self.lasts], 0, average) - np.append(onward[self.firsts[1:]], 0)
        values = onward + left * tails[self.episode]
        return float(values.mean()), float(max(values.std(), 0.05 * abs(values.mean())) or 1.0)

    @cached_property
    def possible(self) -> tuple[float, float]:
        """The lowest and highest value that the logged rewards can add up to."""
        going, ending = self.reward[~self.terminated], self.reward[self.terminated]
        extremes = [ending.min(), ending.max()] if len(ending) else []
        for reward in [going.min(), going.max()] if len(going) else []:
            extremes.append(reward / (1 - self.gamma) if self.gamma < 1 else np.sign(reward) * np.inf if reward else 0)
        return float(min(extremes)), float(max(extremes))

    def is_impossible(self, value: float) -> bool:
        """By more than the error of a good fit."""
        low, high = self.possible
        slack = 0.05 * (high - low if 0 < high - low < np.inf else self.typical_value[1])
        return not low - slack <= value <= high + slack

    def resample(self, rng: np.random.Generator) -> np.ndarray:
        """How often each episode is drawn, when as many are drawn with replacement."""
        return np.bincount(rng.integers(len(self.lengths), size=len(self.lengths)), minlength=len(self.lengths))
