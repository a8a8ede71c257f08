"""What every learner is given, and what it must offer."""

import copy
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from offrl.errors import OffrlError
from offrl.nets.batch import Batch
from offrl.nets.networks import ACTIVATIONS, Critic, Encoder, Twins, legal, mlp
from offrl.nets.optimizer import MOMENTS, Optimizer
from offrl.settings import setting

Tensors: TypeAlias = dict[str, Tensor]
Choice: TypeAlias = tuple[np.ndarray, np.ndarray | None]
"""An action for each row, and its probability where that is known."""


@dataclass(frozen=True)
class LearnerSettings:
    """The settings of every learner. Subclass it as a frozen dataclass to add your own."""

    gamma: float = setting(0.99, "Discount factor.", most=1)
    lr: float = setting(1e-3, "Learning rate at the start of a phase.")
    lr_end_factor: float = setting(1.0, "Share of the learning rate left at a phase's end; it falls linearly.", most=1)
    batch_size: int = setting(256, "Rows in one update.", least=1)
    hidden: tuple[int, ...] = setting((256, 256), "Widths of the hidden layers.", least=1, structural=True)
    activation: str = setting("relu", "Of the hidden layers.", choices=tuple(ACTIVATIONS), structural=True)
    layer_norm: bool = setting(False, "LayerNorm in every network but the actor.", structural=True)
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
    bounded: bool = True
    """False for continuous actions of which some dimension lacks a bound."""


class Progress(NamedTuple):
    """Environment steps taken so far, and in all."""

    steps: int
    total: int


