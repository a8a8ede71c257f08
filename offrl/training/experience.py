"""Learning from steps as they come: off-policy through a ring buffer, on-policy through rollouts.

A model that starts trained takes no random steps. Its normalisers stay as they are, as do those fitted to a dataset.
"""

from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.errors import notify
from offrl.learners.learner import Progress
from offrl.models.rewards import scale_for_steps
from offrl.models.settings import ReplaySettings, RolloutSettings
from offrl.models.updater import Updater
from offrl.nets.batch import Batch
from offrl.replay.ring import Ring
from offrl.replay.rollout import Rollout, minibatches
from offrl.replay.stream import Stream
from offrl.replay.table import Table
from offrl.runs.record import Record
from offrl.seeds import derive_seed
from offrl.training.concerns import warn_if_rewards_differ
from offrl.training.explorer import Decision

STEPS_BETWEEN_NORMALIZING = 100
STEPS_TO_COMPARE = 1000  # an environment's rewards with a dataset's
RECENT_ROWS = 256
HUGE_REWARD = 1000  # as a learner sees it


class Experience(Protocol):
    lanes: int
    """How many environments each step comes from."""

    def wants_random(self) -> bool:
        """Say whether the next action should be a random one, to fill the buffer."""

    def recent(self) -> Batch | None:
        """Return the latest rows, if it keeps any."""

    def add(self, step: Columns, decision: Decision, progress: Progress) -> None:
        """Take in a step, and run the updates that are then due. `progress` includes the step."""

    def cut(self, lanes: np.ndarray) -> None:
        """Note that the open episodes of these lanes will not go on."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class ReplayExperience:
    """Keeps steps of this `schema` in a ring buffer, and learns from batches of those and of any `dataset`."""

    lanes = 1

    def __init__(
        self, record: Record, updater: Updater, replay: ReplaySettings, schema: Schema, dataset: Table | None = None
    ) -> None:
        self._model = updater.model
        self._updater = updater
        self._replay = replay
        self._starts_trained = record.starts_trained
        self._fits_normalizers = not record.starts_trained and dataset is None
        self._dataset = dataset if record.offline_fraction and self._model.learner.NEEDS_REWARD else None
        self._has_reward = False  # other than 0, in the ring
        self._watches_scale = self._fits_normalizers and replay.reward_scale is None
        self._ring = Ring(replay.buffer_size, schema)
        self._earning_steps = 0
        self._updates = 0

        needs = replace(self._model.needs(), n_step=replay.n_step)
        offline_rows = round(record.offline_fraction * needs.rows)
        online_rows = needs.rows - offline_rows
        self.wait = online_rows if record.starts_trained else replay.warmup
        """The steps to take before any earns an update."""
        updates = int((record.steps - self.wait) * replay.updates_per_step)

        def stream(table: Table, rows: int, purpose: str) -> Stream:
            return Stream(table, replace(needs, rows=rows), replay.sampling(derive_seed(record.seed, purpose), updates))

        self._online = stream(self._ring.table, online_rows, "ring")
        self._streams = [self._online] if online_rows else []
        if dataset is not None and offline_rows:
            self._streams.append(stream(dataset, offline_rows, "mixed"))

    def __len__(self) -> int:
        return len(self._ring.table)

    def wants_random(self) -> bool:
        return not self._starts_trained and self._ring.table.stop < self.wait

    def recent(self) -> Batch | None:
        table = self._ring.table
        rows = min(len(table), RECENT_ROWS)
        if not rows:
            return None
        index = np.arange(table.stop - rows, table.stop) % table.capacity
        return self._model.batch(self._online.read(index, np.ones(rows, np.float32)))

    def add(self, step: Columns, decision: Decision, progress: Progress) -> None:
        self._ring.push(step)
        self._note_rewards(step["reward"])
        stored = self._ring.table.stop
        if self._dataset is not None and stored == min(STEPS_TO_COMPARE, progress.total):
            warn_if_rewards_differ(self._dataset, self._ring.newest("reward", stored))
        if stored % STEPS_BETWEEN_NORMALIZING == 0:
            self._normalize(STEPS_BETWEEN_NORMALIZING)
        if stored > self.wait:
            self._earning_steps += 1
        if stored % self._replay.train_every == 0 or progress.steps == progress.total:
            earned = int(self._earning_steps * self._replay.updates_per_step + 1e-9)  # 0.29 * 100 is just below 29
            self.learn(earned - self._updates, (progress.steps - 1) / progress.total)
            self._updates = earned

    def extend(self, steps: Columns) -> None:
        """Take in transitions from elsewhere. They count towards the warm-up, and earn no updates."""
        rows = len(steps["reward"])
        if rows:  # the mean of no rows would make the normalisers NaN
            self._ring.extend(steps)
            self._note_rewards(steps["reward"])
            self._normalize(rows)

    def learn(self, updates: int, progress: float) -> None:
        if updates and self._has_reward and not self._model.units.has_reward_units:
            self._scale_rewards()
        at_once = self._updater.most_at_once
        for done in range(0, updates, at_once):
            self._updater.learn(self._streams, min(updates - done, at_once), min(progress, 1.0))

    def _note_rewards(self, reward: np.ndarray) -> None:
        if not self._has_reward and self._replay.reward_scale is None:
            self._has_reward = bool((reward + self._replay.reward_shift).any())
        scale = self._model.units.rewards.scale
        if self._watches_scale and scale > 1 and np.abs(reward).max(initial=0) * scale > HUGE_REWARD:
            self._watches_scale = False
            notify(
                f"Rewards are multiplied by {scale:.3g}, because the first ones were tiny, and there are now far "
                "larger ones. If learning fails, train again with reward_scale=1."
            )

    def _scale_rewards(self) -> None:
        """Choose the scale from the rewards so far. Any earlier update met only 0, which is the same at every scale."""
        units = self._model.units
        units.rewards.scale = scale_for_steps(self._ring.newest("reward", len(self)) + units.rewards.shift)
        units.has_reward_units = True

    def _normalize(self, rows: int) -> None:
        """Show the normalisers the newest rows."""
        if not self._fits_normalizers:
            return
        for name, normalizer in self._model.preprocess.normalizers():
            normalizer.observe(self._ring.newest(name, rows))

    def cut(self, lanes: np.ndarray) -> None:
        self._ring.cut()

    def state(self) -> dict[str, Any]:
        samplers = [stream.sampler.state() for stream in self._streams]
        return {"ring": self._ring.state(), "samplers": samplers, "counts": [self._earning_steps, self._updates]}

    def restore(self, state: dict[str, Any]) -> None:
        self._ring.restore(state["ring"])
        self._note_rewards(self._ring.newest("reward", len(self)))
        self._earning_steps, self._updates = state["counts"]
        for stream, saved in zip(self._streams, state["samplers"], strict=True):
            stream.sampler.restore(saved)


class RolloutExperience:
    """Gathers a rollout, learns from it for some epochs, and drops it."""

    def __init__(self, record: Record, updater: Updater, settings: RolloutSettings) -> None:
        self.lanes = settings.num_envs
        self._model = updater.model
        self._updater = updater
        self._settings = settings
        self._starts_trained = record.starts_trained
        needs = self._model.needs()
        self._rollout = Rollout(self.lanes, needs.gamma, needs.frame_stack, needs.origins)
        self._rng = np.random.default_rng(derive_seed(record.seed, "minibatches"))

    def wants_random(self) -> bool:
        return False

    def recent(self) -> None:
        return None

    def add(self, step: Columns, decision: Decision, progress: Progress) -> None:
        self._rollout.add(step, decision.seen, decision.unclipped)
        if len(self._rollout) >= self._settings.rollout_steps or progress.steps == progress.total:
            self._learn(progress)

    def _learn(self, progress: Progress) -> None:
        model = self._model
        fields, returns_so_far = self._rollout.take()
        is_real = fields["weight"] > 0
        if not is_real.any():
            return
        assessed = model.eval().learner.assess(model.batch(fields), self.lanes, returns_so_far)
        fields |= {name: part.astype(np.float32) for name, part in assessed.items()}

        progress_at_start = min((progress.steps - np.count_nonzero(is_real)) / progress.total, 1.0)
        for _ in range(self._settings.rollout_epochs):
            for block in minibatches(fields, model.settings.batch_size, self._updater.most_at_once, self._rng):
                self._updater.run(block, progress_at_start)

        if not self._starts_trained:  # only now, so that the updates saw observations as the policy did when it acted
            for name, normalizer in model.preprocess.normalizers():
                normalizer.observe(fields[name][is_real].reshape(-1, *normalizer.mean.shape))

    def cut(self, lanes: np.ndarray) -> None:
        self._rollout.cut(lanes)

    def state(self) -> dict[str, Any]:
        return {"rollout": self._rollout.state(), "rng": self._rng.bit_generator.state}

    def restore(self, state: dict[str, Any]) -> None:
        self._rollout.restore(state["rollout"])
        self._rng.bit_generator.state = state["rng"]
