"""ReBRAC (Tarasov et al., 2023): TD3 whose actor and whose targets both pay for straying from the logged actions.

`favor_best` and `average_over` are not in the paper. Nor is moving the actor at every update, without which it imitates
an expert too roughly.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from offrl.learners.learner import ActorCriticSettings, Choice, Learner, Progress, Task, Tensors
from offrl.nets.batch import Batch
from offrl.nets.networks import Target
from offrl.nets.steadying import Averaged
from offrl.settings import setting


@dataclass(frozen=True)
class ReBRACSettings(ActorCriticSettings):
    """Noise and distances are measured in halves of each action dimension's range."""

    lr_end_factor: float = 0.0
    layer_norm: bool = True
    normalize_obs: bool = True
    average_over: int = 2000
    bc_weight: float = setting(0.4, "Pull of the actor towards the logged action.")
    favor_best: float = setting(2.0, "How strongly the actor favours the episodes of high return. 0: not at all.")
    critic_penalty: float = setting(0.01, "Cost in the target of straying from the logged next action.")
    tau: float = setting(0.01, "How far the target networks move.", least=1e-9, most=1)
    target_interval: int = setting(1, "Updates between moves of the actor and the targets.", least=1)
    target_noise: float = setting(0.2, "Deviation of the noise on the target's action.")
    target_noise_clip: float = setting(0.5, "Largest size of that noise.")
    exploration_noise: float = setting(0.1, "Deviation of the noise on actions online.")


class ReBRAC(Learner):
    """Learns twin critics, and a deterministic actor that climbs the lower of them."""

    Settings = ReBRACSettings
    ACTIONS = ("continuous",)
    PARTS = (*Learner.PARTS, "actor", "critic")
    POLICY = ("actor",)
    POWERS_OF_REWARD: ClassVar = {"loss": 2, "critic_penalty": 1}
    VARIANTS = (False, True)  # whether the actor and the targets move
    settings: ReBRACSettings

    def __init__(self, task: Task, settings: ReBRACSettings) -> None:
        super().__init__(task, settings)
        self.actor = self.make_network("actor", task.action_size)
        self.critics = self.make_critics()
        self.target_actor = Target(self.actor)
        self.target_critics = Target(self.critics)
        self.averaged_actor = Averaged(self.actor, settings.average_over, settings.target_interval)
        self.actor_optimizer = self.make_optimizer(self.actor.parameters(), settings.lr)
        self.critic_optimizer = self.make_optimizer([*self.critics.parameters(), *task.shared_weights], settings.lr)
        self.ask_for(favor_best=settings.favor_best)

    def forward(self, obs: Any, mask: Tensor | None = None) -> Tensor:
        return self.averaged_actor(obs).tanh()

    def value_of_action(self, obs: Any, action: Tensor) -> Tensor:
        return torch.minimum(*self.critics(obs, action))

    def explore(self, scores: np.ndarray, mask: Any, progress: Progress, rng: np.random.Generator) -> Choice:
        return scores + self.settings.exploration_noise * rng.standard_normal(scores.shape), None

    def variant(self, update: int) -> bool:
        return update % self.settings.target_interval == 0

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        """Return the reward plus the lower of the twins' values at a smoothed action, less its cost of straying."""
        settings = self.settings
        noise = settings.target_noise * torch.randn_like(batch.action)
        noise = noise.clamp(-settings.target_noise_clip, settings.target_noise_clip)
        next_action = (self.target_actor(batch.next_obs).tanh() + noise).clamp(-1, 1)
        next_value = torch.minimum(*self.target_critics(batch.next_obs, next_action))
        distance = (next_action - batch.next_action).square().sum(dim=1) * batch.has_next_action
        return batch.reward + batch.discount * (next_value - settings.critic_penalty * distance)

    def actor_loss(self, batch: Batch, weight: Tensor | float) -> Tensor:
        """Weigh both terms alike, so that a row's `weight` says whom to imitate, and not how closely."""
        action = self.actor(batch.obs).tanh()
        value = self.value_of_action(batch.obs, action)
        distance = (action - batch.action).square().mean(dim=1)
        return (weight * (self.settings.bc_weight * distance - value / self.size_of_values(value))).mean()

    def update(self, batch: Batch, inputs: Tensors, moves_actor: bool) -> Tensors:
        target = self.td_target(batch)
        first, second = self.critics(batch.obs, batch.action)
        loss = (batch.weight * ((first - target).square() + (second - target).square())).mean()
        self.critic_optimizer.minimize(loss, inputs["lr_scale"])
        metrics = {"loss": loss, "q_mean": first.mean(), "td_error": target - first.detach()}

        if moves_actor:
            metrics["actor_loss"] = self.actor_loss(batch, inputs.get("episode_weight", 1.0))
            self.actor_optimizer.minimize(metrics["actor_loss"], inputs["lr_scale"])
            self.averaged_actor.follow()
            self.target_actor.follow(self.actor, self.settings.tau)
            self.target_critics.follow(self.critics, self.settings.tau)
        return metrics
