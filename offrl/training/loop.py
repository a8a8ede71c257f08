"""The one training loop."""

import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from offrl.envs.choice import wrapper_options
from offrl.errors import Caution, DivergedError, in_words, notify
from offrl.interrupts import deferred_interrupts
from offrl.models.loading import algo_options
from offrl.progress import show_progress
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.creating import drop_previous
from offrl.runs.metrics import Gauges, MetricsFile
from offrl.training.build import Learning
from offrl.training.evaluators import Evaluator
from offrl.training.phases import Phase
from offrl.training.schedule import Due, make_schedule
from offrl.training.trackers import Tracker


class Loop:
    """Runs the phases in turn, and logs, evaluates and saves a checkpoint whenever one is due.

    Its clock counts offline updates, and then environment steps. `distributed/` overrides `_pause`, `_interrupts` and
    `_open_metrics`.
    """

    def __init__(
        self,
        *,
        folder: Path,
        learning: Learning,
        phases: Sequence[Phase],
        evaluators: Sequence[Evaluator],
        trackers: Sequence[Tracker],
    ) -> None:
        self._folder = folder
        self._record = learning.record
        self._settings = learning.settings.loop
        self._model = learning.model
        self._updater = learning.updater
        self._phases = phases
        self._evaluators = evaluators
        self._trackers = trackers

        self._metrics = MetricsFile(folder)
        self._checkpoints = Checkpoints(folder)
        self._gauges = Gauges(self._model.device)
        self._scheduled: list[int] = []  # the clock at each checkpoint that the schedule asked for
        self._latest: dict[str, Any] = {}  # each metric's last value
        self._concerns: list[Caution] = []  # at the latest pause
        self._codes_told: set[str] = set()
        self._is_finished = False

    @property
    def _clock(self) -> int:
        return sum(phase.done for phase in self._phases)

    def run(self, state: dict[str, Any] | None, progress: bool) -> None:
        """Run from the start, or from a checkpoint's `state`. Ctrl-C and SIGTERM save one and raise."""
        try:
            with self._interrupts() as is_interrupted:
                self._open_metrics(state["metrics"] if state else None)
                if state:
                    self._restore(state)
                else:
                    plays = any(evaluator.plays for evaluator in self._evaluators)
                    is_also_end = not any(phase.total for phase in self._phases)
                    self._pause(self._phases[0], Due(log=is_also_end, evaluate=plays or is_also_end, checkpoint=True))
                for phase in self._phases:
                    if phase.done < phase.total and not self._is_finished:
                        self._run_phase(phase, is_interrupted, progress)
        except DivergedError as cause:
            self._finish_phases()
            raise DivergedError(self._divergence_message(cause)) from None

    def _run_phase(self, phase: Phase, is_interrupted: Callable[[], bool], progress: bool) -> None:
        schedule = make_schedule(self._settings, phase.total, self._evaluators)
        with show_progress(f"{self._record.algo} {phase.name}", phase.total, progress) as report:
            while phase.done < phase.total and not self._is_finished:
                before = phase.done
                until = schedule.next_pause(before)
                while phase.done < until and not is_interrupted():
                    phase.round(until - phase.done)

                due = schedule.due(before, phase.done, stop=is_interrupted())
                self._pause(phase, due)
                if due.stop and not self._is_finished:
                    raise KeyboardInterrupt(self._resume_advice())
                report(phase.done, self._headline(phase))

    def _pause(self, phase: Phase, due: Due) -> None:
        """Do what is due between two rounds."""
        counts = self._counts()
        gauges = self._gauges.read(**counts)
        means = self._updater.healthy_means(max(each.largest_reward for each in self._phases))
        evaluated, scores = self._evaluate() if due.evaluate else ({}, {})
        self._concerns = phase.concerns(means)

        row = None
        if due.log or evaluated:
            row = {"clock": self._clock, "phase": phase.name, **counts} | means | phase.metrics() | evaluated | gauges
            self._metrics.append(row)
            self._latest |= row
            self._updater.totals.clear()

        self._is_finished = self._has_reached_goal(scores) or all(each.done == each.total for each in self._phases)
        if self._is_finished:
            self._finish_phases()
        self._save_checkpoint(due, evaluated, scores)
        if row:  # only after the checkpoint, which an error in the user's callback then cannot cost
            for tracker in self._trackers:
                tracker(dict(row))
        self._tell_new_concerns()
        self._gauges.mark(**counts)

    def _tell_new_concerns(self) -> None:
        for concern in self._concerns:
            if concern["code"] not in self._codes_told:
                self._codes_told.add(concern["code"])
                notify(f"After {self._updater.updates:,} updates: {in_words(concern)}")

    def _evaluate(self) -> tuple[dict[str, float], dict[str, float]]:
        """Return every evaluator's metrics, and their scores by criterion."""
        metrics: dict[str, float] = {}
        scores = {}
        for evaluator in self._evaluators:
            metrics |= evaluator()
            if evaluator.score in metrics:
                scores[evaluator.criterion] = metrics[evaluator.score]
        return metrics, scores

    def _has_reached_goal(self, scores: dict[str, float]) -> bool:
        goal = self._settings.stop_return
        return goal is not None and scores.get("return", -math.inf) >= goal

    def _save_checkpoint(self, due: Due, evaluated: dict[str, float], scores: dict[str, float]) -> None:
        """Save a checkpoint if the run may have to go on from here, or if it is the best so far."""
        if due.checkpoint:
            self._scheduled.append(self._clock)
        index: dict[str, Any] = {}
        is_last = due.checkpoint or due.stop or self._is_finished
        if is_last:
            index |= {"last": self._clock, "finished": self._is_finished}
        by = self._settings.best_by
        if by in scores and scores[by] >= self._checkpoints.index().get(f"best_{by}", -math.inf):
            index |= {"best": self._clock, f"best_{by}": scores[by]}
        if not index:
            return

        state = self._state() if is_last and not self._is_finished else None
        details: dict[str, Any] = self._counts() | {"warnings": self._concerns}
        details |= {name: evaluated.get(name) for name in ("eval_return", "eval_length", "eval_success")}
        self._checkpoints.save(self._clock, self._model.state_dict(), details, state, **index)
        # The end of an offline phase is the policy that going online started from.
        self._checkpoints.rotate(self._scheduled, self._settings.keep_checkpoints, pinned=self._phases[0].total)
        drop_previous(self._folder)

    def _counts(self) -> dict[str, int]:
        return {"updates": self._updater.updates, "steps": sum(phase.steps for phase in self._phases)}

    def _finish_phases(self) -> None:
        for phase in self._phases:
            phase.finish()

    # Stopping and resuming

    @contextmanager
    def _interrupts(self) -> Iterator[Callable[[], bool]]:
        """Give a function that says whether the run was asked to stop."""
        with deferred_interrupts() as interrupted:
            yield interrupted.is_set

    def _open_metrics(self, state: dict[str, Any] | None) -> None:
        self._metrics.restore(state)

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

    # Messages

    def _headline(self, phase: Phase) -> str:
        names = [*phase.headline, *(name for evaluator in self._evaluators for name in evaluator.headline)]
        return " ".join(f"{name}={self._latest[name]:.4g}" for name in names if name in self._latest)

    def _resume_advice(self) -> str:
        if not self._clock:
            return "Nothing was trained yet."
        command = ["offrl", "resume", str(self._folder), *algo_options(self._record)]
        env = self._record.env
        if env and (self._record.steps or self._record.evaluates):  # code is never imported because a record names it
            if env.module:
                command += ["--env", f"{env.module}:{env.id}"]
            command += wrapper_options(env.wrappers)
        return f"Go on from checkpoint {self._clock} with `{shlex.join(command)}`."

    def _divergence_message(self, cause: DivergedError) -> str:
        last = self._checkpoints.index().get("last")
        kept = f" {self._folder} keeps checkpoint {last}." if last else ""
        return (
            f"Training diverged after {self._updater.updates:,} updates: {cause}.{kept} "
            "Try a lower lr, clip_grad_norm or normalize_obs=true."
        )
