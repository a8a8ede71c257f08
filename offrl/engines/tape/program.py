"""The list of instructions that a trace builds, and the methods with which the lowering rules add to it.

Operands are the real tensors of the traced step. Their storages say what memory is shared, and their
strides make every view free.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from offrl.engines.engine import UnsupportedError
from offrl.engines.tape.draws import Draw, check_is_exact
from offrl.engines.tape.instruction_set import Op

Value: TypeAlias = Tensor | float
MOST_REPEATS = 1024  # of one instruction, over the axes beyond the two that the machine loops over
SHORTEST_INNER_LOOP = 8


def storage_of(tensor: Tensor) -> int:
    """Return a key for a tensor's memory, which all its views share."""
    return tensor.untyped_storage().data_ptr()


@dataclass(frozen=True)
class Operand:
    """An operand is a matrix within a tensor's storage."""

    tensor: Tensor  # gives the storage and the offset
    strides: tuple[int, int] = (0, 0)  # of rows and columns; left at 0 where the operation takes it to be contiguous
    skip: int = 0  # values past the tensor's own offset


@dataclass(frozen=True)
class Instruction:
    """An instruction is one operation of the machine, here before its operands have addresses."""

    op: Op
    sizes: tuple[int, int, int]  # rows, columns, and a product's depth or the number of elementwise inputs
    operands: tuple[Operand, ...]

    def written(self) -> tuple[Operand, ...]:
        if self.op == Op.ADAM:
            weight, _gradient, mean, square, _numbers = self.operands
            return weight, mean, square
        outputs = 3 if self.op in (Op.LAYER_NORM, Op.LAYER_NORM_BACKWARD) else 1
        return self.operands[:outputs]


