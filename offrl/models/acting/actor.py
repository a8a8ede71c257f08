"""Running a model's policy step after step, on an engine."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from offrl.data.schema.spaces import Columns
from offrl.engines.choose import choose_engine
from offrl.engines.engine import Job
from offrl.errors import notify
from offrl.models.acting.state import ActingState
from offrl.models.model import Model
from offrl.replay.windows import delivered, delivered_dtype


class Actor:
    """Runs a model's policy for several environments, or lanes, at once, and carries their `acting_state`.

    With `exploring`, it runs the learner's `exploring_forward` in place of `forward`.
    """

    def __init__(self, model: Model, lanes: int, engine: str = "auto", exploring: bool = False, seed: int = 0) -> None:
        self._model = model
        self._lanes = lanes
        self._exploring = exploring
        self._keeps_state = model.keeps_state
        self._dtypes = {name: delivered_dtype(name, leaf) for name, leaf in model.schema.observed().items()}
        self._origins = model.preprocess.origins()
        self._default_mask: Columns = {}
        self.seed = seed
        """Of the random numbers that the policy draws at its next step."""
        self.acting_state = ActingState(model, lanes)

        rng = np.random.default_rng(0)
        examples = model.example_state((2, lanes), rng) | model.example_acting_state((2, lanes), rng)
        if model.actions.kind == "discrete":  # an environment's masks hold even if the training data had none
            self._dtypes["action_mask"] = np.dtype(bool)
            self._default_mask["action_mask"] = np.ones((1, lanes, model.actions.size), bool)
            examples["action_mask"] = np.ones((2, lanes, model.actions.size), bool)
        job = Job(self._step, model.tensors(), examples)
        is_eager = engine == "eager" or model.acts_eagerly
        self._engine, reason = choose_engine("eager" if is_eager else "auto", job, model.device)
        if reason and self._keeps_state:  # a plain `forward` is part of most updates, which say so themselves
            notify(f"Acting with the eager engine, because {reason}.")

    @torch.no_grad()
    def _step(self, state: dict[str, Tensor], variant: Hashable) -> Tensor:
        """Return each lane's scores. An engine gives one result, so any new state follows them in the same row."""
        if self._model.training:
            self._model.eval()
        if not self._keeps_state:
            return self._model(state, self._exploring)
        scores, changed = self._model.step(state, self._exploring)
        return torch.cat([scores, *(value.reshape(self._lanes, -1) for value in changed.values())], dim=1)

    def see(self, state: Columns, fresh: np.ndarray, last_step: Columns | None) -> Columns:
        """Turn the lanes' raw state into the model's input. Call this once for each step, in order.

        `fresh` is true for the lanes whose episode begins with this state. For the others, `last_step` has the action
        that was taken, which need not be the policy's, and its reward.
        """
        acting_state = self.acting_state
        seen = {name: delivered(part, self._dtypes[name], self._origins.get(name)) for name, part in state.items()}
        seen = acting_state.stack_frames(seen, fresh)
        if not self._keeps_state:
            return seen

        last_reward = np.zeros(self._lanes)
        if last_step is not None:
            acting_state.kept["last_action"][...] = self._model.actions.to_learner(last_step)
            last_reward = np.where(fresh, 0, last_step["reward"])
        acting_state.restart(fresh)
        return seen | acting_state.as_inputs(last_reward)

    def scores(self, seen: Columns) -> np.ndarray:
        """Run the policy on what `see` gave, and move its state on. The array lasts until the next call."""
        one_step = self._default_mask | {name: part[None] for name, part in seen.items()}
        result = self._engine.run(one_step, (None,), self.seed)
        self.seed += 1
        assert result is not None
        return self._keep_state(result[0]) if self._keeps_state else result[0]

    def _keep_state(self, result: np.ndarray) -> np.ndarray:
        """Take the new state off the end of a step's result, and return the scores."""
        changed = {}
        for name, initial in reversed(self._model.own_state.items()):
            changed[name] = result[:, -initial.size :].reshape(self._lanes, *initial.shape).copy()
            result = result[:, : -initial.size]
        self.acting_state.advance(changed)
        return result

    def greedy(self, state: Columns, fresh: np.ndarray, last_step: Columns | None) -> Columns:
        """Return each lane's best action, as the environment takes it. This counts as the step's call of `see`."""
        codec = self._model.actions
        scores = self.scores(self.see(state, fresh, last_step))
        return codec.to_env(codec.greedy(scores))
