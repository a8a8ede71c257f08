"""The worker threads of a tape, and the choice between running with them and alone."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from offrl.engines.tape.machine import queue
from offrl.engines.tape.machine.instruction_set import PRODUCTS
from offrl.engines.tape.machine.products import panel_width
from offrl.engines.tape.program import Instruction
from offrl.engines.tape.waves import Wave, cost

LEAST_SHARED = 1 << 18  # of a wave's cost, below which handing over takes longer than it saves
LEAST_FOR_THREADS = 1 << 23  # of a step's largest product
# A trial is a call that is run the slower way, with the workers or without, to time that way again.
EARLY_TRIALS = (2, 4, 8)
CALLS_BETWEEN_TRIALS = 32


def gains_from_threads(instructions: Sequence[Instruction]) -> bool:
    """Say whether PyTorch may use several threads, and these instructions are worth sharing among them."""
    largest = max((cost(instruction) for instruction in instructions if instruction.op in PRODUCTS), default=0)
    return torch.get_num_threads() > 1 and largest >= LEAST_FOR_THREADS


class Pool:
    """Runs a tape's steps with worker threads or without, whichever has lately been faster.

    Other work may hold the workers' cores. `alone` runs the steps on this thread.
    """

    def __init__(
        self, code_at: int, variants: Sequence[Sequence[Wave]], scratch: Tensor, alone: Callable[[np.ndarray], int]
    ) -> None:
        self._code_at = code_at
        self._pieces, self._waves = _plan(list(itertools.chain(*variants)))
        self._starts = np.cumsum([0, *map(len, variants)])
        self._scratches = [scratch.clone() for _ in range(torch.get_num_threads())]
        self._workers = ThreadPoolExecutor(len(self._scratches) - 1)
        self._alone = alone
        self._calls = 0
        self._step_seconds = {False: 0.0, True: 0.0}  # by whether the workers shared the step

        # Load the compiled loops, which must not be timed as sharing.
        queue.work(code_at, self._pieces, np.ones(queue.QUEUE_LENGTH, np.int64), scratch.data_ptr())
        self._shared(np.zeros(0, np.int64))

    def execute(self, variants: np.ndarray) -> int:
        """Do what `interpreter.execute` does."""
        self._calls += 1
        is_shared = self._step_seconds[True] <= self._step_seconds[False]
        is_trial = self._calls in EARLY_TRIALS or self._calls % CALLS_BETWEEN_TRIALS == 0
        if is_trial:
            is_shared = not is_shared

        started = time.perf_counter()
        stop = self._shared(variants) if is_shared else self._alone(variants)
        seconds = (time.perf_counter() - started) / len(variants)
        self._step_seconds[is_shared] = seconds if is_trial else (seconds + self._step_seconds[is_shared]) / 2
        return stop

    def _shared(self, variants: np.ndarray) -> int:
        offers = np.zeros(queue.QUEUE_LENGTH, np.int64)
        own_scratch, *others = (scratch.data_ptr() for scratch in self._scratches)
        try:
            with suppress(RuntimeError):  # no worker starts once the program's main thread has returned
                for scratch in others:
                    self._workers.submit(queue.work, self._code_at, self._pieces, offers, scratch)
            return queue.execute(self._code_at, self._pieces, self._waves, self._starts, variants, offers, own_scratch)
        finally:
            offers[queue.IS_CLOSED] = 1


def _plan(waves: Sequence[Wave]) -> tuple[np.ndarray, np.ndarray]:
    """Return the tables of pieces and of waves that `queue.execute` takes."""
    numbers = itertools.count()
    pieces: list[tuple[int, ...]] = []
    rows = []
    for wave in waves:
        front = len(pieces)
        for instruction in wave:
            number = next(numbers)
            pieces += [(number, *piece) for piece in _pieces_of(instruction)]
        rows.append((front, len(pieces), len(pieces) - front > 1 and sum(map(cost, wave)) >= LEAST_SHARED))
    return np.array(pieces, np.int64), np.array(rows, np.int64)


def _pieces_of(instruction: Instruction) -> Iterator[tuple[int, ...]]:
    if instruction.op not in PRODUCTS or cost(instruction) < LEAST_SHARED:
        yield queue.WHOLE
        return
    cols = instruction.sizes[1]
    for matrix in np.ndindex(instruction.batch):
        first_col = 0
        while first_col < cols:
            width = panel_width(cols - first_col)
            yield (*matrix, first_col, width)
            first_col += width
