"""Distributions around a policy's scores. They cost less than `torch.distributions`, which validates every value."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from offrl.errors import OffrlError
from offrl.nets.choices import Choice, Choices
from offrl.nets.exploration import boltzmann

LOG_STD_BOUNDS = (-5.0, 2.0)
NEARLY_ONE = 1 - 1e-6
LEAST_LOG_PROB = -1e3  # for a logged action that its own mask forbids


class Categorical(nn.Module):
    """A distribution over discrete actions, whose scores are logits. With `levels`, each part has its own."""

    def __init__(self, levels: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.choices = Choices(levels)

    def log_prob(self, scores: Tensor, action: Tensor) -> Tensor:
        return self.choices.log_prob(scores, action).clamp(min=LEAST_LOG_PROB * max(len(self.choices.levels), 1))

    def entropy(self, scores: Tensor) -> Tensor:
        log_probs = self.choices.log_softmax(scores)
        return -(log_probs.exp() * log_probs).sum(dim=1)

    def sample(self, scores: np.ndarray, rng: np.random.Generator) -> Choice:
        return self.choices.draw(lambda group: boltzmann(group, 1.0, rng), scores)

    def constrain(self) -> None:
        """Do nothing, as it has no parameters to keep in bounds."""


class Gaussian(nn.Module):
    """A normal distribution over continuous actions, whose scores are means.

    Each dimension has a learned deviation, which does not depend on the observation.
    """

    def __init__(self, size: int, std: float) -> None:
        super().__init__()
        self.log_std = nn.Parameter(torch.full((size,), math.log(std)))

    @torch.no_grad()
    def constrain(self) -> None:
        """Put the deviations back within their bounds. Call it after an optimiser step.

        A deviation past its bounds gets no gradient, and could never come back.
        """
        self.log_std.copy_(self._log_std())

    def _log_std(self) -> Tensor:
        """Return the parameter within its bounds. From torch 2.14, `clamp` alone passes no gradient at a bound."""
        bounded = self.log_std.detach().clamp(*LOG_STD_BOUNDS)
        return torch.where(bounded == self.log_std, self.log_std, bounded)

    def log_prob(self, scores: Tensor, action: Tensor) -> Tensor:
        log_std = self._log_std()
        distance = (action - scores) * (-log_std).exp()
        return -(0.5 * distance.square() + (log_std + 0.5 * math.log(2 * math.pi))).sum(dim=1)

    def entropy(self, scores: Tensor) -> Tensor:
        return (self._log_std() + 0.5 * math.log(2 * math.pi * math.e)).sum().expand(len(scores))

    def sample(self, scores: np.ndarray, rng: np.random.Generator) -> Choice:
        std = np.exp(self.log_std.numpy(force=True).clip(*LOG_STD_BOUNDS))
        std = std[: scores.shape[-1]]  # of a chunk, one step is played at a time
        return scores + std * rng.standard_normal(scores.shape, np.float32), None


class Mixed(nn.Module):
    """A distribution over mixed actions: a `Categorical` for the discrete parts, and a `Gaussian` for the rest."""

    def __init__(self, levels: tuple[int, ...], dimensions: int, std: float) -> None:
        super().__init__()
        self.choices = Choices(levels)
        self.categorical = Categorical(levels)
        self.gaussian = Gaussian(dimensions, std)

    def constrain(self) -> None:
        self.gaussian.constrain()

    def log_prob(self, scores: Tensor, action: Tensor) -> Tensor:
        logits, means = self.choices.split_scores(scores)
        ids, amounts = self.choices.split_action(action)
        return self.categorical.log_prob(logits, ids) + self.gaussian.log_prob(means, amounts)

    def entropy(self, scores: Tensor) -> Tensor:
        logits, means = self.choices.split_scores(scores)
        return self.categorical.entropy(logits) + self.gaussian.entropy(means)

    def sample(self, scores: np.ndarray, rng: np.random.Generator) -> Choice:
        logits, means = self.choices.split_scores(scores)
        ids, _ = self.categorical.sample(logits, rng)
        amounts, _ = self.gaussian.sample(means, rng)
        return np.hstack([ids, amounts], dtype=np.float32), None


class TanhGaussian:
    """A normal distribution that tanh squashes into -1..1, as in SAC (Haarnoja et al., 2018).

    The last axis of `outputs` has each dimension's mean, and then as many values that set the deviations, smoothly
    between exp(-5) and exp(2). Log-probabilities are summed over that axis.
    """

    def __init__(self, outputs: Tensor) -> None:
        if outputs.shape[-1] % 2:
            raise OffrlError(f"TanhGaussian needs two outputs for each dimension, and got {outputs.shape[-1]}.")
        least, most = LOG_STD_BOUNDS
        self._mean, spread = outputs.chunk(2, dim=-1)
        self._log_std = least + (most - least) * spread.sigmoid()

    def mode(self) -> Tensor:
        """Return the greedy action: the tanh of the mean."""
        return self._mean.tanh()

    def sample(self) -> tuple[Tensor, Tensor]:
        """Draw an action, and return it with its log-probability. Gradients pass through both."""
        noise = torch.randn_like(self._mean)
        unsquashed = self._mean + self._log_std.exp() * noise
        return unsquashed.tanh(), self._log_prob(unsquashed, noise)

    def log_prob(self, action: Tensor) -> Tensor:
        """Return the log-probability of an action. One on a bound counts as just inside it."""
        unsquashed = action.clamp(-NEARLY_ONE, NEARLY_ONE).atanh()
        return self._log_prob(unsquashed, (unsquashed - self._mean) * (-self._log_std).exp())

    def _log_prob(self, unsquashed: Tensor, noise: Tensor) -> Tensor:
        normal = -0.5 * noise.square() - self._log_std - 0.5 * math.log(2 * math.pi)
        log_slope = 2 * (math.log(2) - unsquashed - nn.functional.softplus(-2 * unsquashed))  # log(1 - tanh**2)
        return (normal - log_slope).sum(dim=-1)
