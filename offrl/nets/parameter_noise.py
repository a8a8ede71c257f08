"""Exploring by perturbing a Q-network's weights for an episode at a time (Plappert et al., 2018)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offrl.nets.networks import Target, legal

MOST_CHANGE = 1.25  # of the noise's size in one episode, since a single perturbation's distance varies widely


class ParameterNoise(nn.Module):
    std: Tensor
    distance: Tensor

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.perturbed = Target(network)
        self.register_buffer("std", torch.tensor(0.01))
        self.register_buffer("distance", torch.tensor(0.0))

    @torch.no_grad()
    def perturb(self, network: nn.Module, rng: np.random.Generator) -> None:
        self.perturbed.follow(network, 1.0)
        for weight in self.perturbed.parameters():
            noise = torch.as_tensor(rng.standard_normal(weight.shape, np.float32), device=weight.device)
            weight.add_(self.std * noise)

    @torch.no_grad()
    def adapt(self, network: nn.Module, obs: Any, mask: Tensor | None, wanted: float) -> None:
        """Scale the noise so that the KL divergence between the two networks' softmaxes nears `wanted`."""
        plain, noisy = (legal(net(obs), mask).log_softmax(dim=1) for net in (network, self.perturbed))
        self.distance.copy_((plain.exp() * (plain - noisy)).sum(dim=1).mean().clamp(min=0))
        change = (wanted / (self.distance + 1e-12)).sqrt().clamp(1 / MOST_CHANGE, MOST_CHANGE)
        self.std.mul_(change).clamp_(max=10.0)
