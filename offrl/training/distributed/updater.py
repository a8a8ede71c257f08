"""Data-parallel updates: every rank draws the same batches, learns from its share of each, and averages gradients."""

import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offrl.errors import OffrlError
from offrl.learners.learner import Learner
from offrl.models.model import Model
from offrl.models.settings import Settings
from offrl.models.updater import Updater
from offrl.nets.optimizer import Optimizer
from offrl.replay.stream import Fields, Stream
from offrl.seeds import derive_seed
from offrl.training.distributed.ranks import Ranks


class SharedUpdater(Updater):
    """One rank's updater. With n ranks, its batches hold every n-th row of the joined ones."""

    def __init__(self, model: Model, settings: Settings, engine: str, seed: int, ranks: Ranks) -> None:
        _start_alike(model, ranks)
        super().__init__(model, settings, engine, seed)
        self._ranks = ranks
        self._size = ranks.size  # which `ranks` reports as 1 while the leader works alone
        self._share = slice(ranks.rank, None, ranks.size)
        self._rows = settings.learner.batch_size // ranks.size
        self._draws_seed = derive_seed(seed, "update draws", ranks.rank)

        modules = list(model.learner.modules())
        self._with_buffers = [module for module in modules if module._buffers and not isinstance(module, Optimizer)]
        for module in modules:
            if isinstance(module, Learner | Optimizer):
                module._average = ranks.mean

    def _needs_eager(self) -> str:
        return "it exchanges gradients with other ranks"

    def _draw(self, stream: Stream, batches: int) -> Fields:
        return stream.draw(batches * stream.needs.rows, only=self._share)

    def _noise(self, count: int) -> np.ndarray:
        return np.ascontiguousarray(super()._noise(count)[:, self._share])

    def run(self, fields: Fields, progress: float | np.ndarray) -> np.ndarray | None:
        """Run this rank's share. Any TD errors are those of the joined batch, so all ranks keep the same priorities."""
        errors = super().run(fields, progress)
        return None if errors is None else self._ranks.stack(torch.from_numpy(errors)).numpy().T.ravel()

    def _step(self, inputs: dict[str, Tensor], variant: Hashable) -> Tensor | None:
        errors = super()._step(inputs, variant)
        self._average_buffers()
        return errors

    def _average_buffers(self) -> None:
        """Average what modules measure of their rows, such as BatchNorm's statistics."""
        buffers = [part for module in self._with_buffers for part in module.buffers(False) if part.is_floating_point()]
        if not buffers:
            return
        means = self._ranks.mean([part.double() for part in buffers])  # in float64, equal values keep their value
        for buffer, mean in zip(buffers, means, strict=True):
            buffer.detach().copy_(mean)

    def pool_totals(self) -> None:
        """Hand every rank's metrics to the leader."""
        everyone = self._ranks.gather(self.totals.state())
        pooled = {name: np.sum([own.get(name, [0, 0]) for own in everyone], axis=0).tolist() for name in everyone[0]}
        self.totals.restore(pooled if self._ranks.leads else {})

    def check_weights_agree(self) -> None:
        raw = {name: part.cpu().flatten().contiguous() for name, part in self.model.state_dict().items()}
        own = {name: zlib.crc32(part.view(torch.uint8).numpy().data) for name, part in raw.items()}
        differing = [name for other in self._ranks.gather(own) for name in own if other.get(name) != own[name]]
        if differing:
            raise OffrlError(
                f'After {self.updates:,} updates, "{differing[0]}" differs between the ranks. A learner must change '
                "weights only by minimize() or mean_over_batch(), and all ranks need the same kind of processor."
            )

    def state(self) -> dict[str, Any]:
        """Return the state to save.

        Its totals count each update once, and not once a rank, so that any number of ranks can go on from it.
        """
        return super().state() | {"totals": _scaled(self.totals.state(), 1 / self._size)}

    def restore(self, state: dict[str, Any]) -> None:
        totals = _scaled(state["totals"], self._size if self._ranks.leads else 0)
        super().restore(state | {"totals": totals})


def _scaled(totals: dict[str, list[float]], factor: float) -> dict[str, list[float]]:
    return {name: [part * factor for part in pair] for name, pair in totals.items()}


def _start_alike(model: Model, ranks: Ranks) -> None:
    """Give every rank the leader's weights, because a user's module may have been made with any seed."""
    device = model.device
    layout = [f"{name} {tuple(part.shape)} {part.dtype}" for name, part in model.state_dict().items()]
    ranks.check_same({"the device": device.type, "the networks' layout": zlib.crc32(repr(layout).encode())})
    if device.type == "cuda":
        gpus = ranks.gather(str(torch.cuda.get_device_properties(device).uuid))
        if len(set(gpus)) < ranks.size:
            raise OffrlError(f"Two ranks would share {device}. Pass --device cuda, which gives each its own GPU.")
    for tensor in model.tensors():
        ranks.copy_from_leader(tensor)
    ranks.use(device)
