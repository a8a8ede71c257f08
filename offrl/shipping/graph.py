"""Wraps a policy as one module, from raw observations to the environment's actions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from offrl.data.schema import spaces
from offrl.models.model import STATE, Model
from offrl.nets.actions import ContinuousActions
from offrl.replay.windows import delivered_dtype


class Greedy(nn.Module):
    """Chooses the discrete action with the highest score."""

    def __init__(self, space: Discrete) -> None:
        super().__init__()
        self._start = int(space.start)

    def forward(self, scores: Tensor) -> Tensor:
        return scores.argmax(dim=1) + self._start

    def to_learner(self, action: Tensor) -> Tensor:
        return action - self._start


class Bounds(nn.Module):
    """Scales a learner's outputs from [-1, 1] to the action space, and keeps them inside it."""

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, space: Box) -> None:
        super().__init__()
        self._shape = spaces.shape_of(space)
        dtype = torch.float64 if space.dtype == np.float64 else torch.float32  # some runtimes have no float64
        for name, values in ContinuousActions(space).scaling().items():
            self.register_buffer(name, torch.tensor(values, dtype=dtype))

    def forward(self, outputs: Tensor) -> Tensor:
        scaled = outputs.to(self.radius.dtype) * self.radius + self.centre
        return scaled.maximum(self.low).minimum(self.high).reshape(-1, *self._shape)

    def to_learner(self, action: Tensor) -> Tensor:
        return ((action.reshape(action.shape[0], -1) - self.centre) / self.radius).float()


class Graph(nn.Module):
    """Runs a model's greedy policy on plain tensors, as the exporters need.

    It takes a tensor for each of `inputs`, in these `dtypes`, and gives one for each of `outputs`. The inputs are the
    schema's observed columns and any state of the policy, of which each entry but the last reward is an output too.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        space = model.schema.action_space
        learner = model.learner
        assert isinstance(space, Discrete | Box)
        self.model = model
        self.head = Greedy(space) if isinstance(space, Discrete) else Bounds(space)
        self._shifted = list(model.preprocess.origins())
        self.dtypes = {name: delivered_dtype(name, leaf) for name, leaf in model.schema.observed().items()}
        self.dtypes |= {name: np.dtype(np.float64) for name in self._shifted if self.dtypes[name].kind == "f"}
        own_state = model.example_acting_state((1,), np.random.default_rng(0))
        self.dtypes |= {name: value.dtype for name, value in own_state.items()}
        self.inputs = list(self.dtypes)
        self.outputs = ["action"]
        if isinstance(space, Discrete):
            with torch.no_grad():
                if not model.untrained and learner.q_values(learner.task.example_obs) is not None:
                    self.outputs.append("q_values")
            if learner.SCORES_ARE_LOGITS:
                self.outputs.append("probabilities")
        if model.keeps_state:
            self.outputs += [f"next_{STATE}{name}" for name in model.initial_state]
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        state = dict(zip(self.inputs, inputs, strict=True))
        for name in self._shifted:
            state[name] = state[name].double() - self.model.preprocess.parts[name].get_buffer("origin")
        scores, kept = self.model.step(state) if self.model.keeps_state else (self.model(state), {})
        results = {"action": self.head(scores)}
        if "q_values" in self.outputs:
            results["q_values"] = self.model.learner.q_values(self.model.observe(state))
        if "probabilities" in self.outputs:
            results["probabilities"] = scores.softmax(dim=1)
        if self.model.keeps_state:
            kept |= {"step": state[f"{STATE}step"] + 1, "last_action": self.head.to_learner(results["action"])}
            results |= {f"next_{STATE}{name}": value.clone() for name, value in kept.items()}  # no output is an input
        return tuple(results[name] for name in self.outputs)

    @torch.no_grad()
    def answer(self, state: spaces.Columns) -> spaces.Columns:
        """Run the graph from named arrays to named arrays."""
        results = self(*(torch.tensor(state[name]) for name in self.inputs))
        return {name: result.numpy() for name, result in zip(self.outputs, results, strict=True)}

    def drop_unused(self, example: Sequence[Tensor]) -> None:
        """Remove targets, critics and optimisers, or whatever else a call does not touch. This alters the model."""
        with torch.no_grad(), _UsedTensors() as used:
            self(*example)
        for module in self.modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if id(tensor) in used.tensors:
                    tensor.requires_grad_(False)
                    tensor.data = tensor.detach().clone()  # a view would save all of its base
                else:
                    setattr(module, name, None)


class _UsedTensors(TorchFunctionMode):
    """Collects, by id, every tensor that is passed to a torch function while the mode is active."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for argument in [*args, *kwargs.values()]:
            parts = argument if isinstance(argument, list | tuple) else [argument]
            for part in parts:
                if isinstance(part, Tensor):
                    self.tensors[id(part)] = part
        return func(*args, **kwargs)
