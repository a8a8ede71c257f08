"""A learner with all that stands between it and the raw data."""

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn

from offrl.data import spaces
from offrl.data.header import Schema
from offrl.data.spaces import Columns
from offrl.errors import OffrlError
from offrl.learners.learner import LearnerSettings, Task
from offrl.learners.registry import ALGORITHMS, Algorithm
from offrl.nets.actions import ContinuousActions, DiscreteActions
from offrl.nets.optimizer import Optimizer
from offrl.nets.preprocess import Preprocess
from offrl.replay.windows import delivered_dtype
from offrl.seeds import derive_seed


def check_action_space(algorithm: Algorithm, space: Space) -> None:
    is_continuous = isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)
    kind = "discrete" if isinstance(space, Discrete) else "continuous" if is_continuous else None
    if kind not in algorithm.learner.ACTIONS:
        able = ", ".join(name for name, other in ALGORITHMS.items() if kind in other.learner.ACTIONS)
        remedy = f"Use one of: {able}." if able else "Wrap the environment so that its actions are."
        found = f"{kind}, {spaces.describe(space)}" if kind else spaces.describe(space)
        takes = " or ".join(algorithm.learner.ACTIONS)
        raise OffrlError(f"{algorithm.name} needs {takes} actions, and these are {found}. {remedy}")


class Model(nn.Module):
    def __init__(
        self, algorithm: Algorithm, schema: Schema, settings: LearnerSettings, parts: Mapping[str, Any], seed: int
    ) -> None:
        super().__init__()
        space = schema.action_space
        check_action_space(algorithm, space)
        assert isinstance(space, Discrete | Box)
        self.algorithm, self.settings = algorithm, settings
        self.schema = replace(schema, has_propensity=False)
        self.inferred: Container[str] = ()  # which spaces were guessed from a dataset's values
        self.actions = DiscreteActions(space) if isinstance(space, Discrete) else ContinuousActions(space)
        self.preprocess = Preprocess(schema.observation_space, settings.frame_stack, settings.normalize_obs)
        task = Task(self.preprocess.example(), self.actions.size, isinstance(space, Discrete), parts)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seed(seed, "weights"))
            self.learner = algorithm.learner(task, settings)
        self.eval()

    def observe(self, fields: Mapping[str, Tensor], name: str = "obs") -> Any:
        return self.preprocess(spaces.unflatten(self.schema.observation_space, fields, name))

    def forward(self, state: Mapping[str, Tensor]) -> Tensor:
        mask = state.get("action_mask")
        return self.learner(self.observe(state), None if mask is None else mask != 0)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def tensors(self) -> list[Tensor]:
        return [*self.parameters(), *self.buffers()]

    def uses_torch_optim(self) -> bool:
        return any(isinstance(module, Optimizer) and module.external is not None for module in self.modules())

    def example_state(self, leading: tuple[int, ...], rng: np.random.Generator) -> Columns:
        """Made-up observations, to trace and try engines with before there are real ones."""
        state, normalizers = {}, dict(self.preprocess.normalizers())
        for name, leaf in self.schema.observed().items():
            frames = (self.settings.frame_stack,) if self.settings.frame_stack > 1 and name != "action_mask" else ()
            shape, dtype = (*leading, *frames, *spaces.shape_of(leaf)), delivered_dtype(name, leaf)
            low, high = spaces.id_range(leaf) or (0, 1)
            values = rng.standard_normal(shape) if dtype.kind == "f" else rng.integers(low, high + 1, shape)
            if dtype.kind == "f" and name in normalizers:
                values = values / normalizers[name].scale.numpy(force=True) + normalizers[name].mean.numpy(force=True)
            state[name] = values.astype(dtype)
        return state

    def load(self, weights: Mapping[str, Tensor], source: object) -> None:
        """Take weights, targets and normalisers. An optimiser's state is taken where it fits."""
        optimizers = tuple(f"{name}." for name, module in self.named_modules() if isinstance(module, Optimizer))
        own = self.state_dict()
        for name, tensor in own.items():
            if not name.startswith(optimizers) and (name not in weights or weights[name].shape != tensor.shape):
                raise OffrlError(f'The weights in {source} do not fit this network at "{name}". Use the same one.')
        self.load_state_dict(weights, strict=False)
