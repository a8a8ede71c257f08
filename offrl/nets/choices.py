"""Reading the scores of discrete actions, in the same way whether an action has one part or many."""

from collections.abc import Callable
from itertools import groupby
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from offrl.nets.networks import pick

Choice: TypeAlias = tuple[np.ndarray, np.ndarray | None]
"""An action for each row, and its probability where that is known."""


class Choices:
    """Reads a network's scores for discrete actions.

    Without `levels`, each action has one score, and a batch of actions is (rows,). With them, an action has parts of
    so many levels each. The parts' groups of scores then lie side by side, and a batch of actions is (rows, parts).
    """

    def __init__(self, levels: tuple[int, ...] = ()) -> None:
        self.levels = levels
        # Neighbouring parts of the same size are read at once, as further rows.
        self._runs = [(size, len(list(run))) for size, run in groupby(levels)]

    def best(self, scores: Tensor) -> Tensor:
        """Return each row's action of the highest score."""
        return self._by_part(lambda group: group.argmax(dim=1), scores)

    def value(self, values: Tensor, action: Tensor) -> Tensor:
        """Return each row's value of its action. That of many parts is their mean, as in DecQN (Seyde et al., 2023)."""
        return self._mean(self._picked(values, action))

    def logsumexp(self, values: Tensor) -> Tensor:
        """Return a soft maximum of each row's values, on the scale of `value`."""
        return self._mean(self._by_part(lambda group: group.logsumexp(dim=1), values))

    def below_best(self, scores: Tensor) -> Tensor:
        """Return each score less the highest of its part."""
        return self._by_part(lambda group: group - group.amax(dim=1, keepdim=True), scores)

    def log_softmax(self, logits: Tensor) -> Tensor:
        """Return the log-probability of each level within its part."""
        return self._by_part(lambda group: group.log_softmax(dim=1), logits)

    def log_prob(self, logits: Tensor, action: Tensor) -> Tensor:
        """Return the log-probability of each row's action, whose parts are independent."""
        log_probs = self._picked(self.log_softmax(logits), action)
        return log_probs.sum(dim=1) if self.levels else log_probs

    def draw(self, choose: Callable[[np.ndarray], Choice], scores: np.ndarray) -> Choice:
        """Choose each part on its own. `choose` takes one group of scores for each row."""
        if not self.levels:
            return choose(scores)
        chosen = [choose(group) for group in self._groups(scores)]
        action = np.hstack([part.reshape(len(scores), -1) for part, _ in chosen])
        known = [chance.reshape(len(scores), -1) for _, chance in chosen if chance is not None]
        if not known:
            return action, None
        probability = np.hstack(known).prod(axis=1)
        return action, np.where(probability > 0, probability, np.nan)  # it underflows with very many parts

    def split_scores(self, scores: Any) -> tuple[Any, Any]:
        """Split the scores of mixed actions into the discrete parts' and the continuous dimensions."""
        count = sum(self.levels)
        return scores[:, :count], scores[:, count:]

    def split_action(self, action: Tensor) -> tuple[Tensor, Tensor]:
        """Split mixed actions into their ids, as int64, and their continuous dimensions."""
        count = len(self.levels)
        return action[:, :count].long(), action[:, count:]

    def one_hot(self, action: Tensor) -> Tensor:
        """Return a one-hot vector for each part of the actions, side by side."""
        vectors = []
        for (size, count), ids in zip(self._runs, self._ids(action), strict=True):
            is_taken = ids.unsqueeze(1) == torch.arange(size, device=ids.device)
            vectors.append(is_taken.float().reshape(-1, count * size))
        return torch.cat(vectors, dim=1)

    def _groups(self, scores: Any) -> list[Any]:
        """Cut a tensor or array of scores into one of (rows * count, size) for each run of parts."""
        groups = []
        start = 0
        for size, count in self._runs:
            groups.append(scores[:, start : start + count * size].reshape(-1, size))
            start += count * size
        return groups

    def _ids(self, action: Tensor) -> list[Tensor]:
        """Cut actions into the ids that go with the rows of `_groups`."""
        return [ids.reshape(-1) for ids in action.split([count for _, count in self._runs], dim=1)]

    def _by_part(self, function: Callable[[Tensor], Tensor], scores: Tensor) -> Tensor:
        if not self.levels:
            return function(scores)
        return torch.cat([function(group).reshape(scores.shape[0], -1) for group in self._groups(scores)], dim=1)

    def _picked(self, values: Tensor, action: Tensor) -> Tensor:
        if not self.levels:
            return pick(values, action)
        picked = map(pick, self._groups(values), self._ids(action))
        return torch.cat([part.reshape(values.shape[0], -1) for part in picked], dim=1)

    def _mean(self, by_part: Tensor) -> Tensor:
        return by_part.mean(dim=1) if self.levels else by_part


class MixedCritic(nn.Module):
    """Shows a critic of continuous actions mixed ones, with each discrete part as a one-hot vector."""

    def __init__(self, critic: nn.Module, levels: tuple[int, ...]) -> None:
        super().__init__()
        self.critic = critic
        self._choices = Choices(levels)

    def forward(self, obs: Any, action: Tensor) -> Tensor:
        ids, amounts = self._choices.split_action(action)
        return self.critic(obs, torch.cat([self._choices.one_hot(ids), amounts], dim=1))
