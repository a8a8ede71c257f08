"""The engine itself, which traces each variant of a job's step once and then replays it on the machine."""

import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from offrl.data.schema.spaces import Columns
from offrl.engines.engine import Job, UnsupportedError
from offrl.engines.tape.calls import Calls
from offrl.engines.tape.machine import elementwise, panel_pool
from offrl.engines.tape.machine.instruction_set import COLS, DEPTH, INNER, OP, OUTER, PRODUCTS, ROWS, Op
from offrl.engines.tape.machine.interpreter import FINISHED, execute
from offrl.engines.tape.machine.panel_pool import NO_QUEUE
from offrl.engines.tape.machine.products import scratch_floats
from offrl.engines.tape.memory import Memory
from offrl.engines.tape.passes import optimize
from offrl.engines.tape.program import Program, storage_of
from offrl.engines.tape.trace import Tracer
from offrl.errors import OffrlError
from offrl.nets.devices import CPU, lent_generator

FEWEST_FOR_THREADS = 4 * panel_pool.FEWEST_SHARED  # multiplications in the largest product
# A trial is a call that is run the slower way, with the worker threads or without, to time that way again.
EARLY_TRIALS = (2, 4, 8)
CALLS_BETWEEN_TRIALS = 32


class Tape:
    """An engine that replays a job's step as instructions, without PyTorch.

    It works on the job's state where that lies, so PyTorch and other tapes see every change at once. Building one runs
    the step, which changes that state.
    """

    name = "tape"

    def __init__(self, job: Job) -> None:
        self._job = job
        self._memory = Memory(job.state)
        self._inputs: Columns = {}  # only those that the step reads
        self._draws: dict[Hashable, list[tuple[Sequence[Tensor], Callable[[], Tensor]]]] = {}  # places, by step
        self._result: np.ndarray | None = None
        self._result_shapes: set[torch.Size | None] = set()
        self._failures: list[str] = []  # for each instruction

        codes = [self._compile(variant) for variant in job.variants]
        if {storage_of(tensor) for tensor in job.state} != self._memory.state.keys():
            raise UnsupportedError("it gives a parameter or buffer new memory, as assigning to .data does")
        self._code = np.concatenate(codes)
        self._code_at = self._code.ctypes.data
        self._starts = np.cumsum([0, *map(len, codes)])
        self._numbers = {variant: number for number, variant in enumerate(job.variants)}
        self._one_step = {variant: np.array([number]) for variant, number in self._numbers.items()}

        self._scratch_tensors = _scratch_for_each_thread(self._code)
        self._scratch, *self._worker_scratches = (tensor.data_ptr() for tensor in self._scratch_tensors)
        self._pool = self._start_pool() if self._worker_scratches else None
        self._calls = 0
        self._step_seconds = {False: 0.0, True: 0.0}  # by whether the workers shared the step

    def run(self, inputs: Columns, variants: Sequence[Hashable], seed: int = 0) -> np.ndarray | None:
        steps = len(variants)
        if steps > self._job.most_steps:  # the machine would write past the ends of its arrays
            raise ValueError(f"This tape runs at most {self._job.most_steps} steps a call, not {steps}.")

        for mirror, original in self._memory.mirrors:
            mirror.copy_(original)
        for name, buffer in self._inputs.items():
            used = buffer if steps == len(buffer) else buffer[:steps]  # a slice costs time, which acting cannot spare
            used[...] = inputs[name]
        if self._draws:
            self._draw(variants, seed)

        if steps == 1:
            numbers = self._one_step[variants[0]]
        else:
            numbers = np.array([self._numbers[variant] for variant in variants], np.int64)
        if self._pool:
            self._run_with_pool(self._pool, numbers)
        else:
            self._execute(numbers, NO_QUEUE)
        return None if self._result is None else self._result[:steps]

    def _execute(self, numbers: np.ndarray, queue_at: int) -> None:
        stop = execute(self._code_at, self._starts, numbers, queue_at, self._scratch)
        if stop != FINISHED:
            raise OffrlError(f"{self._failures[stop]} Use --engine eager to see the value.")

    def _draw(self, variants: Sequence[Hashable], seed: int) -> None:
        with lent_generator(CPU) as generator:
            for step, variant in enumerate(variants):
                generator.manual_seed(seed + step)
                for places, repeat in self._draws.get(variant, ()):
                    places[step].copy_(repeat())

    def _start_pool(self) -> ThreadPoolExecutor:
        closed_queue = np.ones(panel_pool.QUEUE_LENGTH, np.int64)
        panel_pool.work(closed_queue, self._scratch)  # loads its code, which must not be timed as sharing
        return ThreadPoolExecutor(len(self._worker_scratches))

    def _run_with_pool(self, pool: ThreadPoolExecutor, numbers: np.ndarray) -> None:
        """Run with the workers or without, whichever has lately been faster: other work may hold their cores."""
        self._calls += 1
        is_shared = self._step_seconds[True] <= self._step_seconds[False]
        is_trial = self._calls in EARLY_TRIALS or self._calls % CALLS_BETWEEN_TRIALS == 0
        if is_trial:
            is_shared = not is_shared

        queue = np.zeros(panel_pool.QUEUE_LENGTH, np.int64)
        started = time.perf_counter()
        try:
            if is_shared:
                for scratch in self._worker_scratches:
                    pool.submit(panel_pool.work, queue, scratch)
            self._execute(numbers, queue.ctypes.data if is_shared else NO_QUEUE)
        finally:
            queue[panel_pool.IS_CLOSED] = 1

        seconds = (time.perf_counter() - started) / len(numbers)
        self._step_seconds[is_shared] = seconds if is_trial else (seconds + self._step_seconds[is_shared]) / 2

    def _compile(self, variant: Hashable) -> np.ndarray:
        """Trace one variant of the step, and return its instructions as the machine's rows."""
        calls = Calls()
        program = Program(calls.line)
        inputs = {name: torch.tensor(values[0]).contiguous() for name, values in self._job.examples.items()}
        with calls, Tracer(program):
            result = self._job.step(dict(inputs), variant)

        self._result_shapes.add(None if result is None else result.shape)
        if len(self._result_shapes) > 1:
            raise UnsupportedError("its variants give results of different shapes")
        stacked: dict[int, np.ndarray] = {}  # by storage: the arrays that have an entry for each step
        if result is not None:
            if self._result is None:
                self._result = self._stack_for(result)
            output = program.map(Op.COPY, result.detach())
            stacked[storage_of(output)] = self._result

        instructions = optimize(program.instructions, set(program.temporaries) - set(stacked))
        self._failures += [instruction.failure for instruction in instructions]
        tensors = [operand.tensor for instruction in instructions for operand in instruction.operands]
        _check_layouts([*inputs.values(), *tensors])

        used = {storage_of(tensor) for tensor in tensors}
        for name, tensor in inputs.items():
            if storage_of(tensor) in used:
                stacked[storage_of(tensor)] = self._inputs.setdefault(name, self._stack_for(tensor))
        for draw in program.draws:  # even one that nothing reads, as it moves the generator on
            stack = stacked[storage_of(draw.tensor)] = self._stack_for(draw.tensor)
            self._draws.setdefault(variant, []).append((torch.from_numpy(stack).unbind(), draw.repeat))
        return self._memory.encode(instructions, stacked, set(program.temporaries))

    def _stack_for(self, tensor: Tensor) -> np.ndarray:
        """Make an array with room for such a tensor at each step of a call."""
        return torch.zeros(self._job.most_steps, *tensor.shape, dtype=torch.float32).numpy()


def _scratch_for_each_thread(code: np.ndarray) -> list[Tensor]:
    """Make working memory for this thread, and for the workers too if some product is worth sharing."""
    products = code[np.isin(code[:, OP], PRODUCTS)]
    multiplications = products[:, [OUTER, INNER, ROWS, COLS, DEPTH]].prod(axis=1)
    threads = torch.get_num_threads() if multiplications.max(initial=0) >= FEWEST_FOR_THREADS else 1
    floats = max(elementwise.SCRATCH_FLOATS, scratch_floats(products[:, DEPTH].max(initial=0)))
    return [torch.zeros(floats, dtype=torch.float32) for _ in range(threads)]


def _check_layouts(tensors: list[Tensor]) -> None:
    """Refuse tensors that disagree on the type or size of a storage that they share.

    Every view lies within its storage. So if all agree, it lies within the tape's memory too.
    """
    layouts: dict[int, tuple[torch.dtype, int]] = {}
    for tensor in tensors:
        layout = tensor.dtype, tensor.untyped_storage().nbytes()
        if tensor.numel() and layouts.setdefault(storage_of(tensor), layout) != layout:
            raise UnsupportedError("it reads a tensor's memory as another type or size")
