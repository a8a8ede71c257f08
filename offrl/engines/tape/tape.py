"""Giving traced instructions their memory, and running them."""

import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from offrl.data.schema.spaces import Columns
from offrl.engines.engine import Job, UnsupportedError
from offrl.engines.tape import machine, panel_pool
from offrl.engines.tape.machine import Op
from offrl.engines.tape.products import room_for
from offrl.engines.tape.program import Instruction, Program, storage_of
from offrl.engines.tape.trace import Tracer

CALLS_BETWEEN_TRIALS = 32
_NO_BOARD = np.zeros(0, np.int64)


class Tape:
    """Works on the job's state where it lies, so PyTorch and other tapes see every change at once.

    Building one runs the step, which changes that state.
    """

    name = "tape"

    def __init__(self, job: Job) -> None:
        self._job, self._state = job, {storage_of(tensor): tensor.untyped_storage() for tensor in job.state}
        self._inputs: Columns = {}  # only those that the step reads
        self._result: np.ndarray | None = None
        self._held: list[Tensor] = []
        self._mirrors: list[tuple[Tensor, Tensor]] = []  # float32 copies of state of other types, and that state
        self._result_shapes: set[torch.Size | None] = set()
        self._spare: dict[int, list[Tensor]] = defaultdict(list)
        programs = [self._compile(variant) for variant in job.variants]
        if {storage_of(tensor) for tensor in job.state} != self._state.keys():
            raise UnsupportedError("it gives a parameter or buffer new memory, as assigning to .data does")
        self._code = np.concatenate(programs)
        self._starts = np.cumsum([0, *map(len, programs)])
        self._numbers = {variant: number for number, variant in enumerate(job.variants)}
        self._single = {variant: np.array([number]) for variant, number in self._numbers.items()}
        products = self._code[self._code[:, 0] == Op.MATMUL, 1:4]
        is_large = products.prod(axis=1).max(initial=0) >= 4 * panel_pool.FEWEST_SHARED
        floats = max(machine.SCRATCH_BYTES // 4, room_for(products[:, 2].max(initial=0)))
        rooms = [torch.zeros(floats, dtype=torch.float32) for _ in range(torch.get_num_threads() if is_large else 1)]
        self._held += rooms
        self._scratch, *self._other_rooms = (room.data_ptr() for room in rooms)
        self._helpers = ThreadPoolExecutor(len(rooms) - 1) if self._other_rooms else None
        if self._helpers:  # loads its code, which must not count as time spent sharing
            panel_pool.assist(self._code, np.ones(panel_pool.BOARD, np.int64), self._scratch)
        self._calls, self._seconds = 0, {False: 0.0, True: 0.0}  # of a step, by whether it was shared

    def run(self, inputs: Columns, variants: Sequence[Hashable]) -> np.ndarray | None:
        steps = len(variants)
        if steps > self._job.most_steps:  # the machine would write past the ends of its arrays
            raise ValueError(f"This tape runs at most {self._job.most_steps} steps a call, not {steps}.")
        for mirror, original in self._mirrors:
            mirror.copy_(original)
        for name, buffer in self._inputs.items():
            (buffer if steps == len(buffer) else buffer[:steps])[...] = inputs[name]
        numbers = self._single[variants[0]] if steps == 1 else np.array([self._numbers[v] for v in variants], np.int64)
        if self._helpers:
            self._run_shared(numbers)
        else:
            machine.execute(self._code, self._starts, numbers, _NO_BOARD, self._scratch)
        return None if self._result is None else self._result[:steps]

    def _run_shared(self, numbers: np.ndarray) -> None:
        """With the other threads or without, whichever has lately been faster: other work may hold their cores."""
        assert self._helpers is not None
        self._calls += 1
        is_shared = self._seconds[True] <= self._seconds[False]
        if is_trial := self._calls in (2, 4, 8) or self._calls % CALLS_BETWEEN_TRIALS == 0:
            is_shared = not is_shared
        board, started = np.zeros(panel_pool.BOARD, np.int64), time.perf_counter()
        try:
            for room in self._other_rooms if is_shared else ():
                self._helpers.submit(panel_pool.assist, self._code, board, room)
            machine.execute(self._code, self._starts, numbers, board if is_shared else _NO_BOARD, self._scratch)
        finally:
            board[panel_pool.IS_OVER] = 1
        seconds = (time.perf_counter() - started) / len(numbers)
        self._seconds[is_shared] = seconds if is_trial else (seconds + self._seconds[is_shared]) / 2

    def _compile(self, variant: Hashable) -> np.ndarray:
        program = Program()
        inputs = {name: torch.tensor(values[0]).contiguous() for name, values in self._job.examples.items()}
        with Tracer(program):
            result = self._job.step(dict(inputs), variant)

        self._result_shapes.add(None if result is None else result.shape)
        if len(self._result_shapes) > 1:
            raise UnsupportedError("its variants give results of different shapes")
        stacked: dict[int, np.ndarray] = {}  # by storage: the arrays that have an entry for each step
        if result is not None:
            self._result = self._stack(result) if self._result is None else self._result
            stacked[storage_of(program.map(Op.COPY, result.detach()))] = self._result
        instructions = _needed(program.instructions, set(program.temporaries) - set(stacked))
        _check_layouts([*inputs.values(), *(operand.tensor for step in instructions for operand in step.operands)])
        used = {storage_of(operand.tensor) for step in instructions for operand in step.operands}
        for name, tensor in inputs.items():
            if storage_of(tensor) in used:
                stacked[storage_of(tensor)] = self._inputs.setdefault(name, self._stack(tensor))
        return self._encode(instructions, stacked, set(program.temporaries))

    def _stack(self, tensor: Tensor) -> np.ndarray:
        return torch.zeros(self._job.most_steps, *tensor.shape, dtype=torch.float32).numpy()

    def _encode(
        self, instructions: list[Instruction], stacked: dict[int, np.ndarray], temporaries: set[int]
    ) -> np.ndarray:
        places = {key: (array.ctypes.data, array[:1].nbytes) for key, array in stacked.items()}
        last_use = {storage_of(o.tensor): k for k, step in enumerate(instructions) for o in step.operands}
        borrowed: dict[int, Tensor] = {}
        code = np.zeros((len(instructions), machine.HEAD + machine.OPERAND * machine.OPERANDS), np.int64)
        for k, instruction in enumerate(instructions):
            row = [instruction.op, *instruction.sizes]
            for operand in instruction.operands:
                tensor, key = operand.tensor, storage_of(operand.tensor)
                if key not in places:
                    if key in temporaries:
                        borrowed[key] = self._borrow(tensor.untyped_storage().nbytes() // tensor.element_size())
                    places[key] = (borrowed[key] if key in borrowed else self._lasting(tensor)).data_ptr(), 0
                address, advance = places[key]
                row += [address + 4 * (int(tensor.storage_offset()) + operand.skip), advance, *operand.strides]
            code[k, : len(row)] = row
            for operand in instruction.written():
                key = storage_of(operand.tensor)
                is_state = key in self._state and operand.tensor.dtype == torch.float32
                if not (is_state or key in temporaries or key in stacked):
                    raise UnsupportedError("it changes a tensor that is not a float32 parameter or buffer")
            for key in [key for key in borrowed if last_use[key] == k]:
                self._spare[len(borrowed[key])].append(borrowed.pop(key))
        return code

    def _borrow(self, size: int) -> Tensor:
        """Memory for a temporary: the most recently freed of its size, which is the likeliest to be cached."""
        if not self._spare[size]:
            self._spare[size].append(torch.zeros(size, dtype=torch.float32))
        return self._spare[size].pop()

    def _lasting(self, tensor: Tensor) -> Tensor:
        """The whole storage of a weight, buffer or constant: itself if it is float32, otherwise a copy."""
        original = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
        self._held.append(whole := original.float())
        if whole is not original and storage_of(tensor) in self._state:
            self._mirrors.append((whole, original))
        return whole


def _check_layouts(tensors: list[Tensor]) -> None:
    """Every view lies within its storage. So it lies within the tape's memory too, if all agree on the storage."""
    layouts: dict[int, tuple[torch.dtype, int]] = {}
    for tensor in tensors:
        layout = tensor.dtype, tensor.untyped_storage().nbytes()
        if tensor.numel() and layouts.setdefault(storage_of(tensor), layout) != layout:
            raise UnsupportedError("it reads a tensor's memory as another type or size")


def _needed(instructions: list[Instruction], temporaries: set[int]) -> list[Instruction]:
    """Without the instructions whose results nothing reads."""
    read: set[int] = set()
    kept = []
    for instruction in reversed(instructions):
        written = {storage_of(operand.tensor) for operand in instruction.written()}
        if written & read or written - temporaries:
            kept.append(instruction)
            read |= {storage_of(operand.tensor) for operand in instruction.operands}
    return kept[::-1]
