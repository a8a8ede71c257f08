"""Soft actor-critic (Haarnoja et al., 2018) with N critics. With a dataset beside its own steps, it is RLPD.

RLPD (Ball et al., 2023) adds LayerNorm, targets from two random critics, and half of each batch from the data.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from offrl.learners.learner import ActorCriticSettings, Choice, Learner, Progress, Task, Tensors
from offrl.nets.batch import Batch
from offrl.nets.ensembles import Stacked
from offrl.nets.networks import Target
from offrl.nets.soft import Spread, Temperature
from offrl.nets.steadying import Averaged, Fading
from offrl.settings import setting


@dataclass(frozen=True)
class SoftSettings(ActorCriticSettings):
    """What `sac` and `cql` for continuous actions share."""

    lr: float = setting(5e-4, "Learning rate of the critics and the temperature, and of the actor unless actor_lr.")
    layer_norm: bool = True
    normalize_obs: bool = True
    actor_lr: float | None = setting(None, "Learning rate of the actor. auto: lr.")
    tau: float = setting(0.01, "How far the target critics move at each update.", least=1e-9, most=1)
    initial_std: float = setting(0.6, "Of actions before tanh, unless a source run has one.", least=0.01, most=7)
    initial_temperature: float = setting(0.2, "Weight of entropy, unless a source run has one.", least=1e-9)
    target_entropy: float = setting(-0.5, "That the temperature seeks, for each dimension.", least=-10, most=0.69)


@dataclass(frozen=True)
class SACSettings(SoftSettings):
    critics: int = setting(2, "How many critics there are.", least=1, most=1000, structural=True)
    target_critics: int = setting(2, "A target is the least of so many critics, drawn at random.", least=1)
    entropy_in_target: bool = setting(True, "Count entropy as reward. Sparse rewards may do better without.")
    actor_interval: int = setting(1, "Updates between moves of the actor.", least=1)
    actor_warmup: int = setting(0, "Updates before the actor first moves. After another learner, 1000 or 2000.")
    anchor_weight: float = setting(0.0, "A pull towards the batch's actions that fades. See finetune.")
    anchor_half_life: int = setting(10_000, "Updates in which that pull halves.", least=1)


class SAC(Learner):
    """Learns N critics, a tanh-Gaussian actor that climbs their mean, and a temperature that keeps it random."""

    Settings = SACSettings
    ACTIONS = ("continuous",)
    PARTS = (*Learner.PARTS, "actor", "critic")
    POLICY = ("actor",)
    POWERS_OF_REWARD: ClassVar = {"loss": 2, "temperature": 1}
    WARM_START_WITHOUT: ClassVar = {
        "critics": {"actor_warmup": 2000},  # new critics would lead the actor astray
        "spread": {"initial_std": 0.1, "initial_temperature": 0.01, "entropy_in_target": False},
    }
    VARIANTS = (False, True)  # whether the actor moves
    settings: SACSettings

    def __init__(self, task: Task, settings: SACSettings) -> None:
        super().__init__(task, settings)
        self.actor = self.make_network("actor", task.action_size)
        self.spread = Spread(self.actor, "actor" in task.parts, task.action_size, settings.initial_std)
        self.temperature = Temperature(settings.initial_temperature, settings.target_entropy * task.action_size)
        # Two are laid out as other learners' twins are, so that fine-tuning carries those over.
        self.critics = Stacked(self.make_critics()) if settings.critics == 2 else self.make_ensemble(settings.critics)
        self.target_critics = Target(self.critics)
        self.averaged_actor = Averaged(self.actor, settings.average_over, settings.actor_interval)
        self.anchor = Fading(settings.anchor_weight, settings.anchor_half_life)

        actor_lr = settings.lr if settings.actor_lr is None else settings.actor_lr
        self.soft_optimizer = self.make_optimizer([*self.actor.parameters(), *self.spread.parameters()], actor_lr)
        self.critic_optimizer = self.make_optimizer([*self.critics.parameters(), *task.shared_weights], settings.lr)
        self.temperature_optimizer = self.make_optimizer(self.temperature.parameters(), settings.lr, weight_decay=0)

    def forward(self, obs: Any, mask: Tensor | None = None) -> Tensor:
        return self.averaged_actor(obs).tanh()

    def exploring_forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        action, _ = self.spread(self.actor, obs).sample()
        return action

    def explore(self, scores: np.ndarray, mask: Any, progress: Progress, rng: np.random.Generator) -> Choice:
        return scores.copy(), None

    def value_of_action(self, obs: Any, action: Tensor) -> Tensor:
        return self.critics(obs, action).mean(dim=0)

    def variant(self, update: int) -> bool:
        return update % self.settings.actor_interval == 0 and update > self.settings.actor_warmup

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        settings = self.settings
        next_action, log_prob = self.spread(self.actor, batch.next_obs).sample()
        drawn = None
        if settings.target_critics < settings.critics:
            drawn = torch.rand(settings.critics, device=next_action.device).topk(settings.target_critics).indices
        next_value = self.target_critics(batch.next_obs, next_action, drawn).amin(dim=0)
        if settings.entropy_in_target:
            next_value = next_value - self.temperature() * log_prob
        return batch.reward + batch.discount * next_value

    def update(self, batch: Batch, inputs: Tensors, moves_actor: bool) -> Tensors:
        lr_scale = inputs["lr_scale"]
        target = self.td_target(batch)
        values = self.critics(batch.obs, batch.action)  # (N, B)
        loss = (batch.weight * (values - target).square()).mean()
        self.critic_optimizer.minimize(loss, lr_scale)
        self.target_critics.follow(self.critics, self.settings.tau)
        metrics = {"loss": loss, "q_mean": values.mean(), "td_error": target - values.detach().mean(dim=0)}
        pull = self.anchor.advance()
        if not moves_actor:
            return metrics

        policy = self.spread(self.actor, batch.obs)
        action, log_prob = policy.sample()
        value = self.value_of_action(batch.obs, action)
        actor_loss = (self.temperature() * log_prob - value).mean()
        if self.anchor:  # as in TD3+BC
            actor_loss = actor_loss + pull * self.size_of_values(value) * (policy.mode() - batch.action).square().mean()
        self.soft_optimizer.minimize(actor_loss, lr_scale)
        self.averaged_actor.follow()

        self.temperature_optimizer.minimize(self.temperature.loss(log_prob), lr_scale)
        return metrics | {"actor_loss": actor_loss, "entropy": -log_prob.mean(), "temperature": self.temperature()}
