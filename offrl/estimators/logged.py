"""Holds logged episodes, as estimators see them."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from offrl.data.schema import limits, spaces
from offrl.data.schema.spaces import Columns
from offrl.data.store.lost_rows import lost_rows
from offrl.errors import OffrlError
from offrl.estimators.thinning import excess_endings
from offrl.learners.fqe import FQE
from offrl.models.matching import check_has_reward
from offrl.models.origins import origins_of
from offrl.models.rewards import RewardRange
from offrl.models.units import focus_actions
from offrl.nets.actions import find_codec
from offrl.nets.returns import decayed_sums
from offrl.replay.table import Table
from offrl.replay.windows import Windows

MOST_BLOCK_ROWS = 4096
MOST_BLOCK_SCORES = 1 << 20  # rows times actions
LEAST_SPREAD = 0.05  # of values, as a share of their mean
FIT_ERROR = 0.05  # of a good fit, as a share of the range of possible values


class TypicalValue(NamedTuple):
    mean: float
    spread: float


class Logged:
    """Holds all episodes of a table, or the `chosen` ones. Rows are numbered from 0 among those, in order.

    A value is a sum of rewards, discounted by `gamma`. With a `horizon`, it has only so many.
    `groups` has a number for each of the table's episodes. Those that share one are resampled together.
    """

    def __init__(
        self,
        table: Table,
        gamma: float,
        chosen: np.ndarray | None = None,
        horizon: int = 0,
        groups: np.ndarray | None = None,
    ) -> None:
        self.name = table.store.origin.path if table.store else "The data"
        check_has_reward(table.schema, self.name, "estimating a value")
        self.table = table
        self.schema = table.schema
        self.gamma = gamma
        self.horizon = horizon
        self.origins = origins_of(table)
        codec = find_codec(self.schema.action_space, FQE.ACTIONS)
        if codec is None:
            raise OffrlError(
                f"No estimator takes the actions of {self.name}, {spaces.describe(self.schema.action_space)}: they "
                "have too many combinations, or mix discrete and continuous parts. Evaluate in an environment."
            )
        focus_actions(codec, table)
        self.codec = codec

        # An entry for each episode.
        starts, self.lengths = self._extents(chosen)
        self.episodes = len(self.lengths)
        own_groups = starts if groups is None else groups[np.searchsorted(table.ends, starts, side="right")]
        self._group = np.unique(own_groups, return_inverse=True)[1]
        self.group_count = int(self._group.max()) + 1
        self.lasts = self.lengths.cumsum() - 1
        self.firsts = self.lasts + 1 - self.lengths

        # An entry for each row.
        self.episode = np.repeat(np.arange(self.episodes), self.lengths)
        self.step = np.arange(len(self.episode)) - self.firsts[self.episode]
        self.table_rows = starts[self.episode] + self.step
        self.reward = self._column("reward")
        self.action = codec.to_learner({name: self._column(name) for name in codec.parts})  # as a learner has it
        self.terminated = self._column("terminated")

        self.action_count: int | None = None
        """How many actions there are, if they are discrete. They are then ids from 0."""
        if codec.kind == "discrete":
            self.action_count = codec.size
            self.action = self.action.astype(np.int64)
        if gamma == 1 and not horizon and not self.terminated.any():
            raise OffrlError(
                "No episode terminates, so with gamma 1 values have no bound. Pass a lower --gamma, or --horizon."
            )

    def _extents(self, chosen: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return each episode's first row in the table, and how many of its rows count."""
        table = self.table
        lengths = np.diff(table.ends, prepend=0)
        ends = table.ends
        if chosen is not None:
            lengths, ends = lengths[chosen], ends[chosen]
        starts = ends - lengths
        if table.store is not None:
            terminated = np.concatenate(table.columns["terminated"].chunks)[ends - 1]
            lengths = lengths - excess_endings(lengths, terminated, lost_rows([table.store]))
        if not lengths.any():
            raise OffrlError(
                f"{self.name} shows no step after which an episode went on, as those that did were cut off at once. "
                "Convert it with --next-obs, or with --one-step if each row is a whole decision."
            )
        return starts[lengths > 0], lengths[lengths > 0]

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate(self.table.columns[name].chunks)[self.table_rows]

    def __len__(self) -> int:
        return len(self.table_rows)

    def states(
        self, rows: np.ndarray, frame_stack: int = 1, *, at_next: bool = False, origins: Columns | None = None
    ) -> Iterator[tuple[np.ndarray, Columns]]:
        """Yield blocks of `rows`, each with its observations and masks, or with those of its successors.

        They are relative to the log's own origins, unless others are given.
        """
        windows = Windows(self.table, 1, self.gamma, frame_stack, self.origins if origins is None else origins)
        observed = self.schema.observed()
        row_bytes = frame_stack * sum(self.table.columns[name].row_bytes for name in observed)
        size = min(limits.block_rows(row_bytes), MOST_BLOCK_ROWS, MOST_BLOCK_SCORES // self.codec.size)
        prefix = "next_" if at_next else ""
        for start in range(0, len(rows), size):
            block = rows[start : start + size]
            fields = windows.read(self.table_rows[block])
            yield block, {name: fields[prefix + name] for name in observed}

    def sum_by_episode(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.firsts)

    def resample(self, rng: np.random.Generator) -> np.ndarray:
        """Draw as many groups as there are, with replacement, and return how often each episode was drawn."""
        count = self.group_count
        return np.bincount(rng.integers(count, size=count), minlength=count)[self._group]

    def step_weights(self, steps: np.ndarray) -> np.ndarray:
        """Return what the rewards of these steps, counted from 0, count in an episode's value."""
        weights = self.gamma ** steps.astype(float)
        return weights * (steps < self.horizon) if self.horizon else weights

    @cached_property
    def steps_left(self) -> np.ndarray:
        """How much of the horizon each row has before it, in its own episode. Without a horizon, all have 0."""
        return np.maximum(self.horizon - self.step, 0)

    @cached_property
    def spread_steps_left(self) -> np.ndarray:
        """The same, as if each row might come at any time. A short log thereby speaks about all of a long horizon."""
        if not self.horizon:
            return self.steps_left
        return np.random.default_rng(0).permutation(len(self)) % self.horizon + 1

    @cached_property
    def discount(self) -> np.ndarray:
        """What the value of each row's successor counts: gamma, or 0 after termination."""
        return np.where(self.terminated, 0.0, self.gamma)

    @cached_property
    def returns(self) -> np.ndarray:
        """Each episode's discounted return, as far as it was logged."""
        return self.sum_by_episode(self.step_weights(self.step) * self.reward)

    @cached_property
    def cuts(self) -> np.ndarray:
        """The last rows of the episodes that were cut off, and did not terminate."""
        return self.lasts[~self.terminated[self.lasts]]

    @cached_property
    def beyond_cuts(self) -> float:
        """The share of the horizon that the log does not show, as a mean over its episodes."""
        shown = self.step[self.cuts] + 1
        unshown = np.maximum(1 - shown / self.horizon, 0) if self.horizon else self.step_weights(shown)
        return float(unshown.sum() / self.episodes)

    @cached_property
    def typical_value(self) -> TypicalValue:
        """Roughly, the mean and the spread of the logging policy's values."""
        gamma = 1 - 1 / self.horizon if self.horizon else self.gamma
        backwards = self.reward[::-1, None].astype(float)
        sums = decayed_sums(backwards, np.full_like(backwards, gamma), np.zeros(1))
        onward = sums[::-1, 0]  # it runs on into later episodes

        # Take those later episodes out again, and let an episode that was cut off go on at the average value.
        average = self.reward.mean() / (1 - gamma * (1 - self.terminated.mean()))
        tails = np.where(self.terminated[self.lasts], 0, average) - np.append(onward[self.firsts[1:]], 0)
        discount_to_end = gamma ** (self.lengths[self.episode] - self.step)
        values = onward + discount_to_end * tails[self.episode]

        spread = max(values.std(), LEAST_SPREAD * abs(values.mean()))
        return TypicalValue(float(values.mean()), float(spread or 1.0))

    @cached_property
    def value_bounds(self) -> tuple[float, float]:
        """The lowest and highest value that the logged rewards can add up to."""
        if self.horizon:
            return self.horizon * float(self.reward.min(initial=0)), self.horizon * float(self.reward.max(initial=0))
        return RewardRange.of(self.reward, self.terminated).value_bounds(self.gamma)

    def is_impossible(self, value: float) -> bool:
        """Say whether a value is outside `value_bounds` by more than the error of a good fit."""
        low, high = self.value_bounds
        scale = high - low if 0 < high - low < np.inf else self.typical_value.spread
        slack = FIT_ERROR * scale
        return not low - slack <= value <= high + slack
