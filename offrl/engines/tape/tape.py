"""The engine itself, which traces each variant of a job's step once and then replays it on the machine."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from offrl.data.schema.spaces import Columns
from offrl.engines.engine import Job, UnsupportedError
from offrl.engines.tape.calls import Calls
from offrl.engines.tape.machine import amx, elementwise, products
from offrl.engines.tape.machine.instruction_set import DEPTH, OP, PRODUCTS, Op
from offrl.engines.tape.machine.interpreter import FINISHED, execute
from offrl.engines.tape.memory import Memory
from offrl.engines.tape.passes import optimize
from offrl.engines.tape.pool import Pool, gains_from_threads
from offrl.engines.tape.program import Program, storage_of
from offrl.engines.tape.trace import Tracer
from offrl.engines.tape.waves import Wave, in_waves
from offrl.errors import OffrlError
from offrl.nets.devices import CPU, lent_generator


class Tape:
    """An engine that replays a job's step as instructions, without PyTorch.

    It works on the job's state where that lies, so PyTorch and other tapes see every change at once. Building one runs
    the step, which changes that state.
    """

    name = "tape"

    def __init__(self, job: Job, in_bfloat16: bool = False) -> None:
        self.uses_threads = False
        self.uses_bfloat16 = False
        self._in_bfloat16 = in_bfloat16
        self._job = job
        self._memory = Memory(job.state)
        self._inputs: Columns = {}  # only those that the step reads
        self._draws: dict[Hashable, list[tuple[Sequence[Tensor], Callable[[], Tensor]]]] = {}  # places, by step
        self._result: np.ndarray | None = None
        self._result_shapes: set[torch.Size | None] = set()
        self._failures: list[str] = []  # for each instruction

        waves, codes = zip(*map(self._compile, job.variants), strict=True)
        if {storage_of(tensor) for tensor in job.state} != self._memory.state.keys():
            raise UnsupportedError("it gives a parameter or buffer new memory, as assigning to .data does")
        self._code = np.concatenate(codes)
        self._numbers = {variant: number for number, variant in enumerate(job.variants)}
        self._one_step = {variant: np.array([number]) for variant, number in self._numbers.items()}

        self._scratch = _scratch_for(self._code)
        code_at = self._code.ctypes.data
        starts = np.cumsum([0, *map(len, codes)])
        self._execute: Callable[[np.ndarray], int] = partial(execute, code_at, starts, self._scratch.data_ptr())
        if self.uses_threads:
            self._execute = Pool(code_at, waves, self._scratch, self._execute).execute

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
        stop = self._execute(numbers)
        if stop != FINISHED:
            raise OffrlError(f"{self._failures[stop]} Use --engine eager to see the value.")
        return None if self._result is None else self._result[:steps]

    def _draw(self, variants: Sequence[Hashable], seed: int) -> None:
        with lent_generator(CPU) as generator:
            for step, variant in enumerate(variants):
                generator.manual_seed(seed + step)
                for places, repeat in self._draws.get(variant, ()):
                    places[step].copy_(repeat())

    def _compile(self, variant: Hashable) -> tuple[Sequence[Wave], np.ndarray]:
        """Trace one variant of the step. Return its instructions in waves, and as the machine's rows."""
        calls = Calls()
        program = Program(calls.line, self._in_bfloat16)
        inputs = {name: torch.tensor(values[0]).contiguous() for name, values in self._job.examples.items()}
        sources = {name: program.take_in(tensor) for name, tensor in inputs.items()}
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

        traced = [operand.tensor for instruction in program.instructions for operand in instruction.operands]
        _check_layouts([*inputs.values(), *traced])
        instructions = optimize(program.instructions, set(program.temporaries) - set(stacked))
        self.uses_bfloat16 |= any(instruction.is_paired for instruction in instructions)
        is_shared = gains_from_threads(instructions)
        self.uses_threads |= is_shared
        waves = in_waves(instructions) if is_shared else [[instruction] for instruction in instructions]
        self._failures += [instruction.failure for wave in waves for instruction in wave]

        used = {operand.storage for instruction in instructions for operand in instruction.operands}
        for name, source in sources.items():
            if storage_of(source) in used:
                stack = self._stack_for(source)
                if source.dtype != inputs[name].dtype:  # it holds bytes
                    stack = stack.view(np.uint8).reshape(-1, *inputs[name].shape)
                stacked[storage_of(source)] = self._inputs.setdefault(name, stack)
        for draw in program.draws:  # even one that nothing reads, as it moves the generator on
            stack = stacked[storage_of(draw.tensor)] = self._stack_for(draw.tensor)
            self._draws.setdefault(variant, []).append((torch.from_numpy(stack).unbind(), draw.repeat))
        return waves, self._memory.encode(waves, stacked, set(program.temporaries))

    def _stack_for(self, tensor: Tensor) -> np.ndarray:
        """Make an array with room for such a tensor at each step of a call."""
        return torch.zeros(self._job.most_steps, *tensor.shape, dtype=torch.float32).numpy()


def _scratch_for(code: np.ndarray) -> Tensor:
    """Make the working memory that a thread needs for these instructions."""
    deepest = code[np.isin(code[:, OP], PRODUCTS), DEPTH].max(initial=0)
    size = max(elementwise.SCRATCH_FLOATS, products.scratch_floats(deepest), amx.scratch_floats(deepest))
    return torch.zeros(size, dtype=torch.float32)


def _check_layouts(tensors: list[Tensor]) -> None:
    """Refuse tensors that disagree on the type or size of a storage that they share.

    Every view lies within its storage. So if all agree, it lies within the tape's memory too.
    """
    layouts: dict[int, tuple[torch.dtype, int]] = {}
    for tensor in tensors:
        layout = tensor.dtype, tensor.untyped_storage().nbytes()
        if tensor.numel() and layouts.setdefault(storage_of(tensor), layout) != layout:
            raise UnsupportedError("it reads a tensor's memory as another type or size")
