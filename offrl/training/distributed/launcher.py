"""The one seam between training and torchrun: `launcher_for` gives a plain `Launcher`, or one that ranks share.

Every rank builds the same model and runs the same loop. Only rank 0, the leader, evaluates, prints and writes.
"""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from offrl import files
from offrl.errors import OffrlError
from offrl.interrupts import deferred_interrupts
from offrl.models.model import Model
from offrl.models.settings import Settings
from offrl.runs.record import Record
from offrl.training.build import Learning, Resources
from offrl.training.distributed.ranks import Ranks
from offrl.training.distributed.rendezvous import rendezvous
from offrl.training.distributed.updater import SharedUpdater
from offrl.training.evaluators import Evaluator
from offrl.training.launch import Launcher
from offrl.training.loop import Loop
from offrl.training.phases import Phase
from offrl.training.request import Request
from offrl.training.schedule import Due
from offrl.training.trackers import Tracker


@contextmanager
def launcher_for(out: Path, progress: bool, callback: Tracker | None) -> Iterator[Launcher]:
    """Yield the launcher of the run in `out`. If ranks share that run, an error on one within this context ends all."""
    with rendezvous(out) as ranks:
        if ranks.size == 1:
            yield Launcher(out, progress, callback)
        else:
            yield SharedLauncher(out, progress, callback, ranks)


class SharedLauncher(Launcher):
    """One rank's launcher. It checks that all ranks mean the same run, and leaves the files to the leader."""

    def __init__(self, out: Path, progress: bool, callback: Tracker | None, ranks: Ranks) -> None:
        super().__init__(out, progress and ranks.leads, callback)
        self.processes = ranks.size
        self._ranks = ranks

    def start(self, request: Request, resources: Resources) -> None:
        self._use_own_gpu(str(request.device))
        super().start(request, resources)

    def resume(self, record: Record, resources: Resources, *, moves: bool = False) -> None:
        device = record.device.partition(":")[0]
        self._use_own_gpu(device)
        super().resume(replace(record, engine="eager", device=device), resources, moves=moves)

    def _use_own_gpu(self, device: str) -> None:
        """Make "cuda" and "auto" mean the GPU that is numbered as this rank is on its machine."""
        if device not in ("cuda", "auto") or not torch.cuda.is_available():
            return
        local_rank = int(os.environ["LOCAL_RANK"])
        count = torch.cuda.device_count()
        if local_rank >= count:
            raise OffrlError(f"Each rank needs its own GPU, and there are {count}. Use --nproc-per-node {count}.")
        torch.cuda.set_device(local_rank)

    def _prepare(
        self, stack: ExitStack, record: Record, resources: Resources, checkpoint: int | None
    ) -> tuple[Learning, list[Phase], list[Evaluator]]:
        _check_shareable(record, self._ranks)
        self._ranks.check_same({"the checkpoint": checkpoint, "having an environment": bool(resources.envs)})
        return super()._prepare(stack, replace(record, ranks=self._ranks.size), resources, checkpoint)

    def _make_updater(self, model: Model, settings: Settings, engine: str, seed: int) -> SharedUpdater:
        return SharedUpdater(model, settings, engine, seed, self._ranks)

    def _lock(self, stack: ExitStack) -> None:
        if self._ranks.leads:
            super()._lock(stack)

    def _create_folder(self, stack: ExitStack, learning: Learning, overwrite: bool) -> None:
        if self._ranks.leads:
            super()._create_folder(stack, learning, overwrite)

    def _save_record(self, record: Record) -> None:
        if self._ranks.leads:
            super()._save_record(record)

    def _trackers(self, stack: ExitStack, settings: Settings, checkpoint: int | None) -> list[Tracker]:
        return super()._trackers(stack, settings, checkpoint) if self._ranks.leads else []

    def _make_loop(self, **arguments: Any) -> Loop:
        _check_visible(self._out, self._ranks)
        return SharedLoop(self._ranks, **arguments)


class SharedLoop(Loop):
    """One rank's loop. All ranks pause and stop at the same update."""

    _updater: SharedUpdater

    def __init__(self, ranks: Ranks, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._ranks = ranks

    def _pause(self, phase: Phase, due: Due) -> None:
        """Have the leader do what is due, while the others wait to hear whether the run is finished."""
        self._updater.pool_totals()
        if due.checkpoint or due.stop:
            self._updater.check_weights_agree()
        if self._ranks.leads:
            with self._ranks.alone():
                super()._pause(phase, due)
        self._is_finished = self._ranks.any(self._is_finished)

    @contextmanager
    def _interrupts(self) -> Iterator[Callable[[], bool]]:
        # A scheduler may signal a rank both itself and through torchrun, so a second signal does not force a stop.
        with deferred_interrupts(insists=False) as interrupted:
            yield lambda: self._ranks.any(interrupted.is_set())

    def _open_metrics(self, state: dict[str, Any] | None) -> None:
        if self._ranks.leads:
            super()._open_metrics(state)


def _check_shareable(record: Record, ranks: Ranks) -> None:
    """Refuse what several ranks cannot do, and ranks that were not asked for the same."""
    if record.steps:
        raise OffrlError(
            f"Only offline training can be shared by {ranks.size} ranks. Train without --steps under torchrun, and "
            "go online with `offrl finetune` in one process; or give each rank its own --out."
        )
    ranks.check_same(
        {
            "the dataset's fingerprint": record.data["fingerprint"] if record.data else None,
            **{name: getattr(record, name) for name in ("algo", "seed", "parts", "engine")},
            **record.settings,
            "updates": record.updates,
            "the spaces": record.schema.to_json(),
        }
    )
    rows = record.settings["batch_size"]
    excess = rows % ranks.size
    if excess:
        raise OffrlError(
            f"batch_size={rows} is the batch of all ranks together, and does not divide among {ranks.size}. "
            f"Use {rows - excess + ranks.size}, or another number of ranks."
        )


def _check_visible(out: Path, ranks: Ranks) -> None:
    """Refuse unless every rank sees the leader's run folder, which it reads to resume the run and to return it."""
    written = ranks.gather(_mark(out))[0]
    if not files.wait_until(lambda: _mark(out) == written):
        raise OffrlError(f"Rank {ranks.rank} does not see the {out} of rank 0. Put it on storage that all share.")


def _mark(out: Path) -> list[int] | None:
    """Tell a run from an older one in the same place."""
    with suppress(OSError):
        return [zlib.crc32((out / "run.json").read_bytes()), int((out / "run.json").stat().st_mtime)]
    return None
