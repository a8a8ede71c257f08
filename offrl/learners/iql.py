"""Implicit Q-learning (Kostrikov et al., 2022), which never values an action that the data did not take."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from offrl.learners.building import make_distribution
from offrl.learners.learner import EVERY_KIND_OF_ACTION, ActorCriticSettings, Choice, Learner, Progress, Task, Tensors
from offrl.nets.batch import Batch
from offrl.nets.choices import Choices
from offrl.nets.losses import LOSSES, row_loss
from offrl.nets.networks import Target
from offrl.nets.steadying import Averaged
from offrl.settings import setting


@dataclass(frozen=True)
class IQLSettings(ActorCriticSettings):
    lr_end_factor: float = 0.0
    layer_norm: bool = True  # without it, values run away on narrow data
    normalize_obs: bool = True
    actor_lr: float | None = setting(None, "Learning rate of the actor. auto: lr.")
    loss: str = setting("mse", "On the TD error. From Python, also a function.", choices=tuple(LOSSES))
    tau: float = setting(0.005, "How far the target critics move at each update.", least=1e-9, most=1)
    expectile: float = setting(0.7, "Of Q that V follows. 0.5: the logging policy's value; near 1: the best.", most=1)
    beta: float | None = setting(3.0, "How strongly the actor prefers an advantage. auto: see relative_beta.")
    relative_beta: float = setting(3.0, "With beta=auto: beta times the spread of rewards or advantages.")
    max_weight: float = setting(100.0, "Largest weight of one row in the actor's loss.", least=1)


class IQL(Learner):
    """Learns a state value V, twin critics Q, and an actor that imitates actions by their advantage Q - V."""

    Settings = IQLSettings
    ACTIONS = EVERY_KIND_OF_ACTION
    PARTS = (*Learner.PARTS, "actor", "critic", "loss")
    POLICY = ("actor",)
    POWERS_OF_REWARD: ClassVar = {"loss": 2, "value_loss": 2, "beta": -1}
    SCORES_ARE_LOGITS = True
    settings: IQLSettings
    reward_moments: Tensor

    def __init__(self, task: Task, settings: IQLSettings) -> None:
        super().__init__(task, settings)
        self.actor = self.make_network("actor", task.action_size)
        self.critics = self.make_critics()
        self.value = self.make_network("value", 1)
        self.target_critics = Target(self.critics)
        self.averaged_actor = Averaged(self.actor, settings.average_over)
        self.choices = Choices(task.levels)
        self.distribution = make_distribution(task, std=0.5)
        if settings.beta is None:
            self.register_buffer("reward_moments", torch.zeros(2))

        actor_lr = settings.lr if settings.actor_lr is None else settings.actor_lr
        policy_parameters = [*self.actor.parameters(), *self.distribution.parameters()]
        self.policy_optimizer = self.make_optimizer(policy_parameters, actor_lr)
        self.critic_optimizer = self.make_optimizer([*self.critics.parameters(), *task.shared_weights], settings.lr)
        self.value_optimizer = self.make_optimizer(self.value.parameters(), settings.lr)
        self.loss = row_loss(task.parts.get("loss", settings.loss))

    def forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        actor = self.averaged_actor if self.settings.average_over else self.actor
        return self.as_policy(actor(obs), mask)

    def q_values(self, obs: Any) -> Tensor | None:
        return torch.minimum(*self.critics(obs)) if self.task.discrete else None

    def value_of_action(self, obs: Any, action: Tensor) -> Tensor:
        return torch.minimum(*self.twin_values(self.critics, obs, action))

    def explore(self, scores: np.ndarray, mask: Any, progress: Progress, rng: np.random.Generator) -> Choice:
        return self.distribution.sample(scores, rng)

    def twin_values(self, critics: Any, obs: Any, action: Tensor) -> list[Tensor]:
        """Return each twin's value of the action."""
        if self.task.discrete:
            return [self.choices.value(values, action) for values in critics(obs)]
        return critics(obs, action)

    def unit_of_advantage(self, advantage: Tensor, batch: Batch) -> Tensor:
        """Return the spread of advantages, or that of the recent rewards if it is larger.

        Advantages far below a sparse reward are mostly the critics' errors, and must not be blown up.
        """
        reward = self._uncentred_reward(batch)
        deviation = (reward - self.mean_over_batch(reward)).abs()
        moments = torch.stack([self.mean_over_batch(deviation), self.mean_over_batch(deviation.square())])
        self.reward_moments.lerp_(moments, 0.01)
        reward_spread = self.reward_moments[1] / (self.reward_moments[0] + 1e-8)  # each row counts by its deviation
        return torch.maximum(self.mean_over_batch(advantage.square()).sqrt(), reward_spread) + 1e-8

    def preference(self, advantage: Tensor, batch: Batch) -> Tensor:
        """Return each row's weight in the actor's loss."""
        settings = self.settings
        if settings.beta is None:
            exponent = settings.relative_beta * advantage / self.unit_of_advantage(advantage, batch)
        else:
            exponent = settings.beta * advantage
        return exponent.exp().clamp(max=settings.max_weight)

    def update(self, batch: Batch, inputs: Tensors, variant: None) -> Tensors:
        settings = self.settings
        lr_scale = inputs["lr_scale"]
        with torch.no_grad():
            logged_value = torch.minimum(*self.twin_values(self.target_critics, batch.obs, batch.action))
            target = batch.reward + batch.discount * self.value(batch.next_obs).squeeze(1)

        # V rises to an upper expectile of Q over the logged actions.
        advantage = logged_value - self.value(batch.obs).squeeze(1)
        side = torch.where(advantage > 0, settings.expectile, 1 - settings.expectile)
        value_loss = (batch.weight * side * advantage.square()).mean()
        self.value_optimizer.minimize(value_loss, lr_scale)

        # Q looks one step ahead to V.
        first, second = self.twin_values(self.critics, batch.obs, batch.action)
        loss = (batch.weight * (self.loss(first, target) + self.loss(second, target))).mean()
        self.critic_optimizer.minimize(loss, lr_scale)
        self.target_critics.follow(self.critics, settings.tau)

        # The actor imitates the logged actions, the better ones more.
        preference = self.preference(advantage.detach(), batch)
        log_prob = self.distribution.log_prob(self.as_policy(self.actor(batch.obs), batch.action_mask), batch.action)
        actor_loss = -(batch.weight * preference * log_prob).mean()
        self.policy_optimizer.minimize(actor_loss, lr_scale)
        self.distribution.constrain()
        self.averaged_actor.follow()

        return {
            "loss": loss,
            "value_loss": value_loss,
            "actor_loss": actor_loss,
            "q_mean": first.mean(),
            "td_error": target - first.detach(),
        }
