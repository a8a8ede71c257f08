"""Adding up what updates report."""

from collections.abc import Mapping

import torch
from torch import Tensor

from offrl.errors import OffrlError


class Totals:
    """A sum and a count for each metric. They stay on the device, so that nothing waits for it between log rows."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pairs: dict[str, Tensor] = {}

    def tensors(self) -> list[Tensor]:
        return list(self._pairs.values())

    def add(self, metrics: Mapping[str, Tensor]) -> None:
        for name, value in metrics.items():
            if not isinstance(value, Tensor) or value.dim():
                raise OffrlError(
                    f'update() returned "{name}", which is not a scalar tensor. Return a mean, without .item().'
                )
            pair = self._pair(name)
            pair[0].add_(value.detach())
            pair[1].add_(1)

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.state().items() if count}

    def clear(self) -> None:
        for pair in self._pairs.values():
            pair.zero_()

    def state(self) -> dict[str, list[float]]:
        return {name: pair.tolist() for name, pair in self._pairs.items()}

    def restore(self, state: Mapping[str, list[float]]) -> None:
        self.clear()
        for name, pair in state.items():
            self._pair(name).copy_(torch.tensor(pair))

    def _pair(self, name: str) -> Tensor:
        if name not in self._pairs:
            self._pairs[name] = torch.zeros(2, device=self._device)
        return self._pairs[name]
