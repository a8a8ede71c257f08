"""Carrying out a run: building it, making its folder, and starting the loop.

Nothing is written until everything is built, so a start that fails leaves nothing behind.
"""

import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from offrl import files
from offrl.compiling import announce_compiling
from offrl.errors import notify
from offrl.models.model import Model
from offrl.models.origins import warn_of_rounding
from offrl.models.ranges import load_ranges, ranges_content, save_ranges
from offrl.models.settings import Settings
from offrl.models.threads import Threads
from offrl.models.updater import Updater
from offrl.nets import devices
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.creating import new_folder
from offrl.runs.record import Record
from offrl.seeds import derive_seed
from offrl.training.build import Learning, Resources, build
from offrl.training.evaluators import Evaluator, make_evaluators
from offrl.training.loop import Loop
from offrl.training.phases import Offline, Online, Phase
from offrl.training.request import Request, make_record
from offrl.training.trackers import Tracker, tensorboard


class Launcher:
    """Starts or resumes the run in the folder `out`. `callback` gets each row of metrics.

    Each step that writes a file or makes the updater or the loop is a method, for `distributed/` to override.
    """

    processes = 1

    def __init__(self, out: Path, progress: bool, callback: Tracker | None) -> None:
        self._out = out
        self._progress = progress
        self._callback = callback

    def start(self, request: Request, resources: Resources) -> None:
        record = make_record(request, resources)
        if request.preset and resources.envs:
            values = " ".join(f"{name}={value}" for name, value in request.preset.items())
            self._say(f"Using the preset for {resources.envs.name} (--no-preset turns it off): {values}")
        with files.naming_when_full(self._out), ExitStack() as stack:
            learning, phases, evaluators = self._prepare(stack, record, resources, None)
            self._create_folder(stack, learning, request.overwrite)
            self._run(stack, learning, phases, evaluators, None)

    def resume(self, record: Record, resources: Resources, *, moves: bool = False) -> None:
        """Go on from the last checkpoint. If the run `moves` to another device, its record is made to say so."""
        if record.ranks != self.processes and not record.steps:
            notify(
                f"The number of ranks was {record.ranks} when {self._out} began and is now {self.processes}, "
                "so rounding will differ."
            )
        with files.naming_when_full(self._out), ExitStack() as stack:
            self._lock(stack)  # before reading checkpoints, which a live run would be replacing
            checkpoint = Checkpoints(self._out).index().get("last")
            learning, phases, evaluators = self._prepare(stack, record, resources, checkpoint)
            if moves:
                self._save_record(replace(record, device=learning.record.device, engine=learning.record.engine))
            self._run(stack, learning, phases, evaluators, checkpoint)

    def _prepare(
        self, stack: ExitStack, record: Record, resources: Resources, checkpoint: int | None
    ) -> tuple[Learning, list[Phase], list[Evaluator]]:
        """Build everything. The threads and the random state are the run's until `stack` closes."""
        self._say(f"Preparing {record.algo}.")
        stack.enter_context(announce_compiling(self._progress))
        stack.enter_context(Threads(record.threads))
        stack.enter_context(devices.seeded(torch.device("cpu"), derive_seed(record.seed, "torch")))

        resumed = None if checkpoint is None else (self._out, checkpoint)
        learning = build(record, resources, resumed=resumed, make_updater=self._make_updater)
        if learning.model.device.type == "cuda":
            stack.enter_context(devices.seeded(learning.model.device, derive_seed(record.seed, "torch")))
        held_out = None if learning.table is None else record.held_out(len(learning.table.ends))
        evaluators = make_evaluators(learning, resources.envs, held_out)
        plays = any(evaluator.plays for evaluator in evaluators)
        learning = replace(learning, record=replace(learning.record, evaluates=plays))
        if held_out is not None:
            self._say(f"Holding out {held_out.sum():,} of {len(held_out):,} episodes (--set holdout=0 trains on all).")

        phases: list[Phase] = []
        if record.updates or not record.steps:
            phases.append(Offline(learning))
        if record.steps:
            assert resources.envs is not None
            phases.append(Online(learning, resources.envs))
        return learning, phases, evaluators

    def _make_updater(self, model: Model, settings: Settings, engine: str, seed: int) -> Updater:
        return Updater(model, settings, engine, seed)

    def _lock(self, stack: ExitStack) -> None:
        stack.enter_context(files.sole_writer(self._out))

    def _create_folder(self, stack: ExitStack, learning: Learning, overwrite: bool) -> None:
        self._lock(stack)
        stack.enter_context(new_folder(learning.record, self._out, overwrite))
        save_ranges(self._out, ranges_content(learning.record, learning.table))
        ranges = load_ranges(self._out, learning.model) if learning.table is not None else None
        if ranges:
            warn_of_rounding(learning.model, ranges)

    def _save_record(self, record: Record) -> None:
        record.write(self._out)

    def _run(
        self,
        stack: ExitStack,
        learning: Learning,
        phases: list[Phase],
        evaluators: list[Evaluator],
        checkpoint: int | None,
    ) -> None:
        for phase in phases:
            phase.open(stack)
        loop = self._make_loop(
            folder=self._out,
            learning=learning,
            phases=phases,
            evaluators=evaluators,
            trackers=self._trackers(stack, learning.settings, checkpoint),
        )
        state = None if checkpoint is None else Checkpoints(self._out).state(checkpoint)
        loop.run(state, self._progress)

    def _make_loop(self, **arguments: Any) -> Loop:
        return Loop(**arguments)

    def _trackers(self, stack: ExitStack, settings: Settings, checkpoint: int | None) -> list[Tracker]:
        trackers = [self._callback] if self._callback else []
        if settings.loop.tensorboard:
            first_clock = 0 if checkpoint is None else checkpoint + 1
            trackers.append(stack.enter_context(tensorboard(self._out, first_clock)))
        return trackers

    def _say(self, message: str) -> None:
        if self._progress:
            print(message, file=sys.stderr)
