"""Feeding an updater from tables of transitions: a dataset, a ring buffer, or both."""

import numpy as np

from offrl.data.schema.spaces import Columns
from offrl.errors import DivergedError
from offrl.models.model import Model
from offrl.models.settings import ReplaySettings
from offrl.models.updater import Updater
from offrl.replay.prefetching import Prefetcher
from offrl.replay.samplers import Prioritized, make_sampler
from offrl.replay.table import Part, Table
from offrl.replay.windows import Windows


class Source:
    """A share of `rows` in each batch, drawn from one table as the settings say. `batches` is for annealing.

    It draws only from the `episodes` that are true there, if that is given.
    """

    def __init__(
        self,
        table: Table,
        model: Model,
        replay: ReplaySettings,
        rows: int,
        key: int,
        batches: int,
        episodes: np.ndarray | None = None,
    ) -> None:
        self._model, self.rows = model, rows
        self._windows = Windows(table, replay.n_step, model.settings.gamma, model.settings.frame_stack)
        self._part = None if episodes is None else Part(table, episodes)
        alpha, beta = replay.priority_alpha, replay.priority_beta
        self.sampler = make_sampler(
            replay.sampler, self._part.extent if self._part else table, key, alpha, beta, max(batches, 1)
        )
        self._prefetcher = Prefetcher(table, self.sampler, replay.n_step, model.settings.frame_stack, self._part)
        self.drawn = np.zeros(0, np.int64)  # the latest positions, as the sampler counts them

    def draw(self, batches: int, share: slice | None = None) -> Columns:
        """The next batches, one after another. Only the rows in `share` are read, if that is given."""
        self._prefetcher.expect(batches * self.rows)
        self.drawn, weight = self.sampler.draw(batches * self.rows)
        index, weight = (self.drawn, weight) if share is None else (self.drawn[share].copy(), weight[share].copy())
        return self.read(self._part.rows(index) if self._part else index, weight)

    def read(self, index: np.ndarray, weight: np.ndarray) -> Columns:
        fields, actions = self._windows.read(index), self._model.actions
        fields["weight"] = weight
        for name in ("action", "next_action"):
            fields[name] = actions.to_learner(fields[name])
        if self._model.schema.has_mask and "action_mask" not in fields:  # another source has masks, and this one none
            fields["action_mask"] = fields["next_action_mask"] = np.ones((len(index), actions.size), bool)
        return fields


def batches_at_once(updater: Updater, replay: ReplaySettings) -> int:
    """Prioritised batches come one at a time, so that none is drawn from stale priorities."""
    return 1 if replay.sampler == "prioritized" else updater.most_at_once


def learn(updater: Updater, sources: list[Source], count: int, progress: float | np.ndarray) -> None:
    """Run `count` updates, each on rows from every source."""
    parts = [source.draw(count, updater.share) for source in sources]
    fields = parts[0] if len(parts) == 1 else {name: _mixed([part[name] for part in parts], count) for name in parts[0]}
    if (errors := updater.run(fields, progress)) is not None:
        if not np.isfinite(errors).all():
            raise DivergedError("the TD errors are no longer finite")
        for source in sources:
            assert isinstance(source.sampler, Prioritized)
            source.sampler.update(source.drawn, errors[: source.rows])
            errors = errors[source.rows :]


def _mixed(parts: list[np.ndarray], batches: int) -> np.ndarray:
    if batches == 1:
        return np.concatenate(parts)
    row = parts[0].shape[1:]
    return np.concatenate([part.reshape(batches, -1, *row) for part in parts], axis=1).reshape(-1, *row)
