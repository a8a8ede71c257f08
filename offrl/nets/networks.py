"""Encoders, heads and target copies."""

import copy
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from offrl.errors import OffrlError

ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU}
SHORTEST_CNN_SIDE = 8  # pixels; a smaller image is flattened
EMBEDDING_WIDTH = 8
ILLEGAL_SCORE = -1e30  # not -inf, so that a row with no legal action stays finite


def activation_layer(activation: str, dropout: float) -> nn.Module:
    """Make what ends a hidden layer. It is one module, so that dropout changes no weight's name."""
    layer = ACTIVATIONS[activation]()
    return nn.Sequential(layer, nn.Dropout(dropout)) if dropout else layer


def mlp(sizes: Sequence[int], activation: str = "relu", layer_norm: bool = False, dropout: float = 0) -> nn.Sequential:
    """Make linear layers from `sizes[0]` inputs to `sizes[-1]` outputs, with nothing after the last."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers.append(nn.Linear(inputs, outputs))
        if layer_norm:
            layers.append(nn.LayerNorm(outputs))
        layers.append(activation_layer(activation, dropout))
    return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]))


def cnn(channels: int, height: int, width: int) -> nn.Sequential:
    """Make the Atari network of Mnih et al. (2015), or fewer layers for small grids as in Young and Tian (2019)."""
    side = min(height, width)
    if side >= 36:
        convolutions = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # channels, kernel, stride
    elif side >= 16:
        convolutions = [(16, 3, 2), (32, 3, 1)]
    else:
        convolutions = [(16, 3, 1)]

    layers: list[nn.Module] = []
    for outputs, kernel, stride in convolutions:
        layers += [nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU()]
        channels = outputs
    return nn.Sequential(*layers)


def tensors_of(obs: Any) -> list[Tensor]:
    """List the tensors of an observation, which may be nested in dicts and tuples."""
    if isinstance(obs, Tensor):
        return [obs]
    parts = obs.values() if isinstance(obs, Mapping) else obs
    return [tensor for part in parts for tensor in tensors_of(part)]


class Embedding(nn.Module):
    """Learns a vector for each id below `size`. All start at 0, and that of id 0 stays there.

    So an id that training never met gives the same as id 0, and a rare one nearly so.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.zeros(size, EMBEDDING_WIDTH))

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.vectors, padding_idx=0)


class Encoder(nn.Module):
    """Makes one feature vector from a preprocessed observation, with all its parts side by side.

    Images go through a CNN. Whole numbers go through an embedding, and the `example` must have the highest.
    """

    def __init__(self, example: Any) -> None:
        super().__init__()
        self._row_shape = tensors_of(example)[0].shape[1:]
        self.parts = nn.ModuleList()
        for part in tensors_of(example):
            if not part.is_floating_point():
                self.parts.append(Embedding(int(part.max()) + 1))
            elif part.dim() == 4 and min(part.shape[2:]) >= SHORTEST_CNN_SIDE:  # (B, channels, height, width)
                self.parts.append(cnn(*part.shape[1:]))
            else:
                self.parts.append(nn.Identity())

    def forward(self, obs: Any) -> Tensor:
        parts = tensors_of(obs)
        if parts[0].shape[2:] == self._row_shape and parts[0].shape[1] > 1:
            raise OffrlError("A network takes rows of single steps, and got sequences. Pass them as x.flatten(0, 1).")
        features = [encode(part).flatten(1) for encode, part in zip(self.parts, parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, dim=1)


class Joined(nn.Module):
    """Takes a vector beside the observation, such as the action that a critic values. It joins the features."""

    def __init__(self, encoder: nn.Module, layers: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder
        self.layers = layers

    def forward(self, obs: Any, vector: Tensor) -> Tensor:
        return self.from_features(self.encoder(obs), vector)

    def from_features(self, features: Tensor, vector: Tensor) -> Tensor:
        return self.layers(torch.cat([features, vector], dim=1))


Critic = Joined  # as learners that were copied from release 1 import it


class Twins(nn.ModuleList):
    """Critics that are asked together. Given actions, each answers with a flat vector."""

    def forward(self, obs: Any, action: Tensor | None = None) -> list[Tensor]:
        return [critic(obs) if action is None else critic(obs, action).flatten() for critic in self]


class Dueling(nn.Module):
    """Computes Q = V + A - mean(A) (Wang et al., 2016) from a layer whose first output is V and whose others are A."""

    def forward(self, outputs: Tensor) -> Tensor:
        value, advantage = outputs.split([1, outputs.shape[1] - 1], dim=1)
        return value + advantage - advantage.mean(dim=1, keepdim=True)


def frozen_copy(network: nn.Module) -> nn.Module:
    """Copy a network, to run in evaluation mode and take no gradients."""
    return copy.deepcopy(network).requires_grad_(False).eval()


class Target(nn.Module):
    """A copy of a network that takes no gradients and changes only through `follow`."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = frozen_copy(network)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*inputs)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whichever mode the learner is put in."""
        return self

    @torch.no_grad()
    def follow(self, network: nn.Module, tau: float) -> None:
        """Move a share `tau` of the way to `network`: Polyak averaging, or a copy if `tau` is 1."""
        targets = [*self.network.parameters(), *self.network.buffers()]
        sources = [*network.parameters(), *network.buffers()]
        for target, source in zip(targets, sources, strict=True):
            if tau < 1 and target.is_floating_point():
                target.lerp_(source, tau)
            else:
                target.copy_(source)


def pick(values: Tensor, action: Tensor) -> Tensor:
    """Return each row's value for its action: (B, A) and (B,) give (B,)."""
    return values.gather(1, action.unsqueeze(1)).squeeze(1)


def legal(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Return `scores` with those of illegal actions far below all others."""
    return scores if mask is None else torch.where(mask, scores, ILLEGAL_SCORE)
