"""Running a model's policy step after step, on an engine."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from offrl.data.schema.spaces import Columns
from offrl.engines.choose import choose_engine
from offrl.engines.engine import Job
from offrl.models.model import Model
from offrl.replay.windows import delivered_dtype


class Actor:
    """Remembers each lane's last frames, if the model stacks them."""

    def __init__(self, model: Model, lanes: int, engine: str = "auto", exploring: bool = False) -> None:
        self._model, self._stack = model, model.settings.frame_stack
        self._exploring = exploring
        self._dtypes = {name: delivered_dtype(name, leaf) for name, leaf in model.schema.observed().items()}
        self.frames: Columns = {}
        self._no_mask: Columns = {}
        every_action = np.ones((1, lanes, model.actions.size), bool)
        examples = model.example_state((2, lanes), np.random.default_rng(0))
        if model.learner.task.discrete:  # an environment's masks hold even if the training data had none
            self._dtypes["action_mask"], self._no_mask = np.dtype(bool), {"action_mask": every_action}
            examples |= {"action_mask": np.concatenate([every_action, every_action])}
        job = Job(self._step, model.tensors(), examples)
        self._engine, _ = choose_engine("eager" if engine == "eager" else "auto", job, model.device)

    @torch.no_grad()
    def _step(self, state: dict[str, Tensor], variant: Hashable) -> Tensor:
        if self._model.training:
            self._model.eval()
        return self._model(state, self._exploring)

    def see(self, state: Columns, fresh: np.ndarray) -> Columns:
        """The model's input. Call this once for each step, in order."""
        seen = {name: part.astype(self._dtypes[name], copy=False) for name, part in state.items()}
        if self._stack == 1:
            return seen
        for name in seen.keys() - {"action_mask"}:
            newest = seen[name][:, None]
            earlier = self.frames[name][:, 1:] if name in self.frames else newest.repeat(self._stack - 1, axis=1)
            self.frames[name] = np.concatenate([earlier, newest], axis=1)
            self.frames[name][fresh] = newest[fresh]
        return seen | self.frames

    def scores(self, seen: Columns) -> np.ndarray:
        """The result of the learner's `forward`. It lasts until the next call."""
        result = self._engine.run(self._no_mask | {name: part[None] for name, part in seen.items()}, (None,))
        assert result is not None
        return result[0]

    def greedy(self, state: Columns, fresh: np.ndarray) -> np.ndarray:
        codec = self._model.actions
        return codec.to_env(codec.greedy(self.scores(self.see(state, fresh))))
