"""The rules for gathering and scattering one value a row.

They compare the index with every position, so a wrong index cannot reach outside the tensor.
"""

import torch
from torch import Tensor

from offrl.engines.tape.instruction_set import Op
from offrl.engines.tape.lowering.registry import require, rule
from offrl.engines.tape.program import Program, Value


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