class Program:
    """Collects the instructions of one step, in order.

    Its methods only write instructions down, so a tensor that they return has a shape and a storage, but no values.
    """

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.draws: list[Draw] = []
        self.temporaries: dict[int, Tensor] = {}  # by storage; holding them keeps the addresses distinct

    def add_temporary(self, tensor: Tensor) -> None:
        """Note that a tensor was made during the step, and so lasts only until its last use."""
        self.temporaries[storage_of(tensor)] = tensor

    def new(self, shape: Sequence[int]) -> Tensor:
        """Make a contiguous temporary."""
        tensor = torch.empty(tuple(shape), dtype=torch.float32)
        self.add_temporary(tensor)
        return tensor

    def emit(self, op: Op, sizes: tuple[int, int, int], *operands: Operand) -> None:
        # An alias keeps this memory and offset, whatever is later done to the tensor itself.
        aliases = tuple(replace(operand, tensor=operand.tensor.detach()) for operand in operands)
        self.instructions.append(Instruction(op, sizes, aliases))

    def map(self, op: Op, *values: Value, out: Tensor | None = None) -> Tensor:
        """Add an elementwise operation, with broadcasting. The result goes to `out`, or else to a new temporary."""
        inputs = [v if isinstance(v, Tensor) else torch.tensor(float(v), dtype=torch.float32) for v in values]
        if out is None:
            out = self.new(torch.broadcast_tensors(*inputs)[0].shape)
        tensors = [out, *(tensor.expand(out.shape) for tensor in inputs)]

        *outer, rows, cols = _loops(tensors)
        if math.prod(loop.size for loop in outer) > MOST_REPEATS:
            raise UnsupportedError(f"it has a tensor of shape {tuple(out.shape)} in an awkward layout")
        if not out.numel():
            return out
        for skips in _offsets(outer, len(tensors)):
            operands = [Operand(t, (rows.strides[i], cols.strides[i]), skips[i]) for i, t in enumerate(tensors)]
            self.emit(op, (rows.size, cols.size, len(inputs)), *operands)
        return out

    def draw(self, out: Tensor, repeat: Callable[[], Tensor]) -> None:
        """Add a random operation. Its result enters each step as an input does, and `repeat` makes it."""
        check_is_exact(out)
        drawn = torch.empty(out.shape, dtype=torch.float32)
        self.draws.append(Draw(drawn, repeat))
        self.map(Op.COPY, drawn, out=out)

    def reduce(self, op: Op, dims: Sequence[int], *inputs: Tensor, out: Tensor | None = None) -> Tensor:
        """Add a reduction over `dims`, which stay in the result with size 1. Only `DOT` has two inputs."""
        shape = inputs[0].shape
        dims = sorted({dim % len(shape) for dim in dims}) if shape else []
        kept = [dim for dim in range(len(shape)) if dim not in dims]
        rows = math.prod(shape[dim] for dim in kept)
        cols = math.prod(shape[dim] for dim in dims)
        matrices = [
            self._as_matrix(tensor.permute([*kept, *dims]), rows, cols, contiguous_rows=op == Op.DOT)
            for tensor in inputs
        ]

        result = out if out is not None and out.is_contiguous() else self.new([rows])
        self.emit(op, (rows, cols, 0), Operand(result), *map(_matrix_operand, matrices))
        if out is not None and result is not out:
            self.map(Op.COPY, result.view(out.shape), out=out)
        return result.view([1 if dim in dims else size for dim, size in enumerate(shape)])

    def _as_matrix(self, tensor: Tensor, rows: int, cols: int, contiguous_rows: bool) -> Tensor:
        """Return `tensor` in this shape: as a view if one will do, and otherwise as a copy that the tape makes."""
        matrix = tensor.reshape(rows, cols)
        is_view = storage_of(matrix) == storage_of(tensor)
        has_gaps = cols > 1 and matrix.stride(1) != 1
        if is_view and not (contiguous_rows and has_gaps):
            return matrix
        return self.map(Op.COPY, tensor).view(rows, cols)

    def matmul(self, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> None:
        """Add `out = a @ b + bias`."""
        rows, depth = a.shape
        cols = b.shape[1]
        if not out.is_contiguous():
            raise UnsupportedError("it has a matrix product whose result is not contiguous")
        if 0 in (rows, cols, depth):
            raise UnsupportedError("it has a product of empty matrices")

        if 1 in (rows, cols) and a.stride(1) == 1 == b.stride(0):  # a matrix and one vector need no rearranging
            left = a.expand(rows * cols, depth)
            right = b.T.expand(rows * cols, depth)
            product = self.reduce(Op.DOT, [1], left, right, out=out if bias is None else None)
            if bias is not None:  # `out` may be the bias
                self.map(Op.ADD, product.view(out.shape), bias, out=out)
        elif bias is not None and (bias.expand(out.shape).stride(0) or storage_of(bias) == storage_of(out)):
            # The machine's own bias is a single row, which must lie apart from the output.
            product = self.new(out.shape)
            self.matmul(product, a, b)
            self.map(Op.ADD, product, bias, out=out)
        else:
            matrices = [a, b] if bias is None else [a, b, bias.expand(out.shape)]
            self.emit(Op.MATMUL, (rows, cols, depth), Operand(out), *map(_matrix_operand, matrices))

    def dense(self, op: Op, cols: int, outs: Sequence[Tensor], *inputs: Tensor) -> None:
        """Add an operation on rows of `cols` values that takes only contiguous arrays, with the copies that needs."""
        results = [out if out.is_contiguous() else self.new(out.shape) for out in outs]
        given = [tensor if tensor.is_contiguous() else self.map(Op.COPY, tensor) for tensor in inputs]
        self.emit(op, (outs[0].numel() // cols, cols, 0), *map(Operand, [*results, *given]))
        for out, result in zip(outs, results, strict=True):
            if result is not out:
                self.map(Op.COPY, result, out=out)


def _matrix_operand(matrix: Tensor) -> Operand:
    return Operand(matrix, (matrix.stride(0), matrix.stride(1)))


class _Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each tensor, the output first


def _loops(tensors: Sequence[Tensor]) -> list[_Loop]:
    """Return the fewest nested loops, and at least two, that visit all elements. The outermost comes first."""
    shape = tensors[0].shape
    axes = [_Loop(size, tuple(t.stride(dim) for t in tensors)) for dim, size in enumerate(shape) if size > 1]
    axes.sort(key=lambda axis: -axis.strides[0])

    # Two axes make one loop if, in every tensor, a step along the outer is a whole pass along the inner.
    loops: list[_Loop] = []
    for axis in axes:
        if loops and loops[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            loops[-1] = _Loop(loops[-1].size * axis.size, axis.strides)
        else:
            loops.append(axis)

    # The innermost loop follows the output's memory, unless that would make it very short.
    if loops and loops[-1].size >= SHORTEST_INNER_LOOP:
        loops[:-1] = sorted(loops[:-1], key=lambda loop: loop.size)
    else:
        loops.sort(key=lambda loop: loop.size)

    while len(loops) < 2:
        loops.insert(0, _Loop(1, (1,) * len(tensors)))
    return loops


def _offsets(loops: Sequence[_Loop], tensor_count: int) -> Iterator[list[int]]:
    """Yield, for each pass through the nested loops, how far each tensor has moved."""
    for indices in itertools.product(*(range(loop.size) for loop in loops)):
        moves = list(zip(indices, loops, strict=True))
        yield [sum(index * loop.strides[i] for index, loop in moves) for i in range(tensor_count)]
