"""Rewritings that make a list of instructions faster, and leave every bit of its results as it was."""

from collections import defaultdict
from dataclasses import replace

import torch

from offrl.engines.tape.interleaving import interleaved
from offrl.engines.tape.machine.instruction_set import Finish, Op
from offrl.engines.tape.program import Instruction, Operand

FINISHES = {Op.RELU: Finish.RELU, Op.RELU_BACKWARD: Finish.RELU_BACKWARD}
_ZERO = torch.zeros((), dtype=torch.float32)


def optimize(instructions: list[Instruction], temporaries: set[int]) -> list[Instruction]:
    """Apply every pass. `temporaries` are the storages that nothing reads after the step."""
    for rewrite in (_without_dead_code, _with_finished_products, interleaved):
        instructions = rewrite(instructions, temporaries)
    return instructions


def _without_dead_code(instructions: list[Instruction], temporaries: set[int]) -> list[Instruction]:
    """Leave out the instructions that write only temporaries that nothing reads."""
    read: set[int] = set()
    kept = []
    for instruction in reversed(instructions):
        written = {operand.storage for operand in instruction.written()}
        if written & read or written - temporaries or instruction.op == Op.CHECK:
            kept.append(instruction)
            read |= {operand.storage for operand in instruction.operands}
    return kept[::-1]


def _with_finished_products(instructions: list[Instruction], temporaries: set[int]) -> list[Instruction]:
    """Let a product apply the ReLU, or ReLU's gradient, that is the only reader of its result."""
    users = defaultdict(list)  # the numbers of the instructions, by storage
    last_write = {}
    for number, instruction in enumerate(instructions):
        for operand in instruction.operands:
            users[operand.storage].append(number)
        for operand in instruction.written():
            last_write[operand.storage] = number

    kept = dict(enumerate(instructions))
    for number, relu in enumerate(instructions):
        if relu.op not in FINISHES or not all(_is_whole(relu, operand) for operand in relu.operands):
            continue
        out, sums, *gate = relu.operands
        first = users[sums.storage][0]
        product = kept.get(first, relu)
        is_plain_product = product.op == Op.MATMUL and product.option == Finish.NOTHING
        is_private = users[sums.storage] == [first, number] and {sums.storage, out.storage} <= temporaries
        can_move_up = users[out.storage][0] == number and all(last_write.get(g.storage, -1) < first for g in gate)
        if not (is_plain_product and is_private and can_move_up and product.operands[0].offset == 0):
            continue

        result, a, b, *bias = product.operands
        if gate and not bias:
            bias = [Operand(_ZERO)]
        laid_out = [replace(result, tensor=operand.tensor) for operand in (out, *gate)]
        kept[first] = replace(product, operands=(laid_out[0], a, b, *bias, *laid_out[1:]), option=FINISHES[relu.op])
        del kept[number]
    return list(kept.values())


def _is_whole(instruction: Instruction, operand: Operand) -> bool:
    """Say whether an elementwise instruction goes once through all of an operand's storage, in order."""
    is_one_row = instruction.batch == (1, 1) and instruction.sizes[:2] == (1, operand.storage_size)
    return is_one_row and operand.strides[1] == 1
