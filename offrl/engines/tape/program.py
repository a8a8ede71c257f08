"""A list of instructions under construction.

Operands are the real tensors of the traced step. Their storages say what memory is shared, and their
strides make every view free.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from offrl.engines.engine import UnsupportedError
from offrl.engines.tape.machine import Op

Value: TypeAlias = Tensor | float
MOST_REPEATS = 1024  # of one instruction, over the axes beyond the two that the machine loops over


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@dataclass(frozen=True)
class Operand:
    tensor: Tensor  # gives the storage and the offset
    strides: tuple[int, int] = (0, 0)
    skip: int = 0  # values past the tensor's own offset


@dataclass(frozen=True)
class Instruction:
    op: Op
    sizes: tuple[int, int, int]
    operands: tuple[Operand, ...]

    def written(self) -> tuple[Operand, ...]:
        if self.op == Op.ADAM:
            return self.operands[0], *self.operands[2:4]
        return self.operands[: 3 if self.op in (Op.LAYER_NORM, Op.LAYER_NORM_BACKWARD) else 1]


class Program:
    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.temporaries: dict[int, Tensor] = {}  # by storage; holding them keeps the addresses distinct

    def adopt(self, tensor: Tensor) -> Tensor:
        """Note that a tensor was made during the step, and so lasts only until its last use."""
        self.temporaries[storage_of(tensor)] = tensor
        return tensor

    def new(self, shape: Sequence[int]) -> Tensor:
        return self.adopt(torch.empty(tuple(shape), dtype=torch.float32))

    def emit(self, op: Op, sizes: tuple[int, int, int], *operands: Operand) -> None:
        # An alias keeps this memory and offset, whatever is later done to the tensor itself.
        aliases = tuple(replace(operand, tensor=operand.tensor.detach()) for operand in operands)
        self.instructions.append(Instruction(op, sizes, aliases))

    def map(self, op: Op, *values: Value, out: Tensor | None = None) -> Tensor:
        """An elementwise operation, with broadcasting."""
        inputs = [v if isinstance(v, Tensor) else torch.tensor(float(v), dtype=torch.float32) for v in values]
        if out is None:
            out = self.new(torch.broadcast_tensors(*inputs)[0].shape)
        tensors = [out, *(tensor.expand(out.shape) for tensor in inputs)]
        *outer, (rows, down), (cols, across) = _loops(tensors)
        if math.prod(size for size, _ in outer) > MOST_REPEATS:
            raise UnsupportedError(f"it has a tensor of shape {tuple(out.shape)} in an awkward layout")
        for position in itertools.product(*(range(size) for size, _ in outer)) if out.numel() else ():
            skips = [sum(at * by[i] for at, (_, by) in zip(position, outer, strict=True)) for i in range(len(tensors))]
            operands = (Operand(tensor, (down[i], across[i]), skips[i]) for i, tensor in enumerate(tensors))
            self.emit(op, (rows, cols, len(inputs)), *operands)
        return out

    def reduce(self, op: Op, dims: Sequence[int], *inputs: Tensor, out: Tensor | None = None) -> Tensor:
        """Reduce over `dims`, which stay in the result with size 1. Only `DOT` has two inputs."""
        shape = inputs[0].shape
        dims = sorted({dim % len(shape) for dim in dims}) if shape else []
        kept = [dim for dim in range(len(shape)) if dim not in dims]
        rows, cols = math.prod(shape[dim] for dim in kept), math.prod(shape[dim] for dim in dims)
        matrices = [self._matrix(tensor.permute([*kept, *dims]), rows, cols, op == Op.DOT) for tensor in inputs]
        result = out if out is not None and out.is_contiguous() else self.new([rows])
        self.emit(op, (rows, cols, 0), Operand(result), *(Operand(m, (m.stride(0), m.stride(1))) for m in matrices))
        if out is not None and result is not out:
            self.map(Op.COPY, result.view(out.shape), out=out)
        return result.view([1 if dim in dims else size for dim, size in enumerate(shape)])

    def _matrix(self, tensor: Tensor, rows: int, cols: int, contiguous_rows: bool) -> Tensor:
        matrix = tensor.reshape(rows, cols)
        if storage_of(matrix) == storage_of(tensor) and not (contiguous_rows and cols > 1 and matrix.stride(1) != 1):
            return matrix
        return self.map(Op.COPY, tensor).view(rows, cols)

    def matmul(self, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> None:
        (rows, depth), cols = a.shape, b.shape[1]
        if not out.is_contiguous():
            raise UnsupportedError("it has a matrix product whose result is not contiguous")
        if not rows * cols * depth:
            raise UnsupportedError("it has a product of empty matrices")
        if 1 in (rows, cols) and a.stride(1) == 1 == b.stride(0):  # a matrix and one vector need no rearranging
            pair = a.expand(rows * cols, depth), b.T.expand(rows * cols, depth)
            product = self.reduce(Op.DOT, [1], *pair, out=out if bias is None else None)
            if bias is not None:  # `out` may be the bias
                self.map(Op.ADD, product.view(out.shape), bias, out=out)
        elif bias is not None and (bias.expand(out.shape).stride(0) or storage_of(bias) == storage_of(out)):
            self.matmul(product := self.new(out.shape), a, b)
            self.map(Op.ADD, product, bias, out=out)
        else:
            matrices = [a, b, *([] if bias is None else [bias.expand(out.shape)])]
            self.emit(
                Op.MATMUL,
                (rows, cols, depth),
                Operand(out),
                *(Operand(m, (m.stride(0), m.stride(1))) for m in matrices),
            )

    def dense(self, op: Op, cols: int, outs: Sequence[Tensor], *inputs: Tensor) -> None:
        """An operation on rows of `cols` values that takes only contiguous arrays."""
        results = [out if out.is_contiguous() else self.new(out.shape) for out in outs]
        given = [tensor if tensor.is_contiguous() else self.map(Op.COPY, tensor) for tensor in inputs]
        self.emit(op, (outs[0].numel() // cols, cols, 0), *map(Operand, [*results, *given]))
        for out, result in zip(outs, results, strict=True):
            if result is not out:
                self.map(Op.COPY, result, out=out)


def _loops(tensors: Sequence[Tensor]) -> list[tuple[int, tuple[int, ...]]]:
    """The fewest nested loops, and at least two, that visit all elements: sizes and each tensor's stride."""
    axes = [(size, tuple(t.stride(dim) for t in tensors)) for dim, size in enumerate(tensors[0].shape) if size > 1]
    loops: list[tuple[int, tuple[int, ...]]] = []
    for size, strides in sorted(axes, key=lambda axis: -axis[1][0]):
        if loops and loops[-1][1] == tuple(size * stride for stride in strides):
            size *= loops.pop()[0]
        loops.append((size, strides))
    # The innermost loop follows the output's memory, unless that would make it very short.
    inner = loops.pop() if loops and loops[-1][0] >= 8 else None
    loops.sort(key=lambda loop: loop[0])
    return [(1, (1,) * len(tensors))] * (2 - len(loops) - bool(inner)) + loops + ([inner] if inner else [])
