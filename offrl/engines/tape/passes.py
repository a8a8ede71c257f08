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
    for rewrite in (_without_dead_code, _without_copies, _without_repeats, _with_finished_products, interleaved):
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


def _without_copies(instructions: list[Instruction], temporaries: set[int]) -> list[Instruction]:
    """Read the original in place of a whole copy, if neither changes afterwards."""
    constant, last_write = _written_once(instructions) & temporaries, _last_writes(instructions)
    moved: dict[int, Operand] = {}
    kept = []
    for number, given in enumerate(instructions):
        instruction = _moved(given, moved)
        if instruction.op == Op.COPY and all(_is_whole(instruction, operand) for operand in instruction.operands):
            out, source = instruction.operands
            if out.storage in constant and last_write.get(source.storage, -1) < number:
                moved[out.storage] = source
                continue
        kept.append(instruction)
    return kept


def _without_repeats(instructions: list[Instruction], temporaries: set[int]) -> list[Instruction]:
    """Use the earlier result where an elementwise instruction does the same work again, on unchanged inputs."""
    constant = _written_once(instructions) & temporaries
    versions: Counter[int] = Counter()  # how often each storage has been written so far
    results: dict[Hashable, Operand] = {}  # by the work that gave them
    moved: dict[int, Operand] = {}
    kept = []
    for given in instructions:
        instruction = _moved(given, moved)
        out, *inputs = instruction.operands
        if instruction.op < Op.SUM and out.storage in constant:
            read = [(operand.storage, versions[operand.storage], operand.offset, operand.strides) for operand in inputs]
            written = out.storage_size, out.offset, out.strides
            work = instruction.op, instruction.sizes, instruction.batch, written, *read
            if results.setdefault(work, out) is not out:
                moved[out.storage] = results[work]
                continue
        versions.update(operand.storage for operand in instruction.written())
        kept.append(instruction)
    return kept


def _written_once(instructions: list[Instruction]) -> set[int]:
    writes = Counter(operand.storage for instruction in instructions for operand in instruction.written())
    return {storage for storage, count in writes.items() if count == 1}


def _last_writes(instructions: list[Instruction]) -> dict[int, int]:
    """Return the number of the last instruction that writes each storage."""
    return {operand.storage: n for n, instruction in enumerate(instructions) for operand in instruction.written()}


def _moved(instruction: Instruction, moved: dict[int, Operand]) -> Instruction:
    """Move each operand whose storage is in `moved` to the same place in the storage of the operand given there."""

    def move(operand: Operand) -> Operand:
        tensor = moved[operand.storage].tensor
        return replace(operand, tensor=tensor, skip=operand.offset - int(tensor.storage_offset()))

    return replace(instruction, operands=tuple(move(o) if o.storage in moved else o for o in instruction.operands))


def _with_finished_products(instructions: list[Instruction], temporaries: set[int]) -> list[Instruction]:
    """Let a product apply the ReLU, or ReLU's gradient, that is the only reader of its result."""
    users = defaultdict(list)  # the numbers of the instructions, by storage
    last_write = _last_writes(instructions)
    for number, instruction in enumerate(instructions):
        for operand in instruction.operands:
            users[operand.storage].append(number)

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
