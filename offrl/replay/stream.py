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
from offrl.replay.prefetching import Prefetcher
from offrl.replay.resident import Recode, resident_if_it_fits
from offrl.replay.samplers import Prioritized, Sampler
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
    recode_actions: Recode | None = None
    """From the table's action columns to the one array that is wanted in their place, as `action`."""
    mask_size: int | None = None
    """If set, a table that has no masks gets ones that allow this many actions."""
    origins: Columns = field(default_factory=dict)
    """What to subtract from these columns of the observation before they are rounded to float32."""


class Stream:
    """Rows of `table` in the order of a sampler, which `sampling` makes for the rows that it may draw.

    It draws only from the `episodes` that are true there, if that is given. With a GPU as its `device`, it keeps a
    store there if that fits.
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
        self._windows = Windows(table, needs.n_step, needs.gamma, needs.frame_stack, needs.origins)
        self._resident = None
        if device is not None and table.store is not None:
            self._resident = resident_if_it_fits(self._windows, device, needs.recode_actions)
        self._begin(sampling)

    def _begin(self, sampling: Callable[[Table], Sampler]) -> None:
        self.sampler = sampling(self._part.extent if self._part else self.table)
        self._prefetcher = Prefetcher(self.table, self.sampler, self.needs.n_step, self.needs.frame_stack, self._part)
        self.drawn = np.zeros(0, np.int64)
        """The positions of the latest draw, counted within the chosen episodes."""

    def resampled(self, sampling: Callable[[Table], Sampler]) -> "Stream":
        """Make a stream of the same rows in another order. It shares any copy on the GPU."""
        other = copy.copy(self)
        other._begin(sampling)
        return other

    def batches_at_once(self) -> int:
        """Return how many batches are best drawn in one call."""
        return self._windows.batches_at_once(self.needs.rows)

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
        """Read the rows at these positions of the table."""
        needs = self.needs
        fields: Fields
        if self._resident:
            fields = self._resident.read(index, weight)
        else:
            fields = self._windows.read(index)
            fields["weight"] = weight
            if needs.recode_actions:
                for prefix in ("", "next_"):
                    actions = {name: fields.pop(prefix + name) for name in self._actions}
                    fields[f"{prefix}action"] = needs.recode_actions(actions)
        if needs.mask_size and "action_mask" not in fields:
            every_action: Any = np.ones((len(index), needs.mask_size), bool)
            fields["action_mask"] = fields["next_action_mask"] = every_action
        return fields

    def prioritize(self, errors: np.ndarray) -> None:
        """Set the priorities of the latest draw's rows."""
        assert isinstance(self.sampler, Prioritized)
        self.sampler.update(self.drawn, errors)
