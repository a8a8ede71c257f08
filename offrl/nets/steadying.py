"""Parts that keep a policy from swinging: an average of its weights, and a penalty that fades."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from offrl.nets.networks import frozen_copy

EARLY_SHARE = 0.1  # of the moves so far: the most that an average covers, so that it soon forgets the initial weights


class Averaged(nn.Module):
    """Runs a network with its weights averaged over about the last `updates`. With 0, it runs the network itself.

    The network moves once in each `interval` of updates.
    """

    moves_made: Tensor

    def __init__(self, network: nn.Module, updates: int, interval: int = 1) -> None:
        super().__init__()
        self._moves = math.ceil(updates / interval)
        self._followed = (network,)  # in a tuple, or checkpoints would hold it twice
        if updates:
            self.network = frozen_copy(network)
            self.register_buffer("moves_made", torch.zeros(()))

    @property
    def acting(self) -> nn.Module:
        return self.network if self._moves else self._followed[0]

    def forward(self, *inputs: Any) -> Any:
        return self.acting(*inputs)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whichever mode the learner is put in."""
        return self

    @torch.no_grad()
    def follow(self) -> None:
        """Take in the network's weights, after a move."""
        if not self._moves:
            return
        share = 1 / (1 + EARLY_SHARE * self.moves_made).clamp(max=self._moves)
        self.moves_made += 1
        (followed,) = self._followed
        for average, weight in zip(self.network.parameters(), followed.parameters(), strict=True):
            average.add_(share * (weight - average))
        for copied, buffer in zip(self.network.buffers(), followed.buffers(), strict=True):
            copied.copy_(buffer)


class Fading(nn.Module):
    """A weight that halves in every `half_life` updates. It is false, and has no state, if it begins at 0."""

    updates: Tensor

    def __init__(self, weight: float, half_life: int) -> None:
        super().__init__()
        self._weight = weight
        self._half_life = half_life
        if weight:
            self.register_buffer("updates", torch.zeros(()))

    def __bool__(self) -> bool:
        return self._weight > 0

    @property
    def weight(self) -> Tensor | float:
        return self._weight * (-self.updates / self._half_life).exp2() if self else 0.0

    def advance(self) -> Tensor | float:
        """Count an update, and return the weight for it."""
        weight = self.weight
        if self:
            self.updates += 1
        return weight
