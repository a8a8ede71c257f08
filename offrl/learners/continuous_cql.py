"""Conservative Q-learning (Kumar et al., 2020) for continuous actions, and Cal-QL (Nakamoto et al., 2023)."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from offrl.learners.learner import Choice, Learner, Progress, Task, Tensors
from offrl.learners.sac import SoftSettings
from offrl.nets.batch import Batch
from offrl.nets.distributions import TanhGaussian
from offrl.nets.ensembles import Stacked
from offrl.nets.networks import Target
from offrl.nets.soft import Spread, Temperature
from offrl.nets.steadying import Averaged
from offrl.settings import setting


@dataclass(frozen=True)
class ContinuousCQLSettings(SoftSettings):
    lr_end_factor: float = 0.0
    batch_size: int = 128
    average_over: int = 2000
    cql_alpha: float = setting(1.0, "Weight of the penalty on actions that the data did not take.")
    cql_samples: int = setting(3, "Actions of each of three kinds that the penalty is estimated from.", least=1)
    calibrate: bool = setting(False, "Cal-QL: never push the policy's values below the logged return-to-go.")


class ContinuousCQL(Learner):
    """Learns as SAC does, with twin critics that are also pushed down at the actions which the data lacks."""

    Settings = ContinuousCQLSettings
    ACTIONS = ("continuous",)
    PARTS = (*Learner.PARTS, "actor", "critic")
    POLICY = ("actor",)
    POWERS_OF_REWARD: ClassVar = {"loss": 2, "temperature": 1, "cql_alpha": 1}
    settings: ContinuousCQLSettings

    def __init__(self, task: Task, settings: ContinuousCQLSettings) -> None:
        super().__init__(task, settings)
        self.actor = self.make_network("actor", task.action_size)
        self.spread = Spread(self.actor, "actor" in task.parts, task.action_size, settings.initial_std)
        self.temperature = Temperature(settings.initial_temperature, settings.target_entropy * task.action_size)
        self.critics = Stacked(self.make_critics())
        self.target_critics = Target(self.critics)
        self.averaged_actor = Averaged(self.actor, settings.average_over)

        actor_lr = settings.lr if settings.actor_lr is None else settings.actor_lr
        self.soft_optimizer = self.make_optimizer([*self.actor.parameters(), *self.spread.parameters()], actor_lr)
        self.critic_optimizer = self.make_optimizer([*self.critics.parameters(), *task.shared_weights], settings.lr)
        self.temperature_optimizer = self.make_optimizer(self.temperature.parameters(), settings.lr, weight_decay=0)
        self.ask_for(returns_to_go=settings.calibrate)

    def forward(self, obs: Any, mask: Tensor | None = None) -> Tensor:
        return self.averaged_actor(obs).tanh()

    def exploring_forward(self, obs: Any, mask: Tensor | None) -> Tensor:
        action, _ = self.spread(self.actor, obs).sample()
        return action

    def explore(self, scores: np.ndarray, mask: Any, progress: Progress, rng: np.random.Generator) -> Choice:
        return scores.copy(), None

    def value_of_action(self, obs: Any, action: Tensor) -> Tensor:
        return self.critics(obs, action).amin(dim=0)

    def soft_maximum(self, batch: Batch, policies: list[TanhGaussian]) -> Tensor:
        """Estimate the log of the integral of exp(Q) over actions, for each twin and row.

        It samples by importance: uniformly, and from each of the `policies`.
        """
        count = self.settings.cql_samples
        with torch.no_grad():
            uniform = [2 * torch.rand_like(batch.action) - 1 for _ in range(count)]
            drawn, log_probs = zip(*(policy.sample() for policy in policies for _ in range(count)), strict=True)
        actions = [*uniform, *drawn]
        repeated_obs = tree_map(lambda part: torch.cat([part] * len(actions)), batch.obs)
        values = self.critics(repeated_obs, torch.cat(actions)).unflatten(1, (len(actions), -1))  # (2, samples, B)

        uniform_values, policy_values = values.split([count, len(drawn)], dim=1)
        if batch.return_to_go is not None:
            policy_values = torch.maximum(policy_values, batch.return_to_go)
        uniform_log_prob = -self.task.action_size * math.log(2)
        corrected = [uniform_values - uniform_log_prob, policy_values - torch.stack(log_probs)]
        return torch.cat(corrected, dim=1).logsumexp(dim=1) - math.log(len(actions))

    def update(self, batch: Batch, inputs: Tensors, variant: None) -> Tensors:
        lr_scale = inputs["lr_scale"]
        policy = self.spread(self.actor, batch.obs)
        with torch.no_grad():
            next_policy = self.spread(self.actor, batch.next_obs)
            next_action, _ = next_policy.sample()
            target = batch.reward + batch.discount * self.target_critics(batch.next_obs, next_action).amin(dim=0)

        values = self.critics(batch.obs, batch.action)  # (2, B)
        penalty = self.soft_maximum(batch, [policy, next_policy]) - values
        loss = (batch.weight * ((values - target).square() + self.settings.cql_alpha * penalty)).mean()
        self.critic_optimizer.minimize(loss, lr_scale)
        self.target_critics.follow(self.critics, self.settings.tau)

        action, log_prob = policy.sample()
        actor_loss = (self.temperature() * log_prob - self.value_of_action(batch.obs, action)).mean()
        self.soft_optimizer.minimize(actor_loss, lr_scale)
        self.averaged_actor.follow()
        self.temperature_optimizer.minimize(self.temperature.loss(log_prob), lr_scale)

        return {
            "loss": loss,
            "actor_loss": actor_loss,
            "q_mean": values.mean(),
            "entropy": -log_prob.mean(),
            "temperature": self.temperature(),
            "td_error": target - values.detach().mean(dim=0),
        }
