"""Choosing actions while training."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from offrl.data.schema.spaces import Columns
from offrl.errors import DivergedError
from offrl.learners.learner import Progress
from offrl.models.acting.actor import Actor
from offrl.models.model import Model
from offrl.nets.batch import Batch
from offrl.seeds import derive_seed

MOST_STEPS_UNRENEWED = 250  # parameter noise acts with a copy of the weights, which goes stale in a long episode


class Decision(NamedTuple):
    """The actions of one step, with a row for each lane, and what they were chosen from."""

    seen: Columns
    """The model's input."""
    unclipped: np.ndarray
    """The action as the learner chose it."""
    actions: Columns
    """The action as the environment takes it."""
    logged: Columns
    """`actions`, and `propensity` where that is known."""


class Explorer:
    """Chooses each lane's action by the learner's way of exploring, from a random stream of its own."""

    def __init__(self, model: Model, lanes: int, engine: str, seed: int) -> None:
        self._model = model
        self._learner = model.learner
        self._lanes = lanes
        self.actor = Actor(model, lanes, engine, exploring=True, seed=derive_seed(seed, "exploring draws"))
        self._rng = np.random.default_rng(derive_seed(seed, "exploration"))
        self._steps_unrenewed = MOST_STEPS_UNRENEWED

    def decide(
        self, seen: Columns, fresh: np.ndarray, progress: Progress, at_random: bool, recent: Callable[[], Batch | None]
    ) -> Decision:
        """Choose the actions of one step. With `at_random`, as in a warm-up, the policy has no say.

        `seen` is what `actor.see` gave. `fresh` is true for the lanes whose episode begins, and `recent` gives the
        latest rows, if there are any.
        """
        learner = self._learner
        codec = self._model.actions
        rng = self._rng

        is_renewal_due = fresh[0] or self._steps_unrenewed >= MOST_STEPS_UNRENEWED
        if is_renewal_due and not learner.ROLLOUT_INPUTS:
            self._model.eval()
            learner.renew_exploration(recent, rng)
            self._steps_unrenewed = 0
        self._steps_unrenewed += 1

        if at_random and self._model.keeps_state:
            self.actor.scores(seen)  # its state must follow the episode all the same
        mask = seen.get("action_mask")
        if at_random:
            action, propensity = codec.random(self._lanes, mask, rng)
        else:
            action, propensity = learner.explore(self.actor.scores(seen), mask, progress, rng)
        if action.dtype.kind == "f" and not math.isfinite(action.sum()):
            raise DivergedError("the policy's actions are no longer finite")

        actions = codec.to_env(action)
        logged = actions if propensity is None else actions | {"propensity": propensity}
        return Decision(seen, action, actions, logged)

    def state(self) -> dict[str, Any]:
        own = {"rng": self._rng.bit_generator.state, "age": self._steps_unrenewed, "draws": self.actor.seed}
        return own | self.actor.acting_state.state()

    def restore(self, state: dict[str, Any]) -> None:
        self._rng.bit_generator.state = state["rng"]
        self.actor.acting_state.restore(state)
        self._steps_unrenewed = state["age"]
        self.actor.seed = state.get("draws", self.actor.seed)  # version 1 has none
