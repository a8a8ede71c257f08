"""The one way from a table to a batch: a sampler picks rows, and their windows are gathered.

Training, `Loader` and the estimators each tell a `Stream` what they need, and draw from it.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from offrl.data.schema.spaces import Columns
from offrl.errors import OffrlError, whole_number
from offrl.replay.chunks import chunk_actions
from offrl.replay.favoring import episode_weights
from offrl.replay.prefetching import Prefetcher
from offrl.replay.resident import Recode, resident_if_it_fits
from offrl.replay.returns import Returns
from offrl.replay.samplers import Prioritized, Sampler
from offrl.replay.scaling import RewardScaling
from offrl.replay.sequences import MOST_STEPS, Sequences
from offrl.replay.table import Part, Table
from offrl.replay.windows import Windows

Fields = dict[str, Any]
"""The fields of a `Batch` by column name: arrays, or tensors if they were gathered on a GPU."""


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What a batch must hold."""

    rows: int
    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int = 1
    sequence_length: int | None = None
    """If set, each row is a sequence of so many steps of one episode, padded where that ends."""
    lookback: int = 0
    """How many steps before the drawn row its sequence begins, as far as its episode goes back."""
    returns_to_go: bool = False
    favor_best: float = 0.0
    """If above 0, rows have an `episode_weight` of this sharpness. Those of a ring buffer all have 1."""
    recode_actions: Recode | None = None
    """From the table's action columns to the one array that is wanted in their place, as `action`."""
    chunk: int = 1
    """How many steps' recoded actions lie side by side in one. `n_step` counts such chunks."""
    mask_size: int | None = None
    """If set, a table that has no masks gets ones that allow this many actions."""
    origins: Columns = field(default_factory=dict)
    """What to subtract from these columns of the observation before they are rounded to float32."""
    scaling: RewardScaling = field(default_factory=RewardScaling)
    """Of `reward` and `return_to_go`."""

    def __post_init__(self) -> None:
        """Check what a user asks of a `Loader`, or a learner through `ask_for`."""
        if not isinstance(self.returns_to_go, bool | np.bool_):
            raise OffrlError(f"returns_to_go must be True or False, not {self.returns_to_go!r}.")
        lookback = whole_number("lookback", self.lookback, 0)
        object.__setattr__(self, "lookback", lookback)
        if self.sequence_length is None:
            if lookback:
                raise OffrlError(f"lookback is for sequences. Pass a sequence_length of more than {lookback} with it.")
            return

        length = whole_number("sequence_length", self.sequence_length)
        object.__setattr__(self, "sequence_length", length)
        if length > MOST_STEPS:
            raise OffrlError(f"sequence_length must be at most {MOST_STEPS}, not {length}.")
        if lookback >= length:
            raise OffrlError(
                f"lookback is {lookback}, so a sequence of {length} steps would end before the row that was drawn. "
                "Make lookback less than sequence_length."
            )

    @property
    def window(self) -> int:
        """How many steps a row's `reward` covers, unless its episode ends first."""
        return self.n_step * self.chunk

    def reach(self) -> tuple[int, int]:
        """Return how many rows before a drawn row, and how many after it, may be read with it."""
        if self.sequence_length is None:
            return self.frame_stack - 1, self.window + self.chunk - 1
        return self.lookback + max(self.frame_stack - 1, 1), self.sequence_length - 1 + self.n_step


