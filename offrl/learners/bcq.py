"""Discrete batch-constrained Q-learning (Fujimoto et al., 2019): Double DQN over actions that the data makes likely."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from offrl.learners.dqn import DQN
from offrl.learners.learner import BuiltInSettings, Choice, Learner, Progress, Task, Tensors
from offrl.nets.batch import Batch
from offrl.nets.choices import Choices
from offrl.nets.distributions import Categorical
from offrl.nets.exploration import epsilon_greedy
from offrl.nets.losses import LOSSES, row_loss
from offrl.nets.networks import Target, legal
from offrl.settings import setting


@dataclass(frozen=True)
class BCQSettings(BuiltInSettings):
    lr_end_factor: float = 0.0
    batch_size: int = 64
    hidden: tuple[int, ...] = (128, 128)
    normalize_obs: bool = True
    loss: str = setting("mse", "On the TD error. From Python, also a function.", choices=tuple(LOSSES))
    target_interval: int = setting(100, "Updates between moves of the target network.", least=1)
    tau: float = setting(1.0, "How far the target network moves. 1: a copy.", least=1e-9, most=1)
    threshold: float = setting(0.3, "Least likelihood of an action, beside the likeliest. 1: imitation.", most=1)
    logit_penalty: float = setting(0.01, "Weight of the squared logits in the imitation loss.")
    epsilon: float = setting(0.05, "Chance of a random action online.", most=1)


class BCQ(Learner):
    """Learns a Q-network, and an actor that imitates the logging policy and limits which actions Q may choose."""

    Settings = BCQSettings
    ACTIONS = ("discrete", "factored")
    PARTS = (*Learner.PARTS, "network", "actor", "loss")
    POLICY = ("q", "actor")
    POWERS_OF_REWARD: ClassVar = {"loss": 2}
    VARIANTS = (False, True)  # whether the target network moves
    settings: BCQSettings
    implied = staticmethod(DQN.implied)

    def __init__(self, task: Task, settings: BCQSettings) -> None:
        super().__init__(task, settings)
        self.q = self.make_network("network", task.action_size)
        self.actor = self.make_network("actor", task.action_size)
        self.choices = Choices(task.levels)
        self.categorical = Categorical(task.levels)
        self.target_q = Target(self.q)
        self.q_optimizer = self.make_optimizer(self.q.parameters(), settings.lr)
        self.imitation_optimizer = self.make_optimizer(self.actor.parameters(), settings.lr)
        self.loss = row_loss(task.parts.get("loss", settings.loss))

    def forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        """Return Q for the legal actions that the logging policy is likely enough to take."""
        logits = legal(self.actor(obs), mask)
        log_threshold = math.log(max(self.settings.threshold, 1e-300))  # 0 has no logarithm
        is_likely = self.choices.below_best(logits) >= log_threshold
        return legal(self.q(obs), is_likely)

    def q_values(self, obs: Any) -> Tensor:
        return self.q(obs)

    def exploration(self, progress: Progress) -> dict[str, float]:
        return {"epsilon": self.settings.epsilon}

    def explore(
        self, scores: np.ndarray, mask: np.ndarray | None, progress: Progress, rng: np.random.Generator
    ) -> Choice:
        epsilon = self.settings.epsilon
        return self.choices.draw(lambda q: epsilon_greedy(q.argmax(axis=1), q.shape[1], mask, epsilon, rng), scores)

    def variant(self, update: int) -> bool:
        return update % self.settings.target_interval == 0

    def update(self, batch: Batch, inputs: Tensors, move_target: bool) -> Tensors:
        with torch.no_grad():
            choice = self.choices.best(self(batch.next_obs, batch.next_action_mask))
            target = batch.reward + batch.discount * self.choices.value(self.target_q(batch.next_obs), choice)
        value = self.choices.value(self.q(batch.obs), batch.action)
        loss = (batch.weight * self.loss(value, target)).mean()
        self.q_optimizer.minimize(loss, inputs["lr_scale"])

        logits = self.actor(batch.obs)
        log_prob = self.categorical.log_prob(legal(logits, batch.action_mask), batch.action)
        actor_loss = self.settings.logit_penalty * logits.square().mean() - (batch.weight * log_prob).mean()
        self.imitation_optimizer.minimize(actor_loss, inputs["lr_scale"])

        if move_target:
            self.target_q.follow(self.q, self.settings.tau)
        return {"loss": loss, "actor_loss": actor_loss, "q_mean": value.mean(), "td_error": target - value.detach()}
