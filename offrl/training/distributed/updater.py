"""Data-parallel training: every rank draws the same batches, learns from its share of each, and averages gradients."""

import os
import zlib
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offrl import files
from offrl.data.schema.spaces import Columns
from offrl.errors import OffrlError
from offrl.learners.learner import Learner
from offrl.models.model import Model
from offrl.models.settings import Settings
from offrl.models.updater import Updater
from offrl.nets.optimizer import Optimizer
from offrl.nets.ranks import Ranks
from offrl.runs.record import Plan
from offrl.seeds import derive_seed


def own_device(name: str | torch.device, ranks: Ranks) -> str | torch.device:
    """Make "cuda" and "auto" mean the GPU that is numbered as this rank is on its machine."""
    if ranks.size == 1 or str(name) not in ("cuda", "auto") or not torch.cuda.is_available():
        return name
    local, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if local >= count:
        raise OffrlError(f"Each rank needs its own GPU, and there are {count}. Use --nproc-per-node {count}.")
    torch.cuda.set_device(local)
    return name


def check_plan(plan: Plan, ranks: Ranks) -> None:
    """Refuse what several ranks cannot do, and ranks that were not asked for the same."""
    if ranks.size == 1:
        return
    if plan.steps:
        raise OffrlError(
            f"Only offline training can be shared by {ranks.size} ranks. Train without --steps under torchrun, and "
            "go online with `offrl finetune` in one process; or give each rank its own --out."
        )
    asked = {name: getattr(plan, name) for name in ("algo", "seed", "parts", "engine")} | plan.settings
    data = {"the dataset's fingerprint": plan.data and plan.data["fingerprint"]}
    _check_same(ranks, data | asked | {"updates": plan.updates, "the spaces": plan.schema.to_json()})
    if excess := (rows := plan.settings["batch_size"]) % ranks.size:
        raise OffrlError(
            f"batch_size={rows} is the batch of all ranks together, and does not divide among {ranks.size}. "
            f"Use {rows - excess + ranks.size}, or another number of ranks."
        )


def start_alike(model: Model, device: torch.device, start: dict[str, Any], ranks: Ranks) -> None:
    """Give every rank the weights of rank 0: a user's module may have been made with any seed."""
    if ranks.size == 1:
        return
    shapes = [f"{name} {tuple(part.shape)} {part.dtype}" for name, part in model.state_dict().items()]
    _check_same(ranks, start | {"the device": device.type, "the networks' layout": zlib.crc32(repr(shapes).encode())})
    if (
        device.type == "cuda"
        and len(set(ranks.gather(str(torch.cuda.get_device_properties(device).uuid)))) < ranks.size
    ):
        raise OffrlError(f"Two ranks would share {device}. Pass --device cuda, which gives each its own GPU.")
    for tensor in model.tensors():
        ranks.copy_from_leader(tensor)
    ranks.use(device)


def check_shared(out: Path, ranks: Ranks) -> None:
    """Every rank reads the run folder, to resume it and to return it."""
    if ranks.size == 1:
        return
    written = ranks.gather(_mark(out))[0]
    if not files.comes_true(lambda: _mark(out) == written):
        raise OffrlError(f"Rank {ranks.rank} does not see the {out} of rank 0. Put it on storage that all share.")


def _mark(out: Path) -> list[int] | None:
    with suppress(OSError):
        return [zlib.crc32((out / "run.json").read_bytes()), int((out / "run.json").stat().st_mtime)]
    return None


def _check_same(ranks: Ranks, facts: dict[str, Any]) -> None:
    first, *others = ranks.gather(facts)
    for rank, other in enumerate(others, 1):
        for name in first | other:
            if first.get(name) != other.get(name):
                raise OffrlError(
                    f"The ranks differ in {name}: {first.get(name)} on rank 0, and {other.get(name)} on rank {rank}. "
                    "Give all the same data and arguments, or each its own --out."
                )


class SharedUpdater(Updater):
    """Its batches hold every n-th row of the joined ones, for n ranks."""

    def __init__(self, model: Model, settings: Settings, engine: str, seed: int, ranks: Ranks) -> None:
        super().__init__(model, settings, engine, seed)
        self.share, self._rows = slice(ranks.rank, None, ranks.size), settings.learner.batch_size // ranks.size
        self._ranks, self._size, self._seed, self._number = ranks, ranks.size, seed, 0
        on_gpu = [torch.cuda.default_generators[model.device.index]] if model.device.type == "cuda" else []
        self._generators = [torch.default_generator, *on_gpu]
        modules = list(model.learner.modules())
        self._with_buffers = [module for module in modules if module._buffers and not isinstance(module, Optimizer)]
        for module in modules:
            if isinstance(module, Learner | Optimizer):
                module._ranks = ranks

    def _needs_eager(self) -> str:
        return "it exchanges gradients with other ranks"

    def _noise(self, count: int) -> np.ndarray:
        return np.ascontiguousarray(super()._noise(count)[:, self.share])

    def run(self, fields: Columns, progress: float | np.ndarray) -> np.ndarray | None:
        """Returns the TD errors of the joined batch, so that all ranks keep the same priorities."""
        self._number = self.updates
        errors = super().run(fields, progress)
        return None if errors is None else self._ranks.stack(torch.from_numpy(errors)).numpy().T.ravel()

    def _step(self, inputs: dict[str, Tensor], variant: Hashable) -> Tensor | None:
        self._number += 1
        for generator in self._generators:  # dropout differs between ranks, and resuming needs no rank's state
            generator.manual_seed(derive_seed(self._seed, "torch", self._ranks.rank, self._number))
        errors = super()._step(inputs, variant)
        # Such as BatchNorm's statistics. In float64, the mean of equal values is that value.
        buffers = [part for module in self._with_buffers for part in module.buffers(False) if part.is_floating_point()]
        if buffers:
            for buffer, mean in zip(buffers, self._ranks.mean([part.double() for part in buffers]), strict=True):
                buffer.detach().copy_(mean)
        return errors

    def pool(self, checks: bool) -> None:
        state = super().state()
        everyone = self._ranks.gather(state["totals"])
        totals = {name: np.sum([own.get(name, [0, 0]) for own in everyone], axis=0).tolist() for name in everyone[0]}
        self.clear()
        if self._ranks.leads:
            super().restore(state | {"totals": totals})
        if checks:
            self._check_alike()

    def state(self) -> dict[str, Any]:
        """Its totals count each update once, and not once a rank, so that any number of ranks can go on from it."""
        state = super().state()
        return state | {
            "totals": {name: [part / self._size for part in pair] for name, pair in state["totals"].items()}
        }

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._totals *= self._size if self._ranks.leads else 0

    def _check_alike(self) -> None:
        raw = {name: part.cpu().flatten().contiguous() for name, part in self._model.state_dict().items()}
        sums = {name: zlib.crc32(part.view(torch.uint8).numpy().data) for name, part in raw.items()}
        for other in self._ranks.gather(sums):
            for name in (name for name in sums if other.get(name) != sums[name]):
                raise OffrlError(
                    f'After {self.updates:,} updates, "{name}" differs between the ranks. A learner must change '
                    "weights only by minimize() or mean_over_batch(), and all ranks need the same kind of processor."
                )
