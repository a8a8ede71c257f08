"""Wraps a policy as one module, from raw observations to the environment's actions."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from offrl.data.schema import spaces
from offrl.models.model import STATE, Model
from offrl.replay.windows import delivered_dtype
from offrl.shipping.draws import Draw, GivenDraws, find_draws
from offrl.shipping.head import Head


class Graph(nn.Module):
    """Runs a model's greedy policy on plain tensors, as the exporters need.

    It takes a tensor for each of `inputs`, in these `dtypes`, and gives one for each of `outputs`. The inputs are the
    schema's observed columns and any state of the policy, of which each entry but the last reward is an output too.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        learner = model.learner
        self.model = model
        self.head = Head(model.actions)
        self.draws: dict[str, Draw] = {}
        self._shifted = list(model.preprocess.origins())
        self.dtypes = {name: delivered_dtype(name, leaf) for name, leaf in model.schema.observed().items()}
        self.dtypes |= {name: np.dtype(np.float64) for name in self._shifted if self.dtypes[name].kind == "f"}
        own_state = model.example_acting_state((1,), np.random.default_rng(0))
        self.dtypes |= {name: value.dtype for name, value in own_state.items()}
        self.inputs = list(self.dtypes)
        self.outputs = list(model.schema.actions())
        if model.actions.kind == "discrete":
            with torch.no_grad():
                if not model.untrained and learner.q_values(learner.task.example_obs) is not None:
                    self.outputs.append("q_values")
            if learner.SCORES_ARE_LOGITS:
                self.outputs.append("probabilities")
        if model.keeps_state:
            self.outputs += [f"next_{STATE}{name}" for name in model.initial_state]
        self.eval()

    def lift_draws(self) -> None:
        """Make further inputs of any random numbers that the policy draws."""
        model = self.model
        if not model.acts_at_random:
            return
        rng = np.random.default_rng(0)

        def run(rows: int) -> None:
            self.answer(model.example_state((rows,), rng) | model.example_acting_state((rows,), rng))

        self.draws = find_draws(run)
        self.dtypes |= dict.fromkeys(self.draws, np.dtype(np.float32))
        self.inputs = list(self.dtypes)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        state = dict(zip(self.inputs, inputs, strict=True))
        with GivenDraws([state.pop(name) for name in self.draws]) if self.draws else nullcontext():
            results = self._results(state)
        return tuple(results[name] for name in self.outputs)

    def _results(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in self._shifted:
            state[name] = state[name].double() - self.model.preprocess.parts[name].get_buffer("origin")
        scores, kept = self.model.step(state) if self.model.keeps_state else (self.model(state), {})
        columns, taken = self.head(scores)
        results: dict[str, Any] = dict(zip(self.model.actions.parts, columns, strict=True))
        if "q_values" in self.outputs:
            results["q_values"] = self.model.q_values(state)
        if "probabilities" in self.outputs:
            results["probabilities"] = scores.softmax(dim=1)
        if self.model.keeps_state:
            kept |= {"step": state[f"{STATE}step"] + 1, "last_action": taken}
            results |= {f"next_{STATE}{name}": value.clone() for name, value in kept.items()}  # no output is an input
        return results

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
