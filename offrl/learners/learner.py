"""What every learner is given, and what it must offer."""

import copy
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from offrl.errors import OffrlError
from offrl.nets.batch import Batch
from offrl.nets.networks import ACTIVATIONS, Encoder, mlp
from offrl.nets.optimizer import MOMENTS, Optimizer
from offrl.settings import setting

Tensors: TypeAlias = dict[str, Tensor]
Choice: TypeAlias = tuple[np.ndarray, np.ndarray | None]
"""An action for each row, and its probability where that is known."""


@dataclass(frozen=True)
class LearnerSettings:
    gamma: float = setting(0.99, "Discount factor.", most=1)
    lr: float = setting(1e-3, "Learning rate at the start of a phase.")
    lr_final: float = setting(1.0, "Share of the learning rate left at a phase's end; it falls linearly.", most=1)
    batch_size: int = setting(256, "Rows in one update.", least=1)
    hidden: tuple[int, ...] = setting((256, 256), "Widths of the hidden layers.", least=1, structural=True)
    activation: str = setting("relu", "Of the hidden layers.", choices=tuple(ACTIVATIONS), structural=True)
    normalize_obs: bool = setting(False, "Standardise Box observations, other than images.", structural=True)
    frame_stack: int = setting(1, "Observations that the policy sees at once.", least=1, most=32, structural=True)
    optimizer: str = setting("adam", "From Python, also a torch.optim class.", choices=tuple(MOMENTS))
    clip_norm: float = setting(0.0, "Scale the gradient down to this norm. 0: never.")
    clip_value: float = setting(0.0, "Clip each element of the gradient to this size. 0: never.")


@dataclass(frozen=True)
class Task:
    example_obs: Any
    """A preprocessed batch of two observations."""
    action_size: int
    """The number of discrete actions, or of continuous dimensions."""
    discrete: bool
    parts: Mapping[str, Any]
    """Modules and functions that the user passed in place of the built-in ones."""


class Progress(NamedTuple):
    """Environment steps taken so far, and in all."""

    steps: int
    total: int


class Learner(nn.Module):
    """An algorithm. All of its state is in parameters and buffers.

    It sees observations preprocessed, discrete actions as 0..n-1 and continuous ones as vectors in -1..1.
    """

    Settings: ClassVar[type[LearnerSettings]] = LearnerSettings
    ACTIONS: ClassVar[tuple[str, ...]] = ("discrete", "continuous")
    PARTS: ClassVar[tuple[str, ...]] = ("encoder", "optimizer")
    """What a user may pass from Python."""
    WARM_START: ClassVar[Mapping[str, Any]] = {}
    """Defaults for going online with a policy that is already trained."""
    VARIANTS: ClassVar[tuple[Hashable, ...]] = (None,)
    """Every value that `variant` returns."""

    def __init__(self, task: Task, settings: Any) -> None:
        super().__init__()
        self.task, self.settings = task, settings

    @staticmethod
    def implied(given: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that follow from those given, unless they are given too."""
        return {}

    def forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        """The policy: continuous actions, or a score for each discrete one, of which the highest is taken."""
        raise NotImplementedError

    def q_values(self, obs: Any) -> Tensor | None:
        """Each discrete action's value, if the learner has one."""
        return None

    def explore(
        self, scores: np.ndarray, mask: np.ndarray | None, progress: Progress, rng: np.random.Generator
    ) -> Choice:
        """What to do while training online, given the result of `forward`."""
        raise NotImplementedError

    def exploration(self, progress: Progress) -> dict[str, float]:
        """Values to log about exploring."""
        return {}

    def variant(self, update: int) -> Hashable:
        """Which branch the update with this number, counted from 1, takes."""
        return None

    def update(self, batch: Batch, inputs: Tensors, variant: Any) -> Tensors:
        """One gradient step. Returns scalars to log, and under "td_error" a value for each row to prioritise by.

        Engines trace this once and replay it. So it changes state only in place, never reads a tensor's
        value in Python, and branches only on `variant` and settings. `inputs["lr_scale"]` is the scheduled
        share of the learning rate.
        """
        raise NotImplementedError

    def make_network(self, part: str, outputs: int) -> nn.Module:
        """The user's module called `part`, or else an encoder and an MLP."""
        if part in self.task.parts:
            network = self.user_module(part)
            if (shape := tuple(self.probe(part, network).shape)) != (2, outputs):
                raise OffrlError(f"{part} gives the shape {shape} for 2 observations, and must give (2, {outputs}).")
            return network
        encoder, features = self.make_encoder()
        return nn.Sequential(encoder, mlp([features, *self.settings.hidden, outputs], self.settings.activation))

    def make_encoder(self) -> tuple[nn.Module, int]:
        """A module from observations to feature vectors, and the length of those."""
        encoder = self.user_module("encoder") if "encoder" in self.task.parts else Encoder(self.task.example_obs)
        if (features := self.probe("encoder", encoder)).dim() != 2:
            raise OffrlError(f"encoder gives the shape {tuple(features.shape)}, and must give a vector a row.")
        return encoder, features.shape[1]

    def make_optimizer(self, parameters: Iterable[Tensor], lr: float) -> Optimizer:
        settings = self.settings
        rule = self.task.parts.get("optimizer", settings.optimizer)
        return Optimizer(parameters, lr, rule, clip_norm=settings.clip_norm, clip_value=settings.clip_value)

    def user_module(self, part: str) -> nn.Module:
        """A copy of the module that the user passed, or what their function builds."""
        given = self.task.parts[part]
        rule = f"{part} must be an nn.Module, or a function without arguments that makes one."
        try:
            module = copy.deepcopy(given) if isinstance(given, nn.Module) else given()
        except TypeError as error:
            raise OffrlError(f"{rule} This one failed: {error}") from error
        if not isinstance(module, nn.Module):
            raise OffrlError(rule)
        return module.cpu()

    def probe(self, part: str, module: nn.Module, *more: Tensor) -> Tensor:
        """What a module makes of the example observations."""
        try:
            with torch.no_grad():
                output = module.eval()(self.task.example_obs, *more)
        except (RuntimeError, TypeError) as error:
            raise OffrlError(f"{part} cannot take a batch of these observations: {error}") from error
        if not isinstance(output, Tensor):
            raise OffrlError(f"{part} returns a {type(output).__name__}, and must return one tensor.")
        return output
