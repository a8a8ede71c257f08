"""Adding up what updates report."""

from collections.abc import Mapping

import torch
from torch import Tensor

from offrl.errors import OffrlError

FIRST_SLOTS = 32


class OutOfSlotsError(Exception):
    """There are more metrics than the totals hold, and an engine is tracing their present tensor."""


class Totals:
    """A sum and a count for each metric. They stay on the device, so that nothing waits for it between log rows."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros(FIRST_SLOTS, 2, device=device)
        self.is_traced = False
        self._slots: dict[str, int] = {}

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        for name, value in metrics.items():
            if not isinstance(value, Tensor) or value.dim():
                raise OffrlError(
                    f'update() returned "{name}", which is not a scalar tensor. Return a mean, without .item().'
                )
            slot = self._slot(name)
            self.tensor[slot, 0].add_(value.detach())
            self.tensor[slot, 1].add_(1)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.state().items() if count}

    def clear(self) -> None:
        self.tensor.zero_()

    def grow(self) -> None:
        """Replace the tensor by one with twice as many slots."""
        self.tensor = torch.cat([self.tensor, torch.zeros_like(self.tensor)])

    def state(self) -> dict[str, list[float]]:
        pairs = self.tensor.tolist()
        return {name: pairs[slot] for name, slot in self._slots.items()}

    def restore(self, state: Mapping[str, list[float]]) -> None:
        self.clear()
        for name, pair in state.items():
            slot = self._slot(name)
            self.tensor[slot] = torch.tensor(pair)

    def _slot(self, name: str) -> int:
        if name not in self._slots and len(self._slots) == len(self.tensor):
            if self.is_traced:
                raise OutOfSlotsError
            self.grow()
        return self._slots.setdefault(name, len(self._slots))
