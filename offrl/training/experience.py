"""Learning from steps as they come: off-policy through a ring buffer, on-policy through rollouts."""

from typing import Any, Protocol

import numpy as np

from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.learners.learner import Progress
from offrl.models.model import Model
from offrl.models.settings import ReplaySettings, RolloutSettings
from offrl.models.updater import Updater
from offrl.nets.batch import Batch
from offrl.replay.ring import Ring
from offrl.replay.rollout import Rollout, minibatches
from offrl.replay.stream import Source, batches_at_once, learn
from offrl.replay.table import Table
from offrl.seeds import derive_seed
from offrl.training.explorer import Decision

STEPS_BETWEEN_NORMALIZING = 100
RECENT_ROWS = 256


class Experience(Protocol):
    """`is_warm` says that the model is trained already: it needs no random steps, and its normalisers stay."""

    def wants_random(self) -> bool: ...

    def recent(self) -> Batch | None: ...

    def add(self, step: Columns, decision: Decision, progress: Progress) -> None:
        """Take in a step, and run the updates that are then due. `progress` includes the step."""

    def cut(self, lanes: np.ndarray) -> None:
        """The open episodes of these lanes will not go on."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class ReplayExperience:
    def __init__(
        self,
        model: Model,
        updater: Updater,
        replay: ReplaySettings,
        schema: Schema,
        *,
        steps: int,
        seed: int,
        is_warm: bool,
        dataset: Table | None = None,
        offline_fraction: float = 0.0,
    ) -> None:
        self._model, self._updater, self._replay, self._is_warm = model, updater, replay, is_warm
        self._at_once = batches_at_once(updater, replay)
        offline_rows = round(offline_fraction * model.settings.batch_size)
        online_rows = model.settings.batch_size - offline_rows
        self.wait = online_rows if is_warm else replay.warmup
        self._ring = Ring(replay.buffer_size, schema)
        batches = int((steps - self.wait) * replay.updates_per_step)
        self._online = Source(self._ring.table, model, replay, online_rows, derive_seed(seed, "ring"), batches)
        self._sources = [self._online] if online_rows else []
        if dataset is not None and offline_rows:
            self._sources.append(Source(dataset, model, replay, offline_rows, derive_seed(seed, "mixed"), batches))
        self._earning_steps = self._updates = 0

    def __len__(self) -> int:
        return len(self._ring.table)

    def wants_random(self) -> bool:
        return not self._is_warm and self._ring.table.stop < self.wait

    def recent(self) -> Batch | None:
        table = self._ring.table
        index = np.arange(table.stop - min(len(table), RECENT_ROWS), table.stop) % table.capacity
        return self._model.batch(self._online.read(index, np.ones(len(index), np.float32))) if len(index) else None

    def add(self, step: Columns, decision: Decision, progress: Progress) -> None:
        self._ring.push(step)
        stop = self._ring.table.stop
        if stop % STEPS_BETWEEN_NORMALIZING == 0:
            self._normalize(STEPS_BETWEEN_NORMALIZING)
        self._earning_steps += stop > self.wait
        if stop % self._replay.train_every == 0 or progress.steps == progress.total:
            due = int(self._earning_steps * self._replay.updates_per_step + 1e-9) - self._updates
            self.learn(due, (progress.steps - 1) / progress.total)
            self._updates += due

    def extend(self, steps: Columns) -> None:
        """Take in transitions from elsewhere. They count towards the warm-up, and earn no updates."""
        if rows := len(steps["reward"]):  # the mean of no rows would make the normalisers NaN
            self._ring.extend(steps)
            self._normalize(rows)

    def learn(self, updates: int, progress: float) -> None:
        for done in range(0, updates, self._at_once):
            learn(self._updater, self._sources, min(updates - done, self._at_once), min(progress, 1.0))

    def _normalize(self, rows: int) -> None:
        for name, normalizer in () if self._is_warm else self._model.preprocess.normalizers():
            normalizer.observe(self._ring.newest(name, rows))

    def cut(self, lanes: np.ndarray) -> None:
        self._ring.cut()

    def state(self) -> dict[str, Any]:
        samplers = [source.sampler.state() for source in self._sources]
        return {"ring": self._ring.state(), "samplers": samplers, "counts": [self._earning_steps, self._updates]}

    def restore(self, state: dict[str, Any]) -> None:
        self._ring.restore(state["ring"])
        self._earning_steps, self._updates = state["counts"]
        for source, saved in zip(self._sources, state["samplers"], strict=True):
            source.sampler.restore(saved)


class RolloutExperience:
    def __init__(
        self, model: Model, updater: Updater, settings: RolloutSettings, lanes: int, *, seed: int, is_warm: bool
    ) -> None:
        self._model = model
        self._updater = updater
        self._settings = settings
        self._lanes = lanes
        self._is_warm = is_warm
        self._rollout = Rollout(lanes, model.settings.gamma, model.settings.frame_stack)
        self._rng = np.random.default_rng(derive_seed(seed, "minibatches"))

    def wants_random(self) -> bool:
        return False

    def recent(self) -> None:
        return None

    def add(self, step: Columns, decision: Decision, progress: Progress) -> None:
        self._rollout.add(step, decision.seen, decision.unclipped)
        if len(self._rollout) < self._settings.rollout_steps and progress.steps != progress.total:
            return
        model, (fields, returns_so_far) = self._model, self._rollout.take()
        if not (rows := np.count_nonzero(fields["weight"])):
            return
        assessed = model.eval().learner.assess(model.batch(fields), self._lanes, returns_so_far)
        fields |= {name: part.astype(np.float32) for name, part in assessed.items()}
        for _ in range(self._settings.rollout_epochs):
            for block in minibatches(fields, model.settings.batch_size, self._updater.most_at_once, self._rng):
                self._updater.run(block, min((progress.steps - rows) / progress.total, 1.0))
        # Only now, so that the updates saw observations as the policy did when it acted.
        for name, normalizer in () if self._is_warm else model.preprocess.normalizers():
            normalizer.observe(fields[name][fields["weight"] > 0].reshape(-1, *normalizer.mean.shape))

    def cut(self, lanes: np.ndarray) -> None:
        self._rollout.cut(lanes)

    def state(self) -> dict[str, Any]:
        return {"rollout": self._rollout.state(), "rng": self._rng.bit_generator.state}

    def restore(self, state: dict[str, Any]) -> None:
        self._rollout.restore(state["rollout"])
        self._rng.bit_generator.state = state["rng"]
