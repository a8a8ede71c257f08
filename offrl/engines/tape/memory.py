"""The memory that a tape's instructions work on, and the writing of instructions with its addresses."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offrl.engines.engine import UnsupportedError
from offrl.engines.tape.machine.instruction_set import ROW_LENGTH
from offrl.engines.tape.machine.kernels import kernel_address
from offrl.engines.tape.program import Instruction, storage_of
from offrl.engines.tape.waves import Wave


class _Place(NamedTuple):
    address: int
    advance: int = 0  # bytes at each step


class Memory:
    """Gives each storage of a trace a place of float32 values, and keeps those places alive.

    Inputs and results lie in arrays with an entry for each step. Temporaries borrow memory until the end of the last
    wave that uses them. Weights, buffers and constants stay where they are.
    """

    def __init__(self, state: Sequence[Tensor]) -> None:
        # Holding the storages keeps their addresses from going to any other tensor.
        self.state = {storage_of(tensor): tensor.untyped_storage() for tensor in state}
        self.mirrors: list[tuple[Tensor, Tensor]] = []  # float32 copies of state of other types, and that state
        self._held: list[Tensor] = []
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size

    def encode(self, waves: Sequence[Wave], stacked: dict[int, np.ndarray], temporaries: set[int]) -> np.ndarray:
        """Return a row for each instruction. `stacked` has the arrays of the inputs and the result, by storage."""
        places = {storage: _Place(array.ctypes.data, array[:1].nbytes) for storage, array in stacked.items()}
        operands = [[operand for instruction in wave for operand in instruction.operands] for wave in waves]
        last_use = {operand.storage: number for number, used in enumerate(operands) for operand in used}
        writable = temporaries | stacked.keys()
        borrowed: dict[int, Tensor] = {}
        rows = []
        for number, wave in enumerate(waves):
            for operand in operands[number]:
                storage = operand.storage
                if storage in places:
                    continue
                if storage in temporaries:
                    borrowed[storage] = self._borrow(operand.storage_size)
                    places[storage] = _Place(borrowed[storage].data_ptr())
                else:
                    places[storage] = _Place(self._hold(operand.tensor).data_ptr())

            for instruction in wave:
                self._check_writes(instruction, writable)
                rows.append(_row(instruction, places))

            for storage in list(borrowed):
                if last_use[storage] == number:
                    freed = borrowed.pop(storage)
                    self._free[len(freed)].append(freed)
        return np.array(rows, np.int64).reshape(-1, ROW_LENGTH)

    def _borrow(self, size: int) -> Tensor:
        """Take memory for a whole storage: the most recently freed of its size, as the likeliest to be cached."""
        if self._free[size]:
            return self._free[size].pop()
        return torch.zeros(size, dtype=torch.float32)

    def _hold(self, tensor: Tensor) -> Tensor:
        """Keep the whole storage of a weight, buffer or constant: itself if it is float32, otherwise a copy."""
        original = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
        held = original.float()
        self._held.append(held)
        if held is not original and storage_of(tensor) in self.state:
            self.mirrors.append((held, original))
        return held

    def _check_writes(self, instruction: Instruction, writable: set[int]) -> None:
        for operand in instruction.written():
            storage = operand.storage
            is_state = storage in self.state and operand.tensor.dtype == torch.float32
            if not (is_state or storage in writable):
                raise UnsupportedError("it changes what is not a float32 parameter or buffer, as batch norm does")


def _row(instruction: Instruction, places: dict[int, _Place]) -> list[int]:
    row: list[int] = [
        instruction.op,
        *instruction.sizes,
        *instruction.batch,
        instruction.option,
        kernel_address(instruction.op, instruction.is_paired),
    ]
    for operand in instruction.operands:
        place = places[operand.storage]
        row += [place.address + 4 * operand.offset, place.advance, *operand.strides]
    return row + [0] * (ROW_LENGTH - len(row))
