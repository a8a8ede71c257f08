"""Distributions around a policy's scores. `torch.distributions` validates values, so it cannot be traced."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from offrl.nets.exploration import boltzmann
from offrl.nets.networks import pick

LOG_STD_BOUNDS = (-5.0, 2.0)


class Categorical(nn.Module):
    """Scores are logits."""

    def log_prob(self, scores: Tensor, action: Tensor) -> Tensor:
        # The floor is for a logged action that its own mask forbids.
        return pick(scores.log_softmax(dim=1), action).clamp(min=-1e3)

    def entropy(self, scores: Tensor) -> Tensor:
        log_probs = scores.log_softmax(dim=1)
        return -(log_probs.exp() * log_probs).sum(dim=1)

    def sample(self, scores: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        return boltzmann(scores, 1.0, rng)

    def constrain(self) -> None:
        """It has no parameters to keep in bounds."""


class Gaussian(nn.Module):
    """Scores are means. Each dimension has a learned deviation, which does not depend on the observation."""

    def __init__(self, size: int, std: float) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((size,), math.log(std)))

    @torch.no_grad()
    def constrain(self) -> None:
        """Call after an optimiser step. A deviation past its bounds gets no gradient, and could never come back."""
        self.log_std.copy_(self._log_std())

    def _log_std(self) -> Tensor:
        """The parameter within its bounds. From torch 2.14, `clamp` alone passes no gradient to one at a bound."""
        bounded = self.log_std.detach().clamp(*LOG_STD_BOUNDS)
        return torch.where(bounded == self.log_std, self.log_std, bounded)

    def log_prob(self, scores: Tensor, action: Tensor) -> Tensor:
        log_std = self._log_std()
        distance = (action - scores) * (-log_std).exp()
        return -(0.5 * distance.square() + (log_std + 0.5 * math.log(2 * math.pi))).sum(dim=1)

    def entropy(self, scores: Tensor) -> Tensor:
        return (self._log_std() + 0.5 * math.log(2 * math.pi * math.e)).sum().expand(len(scores))

    def sample(self, scores: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray | None]:
        std = np.exp(self.log_std.numpy(force=True).clip(*LOG_STD_BOUNDS))
        return scores + std * rng.standard_normal(scores.shape, np.float32), None
