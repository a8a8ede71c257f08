"""TD3 (Fujimoto et al., 2018), and with `bc_weight` TD3+BC (Fujimoto and Gu, 2021)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from offrl.learners.learner import ActorCriticSettings, Choice, Learner, Progress, Task, Tensors
from offrl.nets.batch import Batch
from offrl.nets.losses import LOSSES, row_loss
from offrl.nets.networks import Target
from offrl.nets.steadying import Averaged, Fading
from offrl.settings import setting


@dataclass(frozen=True)
class TD3Settings(ActorCriticSettings):
    """Noise is measured in halves of each action dimension's range."""

    lr: float = setting(5e-4, "Learning rate of the critics, and of the actor unless actor_lr is set.")
    actor_lr: float | None = setting(None, "Learning rate of the actor. auto: lr.")
    loss: str = setting("mse", "On the TD error. From Python, also a function.", choices=tuple(LOSSES))
    tau: float = setting(0.005, "How far the target networks move.", least=1e-9, most=1)
    target_interval: int = setting(2, "TD3's delay: updates between moves of the actor and the targets.", least=1)
    target_noise: float = setting(0.2, "Deviation of the noise on the target's action.")
    target_noise_clip: float = setting(0.5, "Largest size of that noise.")
    exploration_noise: float = setting(0.1, "Deviation of the noise on actions online, in halves of their range.")
    actor_warmup: int = setting(0, "Updates before the actor first moves. After bc or ppo, the default is 2000.")
    bc_weight: float = setting(0.0, "Pull of the actor towards the logged action: 1 / alpha of TD3+BC.")
    limit_reward_offset: bool = setting(True, "Keep a large constant in the rewards from strengthening bc_weight.")
    critic_penalty: float = setting(0.0, "Cost in the target of straying from the logged next action.")
    anchor_weight: float = setting(0.0, "More bc_weight, which fades. See finetune.")
    anchor_half_life: int = setting(20_000, "Updates in which that halves.", least=1)


class TD3(Learner):
    """Learns twin critics, and at longer intervals a deterministic actor that climbs the first of them."""

    Settings = TD3Settings
    ACTIONS = ("continuous",)
    PARTS = (*Learner.PARTS, "actor", "critic", "loss")
    POLICY = ("actor",)
    POWERS_OF_REWARD: ClassVar = {"loss": 2, "critic_penalty": 1}
    WARM_START_WITHOUT: ClassVar = {"critics": {"actor_warmup": 2000}}  # new critics would lead the actor astray
    VARIANTS = ("critics", "targets", "actor")  # how much moves: each includes those before it
    USES_NOISE = True
    settings: TD3Settings

    def __init__(self, task: Task, settings: TD3Settings) -> None:
        super().__init__(task, settings)
        self.actor = self.make_network("actor", task.action_size)
        self.critics = self.make_critics()
        self.target_actor = Target(self.actor)
        self.target_critics = Target(self.critics)
        self.averaged_actor = Averaged(self.actor, settings.average_over, settings.target_interval)
        self.anchor = Fading(settings.anchor_weight, settings.anchor_half_life)

        actor_lr = settings.lr if settings.actor_lr is None else settings.actor_lr
        self.actor_optimizer = self.make_optimizer(self.actor.parameters(), actor_lr)
        self.critic_optimizer = self.make_optimizer([*self.critics.parameters(), *task.shared_weights], settings.lr)
        self.loss = row_loss(task.parts.get("loss", settings.loss))

    @staticmethod
    def implied(given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that follow from those given: `bc_weight` alone means what it does in the paper."""
        return {"limit_reward_offset": False} if given.get("bc_weight") else {}

    def forward(self, obs: Any, mask: Tensor | None = None) -> Tensor:
        actor = self.averaged_actor if self.settings.average_over else self.actor
        return actor(obs).tanh()

    def value_of_action(self, obs: Any, action: Tensor) -> Tensor:
        return torch.minimum(*self.critics(obs, action))

    def explore(self, scores: np.ndarray, mask: Any, progress: Progress, rng: np.random.Generator) -> Choice:
        return scores + self.settings.exploration_noise * rng.standard_normal(scores.shape), None

    def variant(self, update: int) -> str:
        if update % self.settings.target_interval:
            return "critics"
        return "actor" if update > self.settings.actor_warmup else "targets"

    @torch.no_grad()
    def td_target(self, batch: Batch, noise: Tensor) -> Tensor:
        """Return the reward plus the lower of the twins' values, at a smoothed action."""
        settings = self.settings
        noise = (settings.target_noise * noise).clamp(-settings.target_noise_clip, settings.target_noise_clip)
        next_action = (self.target_actor(batch.next_obs).tanh() + noise).clamp(-1, 1)
        next_value = torch.minimum(*self.target_critics(batch.next_obs, next_action))
        if settings.critic_penalty:
            distance = (next_action - batch.next_action).square().sum(dim=1)
            next_value = next_value - settings.critic_penalty * distance * batch.has_next_action
        return batch.reward + batch.discount * next_value

    def actor_loss(self, batch: Batch) -> Tensor:
        action = self.actor(batch.obs).tanh()
        value = self.critics[0](batch.obs, action)
        if not (self.settings.bc_weight or self.anchor):
            return -value.mean()
        # Dividing by the size of Q makes one weight suit any scale of reward.
        bc_weight = self.settings.bc_weight + self.anchor.weight
        size = self.size_of_values(value, limit_reward_offset=self.settings.limit_reward_offset)
        return bc_weight * (action - batch.action).square().mean() - value.mean() / size

    def update(self, batch: Batch, inputs: Tensors, moves: str) -> Tensors:
        target = self.td_target(batch, inputs["noise"])
        first, second = self.critics(batch.obs, batch.action)
        loss = (batch.weight * (self.loss(first, target) + self.loss(second, target))).mean()
        self.critic_optimizer.minimize(loss, inputs["lr_scale"])
        metrics = {"loss": loss, "q_mean": first.mean(), "td_error": target - first.detach()}

        if moves == "actor":
            metrics["actor_loss"] = self.actor_loss(batch)
            self.actor_optimizer.minimize(metrics["actor_loss"], inputs["lr_scale"])
            self.averaged_actor.follow()
        if moves != "critics":
            self.target_actor.follow(self.actor, self.settings.tau)
            self.target_critics.follow(self.critics, self.settings.tau)
        self.anchor.advance()
        return metrics
