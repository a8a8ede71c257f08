"""Proximal policy optimisation (Schulman et al., 2017), with generalised advantage estimation (2016)."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from offrl.errors import OffrlError
from offrl.learners.building import make_distribution
from offrl.learners.learner import EVERY_KIND_OF_ACTION, BuiltInSettings, Choice, Learner, Progress, Task, Tensors
from offrl.nets.batch import Batch
from offrl.nets.preprocess import Normalizer
from offrl.nets.returns import decayed_sums
from offrl.settings import setting


@dataclass(frozen=True)
class PPOSettings(BuiltInSettings):
    lr: float = 5e-4
    lr_end_factor: float = 0.0
    batch_size: int = 128
    hidden: tuple[int, ...] = (64, 64)
    activation: str = "tanh"
    normalize_obs: bool = True
    clip_grad_norm: float = 0.5
    gae_lambda: float = setting(0.95, "How far advantages look ahead. 0: one step; 1: the whole rollout.", most=1)
    clip_ratio: float = setting(0.2, "How far the probability ratio may move from 1.")
    clip_end_factor: float = setting(1.0, "Share of clip_ratio left at the end; it falls linearly.", most=1)
    clip_critic: float = setting(0.0, "How far a value may move from the rollout's. 0: any distance.")
    value_weight: float = setting(0.5, "Of the critic's loss.")
    entropy_weight: float = setting(0.0, "Of the entropy bonus.")
    normalize_reward: bool = setting(True, "Divide rewards by the spread of discounted returns so far.")
    shared_features: bool = setting(False, "Put the critic on the actor's last hidden layer.", structural=True)
    initial_std: float = setting(
        0.6, "Of actions, in halves of their range, unless a source run has one.", least=0.01, most=7
    )


class PPO(Learner):
    """Learns an actor and a critic from fresh rollouts, and keeps the actor near the one that collected them."""

    Settings = PPOSettings
    ACTIONS = EVERY_KIND_OF_ACTION
    PARTS = (*Learner.PARTS, "actor", "critic")
    POLICY = ("actor",)
    SCORES_ARE_LOGITS = True
    WARM_START: ClassVar = {"initial_std": 0.3, "lr": 2e-4}
    ROLLOUT_INPUTS = ("log_prob", "value", "advantage", "return")
    settings: PPOSettings

    def __init__(self, task: Task, settings: PPOSettings) -> None:
        super().__init__(task, settings)
        if settings.shared_features and (task.parts.keys() & {"actor", "critic"} or not settings.hidden):
            raise OffrlError("shared_features needs the built-in actor's hidden layers. Pass an encoder instead.")

        self.actor: Any = self.make_network("actor", task.action_size)
        self.critic = nn.Linear(settings.hidden[-1], 1) if settings.shared_features else self.make_network("critic", 1)
        self.distribution = make_distribution(task, settings.initial_std)
        if not task.parts.keys() & {"init", "encoder", "actor", "critic"}:
            _orthogonal(self.actor, last_gain=0.01)  # all actions begin about equally likely
            _orthogonal(self.critic, last_gain=1.0)
        self.ppo_optimizer = self.make_optimizer(self.parameters(), settings.lr)
        self.returns = Normalizer(())

    def forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        return self.as_policy(self.actor(obs), mask)

    def explore(self, scores: np.ndarray, mask: Any, progress: Progress, rng: np.random.Generator) -> Choice:
        return self.distribution.sample(scores, rng)

    def scores_and_value(self, obs: Any, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return what `forward` does, and the critic's value of each row."""
        if not self.settings.shared_features:
            return self(obs, mask), self.critic(obs).squeeze(1)
        encoder, layers = self.actor
        features = layers[:-1](encoder(obs))
        return self.as_policy(layers[-1](features), mask), self.critic(features).squeeze(1)

    @torch.no_grad()
    def assess(self, rollout: Batch, lanes: int, returns_so_far: np.ndarray) -> dict[str, np.ndarray]:
        """Compute each row's advantage and return, and keep its log-probability and value from before learning.

        An ending stops the sum of advantages. Only a termination also drops the next value, through `discount`.
        """
        scores, value = self.scores_and_value(rollout.obs, rollout.action_mask)
        _, next_value = self.scores_and_value(rollout.next_obs, rollout.next_action_mask)
        is_real = rollout.weight.numpy(force=True) > 0
        if self.settings.normalize_reward:
            self.returns.observe(returns_so_far[is_real])

        errors = rollout.weight * (rollout.reward * self.returns.scale + rollout.discount * next_value - value)
        decay = torch.where(rollout.truncated, 0.0, self.settings.gae_lambda * rollout.discount)
        sums = decayed_sums(_last_step_first(errors, lanes), _last_step_first(decay, lanes), np.zeros(lanes))
        advantage = sums[::-1].ravel()
        return {
            "log_prob": self.distribution.log_prob(scores, rollout.action).numpy(force=True),
            "value": value.numpy(force=True),
            "return": value.numpy(force=True) + advantage,
            "advantage": (advantage - advantage[is_real].mean()) / (advantage[is_real].std() + 1e-8),
        }

    def update(self, batch: Batch, inputs: Tensors, variant: None) -> Tensors:
        settings = self.settings
        share = batch.weight / batch.weight.sum()  # a last minibatch is padded with weight 0
        scores, value = self.scores_and_value(batch.obs, batch.action_mask)

        log_ratio = self.distribution.log_prob(scores, batch.action) - inputs["log_prob"]
        ratio = log_ratio.clamp(max=20).exp()  # so that it cannot overflow
        advantage = inputs["advantage"]
        clip = settings.clip_ratio * (1 - (1 - settings.clip_end_factor) * inputs["progress"])
        actor_loss = -(share * torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)).sum()

        errors = (value - inputs["return"]).square()
        if settings.clip_critic:
            near = inputs["value"] + (value - inputs["value"]).clamp(-settings.clip_critic, settings.clip_critic)
            errors = torch.maximum(errors, (near - inputs["return"]).square())
        value_loss = (share * errors).sum()

        entropy = (share * self.distribution.entropy(scores)).sum()
        loss = actor_loss + settings.value_weight * value_loss
        if settings.entropy_weight:
            loss = loss - settings.entropy_weight * entropy
        groups = {"actor_grad_norm": [self.actor, self.distribution], "critic_grad_norm": [self.critic]}
        norms = self.ppo_optimizer.minimize(loss, inputs["lr_scale"], groups)
        self.distribution.constrain()

        return norms | {
            "loss": loss,
            "actor_loss": actor_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "ratio": (share * ratio).sum(),
            "kl": (share * (ratio - 1 - log_ratio)).sum(),  # an estimate that is never negative
            "clip_fraction": (share * ((ratio - 1).abs() > clip)).sum(),
        }


def _last_step_first(rows: Tensor, lanes: int) -> np.ndarray:
    """Arrange a value for each row of a rollout as (steps, lanes), with time running backwards."""
    return rows.double().numpy(force=True).reshape(-1, lanes)[::-1].copy()


def _orthogonal(network: nn.Module, last_gain: float) -> None:
    """Give a network orthogonal weights and zero biases."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    for layer in layers:
        nn.init.orthogonal_(layer.weight, last_gain if layer is layers[-1] else math.sqrt(2))
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
