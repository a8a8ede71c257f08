"""Several critics of one shape, computed together."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from offrl.nets.networks import activation_layer


class EnsembleLinear(nn.Module):
    """A linear layer for each member, initialised as `nn.Linear` is: (N, B, inputs) gives (N, B, outputs)."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-bound, bound))

    def forward(self, values: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, values, self.weight)


class EnsembleLayerNorm(nn.Module):
    """A LayerNorm for each member."""

    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, width))
        self.bias = nn.Parameter(torch.zeros(members, 1, width))

    def forward(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.bias, nn.functional.layer_norm(values, values.shape[-1:]), self.weight)


def output_weights(model: nn.Module) -> list[Tensor]:
    """List the weights of the last linear layer in each `nn.Sequential` of a model."""
    weights: list[Tensor] = []
    for module in model.modules():
        if isinstance(module, nn.Sequential):
            weights += [layer.weight for layer in module if isinstance(layer, nn.Linear | EnsembleLinear)][-1:]
    return weights


def ensemble_mlp(members: int, sizes: Sequence[int], activation: str, layer_norm: bool, dropout: float) -> nn.Module:
    """Make what `mlp` does, for each member."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers.append(EnsembleLinear(members, inputs, outputs))
        if layer_norm:
            layers.append(EnsembleLayerNorm(members, outputs))
        layers.append(activation_layer(activation, dropout))
    return nn.Sequential(*layers, EnsembleLinear(members, sizes[-2], sizes[-1]))


class Ensemble(nn.Module):
    """N critics that share an encoder, with one batched product for each layer.

    Given continuous actions, it returns (N, B). Without actions, it returns each discrete one's value: (N, B, A).
    Given the numbers of some `members`, only those answer.
    """

    def __init__(self, members: int, encoder: nn.Module, layers: nn.Module) -> None:
        super().__init__()
        self._members = members
        self.encoder = encoder
        self.layers = layers

    def forward(self, obs: Any, action: Tensor | None = None, members: Tensor | None = None) -> Tensor:
        features = self.encoder(obs)
        inputs = features if action is None else torch.cat([features, action], dim=1)
        if members is None:
            values = self.layers(inputs.expand(self._members, -1, -1))
        else:
            weights = {name: weight.index_select(0, members) for name, weight in self.layers.named_parameters()}
            values = torch.func.functional_call(self.layers, weights, inputs.expand(len(members), -1, -1))
        return values if action is None else values.squeeze(2)


class Stacked(nn.ModuleList):
    """Critics of any kind that answer as an `Ensemble` does, one after another."""

    def forward(self, obs: Any, action: Tensor | None = None, members: Tensor | None = None) -> Tensor:
        values = torch.stack([critic(obs) if action is None else critic(obs, action).flatten() for critic in self])
        return values if members is None else values.index_select(0, members)
