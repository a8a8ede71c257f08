"""Flow Q-learning (Park et al., 2025), and with `chunk` Q-chunking (Li et al., 2025)."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from offrl.learners.flow import FlowSettings, follow_flow, matching_losses, noise_for
from offrl.learners.learner import ActorCriticSettings, Choice, Learner, Progress, Task, Tensors
from offrl.nets.batch import Batch
from offrl.nets.ensembles import Stacked
from offrl.nets.networks import Target
from offrl.nets.steadying import Averaged
from offrl.settings import setting


@dataclass(frozen=True)
class FQLSettings(FlowSettings, ActorCriticSettings):
    lr: float = 2e-3
    layer_norm: bool = True
    average_over: int = 2000
    bc_weight: float = setting(2.0, "Pull of the actor towards the flow's action, for each step of a chunk.")
    tau: float = setting(0.01, "How far the target critics move at each update.", least=1e-9, most=1)


class FQL(Learner):
    """Clones the data by a flow, and learns a one-step actor that stays near it while it climbs twin critics."""

    Settings = FQLSettings
    ACTIONS = ("continuous",)
    PARTS = (*Learner.PARTS, "critic")
    POLICY = ("one_step",)
    POWERS_OF_REWARD: ClassVar = {"loss": 2}
    settings: FQLSettings

    def __init__(self, task: Task, settings: FQLSettings) -> None:
        super().__init__(task, settings)
        self.velocity = self.make_network("actor", task.action_size, inputs=task.action_size + 1)
        self.one_step = self.make_network("actor", task.action_size, inputs=task.action_size)
        self.critics = Stacked(self.make_critics())
        self.target_critics = Target(self.critics)
        self.averaged_one_step = Averaged(self.one_step, settings.average_over)
        self.flow_optimizer = self.make_optimizer(self.velocity.parameters(), settings.lr)
        self.one_step_optimizer = self.make_optimizer(self.one_step.parameters(), settings.lr)
        self.critic_optimizer = self.make_optimizer([*self.critics.parameters(), *task.shared_weights], settings.lr)

    def forward(self, obs: Any, mask: Tensor | None = None) -> Tensor:
        return self.averaged_one_step(obs, noise_for(obs, self.task.action_size)).clamp(-1, 1)

    def explore(self, scores: np.ndarray, mask: Any, progress: Progress, rng: np.random.Generator) -> Choice:
        return scores.copy(), None  # the policy is random already

    def value_of_action(self, obs: Any, action: Tensor) -> Tensor:
        return self.critics(obs, action).mean(dim=0)

    @torch.no_grad()
    def td_target(self, batch: Batch) -> Tensor:
        next_action = self.one_step(batch.next_obs, torch.randn_like(batch.action)).clamp(-1, 1)
        return batch.reward + batch.discount * self.target_critics(batch.next_obs, next_action).mean(dim=0)

    def actor_loss(self, batch: Batch) -> Tensor:
        """Weigh the actor's distance from where the flow takes the same noise against its value."""
        noise = torch.randn_like(batch.action)
        with torch.no_grad():
            cloned = follow_flow(self.velocity, batch.obs, noise, self.settings.flow_steps).clamp(-1, 1)
        action = self.one_step(batch.obs, noise)
        value = self.value_of_action(batch.obs, action.clamp(-1, 1))
        distance = (action - cloned).square().mean() * self.settings.chunk
        return self.settings.bc_weight * distance - value.mean() / self.size_of_values(value)

    def update(self, batch: Batch, inputs: Tensors, variant: None) -> Tensors:
        lr_scale = inputs["lr_scale"]
        target = self.td_target(batch)
        values = self.critics(batch.obs, batch.action)  # (2, B)
        loss = (batch.weight * (values - target).square()).mean()
        self.critic_optimizer.minimize(loss, lr_scale)
        self.target_critics.follow(self.critics, self.settings.tau)

        flow_loss = (batch.weight * matching_losses(self.velocity, batch)).mean()
        self.flow_optimizer.minimize(flow_loss, lr_scale)

        actor_loss = self.actor_loss(batch)
        self.one_step_optimizer.minimize(actor_loss, lr_scale)
        self.averaged_one_step.follow()

        return {
            "loss": loss,
            "flow_loss": flow_loss,
            "actor_loss": actor_loss,
            "q_mean": values.mean(),
            "td_error": target - values.detach().mean(dim=0),
        }
