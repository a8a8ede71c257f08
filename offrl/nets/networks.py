"""Encoders, heads and target copies."""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh}


def mlp(sizes: Sequence[int], activation: str = "relu", layer_norm: bool = False) -> nn.Sequential:
    """Linear layers from `sizes[0]` inputs to `sizes[-1]` outputs, with nothing after the last."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        norm = [nn.LayerNorm(outputs)] if layer_norm else []
        layers += [nn.Linear(inputs, outputs), *norm, ACTIVATIONS[activation]()]
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


def cnn(channels: int, height: int, width: int) -> nn.Sequential:
    """The Atari network of Mnih et al. (2015), or one layer for small grids as in Young and Tian (2019)."""
    large = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # channels, kernel, stride
    side = min(height, width)
    plan = large if side >= 36 else [(16, 3, 2), (32, 3, 1)] if side >= 16 else [(16, 3, 1)]
    layers: list[nn.Module] = []
    for outputs, kernel, stride in plan:
        layers += [nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU()]
        channels = outputs
    return nn.Sequential(*layers)


def tensors_of(obs: Any) -> list[Tensor]:
    if isinstance(obs, Tensor):
        return [obs]
    return [tensor for part in (obs.values() if isinstance(obs, Mapping) else obs) for tensor in tensors_of(part)]


class Encoder(nn.Module):
    """One feature vector from a preprocessed observation: images through a CNN, then all side by side."""

    def __init__(self, example: Any) -> None:
        super().__init__()
        self.parts = nn.ModuleList(
            cnn(*part.shape[1:]) if part.dim() == 4 and min(part.shape[2:]) >= 8 else nn.Identity()
            for part in tensors_of(example)
        )

    def forward(self, obs: Any) -> Tensor:
        features = [encode(part).flatten(1) for encode, part in zip(self.parts, tensors_of(obs), strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)


class Critic(nn.Module):
    """The value of a continuous action, which joins the observation's features."""

    def __init__(self, encoder: nn.Module, layers: nn.Module) -> None:
        super().__init__()
        self.encoder, self.layers = encoder, layers

    def forward(self, obs: Any, action: Tensor) -> Tensor:
        return self.layers(torch.cat([self.encoder(obs), action], dim=1))


class Twins(nn.ModuleList):
    """Critics that are asked together. Given actions, each answers with a flat vector."""

    def forward(self, obs: Any, action: Tensor | None = None) -> list[Tensor]:
        return [critic(obs) if action is None else critic(obs, action).flatten() for critic in self]


class Dueling(nn.Module):
    """Q = V + A - mean(A) (Wang et al., 2016), from a layer whose first output is V and whose others are A."""

    def forward(self, outputs: Tensor) -> Tensor:
        value, advantage = outputs.split([1, outputs.shape[1] - 1], dim=1)
        return value + advantage - advantage.mean(dim=1, keepdim=True)


class Target(nn.Module):
    """A copy of a network that takes no gradients and changes only through `follow`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False).eval()

    def forward(self, *inputs: Any) -> Any:
        return self.network(*inputs)

    def train(self, mode: bool = True) -> Self:
        return self

    @torch.no_grad()
    def follow(self, network: nn.Module, tau: float) -> None:
        """Move a share `tau` of the way to `network`: Polyak averaging, or a copy if `tau` is 1."""
        mine, theirs = ([*net.parameters(), *net.buffers()] for net in (self.network, network))
        for target, source in zip(mine, theirs, strict=True):
            if tau < 1 and target.is_floating_point():
                target.lerp_(source, tau)
            else:
                target.copy_(source)


def pick(values: Tensor, action: Tensor) -> Tensor:
    """Each row's value for its action: (B, A) and (B,) give (B,)."""
    return values.gather(1, action.unsqueeze(1)).squeeze(1)


def legal(scores: Tensor, mask: Tensor | None) -> Tensor:
    """`scores` with illegal actions far below all others. Not at -inf: a row with none legal stays finite."""
    return scores if mask is None else torch.where(mask, scores, -1e30)
