"""Choosing actions while training."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from offrl.data.schema.spaces import Columns
from offrl.errors import DivergedError
from offrl.learners.learner import Progress
from offrl.models.actor import Actor
from offrl.models.model import Model
from offrl.nets.batch import Batch
from offrl.nets.exploration import draw, uniform
from offrl.seeds import derive_seed

MOST_STEPS_UNRENEWED = 250  # parameter noise acts with a copy of the weights, which goes stale in a long episode


class Decision(NamedTuple):
    seen: Columns
    """The model's input."""
    unclipped: np.ndarray
    """The action as the learner chose it."""
    logged: Columns
    """`action` as the environment takes it, and `propensity` where that is known."""


class Explorer:
    def __init__(self, model: Model, lanes: int, engine: str, seed: int) -> None:
        self._model, self._learner, self._lanes = model, model.learner, lanes
        self.actor = Actor(model, lanes, engine, exploring=True)
        self._rng = np.random.default_rng(derive_seed(seed, "exploration"))
        self._age = MOST_STEPS_UNRENEWED

    def decide(
        self, state: Columns, fresh: np.ndarray, progress: Progress, at_random: bool, recent: Callable[[], Batch | None]
    ) -> Decision:
        learner, actions, rng = self._learner, self._model.actions, self._rng
        if (fresh[0] or self._age >= MOST_STEPS_UNRENEWED) and not learner.ROLLOUT_INPUTS:
            self._model.eval().learner.renew_exploration(recent, rng)
            self._age = 0
        self._age += 1
        seen = self.actor.see(state, fresh)
        mask, shape = seen.get("action_mask"), (self._lanes, actions.size)
        propensity: np.ndarray | None
        if not at_random:
            action, propensity = learner.explore(self.actor.scores(seen), mask, progress, rng)
        elif learner.task.discrete:
            action, propensity = draw(uniform(np.ones(shape) if mask is None else mask), rng)
        else:
            action, propensity = rng.uniform(-1, 1, shape), None
        if action.dtype.kind == "f" and not math.isfinite(action.sum()):
            raise DivergedError("the policy's actions are no longer finite")
        known = {} if propensity is None else {"propensity": propensity}
        return Decision(seen, action, {"action": actions.to_env(action), **known})

    def state(self) -> dict[str, Any]:
        return {"rng": self._rng.bit_generator.state, "frames": self.actor.frames, "age": self._age}

    def restore(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state, self.actor.frames = state["rng"], state["frames"]
        self._age = state["age"]
