"""What rewards are like, and the units in which a learner does well with them."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from offrl.data.schema.wild import MOST_GLITCHES, WILD_REWARD_WIDTHS, UsualRange
from offrl.models.units import sample_column
from offrl.replay.scaling import RewardScaling
from offrl.replay.table import Table

Blocks: TypeAlias = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]
"""Gives the same rows at each call, in blocks: their rewards, and whether they terminated."""

ODD_FACTOR = 30  # between a reward's size and 1
LEAST_STEP_COST = 1e-4
LONGEST_HORIZON = 1000  # steps, that a centre is worked out for
USUAL_HORIZON = 80  # steps: from here on, a learner sees rewards of a mean size of 1
LARGEST_MEAN_REWARD = 16  # as a learner sees it, at the shortest horizons
LARGEST_RARE_REWARD = 100  # as a learner sees it
LARGEST_CENTRE = 1000  # as a learner sees it, in the reward of a first termination
MOST_OFFSET = 5  # times the rewards' spread, that their mean counts towards the size of values
LEAST_SPREAD = 0.1  # as a learner sees it; a smaller one drowns in its critic's errors


def scaling_for_table(table: Table, gamma: float, shift: float, *, is_discrete: bool) -> RewardScaling:
    """Choose the units for a dataset: values are centred on their mean, and rewards then have a mean size of 1.

    For discrete actions they are larger where the horizon is short, or a network would soon learn their noise by heart.
    For continuous ones they are not: a critic would take longer to fit them, and lead its actor astray meanwhile.
    """

    def fitted() -> list[float]:
        is_glitch = _glitches(table)

        def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for reward, terminated in _blocks(table):
                is_kept = ~is_glitch(reward)
                yield reward[is_kept] + shift, terminated[is_kept]

        gamma_used = min(gamma, 1 - 1 / LONGEST_HORIZON)
        centre = _mean_value(blocks, gamma_used)
        spread = _Spread.of(blocks, gamma_used, centre)
        size = _size(spread, centre, is_discrete) or 1.0
        return [1 / size, centre, MOST_OFFSET * max(spread.mean, LEAST_SPREAD * size) * spread.horizon]

    return RewardScaling(shift, *table.remembered(["reward units", gamma, shift, is_discrete], fitted))


def wild_rewards(table: Table) -> list[float]:
    """List the very few and very far rewards."""

    def found() -> list[float]:
        is_glitch = _glitches(table)
        return [value for reward, _ in _blocks(table) for value in reward[is_glitch(reward)].tolist()]

    return table.remembered("wild rewards", found)


def scale_for_steps(reward: np.ndarray) -> float:
    """Choose the scale from an online run's first rewards.

    Those say little about what a better policy will earn, so only a plainly odd size is changed. A small cost that is
    always the same is not odd: it usually goes with a prize that has not been found yet.
    """
    sizes = np.abs(reward[reward != 0])
    is_step_cost = np.ptp(reward) == 0 and LEAST_STEP_COST <= -reward[0] < 1
    if not len(sizes) or is_step_cost:
        return 1.0
    if sizes.max() < 1 / ODD_FACTOR:
        return float(1 / sizes.max())
    median = float(np.median(sizes))
    return 1 / median if median > ODD_FACTOR else 1.0


def _blocks(table: Table) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    size = table.columns["reward"].block_rows()
    return zip(table.columns["reward"].blocks(size), table.columns["terminated"].blocks(size), strict=True)


def _glitches(table: Table) -> Callable[[np.ndarray], np.ndarray]:
    """Return a test for the very few and very far rewards, which must not set the scale of all the others."""
    sample = sample_column(table, "reward")
    usual = UsualRange.of(sample[:, None])
    are_few = usual.is_wild(sample, WILD_REWARD_WIDTHS).sum() <= max(MOST_GLITCHES * len(sample), 1)
    return lambda reward: usual.is_wild(reward, WILD_REWARD_WIDTHS) & are_few


def _mean_value(blocks: Blocks, gamma: float) -> float:
    """Return the one value for all states that leaves no TD error on average."""
    total, ending = np.sum([(reward.sum(), (1 - gamma * ~terminated).sum()) for reward, terminated in blocks()], axis=0)
    return float(total / ending)


@dataclass(frozen=True)
class _Spread:
    """How far centred rewards are from 0, and how far ahead a learner sees them."""

    mean: float
    rare: float  # a mean in which each reward counts by its size
    ongoing_share: float  # of the rows
    horizon: float  # in steps

    @staticmethod
    def of(blocks: Blocks, gamma: float, centre: float) -> "_Spread":
        sums = np.zeros(4)
        for reward, terminated in blocks():
            sizes = np.abs(reward - centre * (1 - gamma * ~terminated))
            sums += np.array([len(sizes), np.count_nonzero(~terminated), sizes.sum(), np.square(sizes).sum()])
        rows, ongoing, total, squares = sums.tolist()
        return _Spread(total / rows, squares / total if total else 0.0, ongoing / rows, rows / (rows - gamma * ongoing))


def _size(spread: _Spread, centre: float, is_discrete: bool) -> float:
    """Return the reward that a learner is to see as 1. It is larger where it would make some of them huge."""
    wanted_size = min(max(USUAL_HORIZON / spread.horizon, 1), LARGEST_MEAN_REWARD) if is_discrete else 1
    return max(
        spread.mean / wanted_size,
        spread.rare / LARGEST_RARE_REWARD,
        abs(centre) * spread.ongoing_share / LARGEST_CENTRE,
    )


@dataclass(frozen=True)
class RewardRange:
    """The lowest and the highest reward of the rows that terminate, and of the others. Each is empty without rows."""

    ending: list[float]
    ongoing: list[float]

    @staticmethod
    def of(reward: np.ndarray, terminated: np.ndarray) -> "RewardRange":
        return RewardRange(_extremes(reward[terminated]), _extremes(reward[~terminated]))

    @staticmethod
    def of_table(table: Table) -> "RewardRange":
        def measured() -> list[list[float]]:
            parts = [RewardRange.of(*block) for block in _blocks(table)]
            ending = np.concatenate([part.ending for part in parts])
            ongoing = np.concatenate([part.ongoing for part in parts])
            return [_extremes(ending), _extremes(ongoing)]

        return RewardRange(*table.remembered("reward range", measured))

    @property
    def extremes(self) -> list[float]:
        return _extremes(np.array(self.ending + self.ongoing))

    @property
    def largest(self) -> float:
        """In size."""
        return max(map(abs, self.extremes))

    def value_bounds(self, gamma: float, shift: float = 0.0) -> tuple[float, float]:
        """Return the lowest and the highest value that such rewards, each with `shift` added, can add up to."""
        values = [reward + shift for reward in self.ending]
        values += [_value_for_ever(reward + shift, gamma) for reward in self.ongoing]
        return min(values), max(values)


def _extremes(values: np.ndarray) -> list[float]:
    return [float(values.min()), float(values.max())] if len(values) else []


def _value_for_ever(reward: float, gamma: float) -> float:
    """Return the value of getting this reward at every step."""
    if gamma < 1:
        return reward / (1 - gamma)
    return math.copysign(math.inf, reward) if reward else 0.0
