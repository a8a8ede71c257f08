"""The two parts that make an actor soft, as in SAC: deviations around its actions, and a temperature."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from offrl.nets.distributions import LOG_STD_BOUNDS, TanhGaussian


class Spread(nn.Module):
    """Makes a `TanhGaussian` around an actor's outputs. The actor stays one that any other learner can take over.

    Deviations begin at `std`. They depend on a built-in actor's last hidden layer, and on nothing if it `is_users`.
    """

    def __init__(self, actor: Any, is_users: bool, size: int, std: float) -> None:
        super().__init__()
        least, most = LOG_STD_BOUNDS
        self.bias = nn.Parameter(torch.full((size,), (math.log(std) - least) / (most - least)).logit())
        self.weight = None if is_users else nn.Parameter(torch.zeros(size, actor[-1][-1].in_features))

    def forward(self, actor: Any, obs: Any) -> TanhGaussian:
        if self.weight is None:
            means = actor(obs)
            return TanhGaussian(torch.cat([means, self.bias.expand_as(means)], dim=1))
        encoder, layers = actor
        features = layers[:-1](encoder(obs))
        spreads = nn.functional.linear(features, self.weight, self.bias)
        return TanhGaussian(torch.cat([layers[-1](features), spreads], dim=1))


class Temperature(nn.Module):
    """The weight of entropy. Its `loss` raises it while the policy's entropy is below `target`, and else lowers it."""

    def __init__(self, initial: float, target: float) -> None:
        super().__init__()
        self._target = target
        self.logarithm = nn.Parameter(torch.tensor(math.log(initial)))

    def forward(self) -> Tensor:
        return self.logarithm.detach().exp()

    def loss(self, log_prob: Tensor) -> Tensor:
        return self.logarithm * (-log_prob.detach().mean() - self._target)
