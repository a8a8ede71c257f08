"""The pass that takes an ensemble through its layers a member at a time, so that its values stay in the cache.

A *chain* is a run of batched instructions in which no member touches what another writes. Any order of the members
then gives the same bits, and a temporary that only the chain uses needs room for just one member.
"""

from collections import Counter
from dataclasses import replace

from offrl.engines.tape.machine.instruction_set import Op
from offrl.engines.tape.program import Instruction, Operand

MOST_MEMBERS = 128  # each gets instructions of its own
FEWEST_VALUES = 4096  # in a member's largest result; smaller ones stay in the cache as it is
DENSE = (Op.WIDEN, Op.LAYER_NORM, Op.LAYER_NORM_BACKWARD)  # in a batch, each member has an equal part of every operand


def interleaved(instructions: list[Instruction], temporaries: set[int]) -> list[Instruction]:
    """Return the instructions, with each chain that gains by it run member by member."""
    uses = _uses(instructions)
    done: list[Instruction] = []
    chain: list[Instruction] = []
    for instruction in instructions:
        is_batched = _is_batched(instruction)
        link = _split(instruction, chain[0].batch[1]) if chain else instruction
        if not is_batched and _is_independent(instruction, chain):
            done.append(instruction)  # it moves ahead of the chain
        elif _is_batched(link) and _is_chain([*chain, link]):
            chain.append(link)
        else:
            done += _member_by_member(chain, uses, temporaries)
            chain = []
            if is_batched and _is_chain([instruction]):
                chain.append(instruction)
            else:
                done.append(instruction)
    return done + _member_by_member(chain, uses, temporaries)


def _is_batched(instruction: Instruction) -> bool:
    outer, inner = instruction.batch
    return (instruction.op <= Op.MATMUL or instruction.op in DENSE) and outer == 1 < inner <= MOST_MEMBERS


def _split(instruction: Instruction, members: int) -> Instruction:
    """Turn an elementwise instruction on one matrix into a batch of equal parts, if it has such parts."""
    sizes = list(instruction.sizes)
    axis = 0 if sizes[0] > 1 else 1
    if instruction.op >= Op.SUM or instruction.batch != (1, 1) or sizes[axis] % members:
        return instruction
    sizes[axis] //= members
    operands = [replace(o, strides=(*o.strides[:3], sizes[axis] * o.strides[axis])) for o in instruction.operands]
    return replace(instruction, sizes=(sizes[0], sizes[1], sizes[2]), batch=(1, members), operands=tuple(operands))


def _uses(instructions: list[Instruction]) -> Counter[int]:
    return Counter(operand.storage for instruction in instructions for operand in instruction.operands)


def _written(instructions: list[Instruction]) -> set[int]:
    return {operand.storage for instruction in instructions for operand in instruction.written()}


def _is_independent(instruction: Instruction, chain: list[Instruction]) -> bool:
    if not chain:
        return True
    is_in_the_way = _written(chain) & set(_uses([instruction])) or _written([instruction]) & set(_uses(chain))
    return not is_in_the_way and instruction.op != Op.CHECK


def _is_chain(instructions: list[Instruction]) -> bool:
    """Say whether each member keeps to its own equal share of every storage that these instructions write."""
    written = _written(instructions)
    members = instructions[0].batch[1]
    for instruction in instructions:
        if instruction.batch[1] != members:
            return False
        for operand, (rows, cols) in zip(instruction.operands, _shapes(instruction), strict=False):
            row_stride, col_stride, _, share = operand.strides
            last = operand.offset + (rows - 1) * row_stride + (cols - 1) * col_stride
            if operand.storage in written and not (last < share and share * members == operand.storage_size):
                return False
    return True


def _shapes(instruction: Instruction) -> list[tuple[int, int]]:
    """List the shapes of a batched instruction's matrices, for as many operands as it can have."""
    rows, cols, depth = instruction.sizes
    if instruction.op in DENSE:  # so it is enough that a part begins within its share
        return [(1, 1)] * len(instruction.operands)
    if instruction.op == Op.MATMUL:
        return [(rows, cols), (rows, depth), (depth, cols), (1, cols), (rows, cols)]
    is_reduction = instruction.op >= Op.SUM
    return [(rows, 1 if is_reduction else cols), *[(rows, cols)] * 3]


def _member_by_member(chain: list[Instruction], uses: Counter[int], temporaries: set[int]) -> list[Instruction]:
    private = {storage for storage, count in _uses(chain).items() if count == uses[storage]}
    private &= temporaries & _written(chain)
    shares = [operand.strides[3] for link in chain for operand in link.written()]
    if len(chain) < 2 or max(shares, default=0) < FEWEST_VALUES:
        return chain

    def of_member(operand: Operand, member: int) -> Operand:
        moved = 0 if operand.storage in private else member * operand.strides[3]
        return replace(operand, skip=operand.skip + moved)

    return [
        replace(link, batch=(1, 1), operands=tuple(of_member(operand, member) for operand in link.operands))
        for member in range(chain[0].batch[1])
        for link in chain
    ]
