"""What a round is, offline and online. The loop treats all phases alike."""

from typing import Protocol

import numpy as np

from offrl.data.spaces import Columns
from offrl.errors import DivergedError
from offrl.replay.ring import Ring
from offrl.replay.samplers import Prioritized, make_sampler
from offrl.replay.table import Table
from offrl.replay.windows import Windows
from offrl.training.interaction import Interaction
from offrl.training.model import Model
from offrl.training.settings import Settings
from offrl.training.updater import Updater

STEPS_BETWEEN_NORMALIZING = 100


class Phase(Protocol):
    name: str
    total: int
    """Its length on the clock."""
    done: int

    def round(self, limit: int) -> None:
        """Move the clock on by at least 1, and by at most `limit` if it can."""

    def metrics(self) -> dict[str, float]: ...


class Source:
    """Batches from one table, drawn as the settings say."""

    def __init__(self, table: Table, settings: Settings, key: int, batches: int) -> None:
        learner, replay = settings.learner, settings.replay
        self._windows = Windows(table, replay.n_step, learner.gamma, learner.frame_stack)
        self.sampler = make_sampler(
            replay.sampler, table, key, replay.priority_alpha, replay.priority_beta, max(batches, 1)
        )

    def draw(self, rows: int) -> Columns:
        index, weight = self.sampler.draw(rows)
        fields = self._windows.read(index)
        fields["weight"] = weight
        return fields


def learn(updater: Updater, shares: list[tuple[Source, int]], count: int, done: float | np.ndarray) -> None:
    """Run up to `count` updates, on batches that have the given number of rows from each source."""
    parts = [updater.with_masks(source.draw(rows * count)) for source, rows in shares]
    fields = parts[0]
    if len(parts) > 1:
        by_batch = {
            name: [part[name].reshape(count, -1, *values.shape[1:]) for part in parts]
            for name, values in fields.items()
        }
        fields = {name: np.concatenate(by_batch[name], axis=1).reshape(-1, *fields[name].shape[1:]) for name in fields}
    if (errors := updater.run(fields, done)) is not None:
        if not np.isfinite(errors).all():
            raise DivergedError("the TD errors are no longer finite")
        for (source, rows), part in zip(shares, parts, strict=True):
            assert isinstance(source.sampler, Prioritized)
            source.sampler.update(part["index"], errors[:rows])
            errors = errors[rows:]


def _at_once(updater: Updater, settings: Settings) -> int:
    """Prioritised batches come one at a time, so that none is drawn from stale priorities."""
    return 1 if settings.replay.sampler == "prioritized" else updater.most_at_once


class Offline:
    name = "offline"

    def __init__(self, updater: Updater, table: Table, settings: Settings, total: int, key: int) -> None:
        self._updater, self._at_once = updater, _at_once(updater, settings)
        self._shares = [(Source(table, settings, key, total), settings.learner.batch_size)]
        self.total, self.done = total, 0

    def round(self, limit: int) -> None:
        count = min(limit, self._at_once)
        learn(self._updater, self._shares, count, np.arange(self.done, self.done + count) / self.total)
        self.done += count

    def metrics(self) -> dict[str, float]:
        return {}


class Online:
    """Steps into a ring buffer, and updates on batches that mix its rows with a dataset's."""

    name = "online"

    def __init__(
        self,
        model: Model,
        updater: Updater,
        interaction: Interaction,
        settings: Settings,
        key: int,
        *,
        is_warm: bool,
        dataset: Table | None,
        offline_fraction: float,
    ) -> None:
        self._model, self._updater, self._interaction = model, updater, interaction
        self._replay, self._at_once, self._is_warm = settings.replay, _at_once(updater, settings), is_warm
        self.total, self.done, self._updates = interaction.total, 0, 0
        size = settings.learner.batch_size
        offline_rows = round(offline_fraction * size)
        # A trained policy needs no random steps, only enough rows to fill its part of a batch.
        self._wait = size - offline_rows if is_warm else self._replay.warmup
        self._ring = Ring(min(self._replay.buffer_size, self.total), interaction.schema)
        batches = self._earned(self.total)
        self._shares = [(Source(self._ring.table, settings, key, batches), size - offline_rows)]
        if dataset is not None:
            self._shares.append((Source(dataset, settings, key + 1, batches), offline_rows))
        self._shares = [(source, rows) for source, rows in self._shares if rows]

    def _earned(self, steps: int) -> int:
        return max(int((steps - self._wait) * self._replay.updates_per_step + 1e-9), 0)

    def round(self, limit: int) -> None:
        self._ring.push(self._interaction.step(at_random=not self._is_warm and self.done < self._wait))
        self.done += 1
        if not self._is_warm and self.done % STEPS_BETWEEN_NORMALIZING == 0:
            for name, normalizer in self._model.preprocess.normalizers():
                normalizer.observe(self._ring.newest(name, STEPS_BETWEEN_NORMALIZING))
        if self.done % self._replay.train_every == 0 or self.done == self.total:
            while count := min(self._earned(self.done) - self._updates, self._at_once):
                learn(self._updater, self._shares, count, (self.done - 1) / self.total)
                self._updates += count

    def metrics(self) -> dict[str, float]:
        return self._interaction.metrics()
