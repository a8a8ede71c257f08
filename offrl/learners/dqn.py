"""Deep Q-learning (Mnih et al., 2015), and with `cql_alpha` conservative Q-learning (Kumar et al., 2020)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from offrl.learners.learner import BuiltInSettings, Choice, Learner, Progress, Task, Tensors
from offrl.nets.batch import Batch
from offrl.nets.choices import Choices
from offrl.nets.exploration import boltzmann, epsilon_greedy
from offrl.nets.losses import LOSSES, row_loss
from offrl.nets.networks import Dueling, Target, legal
from offrl.nets.parameter_noise import ParameterNoise
from offrl.nets.steadying import Fading
from offrl.settings import setting


@dataclass(frozen=True)
class DQNSettings(BuiltInSettings):
    lr_end_factor: float = 0.0
    batch_size: int = 64
    hidden: tuple[int, ...] = (128, 128)
    target: str = setting("double", "How the next state is valued.", choices=("max", "double", "sarsa"))
    dueling: bool = setting(False, "Split Q into a state's value and actions' advantages.", structural=True)
    loss: str = setting("mse", "On the TD error. From Python, also a function.", choices=tuple(LOSSES))
    cql_alpha: float = setting(0.0, "Weight of the penalty on actions that the data did not take.")
    anchor_weight: float = setting(0.0, "More cql_alpha, which fades. See finetune.")
    anchor_half_life: int = setting(10_000, "Updates in which that halves.", least=1)
    target_interval: int = setting(100, "Updates between moves of the target network.", least=1)
    tau: float = setting(1.0, "How far the target network moves. 1: a copy.", least=1e-9, most=1)
    exploration: str = setting("epsilon", "How to act online.", choices=("epsilon", "boltzmann", "parameter_noise"))
    epsilon_start: float = setting(1.0, "Chance of a random action at the first step.", most=1)
    epsilon_end: float = setting(0.02, "Chance of a random action after epsilon_steps.", most=1)
    epsilon_steps: int | None = setting(None, "Steps over which epsilon falls. auto: a fifth of them.", least=1)
    temperature: float = setting(0.1, "Of Boltzmann exploration, in units of Q.", least=1e-9)
    noise_distance: float = setting(0.05, "KL divergence that parameter noise is scaled to reach.", least=1e-9)


def sarsa_weight(batch: Batch) -> Tensor:
    """Return how much each row counts with a SARSA target.

    A row that was cut off has no next action, and so no target. That leaves only the terminations among the rows at
    a time limit, which would make ending look likelier than it is. They count for a tenth: little beside other rows,
    and enough where a task always ends at its limit.
    """
    terminal_weight = torch.where(batch.truncated, 0.1, 1.0)
    last_row_weight = torch.where(batch.discount == 0, terminal_weight, 0.0)
    return torch.where(batch.has_next_action, 1.0, last_row_weight)


class DQN(Learner):
    """Learns a Q-network against a target copy of it, and takes the legal action of the highest value."""

    Settings = DQNSettings
    ACTIONS = ("discrete", "factored")
    PARTS = (*Learner.PARTS, "network", "loss")
    POLICY = ("q",)
    POWERS_OF_REWARD: ClassVar = {"loss": 2, "cql_alpha": 1, "temperature": 1}
    WARM_START: ClassVar = {"epsilon_start": 0.1}
    VARIANTS = (False, True)  # whether the target network moves
    settings: DQNSettings

    def __init__(self, task: Task, settings: DQNSettings) -> None:
        super().__init__(task, settings)
        if settings.dueling:
            self.q: nn.Module = nn.Sequential(self.make_network("network", 1 + task.action_size), Dueling())
        else:
            self.q = self.make_network("network", task.action_size)
        self.choices = Choices(task.levels)
        self.target_q = Target(self.q)
        self.anchor = Fading(settings.anchor_weight, settings.anchor_half_life)
        self.q_optimizer = self.make_optimizer(self.q.parameters(), settings.lr)
        self.loss = row_loss(task.parts.get("loss", settings.loss))
        self.noise = ParameterNoise(self.q, task.levels) if settings.exploration == "parameter_noise" else None

    @staticmethod
    def implied(given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that follow from those given.

        `tau` alone means Polyak averaging at every update, and `target_interval` alone means copies.
        """
        if "tau" in given:
            return {"target_interval": 1 if given["tau"] < 1 else DQNSettings.target_interval}
        return {"tau": 1.0} if "target_interval" in given else {}

    def forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        return legal(self.q(obs), mask)

    def q_values(self, obs: Any) -> Tensor:
        return self.q(obs)

    def exploring_forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        network = self.noise.perturbed if self.noise else self.q
        return legal(network(obs), mask)

    def renew_exploration(self, recent: Callable[[], Batch | None], rng: np.random.Generator) -> None:
        if self.noise:
            self.noise.perturb(self.q, rng)
            if batch := recent():
                self.noise.adapt(self.q, batch.obs, batch.action_mask, self.settings.noise_distance)

    def exploration(self, progress: Progress) -> dict[str, float]:
        settings = self.settings
        if self.noise:
            return {"noise_std": float(self.noise.std), "noise_distance": float(self.noise.distance)}
        if settings.exploration == "boltzmann":
            return {"temperature": settings.temperature}
        epsilon_steps = settings.epsilon_steps or progress.total / 5
        done = min(progress.steps / epsilon_steps, 1.0)
        return {"epsilon": settings.epsilon_start + (settings.epsilon_end - settings.epsilon_start) * done}

    def explore(
        self, scores: np.ndarray, mask: np.ndarray | None, progress: Progress, rng: np.random.Generator
    ) -> Choice:
        if self.noise:
            return self.choices.draw(lambda q: (q.argmax(axis=1), None), scores)
        if self.settings.exploration == "boltzmann":
            return self.choices.draw(lambda q: boltzmann(q, self.settings.temperature, rng), scores)
        epsilon = self.exploration(progress)["epsilon"]
        return self.choices.draw(lambda q: epsilon_greedy(q.argmax(axis=1), q.shape[1], mask, epsilon, rng), scores)

    def variant(self, update: int) -> bool:
        return update % self.settings.target_interval == 0

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        """Return the reward plus the target network's value of one next action. `target` says who chooses that."""
        next_values = self.target_q(batch.next_obs)
        if self.settings.target == "sarsa":  # the logging policy
            choice = batch.next_action
        elif self.settings.target == "double":  # the online network (van Hasselt et al., 2016)
            choice = self.choices.best(legal(self.q(batch.next_obs), batch.next_action_mask))
        else:
            choice = self.choices.best(legal(next_values, batch.next_action_mask))
        return batch.reward + batch.discount * self.choices.value(next_values, choice)

    def update(self, batch: Batch, inputs: Tensors, move_target: bool) -> Tensors:
        target = self.td_target(batch)
        values = self.q(batch.obs)
        value = self.choices.value(values, batch.action)
        losses = self.loss(value, target)
        td_error = target - value.detach()
        if self.settings.target == "sarsa":
            row_weight = sarsa_weight(batch)
            losses = losses * row_weight
            td_error = td_error * row_weight
        if self.settings.cql_alpha or self.anchor:
            alpha = self.settings.cql_alpha + self.anchor.advance()
            penalty = self.choices.logsumexp(legal(values, batch.action_mask)) - value
            losses = losses + alpha * penalty.relu()  # below 0 only if the action was illegal
        loss = (batch.weight * losses).mean()

        self.q_optimizer.minimize(loss, inputs["lr_scale"])
        if move_target:
            self.target_q.follow(self.q, self.settings.tau)
        return {"loss": loss, "q_mean": value.mean(), "td_error": td_error}
