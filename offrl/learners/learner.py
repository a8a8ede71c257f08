"""What every learner is given, and what it must offer."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from offrl.errors import OffrlError, whole_number
from offrl.learners.building import Builder, Task
from offrl.nets.batch import Batch
from offrl.nets.choices import Choice, Choices
from offrl.nets.networks import ACTIVATIONS, Twins, legal
from offrl.nets.optimizer import MOMENTS, Average, Optimizer
from offrl.settings import setting

Tensors: TypeAlias = dict[str, Tensor]
EVERY_KIND_OF_ACTION: tuple[str, ...] = ("discrete", "factored", "continuous", "unbounded", "mixed")
GIVEN_STATE = ("step", "last_action", "last_reward")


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
    clip_grad_norm: float = setting(0.0, "Scale the gradient down to this norm. 0: never.")
    clip_grad_value: float = setting(0.0, "Clip each element of the gradient to this size. 0: never.")
    embed_over: int | None = setting(
        None, "Embed a log's columns of more labels. 0: never. auto: 256, but 0 with your own modules.", structural=True
    )


@dataclass(frozen=True)
class BuiltInSettings(LearnerSettings):
    """More settings of every built-in learner. A user's learner is free to give these names its own meaning."""

    dropout: float = setting(0.0, "Share of each hidden layer's outputs that an update drops.", most=0.99)
    weight_decay: float = setting(0.0, "Decay of all weights apart from their gradient, as in AdamW.")
    random_shift: int = setting(0, "Move each image in an update by up to so many pixels each way, as in DrQ.")


@dataclass(frozen=True)
class ActorSettings(BuiltInSettings):
    """More settings of the built-in learners whose policy is an actor, but for `ppo`."""

    chunk: int = setting(
        1, "Steps of continuous action that the policy plans at once.", least=1, most=256, structural=True
    )
    average_over: int = setting(0, "Act with the actor's weights averaged over about so many updates. 0: the latest.")


@dataclass(frozen=True)
class ActorCriticSettings(ActorSettings):
    """More settings of those that also have critics."""

    shared_encoder: bool = setting(False, "One encoder for all networks, which the critics train.", structural=True)


class Progress(NamedTuple):
    """Environment steps taken so far, and in all."""

    steps: int
    total: int


