"""The rules for gathering and scattering one value a row, and for looking up rows in a table.

A wrong index cannot reach outside a tensor: the former compare it with every position, and the machine checks a row's.
"""

import torch
from torch import Tensor

from offrl.engines.tape.instruction_set import Op
from offrl.engines.tape.lowering.registry import require, rule
from offrl.engines.tape.program import Operand, Program, Value

LONGEST_TABLE = 1 << 24  # float32 holds every index of it


def _one_hot(p: Program, a: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return a mask in the shape of `a`, which is 1 where the position along `dim` is `index`."""
    dim %= a.dim()
    require(index.shape == (*a.shape[:dim], 1, *a.shape[dim + 1 :]), "indexing other than one value a row")
    later_axes = [1] * (a.dim() - dim - 1)
    positions = torch.arange(float(a.shape[dim])).view(-1, *later_axes)
    return p.map(Op.EQUAL, positions, index)


@rule("gather")
def _gather(p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> None:
    chosen = p.map(Op.WHERE, _one_hot(p, a, dim, index), a, 0)
    p.reduce(Op.SUM, [dim], chosen, out=out)


@rule("scatter")
def _scatter(p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor, source: Value) -> None:
    require(not isinstance(source, Tensor) or source.shape == index.shape, "scattering part of a tensor")
    p.map(Op.WHERE, _one_hot(p, a, dim, index), source, a, out=out)


@rule("scatter_add")
def _scatter_add(p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    require(source.shape == index.shape, "scattering part of a tensor")
    scattered = p.map(Op.WHERE, _one_hot(p, a, dim, index), source, 0)
    p.map(Op.ADD, scattered, a, out=out)


def _index_rows(p: Program, op: Op, table_shape: torch.Size, out: Tensor, a: Tensor, index: Tensor) -> None:
    length, width = table_shape
    require(length <= LONGEST_TABLE, f"an embedding of over {LONGEST_TABLE:,} rows")
    require(out.is_contiguous(), "an embedding whose result is not contiguous")
    inputs = [part if part.is_contiguous() else p.map(Op.COPY, part) for part in (a, index)]
    p.emit(op, (index.numel(), width, length), *map(Operand, [out, *inputs]))


@rule("embedding")
def _embedding(p: Program, out: Tensor, table: Tensor, index: Tensor, *options_of_backward: object) -> None:
    _index_rows(p, Op.TAKE_ROWS, table.shape, out, table, index)


@rule("embedding_dense_backward")
def _embedding_backward(
    p: Program, out: Tensor, gradient: Tensor, index: Tensor, length: int, padding: int, by_frequency: bool
) -> None:
    require(not by_frequency, "an embedding with scale_grad_by_freq")
    p.map(Op.COPY, 0, out=out)
    _index_rows(p, Op.ADD_TO_ROWS, out.shape, out, gradient, index)
    if padding >= 0:
        p.map(Op.COPY, 0, out=out[padding])
