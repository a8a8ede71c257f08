"""Grouping instructions into *waves*, in which none depends on another, so that threads can share them.

A wave may hold a layer of each of several networks, or the optimiser's step for one network and the gradients of
another. Every value is still computed by the same operations, so no bit of a result changes.
"""

import math
from collections.abc import Sequence
from typing import TypeAlias

from offrl.engines.tape.machine.instruction_set import PRODUCTS, Op
from offrl.engines.tape.program import Instruction

Wave: TypeAlias = Sequence[Instruction]

COST_OF_A_VALUE = 16  # outside a product, in multiplications within one
FULL_WAVE = 1 << 24  # the cost from which a wave takes only small instructions, as its values compete for the cache
SMALL = FULL_WAVE // 64


def cost(instruction: Instruction) -> int:
    """Estimate an instruction's time, as that of so many multiplications in a product."""
    rows, cols, depth = instruction.sizes
    return math.prod(instruction.batch) * rows * cols * (depth if instruction.op in PRODUCTS else COST_OF_A_VALUE)


def in_waves(instructions: Sequence[Instruction]) -> list[list[Instruction]]:
    """Put each instruction in the first wave with room that follows all that it depends on."""
    waves: list[list[Instruction]] = []
    costs: list[int] = []
    after_write: dict[int, int] = {}  # by storage: the first wave after the last that writes it
    after_use: dict[int, int] = {}
    after_check = 0
    for instruction in instructions:
        used = [operand.storage for operand in instruction.operands]
        written = [operand.storage for operand in instruction.written()]
        number = max(after_check, *(after_write.get(s, 0) for s in used), *(after_use.get(s, 0) for s in written))
        if instruction.op == Op.CHECK:  # it may stop the machine, so nothing passes it
            number = len(waves)
            after_check = number + 1
        while number < len(waves) and costs[number] >= FULL_WAVE and cost(instruction) >= SMALL:
            number += 1

        if number == len(waves):
            waves.append([])
            costs.append(0)
        waves[number].append(instruction)
        costs[number] += cost(instruction)
        after_use |= {storage: max(after_use.get(storage, 0), number + 1) for storage in used}
        after_write |= dict.fromkeys(written, number + 1)
    return waves