class Stream:
    """Rows of `table` in the order of a sampler, which `sampling` makes for the rows that it may draw.

    It draws only from the `episodes` that are true there, if that is given. With a GPU as its `device`, it keeps a
    store there if that fits, unless sequences, chunks or returns-to-go are needed.
    """

    def __init__(
        self,
        table: Table,
        needs: Needs,
        sampling: Callable[[Table], Sampler],
        *,
        episodes: np.ndarray | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.table = table
        self.needs = needs
        self._actions = list(table.schema.actions())
        self._part = None if episodes is None else Part(table, episodes)
        self._windows = Windows(table, needs.window, needs.gamma, needs.frame_stack, needs.origins, needs.scaling)
        self._returns = Returns(table, needs.gamma, needs.scaling) if needs.returns_to_go else None
        self._episode_weights = None
        if needs.favor_best and table.store is not None:
            self._episode_weights = episode_weights(table, needs.favor_best, episodes)
        self._resident = None
        needs_the_host = needs.sequence_length or needs.returns_to_go or needs.chunk > 1
        if device is not None and table.store is not None and not needs_the_host:
            self._resident = resident_if_it_fits(self._windows, device, needs.recode_actions)
        self._begin(sampling)

    def _begin(self, sampling: Callable[[Table], Sampler]) -> None:
        self.sampler = sampling(self._part.extent if self._part else self.table)
        rows_before, rows_after = self.needs.reach()
        self._prefetcher = Prefetcher(self.table, self.sampler, rows_before, rows_after, self._part)
        self.drawn = np.zeros(0, np.int64)
        """The positions of the latest draw, counted within the chosen episodes."""

    def resampled(self, sampling: Callable[[Table], Sampler]) -> "Stream":
        """Make a stream of the same rows in another order. It shares any copy on the GPU."""
        other = copy.copy(self)
        other._begin(sampling)
        return other

    def batches_at_once(self) -> int:
        """Return how many batches are best drawn in one call."""
        return self._windows.batches_at_once(self.needs.rows * (self.needs.sequence_length or 1))

    def draw(self, count: int, only: slice | np.ndarray | None = None) -> Fields:
        """Draw the next `count` rows. Where processes share a stream, each reads `only` its own among them."""
        self._prefetcher.expect(count)
        index, weight = self.sampler.draw(count)
        self.drawn = index
        if only is not None:
            index = np.ascontiguousarray(index[only])
            weight = np.ascontiguousarray(weight[only])
        return self.read(self._part.rows(index) if self._part else index, weight)

    def read(self, index: np.ndarray, weight: np.ndarray) -> Fields:
        """Read the rows, or the sequences around them, at these positions of the table."""
        needs = self.needs
        fields: Fields
        if self._resident:
            fields = self._resident.read(index, weight)
        elif needs.sequence_length:
            fields = self._read_sequences(index, weight, needs.sequence_length)
        else:
            fields = self._read_windows(index, weight)
            if self._returns:
                rows = self.table.rows_at(index)
                fields["return_to_go"] = self._returns.read(rows, rows, 1).ravel()
        if needs.favor_best:
            fields["episode_weight"] = self._weights_by_episode(index)
        if needs.mask_size and "action_mask" not in fields:
            every_action: Any = np.ones((*fields["reward"].shape, needs.mask_size), bool)
            fields["action_mask"] = fields["next_action_mask"] = every_action
        return fields

    def _weights_by_episode(self, index: np.ndarray) -> Any:
        if self._episode_weights is None:
            return np.ones(len(index), np.float32)
        return self._episode_weights[np.searchsorted(self.table.ends, index, side="right")]

    def _read_windows(self, index: np.ndarray, weight: np.ndarray) -> Columns:
        fields = self._windows.read(index)
        fields["weight"] = weight
        chunk = self.needs.chunk
        if chunk > 1:
            fields |= chunk_actions(self.table, index, chunk, self.needs.window)
        self._recode(fields, ("", "next_"))
        if chunk > 1:
            fields |= {name: fields[name].reshape(len(index), -1) for name in ("action", "next_action")}
        return fields

    def _read_sequences(self, index: np.ndarray, weight: np.ndarray, length: int) -> Columns:
        sequences = Sequences(self.table, index, length, self.needs.lookback)
        steps = self._read_windows(sequences.positions(), weight.repeat(length))
        steps |= sequences.steps_before()
        self._recode(steps, ("last_",))
        fields = sequences.fold(steps)
        if self._returns:
            fields["return_to_go"] = self._returns.read(sequences.firsts, sequences.lasts, length)
        return fields

    def _recode(self, fields: Columns, prefixes: tuple[str, ...]) -> None:
        """Replace the action columns that have each of these prefixes by their recoding, if one is needed."""
        if self.needs.recode_actions is None:
            return
        for prefix in prefixes:
            actions = {name: fields.pop(prefix + name) for name in self._actions}
            fields[f"{prefix}action"] = self.needs.recode_actions(actions)

    def prioritize(self, errors: np.ndarray) -> None:
        """Set the priorities of the latest draw's rows."""
        assert isinstance(self.sampler, Prioritized)
        self.sampler.update(self.drawn, errors)
