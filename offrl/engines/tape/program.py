"""The list of instructions that a trace builds, and the methods with which the lowering rules add to it.

Operands are the real tensors of the traced step. Their storages say what memory is shared, and their
strides make every view free.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from offrl.engines.bfloat16 import SHORTEST_SIDE
from offrl.engines.engine import UnsupportedError
from offrl.engines.tape.draws import Draw, check_is_exact
from offrl.engines.tape.loops import Loop, at_least_two, elementwise_loops, loops_over, offsets
from offrl.engines.tape.machine.instruction_set import Op

Value: TypeAlias = Tensor | float
MOST_REPEATS = 1024  # of one instruction, over the axes beyond the four that the machine loops over
FEWEST_BYTES = 4096  # in a row of an input that is kept as bytes
OUTPUT_COUNTS = {Op.CHECK: 0, Op.SORT: 2, Op.LAYER_NORM: 3, Op.LAYER_NORM_BACKWARD: 3}  # where that is not 1


def storage_of(tensor: Tensor) -> int:
    """Return a key for a tensor's memory, which all its views share."""
    return tensor.untyped_storage().data_ptr()


def as_tensor(value: Value) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(float(value), dtype=torch.float32)


@dataclass(frozen=True)
class Operand:
    """An operand is a batch of matrices within a tensor's storage."""

    tensor: Tensor  # gives the storage and the offset
    strides: tuple[int, ...] = (0, 0, 0, 0)  # of rows, columns and the batch's two axes; 0 if taken to be contiguous
    skip: int = 0  # values past the tensor's own offset

    @property
    def storage(self) -> int:
        return storage_of(self.tensor)

    @property
    def storage_size(self) -> int:
        return self.tensor.untyped_storage().nbytes() // self.tensor.element_size()

    @property
    def offset(self) -> int:
        return int(self.tensor.storage_offset()) + self.skip


@dataclass(frozen=True)
class Instruction:
    """An instruction is one operation of the machine, here before its operands have addresses."""

    op: Op
    sizes: tuple[int, int, int]  # rows, columns, and a product's depth or the number of elementwise inputs
    operands: tuple[Operand, ...]
    batch: tuple[int, int] = (1, 1)
    option: int = 0
    is_paired: bool = False  # whether a product's factors come from `Program.paired`
    failure: str = ""  # what it means if this is a `CHECK` and it fails

    def written(self) -> tuple[Operand, ...]:
        if self.op == Op.ADAM:
            weight, _gradient, mean, square, _numbers = self.operands
            return weight, mean, square
        return self.operands[: OUTPUT_COUNTS.get(self.op, 1)]


