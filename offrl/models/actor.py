"""Running a model's policy step after step, on an engine."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from offrl.data.schema.spaces import Columns
from offrl.engines.choose import choose_engine
from offrl.engines.engine import Job
from offrl.models.model import Model
from offrl.replay.windows import delivered, delivered_dtype


class Actor:
    """Runs a model's policy for several environments, or lanes, at once.

    It remembers each lane's last frames, if the model stacks them. With `exploring`, it runs the learner's
    `exploring_forward` in place of `forward`.
    """

    def __init__(self, model: Model, lanes: int, engine: str = "auto", exploring: bool = False) -> None:
        self._model = model
        self._frame_stack = model.settings.frame_stack
        self._exploring = exploring
        self._dtypes = {name: delivered_dtype(name, leaf) for name, leaf in model.schema.observed().items()}
        self._origins = model.preprocess.origins()
        self.frames: Columns = {}  # (lanes, frame_stack, ...), oldest first
        self._default_mask: Columns = {}

        examples = model.example_state((2, lanes), np.random.default_rng(0))
        if model.learner.task.discrete:  # an environment's masks hold even if the training data had none
            self._dtypes["action_mask"] = np.dtype(bool)
            self._default_mask["action_mask"] = np.ones((1, lanes, model.actions.size), bool)
            examples["action_mask"] = np.ones((2, lanes, model.actions.size), bool)
        job = Job(self._step, model.tensors(), examples)
        self._engine, _ = choose_engine("eager" if engine == "eager" else "auto", job, model.device)

    @torch.no_grad()
    def _step(self, state: dict[str, Tensor], variant: Hashable) -> Tensor:
        if self._model.training:
            self._model.eval()
        return self._model(state, self._exploring)

    def see(self, state: Columns, fresh: np.ndarray) -> Columns:
        """Turn the lanes' raw state into the model's input. Call this once for each step, in order.

        `fresh` is true for the lanes whose episode begins with this state.
        """
        seen = {name: delivered(part, self._dtypes[name], self._origins.get(name)) for name, part in state.items()}
        if self._frame_stack == 1:
            return seen

        for name in seen.keys() - {"action_mask"}:
            newest = seen[name][:, None]
            earlier = self.frames[name][:, 1:] if name in self.frames else newest.repeat(self._frame_stack - 1, axis=1)
            self.frames[name] = np.concatenate([earlier, newest], axis=1)
            self.frames[name][fresh] = newest[fresh]
        return seen | self.frames

    def scores(self, seen: Columns) -> np.ndarray:
        """Return the result of the learner's `forward`. The array lasts until the next call."""
        one_step = self._default_mask | {name: part[None] for name, part in seen.items()}
        result = self._engine.run(one_step, (None,))
        assert result is not None
        return result[0]

    def greedy(self, state: Columns, fresh: np.ndarray) -> np.ndarray:
        """Return each lane's best action, as the environment takes it. This counts as the step's call of `see`."""
        codec = self._model.actions
        scores = self.scores(self.see(state, fresh))
        return codec.to_env(codec.greedy(scores))
