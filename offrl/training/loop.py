"""The one loop: rounds of a phase, and between them logging, evaluation and checkpoints as they fall due."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from offrl.errors import DivergedError
from offrl.interrupts import deferred_interrupts
from offrl.progress import show_progress
from offrl.training.checkpoints import Checkpoints
from offrl.training.metrics import Gauges, MetricsFile
from offrl.training.model import Model
from offrl.training.phases import Phase
from offrl.training.settings import LoopSettings
from offrl.training.updater import Updater

IMPOSSIBLE_FACTOR = 1000  # a mean Q this many times the largest possible return will not come back


class Loop:
    def __init__(
        self,
        folder: Path,
        model: Model,
        updater: Updater,
        phases: Sequence[Phase],
        settings: LoopSettings,
        evaluate: Callable[[], dict[str, float]] | None,
        largest_reward: Callable[[], float],
    ) -> None:
        self._folder, self._model, self._updater, self._phases = folder, model, updater, phases
        self._settings, self._evaluate, self._largest_reward = settings, evaluate, largest_reward
        self._metrics, self._checkpoints = MetricsFile(folder), Checkpoints(folder)
        self._gauges = Gauges(model.device)
        self._scheduled: list[int] = []
        self._latest: dict[str, Any] = {}

    @property
    def _clock(self) -> int:
        return sum(phase.done for phase in self._phases)

    def _counts(self) -> dict[str, int]:
        steps = sum(phase.done for phase in self._phases if phase.name == "online")
        return {"updates": self._updater.updates, "steps": steps}

    def run(self, progress: bool) -> None:
        """Raises `KeyboardInterrupt` after Ctrl-C or SIGTERM, once a checkpoint is written."""
        try:
            with deferred_interrupts() as interrupted:
                self._pause(self._phases[0], log=False, evaluate=True, save=True)
                for phase in self._phases:
                    self._run_phase(phase, interrupted.is_set, progress)
        except DivergedError as cause:
            raise DivergedError(
                f"Training diverged after {self._updater.updates:,} updates: {cause}. {self._folder} keeps "
                f"checkpoint {self._checkpoints.index().get('last')}. Try a lower lr, clip_norm or normalize_obs=true."
            ) from None

    def _run_phase(self, phase: Phase, is_interrupted: Callable[[], bool], progress: bool) -> None:
        settings = self._settings
        intervals = [
            _interval(settings.log_every, phase.total, 100),
            _interval(settings.eval_every if self._evaluate else 0, phase.total, 10),
            _interval(settings.checkpoint_every, phase.total, 10),
        ]
        with show_progress(f"{self._model.algorithm.name} {phase.name}", phase.total, progress) as report:
            while phase.done < phase.total:
                due = [min((phase.done // every + 1) * every, phase.total) for every in intervals]
                until = min(due)
                while phase.done < until and not is_interrupted():
                    phase.round(until - phase.done)
                log, evaluate, save = (phase.done >= time for time in due)
                stops = is_interrupted()
                self._pause(phase, log=log, evaluate=evaluate, save=save or stops)
                if stops:
                    raise KeyboardInterrupt(f"{self._folder} keeps checkpoint {self._clock}.")
                shown = ("loss", "train_return", "eval_return")
                report(
                    phase.done, "  ".join(f"{name} {self._latest[name]:.4g}" for name in shown if name in self._latest)
                )

    def _pause(self, phase: Phase, *, log: bool, evaluate: bool, save: bool) -> None:
        means, counts = self._updater.means(), self._counts()
        gauges = self._gauges.read(**counts)
        self._check_health(means)
        scores = self._evaluate() if evaluate and self._evaluate else {}
        if log or scores:
            row = {"clock": self._clock, "phase": phase.name, **counts, **means, **phase.metrics(), **scores, **gauges}
            self._metrics.append(row)
            self._latest |= row
            self._updater.clear()

        marks: dict[str, Any] = {"last": self._clock} if save else {}
        if scores and scores["eval_return"] >= self._checkpoints.index().get("best_return", -math.inf):
            marks |= {"best": self._clock, "best_return": scores["eval_return"]}
        if marks:
            details = counts | {"eval_return": scores.get("eval_return")}
            self._checkpoints.save(self._clock, self._model.state_dict(), details, **marks)
            self._scheduled += [self._clock] if save else []
            # The end of an offline phase is the policy that going online started from.
            self._checkpoints.rotate(self._scheduled, self._settings.keep_checkpoints, self._phases[0].total)
        self._gauges.mark(**counts)

    def _check_health(self, means: dict[str, float]) -> None:
        for name, value in means.items():
            if not math.isfinite(value):
                raise DivergedError(f"{name} is {value}")
        if not math.isfinite(sum(torch._foreach_norm([weight.detach() for weight in self._model.parameters()]))):
            raise DivergedError("the weights are no longer finite")
        possible = max(self._largest_reward(), 1.0) / max(1 - self._model.settings.gamma, 1e-4)
        if abs(means.get("q_mean", 0)) > IMPOSSIBLE_FACTOR * max(possible, 100):
            raise DivergedError(f"mean Q is {means['q_mean']:.3g}, and no return can exceed {possible:.3g}")


def _interval(every: int | None, total: int, times: int) -> int:
    return max(total // times, 1) if every is None else every or total
