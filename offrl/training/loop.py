"""The one loop: rounds of a phase, and between them logging, evaluation and checkpoints as they fall due."""

import math
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from offrl.errors import DivergedError
from offrl.interrupts import deferred_interrupts
from offrl.models.model import Model
from offrl.models.settings import LoopSettings
from offrl.models.updater import Updater
from offrl.nets.ranks import Ranks
from offrl.progress import show_progress
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.folder import drop_previous
from offrl.runs.metrics import Gauges, MetricsFile
from offrl.runs.record import Plan
from offrl.training.phases import Phase
from offrl.training.trackers import Tracker


class Loop:
    def __init__(
        self,
        folder: Path,
        model: Model,
        updater: Updater,
        phases: Sequence[Phase],
        settings: LoopSettings,
        judges: Sequence[Callable[[], dict[str, float]]],
        trackers: Sequence[Tracker],
        plays: bool,
        ranks: Ranks,
    ) -> None:
        """Unless a judge `plays` in an environment, judging adds no rows to the metrics but joins those there are."""
        self._plays, self._ranks = plays, ranks
        self._folder, self._model, self._updater, self._phases = folder, model, updater, phases
        self._settings, self._judges, self._trackers = settings, judges, trackers
        self._metrics, self._checkpoints, self._gauges = MetricsFile(folder), Checkpoints(folder), Gauges(model.device)
        self._scheduled: list[int] = []
        self._latest: dict[str, Any] = {}
        self._is_finished = False

    @property
    def _clock(self) -> int:
        return sum(phase.done for phase in self._phases)

    def _counts(self) -> dict[str, int]:
        steps = sum(phase.done for phase in self._phases if phase.name == "online")
        return {"updates": self._updater.updates, "steps": steps}

    def run(self, state: dict[str, Any] | None, progress: bool) -> None:
        """From the start, or from a checkpoint's `state`. Ctrl-C and SIGTERM write one and raise KeyboardInterrupt."""
        try:
            # A scheduler may signal a rank both itself and through torchrun.
            with deferred_interrupts(insists=self._ranks.size == 1) as interrupted:
                if self._ranks.leads:
                    self._metrics.restore(state and state["metrics"])
                if state is None:
                    self._pause(self._phases[0], log=False, evaluate=self._plays, save=True)
                else:
                    self._restore(state)
                for phase in self._phases:
                    if phase.done < phase.total and not self._is_finished:
                        self._run_phase(phase, lambda: self._ranks.any(interrupted.is_set()), progress)
        except DivergedError as cause:
            for phase in self._phases:
                phase.finish()
            last = self._checkpoints.index().get("last")
            kept = f" {self._folder} keeps checkpoint {last}." if last else ""
            raise DivergedError(
                f"Training diverged after {self._updater.updates:,} updates: {cause}.{kept} "
                "Try a lower lr, clip_grad_norm or normalize_obs=true."
            ) from None

    def _run_phase(self, phase: Phase, is_interrupted: Callable[[], bool], progress: bool) -> None:
        settings = self._settings
        intervals = [
            _interval(settings.log_every, phase.total, 100),
            _interval(settings.eval_every if self._judges else 0, phase.total, 10),
            _interval(settings.checkpoint_every, phase.total, 10),
        ]
        if self._judges and not self._plays and settings.eval_every is None:
            intervals[1] = math.ceil(intervals[1] / intervals[0]) * intervals[0]
        with show_progress(f"{self._model.algorithm.name} {phase.name}", phase.total, progress) as report:
            while phase.done < phase.total and not self._is_finished:
                due = [min((phase.done // every + 1) * every, phase.total) for every in intervals]
                until = min(due)
                while phase.done < until and not is_interrupted():
                    phase.round(until - phase.done)
                log, evaluate, save = (phase.done >= time for time in due)
                stops = is_interrupted()
                self._pause(phase, log=log, evaluate=evaluate, save=save, stops=stops)
                if stops and not self._is_finished:
                    advice = f"Go on from checkpoint {self._clock} with `{_resume_command(self._folder)}`."
                    raise KeyboardInterrupt(advice if self._clock else "Nothing was trained yet.")
                shown = [
                    name
                    for name in ("loss", "val_loss", "val_estimate", "train_return", "eval_return")
                    if name in self._latest
                ]
                report(phase.done, " ".join(f"{name}={self._latest[name]:.4g}" for name in shown))

    def _pause(self, phase: Phase, *, log: bool, evaluate: bool, save: bool, stops: bool = False) -> None:
        """Rank 0 judges and writes, and any others wait to hear whether the run is finished."""
        self._updater.pool(checks=save or stops)
        if self._ranks.leads:
            with self._ranks.alone():
                self._record(phase, log, evaluate, save, stops)
        self._is_finished = self._ranks.any(self._is_finished)

    def _record(self, phase: Phase, log: bool, evaluate: bool, save: bool, stops: bool) -> None:
        counts = self._counts()
        gauges = self._gauges.read(**counts)
        means = self._updater.healthy_means(max(phase.largest_reward for phase in self._phases))
        scores = {name: value for judge in self._judges if evaluate for name, value in judge().items()}
        row = {"clock": self._clock, "phase": phase.name, **counts}
        if is_logged := log or bool(scores):
            row |= means | phase.metrics() | scores | gauges
            self._metrics.append(row)
            self._latest |= row
            self._updater.clear()

        score, goal = scores.get("eval_return"), self._settings.stop_return
        is_reached = score is not None and goal is not None and score >= goal
        self._is_finished = is_reached or all(phase.done == phase.total for phase in self._phases)
        self._scheduled += [self._clock] if save else []
        self._save(scores, is_last=save or stops or self._is_finished)
        for track in self._trackers if is_logged else ():
            track(dict(row))
        self._gauges.mark(**counts)

    def _save(self, scores: dict[str, float], is_last: bool) -> None:
        marks: dict[str, Any] = {"last": self._clock, "finished": self._is_finished} if is_last else {}
        by = self._settings.best_by
        score = scores.get("val_estimate" if by == "estimate" else "eval_return")
        if score is not None and score >= self._checkpoints.index().get(f"best_{by}", -math.inf):
            marks |= {"best": self._clock, f"best_{by}": score}
        for phase in self._phases if self._is_finished else ():
            phase.finish()
        if marks:
            state = self._state() if is_last and not self._is_finished else None
            details = self._counts() | {"eval_return": scores.get("eval_return")}
            self._checkpoints.save(self._clock, self._model.state_dict(), details, state, **marks)
            # The end of an offline phase is the policy that going online started from.
            self._checkpoints.rotate(self._scheduled, self._settings.keep_checkpoints, self._phases[0].total)
            drop_previous(self._folder)

    def _state(self) -> dict[str, Any]:
        return {
            "phases": [phase.state() for phase in self._phases],
            "updater": self._updater.state(),
            "metrics": self._metrics.state(),
            "loop": [self._scheduled, self._latest, self._gauges.seconds()],
            "torch_rng": torch.get_rng_state().numpy(),  # for the user's own modules, such as dropout
        }

    def _restore(self, state: dict[str, Any]) -> None:
        for phase, saved in zip(self._phases, state["phases"], strict=True):
            phase.restore(saved)
        self._updater.restore(state["updater"])
        self._scheduled, self._latest, seconds = state["loop"]
        self._gauges = Gauges(self._model.device, seconds)
        self._gauges.mark(**self._counts())
        torch.set_rng_state(torch.tensor(state["torch_rng"]))


def _resume_command(folder: Path) -> str:
    """A run never gets a module imported, so the command must name it."""
    plan = Plan.read(folder)
    env = plan.env if plan.steps or plan.evaluates else None
    options = ["--env", f"{env.module}:{env.id}"] if env and env.module else []
    return shlex.join(["offrl", "resume", str(folder), *options])


def _interval(every: int | None, total: int, times: int) -> int:
    return max(total // times, 1) if every is None else every or total