class Learner(nn.Module):
    """An algorithm: define `forward` and `update`, and `explore` to train online.

    All of its state is in parameters and buffers. It sees observations preprocessed, discrete actions as 0..n-1
    and continuous ones as vectors in -1..1.
    """

    Settings: ClassVar[type[LearnerSettings]] = LearnerSettings
    ACTIONS: ClassVar[tuple[str, ...]] = ("discrete", "continuous", "unbounded")
    """The kinds of action that it takes. Continuous actions have bounds."""
    PARTS: ClassVar[tuple[str, ...]] = ("encoder", "init", "optimizer")
    """What a user may pass from Python."""
    POLICY: ClassVar[tuple[str, ...]] = ()
    """The networks that `forward` uses. Fine-tuning can switch to it from a learner that has these too."""
    WARM_START: ClassVar[Mapping[str, Any]] = {}
    """Defaults for going online with a policy that is already trained."""
    VARIANTS: ClassVar[tuple[Hashable, ...]] = (None,)
    """Every value that `variant` returns."""
    USES_NOISE: ClassVar[bool] = False
    """Whether `update` gets `inputs["noise"]`: standard normal, and shaped like a batch of actions."""
    ROLLOUT_INPUTS: ClassVar[tuple[str, ...]] = ()
    """What `assess` returns. A learner that names any is on-policy, and learns from rollouts and not from replay."""

    def __init__(self, task: Task, settings: Any) -> None:
        super().__init__()
        self.task, self.settings = task, settings

    @staticmethod
    def implied(given: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that follow from those given, unless they are given too."""
        return {}

    # Acting

    def forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        """The policy: continuous actions, or a score for each discrete one, of which the highest is taken."""
        raise NotImplementedError

    def q_values(self, obs: Any) -> Tensor | None:
        """Each discrete action's value, if the learner has one."""
        return None

    def exploring_forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        """The scores that `explore` is given."""
        return self(obs, mask)

    def explore(
        self, scores: np.ndarray, mask: np.ndarray | None, progress: Progress, rng: np.random.Generator
    ) -> Choice:
        """What to do while training online."""
        raise NotImplementedError

    def start_episode(self, recent: Callable[[], Batch | None], rng: np.random.Generator) -> None:
        """Called before each online episode of an off-policy learner. `recent` gives the latest rows, if any."""

    def exploration(self, progress: Progress) -> dict[str, float]:
        """Values to log about exploring."""
        return {}

    # Learning

    def variant(self, update: int) -> Hashable:
        """Which branch the update with this number, counted from 1, takes."""
        return None

    def update(self, batch: Batch, inputs: Tensors, variant: Any) -> Tensors:
        """One gradient step. Returns scalars to log, and under "td_error" a value for each row to prioritise by.

        Engines trace this once and replay it. So it changes state only in place, never reads a tensor's value in
        Python, and branches only on `variant` and settings. `inputs["progress"]` is the share of the phase that is
        over, and `inputs["lr_scale"]` the share of the learning rate that is left.
        """
        raise NotImplementedError

    def assess(self, rollout: Batch, lanes: int, returns_so_far: np.ndarray) -> dict[str, np.ndarray]:
        """More `inputs` for each row of a rollout: step after step, with a row for each lane.

        A row of weight 0 is no transition. `returns_so_far` are each row's discounted sum of its episode's rewards up
        to it. This runs once a rollout, in eager PyTorch.
        """
        raise NotImplementedError

    # Building

    def make_network(self, part: str, outputs: int) -> nn.Module:
        """From observations to `outputs` values: the user's module called `part`, or else an encoder and an MLP."""
        if part in self.task.parts:
            return self._checked(part, self._user_module(part), [(2, outputs)])
        encoder, features = self._make_encoder()
        return self._initialized(nn.Sequential(encoder, self._make_mlp(part, features, outputs)))

    def make_critics(self) -> Twins:
        """Twins, from observations to each discrete action's value, or from those and continuous actions to one."""
        critics = Twins(self._make_critic() for _ in range(2))
        if isinstance(self.task.parts.get("critic"), nn.Module):  # two copies of one module would never differ
            for layer in critics[1].modules():
                if callable(reset := getattr(layer, "reset_parameters", None)):
                    reset()
            self._initialized(critics[1])
        return critics

    def make_optimizer(self, parameters: Iterable[Tensor], lr: float) -> Optimizer:
        settings = self.settings
        rule = self.task.parts.get("optimizer", settings.optimizer)
        return Optimizer(parameters, lr, rule, clip_norm=settings.clip_norm, clip_value=settings.clip_value)

    def as_policy(self, outputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """An actor's outputs as `forward` returns them: scores of the legal actions, or actions within bounds."""
        if self.task.discrete:
            return legal(outputs, mask)
        return outputs.tanh() if self.task.bounded else outputs

    def _make_critic(self) -> nn.Module:
        size = self.task.action_size
        if self.task.discrete:
            return self.make_network("critic", size)
        if "critic" in self.task.parts:
            return self._checked("critic", self._user_module("critic"), [(2, 1), (2,)], torch.zeros(2, size))
        encoder, features = self._make_encoder()
        return self._initialized(Critic(encoder, self._make_mlp("critic", features + size, 1)))

    def _make_mlp(self, part: str, inputs: int, outputs: int) -> nn.Module:
        settings = self.settings
        return mlp([inputs, *settings.hidden, outputs], settings.activation, settings.layer_norm and part != "actor")

    def _make_encoder(self) -> tuple[nn.Module, int]:
        encoder = self._user_module("encoder") if "encoder" in self.task.parts else Encoder(self.task.example_obs)
        if (features := self._probe("encoder", encoder)).dim() != 2:
            raise OffrlError(f"encoder gives the shape {tuple(features.shape)}, and must give a vector a row.")
        return encoder, features.shape[1]

    def _initialized(self, network: nn.Module) -> nn.Module:
        with torch.no_grad():
            return network.apply(self.task.parts["init"]) if "init" in self.task.parts else network

    def _user_module(self, part: str) -> nn.Module:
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

    def _checked(self, part: str, module: nn.Module, shapes: list[tuple[int, ...]], *more: Tensor) -> nn.Module:
        if (shape := tuple(self._probe(part, module, *more).shape)) not in shapes:
            raise OffrlError(f"{part} gives the shape {shape} for 2 observations, and must give {shapes[0]}.")
        return self._initialized(module)

    def _probe(self, part: str, module: nn.Module, *more: Tensor) -> Tensor:
        """What a module makes of the example observations."""
        try:
            with torch.no_grad():
                output = module.eval()(self.task.example_obs, *more)
        except (RuntimeError, TypeError) as error:
            raise OffrlError(f"{part} cannot take a batch of these observations: {error}") from error
        if not isinstance(output, Tensor):
            raise OffrlError(f"{part} returns a {type(output).__name__}, and must return one tensor.")
        return output