class Learner(nn.Module):
    """An algorithm: define `forward` and `update`, and `explore` to train online.

    All of its state is in parameters and buffers. It sees observations preprocessed, discrete actions as 0..n-1
    and continuous ones as vectors in -1..1.

    Attribute names matter: fine-tuning into another learner carries over the networks and optimisers that have the
    same name in both, and a `target_x` or `averaged_x` that is new starts as a copy of `x`.
    """

    Settings: ClassVar[type[LearnerSettings]] = LearnerSettings
    ACTIONS: ClassVar[tuple[str, ...]] = ("discrete", "continuous", "unbounded")
    """The kinds of action that it takes, of these and "factored" and "mixed". Continuous actions have bounds."""
    PARTS: ClassVar[tuple[str, ...]] = ("encoder", "init", "optimizer")
    """What a user may pass from Python."""
    POLICY: ClassVar[tuple[str, ...]] = ()
    """The networks that `forward` uses. Fine-tuning can switch to it from a learner that has these too."""
    WARM_START: ClassVar[Mapping[str, Any]] = {}
    """Defaults for going online with a policy that is already trained."""
    WARM_START_WITHOUT: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """By a network's name, more such defaults for when the run that is fine-tuned does not have that network."""
    SCORES_ARE_LOGITS: ClassVar[bool] = False
    """Whether a softmax of `forward` gives discrete actions' probabilities. `predict` and `export` then offer them."""
    NEEDS_REWARD: ClassVar[bool] = True
    """Whether `update` reads the reward. If so, it is refused data that has none."""
    SCALED_TO_DATA: ClassVar[bool] = False
    """Whether `reward_scale` is `auto` by default, and -1..1 stands for the logged actions if bounds are far wider."""
    POWERS_OF_REWARD: ClassVar[Mapping[str, int]] = {}
    """The metrics besides `q_mean`, and the settings, whose unit is a power of the reward's: 2 for a squared error."""
    VARIANTS: ClassVar[tuple[Hashable, ...]] = (None,)
    """Every value that `variant` returns."""
    USES_NOISE: ClassVar[bool] = False
    """Whether `update` gets `inputs["noise"]`: standard normal, and shaped like a batch of actions."""
    ROLLOUT_INPUTS: ClassVar[tuple[str, ...]] = ()
    """What `assess` returns. A learner that names any is on-policy, and learns from rollouts and not from replay."""

    def __init__(self, task: Task, settings: Any) -> None:
        super().__init__()
        self._average: Average = list  # data-parallel training puts a mean over ranks here
        self._own_acting_state: dict[str, np.ndarray] | None = None
        self._batch_needs: dict[str, Any] = {}
        self._value_centre = 0.0  # what the model has taken off every value
        self._limited_centre = 0.0
        self.task = task
        self.settings = settings

    @staticmethod
    def implied(given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that follow from those given, unless they are given too."""
        return {}

    # Acting

    def forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        """Run the policy: give continuous actions, or a score for each discrete one, of which the highest is taken."""
        raise NotImplementedError

    def keep_state(self, **initial: Tensor | float) -> None:
        """Make this a policy with state, which acts by `forward_with_state`. Call it in `__init__`.

        Each argument names an entry of the state, and gives its value for one environment at an episode's start.
        """
        if taken := initial.keys() & GIVEN_STATE:
            raise OffrlError(f'Every state has "{min(taken)}" already. Give keep_state another name for it.')
        if learned := [name for name, value in initial.items() if isinstance(value, Tensor) and value.requires_grad]:
            raise OffrlError(
                f'The state "{learned[0]}" would begin with its value of now, whatever is learned. '
                'In forward_with_state, take your parameter where state["step"] is 0.'
            )
        values = {name: torch.as_tensor(value, dtype=torch.float32) for name, value in initial.items()}
        if empty := [name for name, value in values.items() if not value.numel()]:
            raise OffrlError(f'The state "{empty[0]}" holds no values. Leave it out of keep_state.')
        self._own_acting_state = {name: value.numpy(force=True).copy() for name, value in values.items()}

    def forward_with_state(self, obs: Any, mask: Tensor | None, state: Tensors) -> tuple[Tensor, Tensors]:
        """Run a policy that keeps state. Return what `forward` would, and the entries of the state that change.

        `state` has a row for each environment. Beside the entries of `keep_state` it has `step`, `last_action` and
        `last_reward`, which are all 0 at an episode's start.
        """
        raise OffrlError(f"{type(self).__name__} calls keep_state, so define its forward_with_state(obs, mask, state).")

    def q_values(self, obs: Any) -> Tensor | None:
        """Return each discrete action's value, if the learner has one. For factored actions, each level's."""
        return None

    def value_of_action(self, obs: Any, action: Tensor) -> Tensor | None:
        """Return the value of each row's action, if the learner has one. Unless overridden, it is from `q_values`."""
        values = self.q_values(obs) if self.task.discrete else None
        return None if values is None else Choices(self.task.levels).value(values, action)

    def exploring_forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        """Return the scores that `explore` is given."""
        return self(obs, mask)

    def explore(
        self, scores: np.ndarray, mask: np.ndarray | None, progress: Progress, rng: np.random.Generator
    ) -> Choice:
        """Choose the actions to take while training online."""
        raise NotImplementedError

    def renew_exploration(self, recent: Callable[[], Batch | None], rng: np.random.Generator) -> None:
        """Redraw any noise that lasts for many steps, such as noise on the weights.

        It is called before each online episode of an off-policy learner, and now and then in a long one.
        `recent` gives the latest rows, if there are any.
        """

    def exploration(self, progress: Progress) -> dict[str, float]:
        """Return values to log about exploring."""
        return {}

    # Learning

    def ask_for(
        self,
        *,
        sequence_length: int | None = None,
        lookback: int = 0,
        returns_to_go: bool = False,
        favor_best: float = 0.0,
    ) -> None:
        """Say what batches must hold, as for a `Loader`. Call it in `__init__`.

        With `favor_best`, `inputs["episode_weight"]` weighs each row by its episode's return, as in `rebrac`.
        """
        if self.ROLLOUT_INPUTS:
            raise OffrlError(f"{type(self).__name__} is on-policy, and rollouts hold no sequences or returns-to-go.")
        self._batch_needs = {
            "sequence_length": sequence_length,
            "lookback": lookback,
            "returns_to_go": returns_to_go,
            "favor_best": favor_best,
        }

    def variant(self, update: int) -> Hashable:
        """Say which branch the update with this number, counted from 1, takes."""
        return None

    def update(self, batch: Batch, inputs: Tensors, variant: Any) -> Tensors:
        """Take one gradient step. Return scalars to log, and under "td_error" a value for each row to prioritise by.

        Engines trace this once and replay it. So it changes state only in place, never reads a tensor's value in
        Python, and branches only on `variant` and settings. `inputs["progress"]` is the share of the phase that is
        over, and `inputs["lr_scale"]` the share of the learning rate that is left.
        """
        raise NotImplementedError

    def mean_over_batch(self, values: Tensor) -> Tensor:
        """Return the mean of `values`, without a gradient. In data-parallel training, it covers all ranks' rows."""
        return self._average([values.detach().mean()])[0]

    def size_of_values(self, values: Tensor, *, limit_reward_offset: bool = True) -> Tensor:
        """Return the mean size of a batch's values before they were centred. Dividing by it takes out their unit.

        A large constant in every reward would dwarf all differences of value. With `limit_reward_offset`, it counts
        only up to a few times the rewards' spread.
        """
        offset = self._limited_centre if limit_reward_offset else self._value_centre
        return self.mean_over_batch((values + offset).abs()) + 1e-8

    def _uncentred_reward(self, batch: Batch) -> Tensor:
        """Return a batch's rewards with only their scale changed."""
        return batch.reward + self._value_centre * (1 - batch.discount)

    def assess(self, rollout: Batch, lanes: int, returns_so_far: np.ndarray) -> dict[str, np.ndarray]:
        """Compute more `inputs` for each row of a rollout, which runs step after step, with a row for each lane.

        A row of weight 0 is no transition. `returns_so_far` are each row's discounted sum of its episode's rewards up
        to it. This runs once a rollout, in eager PyTorch.
        """
        raise NotImplementedError

    # Building

    def make_network(self, part: str, outputs: int, *, inputs: int = 0, dropout: float | None = None) -> nn.Module:
        """Make a network from observations to `outputs` values.

        It is the user's module called `part`, or else an encoder and an MLP. With `inputs`, it is always the latter,
        and takes a vector of so many values after the observations.
        """
        builder = _builder(self, dropout)
        return builder.joined(part, inputs, outputs) if inputs else builder.network(part, outputs)

    def make_critics(self) -> Twins:
        """Make twin critics.

        Each maps observations to every discrete action's value, or observations and continuous actions to one value.
        """
        return _builder(self).critics()

    def make_ensemble(self, members: int, *, dropout: float | None = None) -> nn.Module:
        """Make N critics as one batched network.

        From observations and continuous actions it gives (N, rows). For discrete actions it takes only the
        observations, and gives (N, rows, actions).
        """
        return _builder(self, dropout).ensemble(whole_number("members", members))

    def make_optimizer(
        self, parameters: Iterable[Tensor], lr: float, *, weight_decay: float | None = None
    ) -> Optimizer:
        """Make an optimiser that follows the run's settings, and whose state is saved in checkpoints."""
        settings = self.settings
        rule = self.task.parts.get("optimizer", settings.optimizer)
        return Optimizer(
            parameters,
            lr,
            rule,
            clip_grad_norm=settings.clip_grad_norm,
            clip_grad_value=settings.clip_grad_value,
            weight_decay=built_in_settings(settings).weight_decay if weight_decay is None else weight_decay,
        )

    def as_policy(self, outputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """Turn an actor's outputs into what `forward` returns: scores of legal actions, or actions within bounds."""
        if self.task.discrete:
            return legal(outputs, mask)
        if not self.task.bounded:
            return outputs
        if not self.task.levels:
            return outputs.tanh()
        logits, amounts = Choices(self.task.levels).split_scores(outputs)
        return torch.cat([logits, amounts.tanh()], dim=1)


def built_in_settings(settings: LearnerSettings) -> BuiltInSettings:
    """Return a built-in learner's settings, or their defaults for any other."""
    return settings if isinstance(settings, BuiltInSettings) else BuiltInSettings()


def _builder(learner: Learner, dropout: float | None = None) -> Builder:
    return Builder(
        learner.task, learner.settings, built_in_settings(learner.settings).dropout if dropout is None else dropout
    )