class Program:
    """Collects the instructions of one step, in order.

    Its methods only write instructions down, so a tensor that they return has a shape and a storage, but no values.
    """

    def __init__(self, line: Callable[[], str], in_bfloat16: bool = False) -> None:
        self._in_bfloat16 = in_bfloat16
        self.line = line  # gives the user's line that is being traced
        self.instructions: list[Instruction] = []
        self.draws: list[Draw] = []
        self.temporaries: dict[int, Tensor] = {}  # by storage; holding them keeps the addresses distinct
        self.saved: dict[int, Tensor] = {}  # what a rule keeps for its gradient's, by the storage of a result

    def add_temporary(self, tensor: Tensor) -> None:
        """Note that a tensor was made during the step, and so lasts only until its last use."""
        self.temporaries[storage_of(tensor)] = tensor

    def new(self, shape: Sequence[int]) -> Tensor:
        """Make a contiguous temporary."""
        tensor = torch.empty(tuple(shape), dtype=torch.float32)
        self.add_temporary(tensor)
        return tensor

    def emit(self, op: Op, sizes: tuple[int, int, int], *operands: Operand, **details: Any) -> None:
        # An alias keeps this memory and offset, whatever is later done to the tensor itself.
        aliases = tuple(replace(operand, tensor=operand.tensor.detach()) for operand in operands)
        self.instructions.append(Instruction(op, sizes, aliases, **details))

    def _emit_loops(
        self, op: Op, sizes: tuple[int, int, int], tensors: Sequence[Tensor], loops: list[Loop], **details: Any
    ) -> None:
        """Add an operation on the last two `loops`. The two before them are its batch, and any others repeat it."""
        *repeats, outer, inner = at_least_two(loops[:-2], len(tensors))
        if math.prod(loop.size for loop in repeats) > MOST_REPEATS:
            raise UnsupportedError(f"it has a tensor of shape {tuple(tensors[0].shape)} in an awkward layout")
        strides = list(zip(*(loop.strides for loop in (*loops[-2:], outer, inner)), strict=True))
        for skips in offsets(repeats, len(tensors)):
            self.emit(op, sizes, *map(Operand, tensors, strides, skips), batch=(outer.size, inner.size), **details)

    def _emit_matrices(self, op: Op, sizes: tuple[int, int, int], *tensors: Tensor, **details: Any) -> None:
        """Add an operation on the last two axes of tensors that agree in the others."""
        matrix = [Loop(sizes[axis], tuple(tensor.stride(axis - 2) for tensor in tensors)) for axis in (0, 1)]
        if tensors[0].numel():
            self._emit_loops(op, sizes, tensors, loops_over(tensors, tensors[0].dim() - 2) + matrix, **details)

    def map(self, op: Op, *values: Value, out: Tensor | None = None) -> Tensor:
        """Add an elementwise operation, with broadcasting. The result goes to `out`, or else to a new temporary."""
        inputs = [as_tensor(value) for value in values]
        if out is None:
            out = self.new(torch.broadcast_tensors(*inputs)[0].shape)
        tensors = [out, *(tensor.expand(out.shape) for tensor in inputs)]
        if out.numel():
            loops = elementwise_loops(tensors)
            self._emit_loops(op, (loops[-2].size, loops[-1].size, len(inputs)), tensors, loops)
        return out

    def copy(self, source: Tensor, out: Tensor) -> None:
        """Add a copy, unless both are one tensor, as they are in the in-place form of an operation."""
        if source is not out:
            self.map(Op.COPY, source, out=out)

    def contiguous(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.is_contiguous() else self.map(Op.COPY, tensor)

    def check(self, values: Tensor, least: int, limit: int, failure: str) -> None:
        """Make a step raise `failure` unless all the values are at least `least` and below `limit`."""
        if values.numel():
            operand = Operand(self.contiguous(values))
            self.emit(Op.CHECK, (1, values.numel(), limit), operand, option=least, failure=f"{failure}{self.line()}.")

    def take_in(self, given: Tensor) -> Tensor:
        """Return the tensor whose memory stands for an input. Large frames stay bytes, four to a value, until read."""
        size = given.shape[1:].numel()
        if given.dtype != torch.uint8 or size < FEWEST_BYTES or size % 4 or not len(given):
            return given
        packed = torch.empty(len(given), size // 4, dtype=torch.float32)
        self.add_temporary(given)
        self.dense(Op.WIDEN, (1, size, 0), [given], packed, parts=len(given))
        return packed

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
        cols = math.prod(shape[dim] for dim in dims)
        matrices = self._as_matrices([tensor.permute([*kept, *dims]) for tensor in inputs], len(kept), op == Op.DOT)
        first = matrices[0]

        result = out if out is not None and out.is_contiguous() else self.new(first.shape[:-1])
        column = result.view(*first.shape[:-1], 1)
        if op == Op.SUM and cols and first.stride(-1) != 1 and first.stride(-2) == 1:
            ones = as_tensor(1).expand(*first.shape[:-2], 1, cols)  # a product adds whole columns at once
            self._emit_matrices(Op.MATMUL, (1, first.shape[-2], cols), column.mT, ones, first.mT)
        else:
            self._emit_matrices(op, (first.shape[-2], cols, 0), column, *matrices)
        if out is not None and result is not out:
            self.map(Op.COPY, result.view(out.shape), out=out)
        return result.view([1 if dim in dims else size for dim, size in enumerate(shape)])

    def _as_matrices(self, tensors: list[Tensor], kept: int, contiguous_rows: bool) -> list[Tensor]:
        """Join the axes after the first `kept` into rows: of one matrix or a batch if views will do, else of copies."""
        sizes = tensors[0].shape
        rows, cols = math.prod(sizes[:kept]), math.prod(sizes[kept:])

        def is_viewable(tensor: Tensor, shape: Sequence[int]) -> bool:
            matrix = tensor.reshape(shape)
            has_gaps = cols > 1 and matrix.stride(-1) != 1
            return storage_of(matrix) == storage_of(tensor) and not (contiguous_rows and has_gaps)

        batched = (1, *sizes[:kept], cols)
        are_matrices = [is_viewable(tensor, (rows, cols)) for tensor in tensors]
        if not all(are_matrices) and all(is_viewable(tensor, batched) for tensor in tensors):
            return [tensor.reshape(batched) for tensor in tensors]
        pairs = zip(tensors, are_matrices, strict=True)
        return [(t if is_matrix else self.map(Op.COPY, t)).reshape(rows, cols) for t, is_matrix in pairs]

    def matmul(self, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None, *, is_exact: bool = False) -> None:
        """Add `out = a @ b + bias`, of matrices or of batches of them. One that `is_exact` is never in bfloat16."""
        *batch, rows, depth = a.shape
        cols = b.shape[-1]
        if not (a.numel() and b.numel()):
            raise UnsupportedError("it has a product of empty matrices")

        # The machine's own bias is a single row, which must lie apart from the output.
        is_odd_bias = bias is not None and (bias.expand(out.shape).stride(-2) or storage_of(bias) == storage_of(out))
        if 1 in (rows, cols) and a.stride(-1) == 1 == b.stride(-2):  # a matrix and one vector need no rearranging
            left = a.expand(*batch, rows * cols, depth)
            right = b.mT.expand(*batch, rows * cols, depth)
            product = self.reduce(Op.DOT, [-1], left, right, out=out if bias is None else None)
            if bias is not None:  # `out` may be the bias
                self.map(Op.ADD, product.view(out.shape), bias, out=out)
        elif is_odd_bias or (cols > 1 and out.stride(-1) != 1):
            product = self.new(out.shape)
            self.matmul(product, a, b, is_exact=is_exact)
            self.map(Op.ADD, product, 0 if bias is None else bias, out=out)
        elif cols == 1 and bias is None and a.stride(-2) == 1 == out.stride(-2):  # vectors run along the output's rows
            self._emit_matrices(Op.MATMUL, (1, rows, depth), out.mT, b.mT, a.mT)
        else:
            is_paired = not is_exact and self.should_pair((rows, cols, depth), depth)
            if is_paired:
                a, b = self.contiguous(self.paired(a, -1)), self.paired(b, -2)  # AMX reads `a` by rows
            matrices = [a, b] if bias is None else [a, b, bias.expand(out.shape)]
            self._emit_matrices(Op.MATMUL, (rows, cols, a.shape[-1]), out, *matrices, is_paired=is_paired)

    def should_pair(self, sizes: tuple[int, int, int], length: int) -> bool:
        """Say whether a product of these sizes is to be in bfloat16, by pairing a summed axis of this `length`."""
        return self._in_bfloat16 and min(sizes) >= SHORTEST_SIDE and length % 2 == 0

    def paired(self, factor: Tensor, axis: int) -> Tensor:
        """Round a factor to bfloat16, and halve an axis by packing each value with one from the other half.

        A sum has no order, so two factors that are paired along their summed axis have the same product.
        """
        first, second = factor.chunk(2, axis)
        pairs = torch.empty_like(first, dtype=torch.float32)  # in the same order of axes, which makes this quick
        self.add_temporary(pairs)
        return self.map(Op.PAIR, first, second, out=pairs)

    def dense(
        self,
        op: Op,
        sizes: tuple[int, int, int],
        outs: Sequence[Tensor],
        *inputs: Tensor,
        option: int = 0,
        parts: int = 1,
    ) -> None:
        """Add an operation that takes only contiguous arrays, with the copies that needs.

        With several `parts`, it is a batch over equal parts of all the arrays, and `sizes` are those of one.
        """
        if 0 in sizes[:2]:
            return
        results = [out if out.is_contiguous() else self.new(out.shape) for out in outs]
        given = [self.contiguous(tensor) for tensor in inputs]
        operands = [Operand(tensor, (0, 0, 0, tensor.numel() // parts)) for tensor in (*results, *given)]
        self.emit(op, sizes, *operands, batch=(1, parts), option=option)
        for out, result in zip(outs, results, strict=True):
            self.copy(result, out)

    def along(self, op: Op, dim: int, outs: Sequence[Tensor], *inputs: Tensor, option: int = 0) -> None:
        """Add an operation that works along one axis of tensors of one shape."""
        tensors = [torch.atleast_1d(tensor).movedim(dim, -1) for tensor in (*outs, *inputs)]
        *others, cols = tensors[0].shape
        self.dense(op, (math.prod(others), cols, 0), tensors[: len(outs)], *tensors[len(outs) :], option=option)
