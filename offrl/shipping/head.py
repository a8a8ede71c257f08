"""The last layer of an exported policy: `Codec.greedy` and `Codec.to_env`, on tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offrl.nets.actions import Amounts, Codec, Ids

LARGEST_ROUNDED_IN_FLOAT32 = 2**16


class Head(nn.Module):
    """Turns a policy's scores into the columns of its greedy action."""

    combinations: Tensor

    def __init__(self, codec: Codec) -> None:
        super().__init__()
        self._codec = codec
        self.shifts = nn.ModuleList(map(_Shift, codec.ids.values()))
        self.bounds = nn.ModuleList(map(_Bounds, codec.amounts.values()))
        self._has_combinations = codec.kind == "discrete" and len(codec.part_levels) > 1
        if self._has_combinations:
            self.register_buffer("combinations", torch.tensor(list(np.ndindex(codec.part_levels))))

    def forward(self, scores: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return the columns, in the order of `Codec.parts`, and the action as the learner would be given it."""
        codec = self._codec
        logits, amounts = scores.split([codec.size - codec.dimensions, codec.dimensions], dim=1)
        columns = []
        taken = []
        if codec.ids:
            best = codec.choices.best(logits)
            ids = self.combinations[best] if self._has_combinations else best.reshape(scores.shape[0], -1)
            columns += _each(self.shifts, ids)
            if not codec.amounts:
                return columns, best
            taken.append(best.float())

        for column, rescaled in _each(self.bounds, amounts):
            columns.append(column)
            taken.append(rescaled)
        return columns, torch.cat(taken, dim=1)


def _each(modules: nn.ModuleList, values: Tensor) -> list[Any]:
    """Run each module on its own stretch of every row."""
    stretches = values.split([module.size for module in modules], dim=1)
    return [module(stretch) for module, stretch in zip(modules, stretches, strict=True)]


class _Shift(nn.Module):
    """Moves ids from 0 to where their space starts."""

    low: Tensor

    def __init__(self, part: Ids) -> None:
        super().__init__()
        self.size = part.size
        self._shape = part.shape
        self.register_buffer("low", torch.tensor(part.low))

    def forward(self, ids: Tensor) -> Tensor:
        return (ids + self.low).reshape(-1, *self._shape)


class _Bounds(nn.Module):
    """Scales a learner's outputs from [-1, 1] to a Box, and keeps them inside it."""

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, part: Amounts) -> None:
        super().__init__()
        self.size = part.size
        self._shape = part.shape
        self._is_whole = part.is_whole
        is_large = part.is_whole and np.abs([part.low, part.high]).max() > LARGEST_ROUNDED_IN_FLOAT32
        needs_float64 = is_large or part.leaf.dtype == np.float64  # which some runtimes lack
        for name in ("centre", "radius", "low", "high"):
            values = torch.tensor(getattr(part, name))
            self.register_buffer(name, values if needs_float64 else values.float())

    def forward(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the action, and the same in the learner's units again."""
        scaled = outputs.to(self.radius.dtype) * self.radius + self.centre
        values = scaled.maximum(self.low).minimum(self.high)
        if self._is_whole:
            values = values.round()
        action = values.reshape(-1, *self._shape)
        return action.long() if self._is_whole else action, ((values - self.centre) / self.radius).float()
