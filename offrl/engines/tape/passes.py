"""Rewritings that make a list of instructions faster, and leave every bit of its results as it was."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace

import torch

from offrl.engines.tape.interleaving import interleaved
from offrl.engines.tape.machine.instruction_set import Finish, Op
from offrl.engines.tape.program import Instruction, Operand

FINISHES = {Op.RELU: Finish.RELU, Op.RELU_BACKWARD: Finish.RELU_BACKWARD}
_ZERO = torch.zeros((), dtype=torch.float32)


def optimize(instructions: list[Instruction], temporaries: set[int]) -> list[Instruction]:
    """Apply every pass. `temporaries` are the storages that nothing reads after the step."""
    for rewrite in (_without_dead_code, _without_repeats, _with_finished_products, interleaved):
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


def _without_repeats(instructions: list[Instruction], temporaries: set[int]) -> list[Instruction]:
    """Leave out an elementwise instruction whose result lies elsewhere already: in what it copies, or from a twin."""
    writes = Counter(operand.storage for instruction in instructions for operand in instruction.written())
    last_write = {operand.storage: n for n, instruction in enumerate(instructions) for operand in instruction.written()}
    writes_so_far: Counter[int] = Counter()
    results: dict[Hashable, Operand] = {}  # by the work that gave them
    moved: dict[int, Operand] = {}  # by the storage that they stand for
    kept = []
    for number, given in enumerate(instructions):
        instruction = replace(given, operands=tuple(_moved(operand, moved) for operand in given.operands))
        out, *inputs = instruction.operands
        if instruction.op < Op.SUM and out.storage in temporaries and writes[out.storage] == 1:
            places = [(o.storage, writes_so_far[o.storage], o.offset, o.strides) for o in inputs]
            work = instruction.op, instruction.sizes, instruction.batch, out.offset, out.strides, out.storage_size
            same = results.setdefault((*work, *places), out)
            is_plain_copy = (
                instruction.op == Op.COPY and _is_whole(instruction, out) and _is_whole(instruction, inputs[0])
            )
            if is_plain_copy and last_write.get(inputs[0].storage, -1) < number:
                same = inputs[0]
            if same is not out:
                moved[out.storage] = same
                continue
        writes_so_far.update(operand.storage for operand in instruction.written())
        kept.append(instruction)
    return kept


def _moved(operand: Operand, moved: dict[int, Operand]) -> Operand:
    if operand.storage not in moved:
        return operand
    tensor = moved[operand.storage].tensor
    return replace(operand, tensor=tensor, skip=operand.offset - int(tensor.storage_offset()))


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
