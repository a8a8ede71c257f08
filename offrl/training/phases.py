"""The phases of a run, offline and online. The loop runs each in rounds, and treats them alike."""

import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from offrl.data.store.reader import Store
from offrl.data.store.writer import Writer
from offrl.envs.history import History
from offrl.envs.make import Envs
from offrl.envs.recorder import Recorder
from offrl.envs.steppers import SerialStepper, Stepper, VectorStepper, limit_to_budget
from offrl.errors import Caution, OffrlError, notify
from offrl.learners.learner import Progress
from offrl.models.rewards import RewardRange
from offrl.models.settings import ReplaySettings, RolloutSettings
from offrl.replay.stream import Stream
from offrl.runs.record import SavedDataRecord
from offrl.seeds import derive_seed
from offrl.training.build import Learning
from offrl.training.concerns import Coverage, impossible_values

FIRST_JUDGED_UPDATE = 1000  # or step. Before it, a model is too young for concerns.


class Phase(Protocol):
    name: str
    headline: tuple[str, ...]
    """The metrics to show beside the progress bar."""
    total: int
    """Its length on the run's clock."""
    done: int
    largest_reward: float
    """In size, of the rewards that it has met."""

    @property
    def steps(self) -> int:
        """The steps that it has taken in an environment."""

    def open(self, stack: ExitStack) -> None:
        """Open any files that it writes, until `stack` closes. The run folder exists by now."""

    def round(self, limit: int) -> None:
        """Move the clock on, by at most `limit` if it can."""

    def metrics(self) -> dict[str, float]:
        """Return what it adds to a row of metrics."""

    def concerns(self, means: dict[str, float]) -> list[Caution]:
        """Return what speaks against the model as it is now, whose latest updates had these mean metrics."""

    def finish(self) -> None:
        """Complete its files, because the run is over."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class Offline:
    """Learns from the run's episodes of a dataset. A round is a block of updates."""

    name = "offline"
    headline: tuple[str, ...] = ("loss",)
    steps = 0

    def __init__(self, learning: Learning) -> None:
        replay = learning.settings.feed
        assert learning.table is not None and isinstance(replay, ReplaySettings)
        self.total = learning.record.updates
        self.done = 0
        self._rewards = RewardRange.of_table(learning.table)
        self.largest_reward = self._rewards.largest
        self._model = learning.model
        self._updater = learning.updater
        needs = replace(learning.model.needs(), n_step=replay.n_step)
        sampling = replay.sampling(derive_seed(learning.record.seed, "offline"), self.total)
        episodes = learning.record.training_episodes(len(learning.table.ends))
        self._stream = Stream(learning.table, needs, sampling, episodes=episodes, device=learning.model.device)
        self._coverage = Coverage(learning.model, learning.table, episodes)

    def open(self, stack: ExitStack) -> None:
        """Do nothing, as it writes no files."""

    def round(self, limit: int) -> None:
        count = min(limit, self._updater.most_at_once)
        progress = np.arange(self.done, self.done + count) / self.total
        self._updater.learn([self._stream], count, progress)
        self.done += count

    def metrics(self) -> dict[str, float]:
        return {}

    def concerns(self, means: dict[str, float]) -> list[Caution]:
        if self.done < FIRST_JUDGED_UPDATE:
            return []
        return [*impossible_values(self._model, means, self._rewards), *self._coverage.concerns()]

    def finish(self) -> None:
        """Do nothing, as it writes no files."""

    def state(self) -> dict[str, Any]:
        return {"done": self.done, "sampler": self._stream.sampler.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        self._stream.sampler.restore(state["sampler"])


class Online:
    """Learns from its own steps. A round is a step in every environment, and the updates that then fall due."""

    name = "online"
    headline: tuple[str, ...] = ("loss", "train_return")

    def __init__(self, learning: Learning, envs: Envs) -> None:
        assert learning.explorer is not None and learning.experience is not None
        self._record = learning.record
        self._model = learning.model
        self._learner = learning.model.learner
        self._explorer = learning.explorer
        self._experience = learning.experience
        self._stepper = _make_stepper(envs, learning.settings.feed, derive_seed(self._record.seed, "episodes"))
        self._history = History(self._stepper)
        self._recorder: Recorder | None = None
        observed_floats = [name for name, part in self._stepper.state.items() if part.dtype.kind == "f"]
        self._floats = ["reward", *(f"next_{name}" for name in observed_floats)]
        self._returns: list[float] = []  # of the episodes that ended since the last row of metrics

        self.total = self._record.steps
        self.done = 0
        self.largest_reward = 0.0
        if learning.table is not None:
            self.largest_reward = RewardRange.of_table(learning.table).largest

    @property
    def steps(self) -> int:
        return self.done

    def open(self, stack: ExitStack) -> None:
        """Open the store that `save_data` names. A resumed run adds to the one that it began."""
        record = self._record
        if record.save_data is None:
            return
        is_resumed = _was_begun(record.save_data)
        writer = Writer(
            Path(record.save_data["path"]),
            replace(self._stepper.schema, has_propensity=self._learner.task.discrete),
            source={"made_by": "train", "algo": record.algo, "run": record.save_data["run"]},
            expected_rows=record.steps,
            env=record.env,
            append=is_resumed,
            overwrite=record.save_data["overwrite"] and not is_resumed,
        )
        self._recorder = Recorder(stack.enter_context(writer), self._stepper.lanes)
        stack.callback(self._recorder.commit)  # an open episode waits in the checkpoint, for `resume`

    def round(self, limit: int) -> None:
        stepper = self._stepper
        experience = self._experience
        seen = self._explorer.actor.see(stepper.state, stepper.fresh, stepper.last_step)
        decision = self._explorer.decide(
            seen, stepper.fresh, Progress(self.done, self.total), experience.wants_random(), experience.recent
        )
        step = stepper.step(decision.actions)
        step |= decision.logged
        for name in self._floats:
            # The sum of squares is the quicker test, but it may overflow.
            if not math.isfinite(np.vdot(step[name], step[name])) and not np.isfinite(step[name]).all():
                raise OffrlError(f'The environment gave NaN or infinity in "{name}" at step {self.done + 1:,}.')

        self.done += limit_to_budget(step, self.total - self.done)
        self.largest_reward = max(self.largest_reward, *map(abs, step["reward"].tolist()))
        self._returns += self._history.add(step)
        if self._recorder:
            self._recorder.add(step)
        stepper.restart()
        experience.add(step, decision, Progress(self.done, self.total))

    def metrics(self) -> dict[str, float]:
        metrics = dict(self._learner.exploration(Progress(self.done, self.total)))
        if self._returns:
            metrics["train_return"] = float(np.mean(self._returns))
            self._returns = []
        return metrics

    def concerns(self, means: dict[str, float]) -> list[Caution]:
        if self.done < FIRST_JUDGED_UPDATE or not self.largest_reward:
            return []
        reach = [-self.largest_reward, self.largest_reward]
        return list(impossible_values(self._model, means, RewardRange(reach, reach), is_online=True))

    def finish(self) -> None:
        if self._recorder:
            self._recorder.finish()

    def state(self) -> dict[str, Any]:
        return {
            "counts": [self.done, self.largest_reward, self._returns],
            "explorer": self._explorer.state(),
            "experience": self._experience.state(),
            "history": self._history.state(),
            "recorded": self._recorder.commit() if self._recorder else 0,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.done, self.largest_reward, self._returns = state["counts"]
        self._explorer.restore(state["explorer"])
        self._experience.restore(state["experience"])
        open_steps, lost = self._history.restore(state["history"])
        if lost.any():
            self._experience.cut(lost)
            notify(
                "The environment could not be replayed to its state, so training goes on from a new episode, "
                "and will differ from a run that was never stopped."
            )
        if self._recorder:
            self._recorder.resume(open_steps, None if lost.any() else state["recorded"])


def _make_stepper(envs: Envs, feed: ReplaySettings | RolloutSettings, seed: int) -> Stepper:
    lanes = feed.num_envs if isinstance(feed, RolloutSettings) else 1
    if not envs.vector:
        return SerialStepper(envs.take(lanes), seed)
    if not isinstance(feed, RolloutSettings):
        raise OffrlError("Only ppo steps a vector environment. Pass a single one, its id or a function.")
    if envs.vector.num_envs != lanes:
        raise OffrlError(f"The run steps {lanes} environments. Pass a vector one with as many.")
    return VectorStepper(envs.vector, seed)


def _was_begun(saved: SavedDataRecord) -> bool:
    """Say whether the store at that path is one that this very run began."""
    try:
        return bool(Store(Path(saved["path"])).header.provenance[0].get("run") == saved["run"])
    except OffrlError:
        return False
