"""A learner acting in its environments while it trains."""

import math

import numpy as np

from offrl.data.spaces import Columns
from offrl.envs.recorder import Recorder
from offrl.envs.steppers import Stepper
from offrl.errors import DivergedError, OffrlError
from offrl.learners.learner import Progress
from offrl.nets.exploration import draw, uniform
from offrl.seeds import derive_seed
from offrl.training.actor import Actor
from offrl.training.model import Model


class Interaction:
    def __init__(self, model: Model, stepper: Stepper, total: int, engine: str, seed: int) -> None:
        self._model, self._stepper, self.total = model, stepper, total
        self.schema = stepper.schema
        self._actor = Actor(model, stepper.lanes, engine)
        self._rng = np.random.default_rng(derive_seed(seed, "exploration"))
        self._floats = [f"next_{name}" for name, part in stepper.state.items() if part.dtype.kind == "f"]
        self._returns = np.zeros(stepper.lanes)
        self._finished: list[float] = []
        self.steps, self.largest_reward = 0, 0.0
        self.recorder: Recorder | None = None

    def step(self, at_random: bool = False) -> Columns:
        stepper, model = self._stepper, self._model
        seen = self._actor.see(stepper.state, stepper.fresh)
        mask, size = seen.get("action_mask"), model.actions.size
        propensity: np.ndarray | None
        if not at_random:
            progress = Progress(self.steps, self.total)
            action, propensity = model.learner.explore(self._actor.scores(seen), mask, progress, self._rng)
        elif model.learner.task.discrete:
            action, propensity = draw(uniform(np.ones((stepper.lanes, size)) if mask is None else mask), self._rng)
        else:
            action, propensity = self._rng.uniform(-1, 1, (stepper.lanes, size)), None
        if action.dtype.kind == "f" and not math.isfinite(action.sum()):
            raise DivergedError("the policy's actions are no longer finite")

        step = stepper.step({"action": model.actions.to_env(action)})
        for name in ("reward", *self._floats):
            if not np.isfinite(step[name]).all():
                raise OffrlError(f'The environment gave NaN or infinity in "{name}" at step {self.steps + 1:,}.')
        self.steps += 1
        self._returns += step["reward"]
        self.largest_reward = max(self.largest_reward, abs(step["reward"][0]))
        if step["terminated"][0] or step["truncated"][0]:
            self._finished.append(float(self._returns[0]))
            self._returns[0] = 0
        if self.recorder:
            self.recorder.add(step if propensity is None else step | {"propensity": propensity})
        stepper.restart()
        return step

    def metrics(self) -> dict[str, float]:
        """Of the episodes that ended since the last call."""
        finished, self._finished = self._finished, []
        returns = {"train_return": float(np.mean(finished))} if finished else {}
        return self._model.learner.exploration(Progress(self.steps, self.total)) | returns
