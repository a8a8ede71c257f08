"""What a round is, offline and online. The loop treats all phases alike."""

import math
from typing import Any, Protocol

import numpy as np

from offrl.envs.history import History
from offrl.envs.recorder import Recorder
from offrl.envs.steppers import Stepper, limit_to_budget
from offrl.errors import OffrlError, notify
from offrl.learners.learner import Progress
from offrl.models.model import Model
from offrl.models.settings import ReplaySettings
from offrl.models.updater import Updater
from offrl.replay.stream import batches_at_once, learn
from offrl.replay.table import Table
from offrl.seeds import derive_seed
from offrl.training.experience import Experience
from offrl.training.explorer import Explorer
from offrl.training.resident import offline_source


class Phase(Protocol):
    name: str
    total: int
    """Its length on the clock."""
    done: int
    largest_reward: float
    """In size, of those that it has met."""

    def round(self, limit: int) -> None:
        """Move the clock on, by at most `limit` if it can."""

    def metrics(self) -> dict[str, float]: ...

    def finish(self) -> None:
        """The run is over."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


def largest_reward(table: Table | None) -> float:
    if table is None:
        return 0.0
    rewards = table.columns["reward"]
    return table.remembered("largest reward", lambda: float(max(abs(rows).max() for rows in rewards.blocks())))


class Offline:
    """A round is a block of updates."""

    name = "offline"

    def __init__(
        self,
        model: Model,
        updater: Updater,
        table: Table,
        replay: ReplaySettings,
        total: int,
        seed: int,
        episodes: np.ndarray | None,
    ):
        self._updater, self._at_once = updater, batches_at_once(updater, replay)
        self._source = offline_source(
            table, model, replay, model.settings.batch_size, derive_seed(seed, "offline"), total, episodes
        )
        self.total, self.done, self.largest_reward = total, 0, largest_reward(table)

    def round(self, limit: int) -> None:
        count = min(limit, self._at_once)
        learn(self._updater, [self._source], count, np.arange(self.done, self.done + count) / self.total)
        self.done += count

    def metrics(self) -> dict[str, float]:
        return {}

    def finish(self) -> None:
        """It holds nothing that needs closing."""

    def state(self) -> dict[str, Any]:
        return {"done": self.done, "sampler": self._source.sampler.state()}

    def restore(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        self._source.sampler.restore(state["sampler"])


class Online:
    """A round is a step in every lane, and the updates that then fall due."""

    name = "online"

    def __init__(self, model: Model, stepper: Stepper, explorer: Explorer, experience: Experience, total: int) -> None:
        self._model, self._stepper, self._explorer, self._experience = model, stepper, explorer, experience
        self._floats = ["reward", *(f"next_{name}" for name, part in stepper.state.items() if part.dtype.kind == "f")]
        self._history = History(stepper)
        self._finished: list[float] = []  # the returns of episodes, since the last row of metrics
        self.total, self.done, self.largest_reward = total, 0, 0.0
        self.recorder: Recorder | None = None

    def round(self, limit: int) -> None:
        stepper, experience = self._stepper, self._experience
        progress, at_random = Progress(self.done, self.total), experience.wants_random()
        decision = self._explorer.decide(stepper.state, stepper.fresh, progress, at_random, experience.recent)
        step = stepper.step({"action": decision.logged["action"]})
        step |= decision.logged
        for name in self._floats:
            if not math.isfinite(np.vdot(step[name], step[name])) and not np.isfinite(step[name]).all():  # quick first
                raise OffrlError(f'The environment gave NaN or infinity in "{name}" at step {self.done + 1:,}.')
        self.done += limit_to_budget(step, self.total - self.done)
        self.largest_reward = max(self.largest_reward, *map(abs, step["reward"].tolist()))
        self._finished += self._history.add(step)
        if self.recorder:
            self.recorder.add(step)
        stepper.restart()
        experience.add(step, decision, Progress(self.done, self.total))

    def metrics(self) -> dict[str, float]:
        finished, self._finished = self._finished, []
        returns = {"train_return": float(np.mean(finished))} if finished else {}
        return self._model.learner.exploration(Progress(self.done, self.total)) | returns

    def finish(self) -> None:
        if self.recorder:
            self.recorder.finish()

    def state(self) -> dict[str, Any]:
        return {
            "counts": [self.done, self.largest_reward, self._finished],
            "explorer": self._explorer.state(),
            "experience": self._experience.state(),
            "history": self._history.state(),
            "recorded": self.recorder.commit() if self.recorder else 0,
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.done, self.largest_reward, self._finished = state["counts"]
        self._explorer.restore(state["explorer"])
        self._experience.restore(state["experience"])
        open_steps, lost = self._history.restore(state["history"])
        if lost.any():
            self._experience.cut(lost)
            notify(
                "The environment could not be replayed to its state, so training goes on from a new episode, "
                "and will differ from a run that was never stopped."
            )
        if self.recorder:
            self.recorder.resume(open_steps, None if lost.any() else state["recorded"])
