"""When a phase logs, evaluates and saves a checkpoint."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from offrl.models.settings import LoopSettings
from offrl.training.evaluators import Evaluator

LOGS_IN_A_PHASE = 100
EVALUATIONS_IN_A_PHASE = 10
CHECKPOINTS_IN_A_PHASE = 10


@dataclass(frozen=True, kw_only=True)
class Due:
    """What the loop has to do when it pauses."""

    log: bool = False
    evaluate: bool = False
    checkpoint: bool = False
    stop: bool = False


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """Intervals on the clock of a phase that lasts for `total`. Everything is also due at its end."""

    total: int
    log_every: int
    eval_every: int
    checkpoint_every: int

    def next_pause(self, clock: int) -> int:
        return min(self._next(clock, every) for every in (self.log_every, self.eval_every, self.checkpoint_every))

    def due(self, before: int, now: int, *, stop: bool) -> Due:
        """Return what fell due while the clock went from `before` to `now`."""
        return Due(
            log=now >= self._next(before, self.log_every),
            evaluate=now >= self._next(before, self.eval_every),
            checkpoint=now >= self._next(before, self.checkpoint_every),
            stop=stop,
        )

    def _next(self, clock: int, every: int) -> int:
        return min((clock // every + 1) * every, self.total)


def make_schedule(settings: LoopSettings, total: int, evaluators: Sequence[Evaluator]) -> Schedule:
    log_every = _interval(settings.log_every, total, LOGS_IN_A_PHASE)
    eval_every = _interval(settings.eval_every, total, EVALUATIONS_IN_A_PHASE)
    if not evaluators:
        eval_every = total
    elif settings.eval_every is None and not any(evaluator.plays for evaluator in evaluators):
        eval_every = math.ceil(eval_every / log_every) * log_every
    checkpoint_every = _interval(settings.checkpoint_every, total, CHECKPOINTS_IN_A_PHASE)
    return Schedule(total=total, log_every=log_every, eval_every=eval_every, checkpoint_every=checkpoint_every)


def _interval(every: int | None, total: int, times: int) -> int:
    """Turn a setting into an interval. None means so many `times` in a phase, and 0 only at its end."""
    if every is None:
        return max(total // times, 1)
    return every or total
