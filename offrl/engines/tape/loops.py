"""Turning the shapes and strides of tensors into the few nested loops that an instruction has."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

SHORTEST_INNER_LOOP = 8


class Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each tensor, the output first


def loops_over(tensors: Sequence[Tensor], axes: int) -> list[Loop]:
    """Return the fewest nested loops that cover the tensors' first `axes`. The outermost comes first."""
    shape = tensors[0].shape[:axes]
    unmerged = [Loop(size, tuple(t.stride(dim) for t in tensors)) for dim, size in enumerate(shape) if size > 1]
    unmerged.sort(key=lambda axis: -axis.strides[0])

    # Two axes make one loop if, in every tensor, a step along the outer is a whole pass along the inner.
    loops: list[Loop] = []
    for axis in unmerged:
        if loops and loops[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            loops[-1] = Loop(loops[-1].size * axis.size, axis.strides)
        else:
            loops.append(axis)
    return loops


def elementwise_loops(tensors: Sequence[Tensor]) -> list[Loop]:
    """Return loops, and at least two, that visit all elements. The longer ones are further in."""
    loops = loops_over(tensors, tensors[0].dim())

    # The innermost loop follows the output's memory, unless that would make it very short. The next follows the first
    # input's, if that runs another way.
    if loops and loops[-1].size >= SHORTEST_INNER_LOOP:
        is_transposed = loops[-1].strides[1] > 1
        loops[:-1] = sorted(loops[:-1], key=lambda loop: (is_transposed and loop.strides[1] == 1, loop.size))
    else:
        loops.sort(key=lambda loop: loop.size)
    return at_least_two(loops, len(tensors))


def at_least_two(loops: Sequence[Loop], tensor_count: int) -> list[Loop]:
    """Put loops of one pass around `loops`, if they are fewer than two."""
    return [Loop(1, (1,) * tensor_count)] * (2 - len(loops)) + list(loops)


def offsets(loops: Sequence[Loop], tensor_count: int) -> Iterator[list[int]]:
    """Yield, for each pass through the nested loops, how far each tensor has moved."""
    for indices in itertools.product(*(range(loop.size) for loop in loops)):
        moves = list(zip(indices, loops, strict=True))
        yield [sum(index * loop.strides[i] for index, loop in moves) for i in range(tensor_count)]
