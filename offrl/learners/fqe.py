"""Fitted Q evaluation (Le et al., 2019): the value of a given policy, learned from another's transitions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from offrl.learners.building import Builder
from offrl.learners.learner import Learner, LearnerSettings, Task, Tensors
from offrl.nets.batch import Batch
from offrl.nets.networks import Target, pick
from offrl.settings import setting


@dataclass(frozen=True)
class FQESettings(LearnerSettings):
    lr: float = 2e-3
    lr_end_factor: float = 0.0
    batch_size: int = 128
    hidden: tuple[int, ...] = (64, 64)
    layer_norm: bool = True  # it keeps Q bounded at actions that the data lacks
    normalize_obs: bool = True
    tau: float = setting(0.1, "How far the target network moves at each update.", least=1e-9, most=1)
    weight_decay: float = setting(3e-4, "Share of the weights lost at each update, for a smoother Q.", most=0.1)
    horizon: int = setting(0, "Rewards in a value. 0: no limit.")


class FQE(Learner):
    """Learns the Q-function of a fixed policy, whose choice its batches carry as `next_action`.

    With a horizon, Q also depends on how many steps are `left`, and each row is learned from at any number of them.
    """

    Settings = FQESettings
    settings: FQESettings
    centre: Tensor
    scale: Tensor
    bounds: Tensor
    shares: Tensor

    def __init__(self, task: Task, settings: FQESettings) -> None:
        super().__init__(task, settings)
        builder = Builder(task, settings)
        inputs, outputs = (0, task.action_size) if task.discrete else (task.action_size, 1)
        self.q = builder.joined("critic", inputs + 2, outputs) if settings.horizon else builder.critic()
        self.target_q = Target(self.q)
        self.q_optimizer = self.make_optimizer(self.q.parameters(), settings.lr)
        # Of the data's returns, so that the network works near 0 and 1 whatever the units of reward.
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("bounds", torch.tensor([-1e30, 1e30]))  # of what the rewards can add up to
        self.register_buffer("shares", torch.ones(settings.horizon + 1))  # of a whole value, by the steps left

    def outputs(self, network: Any, obs: Any, action: Tensor | None, left: Tensor | None) -> Tensor:
        """Return the value of each discrete action, or of the given continuous one, in units of reward."""
        vectors = [] if action is None else [action]
        if left is None:
            return self.centre + self.scale * network(obs, *vectors)
        share = self.shares[left][:, None]
        nearness = 1 / left.clamp(min=1)[:, None]
        vector = torch.cat([*vectors, 2 * share - 1, 2 * nearness - 1], dim=1)
        return share * (self.centre + self.scale * network(obs, vector))

    def value(self, network: Any, obs: Any, action: Tensor, left: Tensor | None) -> Tensor:
        """Return the value that `network` gives each row's action."""
        if self.task.discrete:
            return pick(self.outputs(network, obs, None, left), action)
        return self.outputs(network, obs, action, left).flatten()

    def update(self, batch: Batch, inputs: Tensors, variant: None) -> Tensors:
        left = next_left = None
        if self.settings.horizon:
            next_left = torch.randint(self.settings.horizon, batch.reward.shape)
            left = next_left + 1
        with torch.no_grad():
            next_value = self.value(self.target_q, batch.next_obs, batch.next_action, next_left)
            target = batch.reward + batch.discount * next_value.clamp(*self.bounds)
        error = (self.value(self.q, batch.obs, batch.action, left) - target) / self.scale
        loss = error.square().mean()
        self.q_optimizer.minimize(loss, inputs["lr_scale"])

        with torch.no_grad():
            kept = 1 - self.settings.weight_decay * inputs["lr_scale"]
            matrices: list[Tensor] = [weight for weight in self.q.parameters() if weight.dim() > 1]
            torch._foreach_mul_(matrices, kept)
        self.target_q.follow(self.q, self.settings.tau)
        return {"loss": loss}
