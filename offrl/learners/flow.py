"""Cloning by flow matching (Lipman et al., 2023), which keeps apart the several ways that demonstrations act."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offrl.learners.learner import ActorSettings, Learner, Task, Tensors
from offrl.nets.batch import Batch
from offrl.nets.networks import tensors_of
from offrl.nets.steadying import Averaged
from offrl.settings import setting


@dataclass(frozen=True)
class FlowSettings(ActorSettings):
    lr_end_factor: float = 0.0
    activation: str = "gelu"
    normalize_obs: bool = True
    flow_steps: int = setting(10, "Euler steps from noise to an action.", least=1, most=1000)


def matching_losses(velocity: Any, batch: Batch) -> Tensor:
    """Return each row's error in the velocity, at a random point on the line from random noise to its action."""
    noise = torch.randn_like(batch.action)
    time = torch.rand_like(batch.action[:, :1])
    point = (1 - time) * noise + time * batch.action
    return (velocity(batch.obs, torch.cat([point, time], dim=1)) - (batch.action - noise)).square().mean(dim=1)


def follow_flow(velocity: Any, obs: Any, noise: Tensor, steps: int) -> Tensor:
    """Carry noise to an action, by Euler's method."""
    features = velocity.encoder(obs)
    point = noise
    for step in range(steps):
        time = torch.full_like(point[:, :1], step / steps)
        point = point + velocity.from_features(features, torch.cat([point, time], dim=1)) / steps
    return point


def noise_for(obs: Any, size: int) -> Tensor:
    """Draw standard normal values, `size` for each row of `obs`."""
    part = tensors_of(obs)[0]
    return torch.randn(part.shape[0], size, device=part.device)


class Flow(Learner):
    """Learns a field of velocities that carries noise to the logged actions, and acts by following it."""

    Settings = FlowSettings
    ACTIONS = ("continuous", "unbounded")
    POLICY = ("velocity",)
    NEEDS_REWARD = False
    settings: FlowSettings

    def __init__(self, task: Task, settings: FlowSettings) -> None:
        super().__init__(task, settings)
        self.velocity = self.make_network("actor", task.action_size, inputs=task.action_size + 1)
        self.averaged_velocity = Averaged(self.velocity, settings.average_over)
        self.flow_optimizer = self.make_optimizer(self.velocity.parameters(), settings.lr)

    def forward(self, obs: Any, mask: Tensor | None = None) -> Tensor:
        noise = noise_for(obs, self.task.action_size)
        action = follow_flow(self.averaged_velocity.acting, obs, noise, self.settings.flow_steps)
        return action.clamp(-1, 1) if self.task.bounded else action

    def update(self, batch: Batch, inputs: Tensors, variant: None) -> Tensors:
        losses = matching_losses(self.velocity, batch)
        loss = (batch.weight * losses).mean()
        self.flow_optimizer.minimize(loss, inputs["lr_scale"])
        self.averaged_velocity.follow()
        return {"loss": loss, "td_error": losses.detach()}
