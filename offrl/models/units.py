"""The units in which a learner sees rewards and continuous actions, where those were chosen from its data."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import astuple
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offrl.data.schema.wild import MOST_GLITCHES, UsualRange
from offrl.nets.actions import Amounts, Codec
from offrl.replay.scaling import RewardScaling
from offrl.replay.table import Table

PREFIX = "units."  # of their names in a checkpoint
MOST_SAMPLED = 1 << 17
MOST_SLACK = 20  # times the range of the logged actions, that a learner's -1..1 may stand for
MARGIN = 0.1  # of that range, which is added at each side


class Units(nn.Module):
    """Keeps the scaling of rewards, and what the codec was fitted to, in checkpoints. Streams apply both."""

    def __init__(self, codec: Codec) -> None:
        super().__init__()
        self.rewards = RewardScaling()
        self.has_reward_units = False
        """Whether `rewards` has been chosen for good. If so, a run that goes on from this one keeps it."""
        self._codec = codec

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if self.has_reward_units:
            destination[f"{prefix}rewards"] = torch.tensor(astuple(self.rewards), dtype=torch.float64)
        for name, part in self._codec.amounts.items():
            if part.focus is not None:
                destination[prefix + name] = torch.tensor(part.focus)

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        if scaling := saved_scaling(weights):
            self.rewards = scaling
            self.has_reward_units = True
        for name, part in self._codec.amounts.items():
            if PREFIX + name in weights:
                part.focus_on(weights[PREFIX + name].numpy())


def saved_scaling(weights: Mapping[str, Tensor]) -> RewardScaling | None:
    saved = weights.get(f"{PREFIX}rewards")
    return None if saved is None else RewardScaling(*saved.tolist())


def focus_actions(codec: Codec, table: Table) -> list[str]:
    """Fit a codec to the logged actions, in each dimension whose bounds say little about their size.

    Return the columns whose bounds were narrowed by that.
    """
    narrowed = []
    for name, part in codec.amounts.items():
        if part.is_whole:
            continue
        focus = _focus(part, *_logged_range(table, name))
        is_focused = ~np.isnan(focus[0])
        if is_focused.any():
            part.focus_on(focus)
        if (is_focused & part.has_bounds).any():
            narrowed.append(name)
    return narrowed


def out_of_focus(codec: Codec, table: Table) -> Iterator[str]:
    """Yield the columns that have actions outside the range that a codec was narrowed to."""
    for name, part in codec.amounts.items():
        if part.focus is not None:
            low, high = _logged_range(table, name)
            if (part.has_bounds & ((low < part.focus[0]) | (high > part.focus[1]))).any():
                yield name


def sample_column(table: Table, name: str) -> np.ndarray:
    """Return evenly spaced rows of a column."""
    stride = math.ceil(len(table) / MOST_SAMPLED)
    return np.concatenate([block[::stride].copy() for block in table.columns[name].blocks()])


def _logged_range(table: Table, name: str) -> np.ndarray:
    """Return the lowest and the highest action in each dimension, leaving out wild ones if those are very few."""

    def measured() -> list[list[float]]:
        sample = sample_column(table, name)
        sample = sample.reshape(len(sample), -1)
        usual = UsualRange.of(sample)
        are_few = usual.is_wild(sample).sum(axis=0) <= max(MOST_GLITCHES * len(sample), 1)
        extremes = []
        for block in table.columns[name].blocks():
            rows = block.reshape(len(block), -1)
            kept = np.where(usual.is_wild(rows) & are_few, usual.low, rows)
            extremes += [kept.min(axis=0), kept.max(axis=0)]
        return [np.min(extremes, axis=0).tolist(), np.max(extremes, axis=0).tolist()]

    return np.array(table.remembered(["usual range", name], measured))


def _focus(part: Amounts, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the lowest and the highest action that -1..1 should stand for, or NaN where it will do as it is."""
    low, high = np.clip([low, high], part.low, part.high)
    width = np.where(high > low, high - low, np.maximum(np.abs(low), 1))  # a constant has only its size to go by
    is_small = 2 * part.radius > MOST_SLACK * width
    is_large = ~part.has_bounds & (np.maximum(-low, high) > MOST_SLACK)
    focus = np.clip([low - MARGIN * width, high + MARGIN * width], part.low, part.high)
    return np.where(is_small | is_large, focus, np.nan)
