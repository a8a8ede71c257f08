"""Exploring by perturbing a Q-network's weights for an episode at a time (Plappert et al., 2018)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offrl.nets.choices import Choices
from offrl.nets.networks import Target, legal

MOST_CHANGE = 1.25  # of the noise's size in one episode, since a single perturbation's distance varies widely
FIRST_STD = 0.01
MOST_STD = 10.0


class ParameterNoise(nn.Module):
    """Keeps a noisy copy of a network, the noise's size `std`, and the `distance` last measured between the two."""

    std: Tensor
    distance: Tensor

    def __init__(self, network: nn.Module, levels: tuple[int, ...] = ()) -> None:
        super().__init__()
        self._choices = Choices(levels)
        self.perturbed = Target(network)
        self.register_buffer("std", torch.tensor(FIRST_STD))
        self.register_buffer("distance", torch.tensor(0.0))

    @torch.no_grad()
    def perturb(self, network: nn.Module, rng: np.random.Generator) -> None:
        """Copy `network` afresh, and add new noise to the copy."""
        self.perturbed.follow(network, 1.0)
        for weight in self.perturbed.parameters():
            noise = torch.as_tensor(rng.standard_normal(weight.shape, np.float32), device=weight.device)
            weight.add_(self.std * noise)

    @torch.no_grad()
    def adapt(self, network: nn.Module, obs: Any, mask: Tensor | None, wanted: float) -> None:
        """Scale the noise so that the KL divergence between the two networks' softmaxes nears `wanted`."""
        plain = self._choices.log_softmax(legal(network(obs), mask))
        noisy = self._choices.log_softmax(legal(self.perturbed(obs), mask))
        divergence = (plain.exp() * (plain - noisy)).sum(dim=1)
        self.distance.copy_(divergence.mean().clamp(min=0))

        change = (wanted / (self.distance + 1e-12)).sqrt().clamp(1 / MOST_CHANGE, MOST_CHANGE)
        self.std.mul_(change).clamp_(max=MOST_STD)
