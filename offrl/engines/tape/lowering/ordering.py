"""The rules that go by the order of values along an axis: sorting, ranks and running totals."""

from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from offrl.engines.tape.lowering.registry import RULES, require, require_same_values, rule
from offrl.engines.tape.machine.instruction_set import Op
from offrl.engines.tape.program import Program, Value, as_tensor

Pair: TypeAlias = tuple[Tensor, Tensor]  # values, and their indices


def _sorted(p: Program, a: Tensor, dim: int, descending: bool = False) -> Pair:
    shape = a.movedim(dim, -1).shape
    values = p.new(shape).movedim(-1, dim)
    indices = p.new(shape).movedim(-1, dim)
    p.along(Op.SORT, dim, [values, indices], a, option=descending)
    return values, indices


@rule("sort")
def _sort(p: Program, outs: Pair, a: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> None:
    p.along(Op.SORT, dim, outs, a, option=descending)


@rule("topk")
def _topk(p: Program, outs: Pair, a: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> None:
    for out, whole in zip(outs, _sorted(p, a, dim, largest), strict=True):
        p.copy(whole.narrow(dim, 0, k), out)


@rule("kthvalue")
def _kthvalue(p: Program, outs: Pair, a: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> None:
    for out, whole in zip(outs, _sorted(p, a, dim), strict=True):
        p.copy(whole.narrow(dim, k - 1, 1).view(out.shape), out)


@rule("median")
def _median(p: Program, outs: Any, a: Tensor, dim: int | None = None, keepdim: bool = False) -> None:
    """Find the lower of the middle values, or else the first NaN. Without `dim`, `outs` is only the value."""
    if dim is None:
        _median(p, (outs, p.new([])), p.contiguous(a).view(-1), 0)
        return
    largest = p.reduce(Op.MAX, [dim], a)
    has_nan = p.map(Op.NOT_EQUAL, largest, largest)
    nans = largest, p.reduce(Op.ARGMAX, [dim], a)
    for out, nan, whole in zip(outs, nans, _sorted(p, a, dim), strict=True):
        middle = whole.narrow(dim, (a.shape[dim] - 1) // 2, 1)
        p.copy(p.map(Op.WHERE, has_nan, nan, middle).view(out.shape), out)


@rule("searchsorted")
def _searchsorted(
    p: Program, out: Tensor, edges: Tensor, values: Value, right: bool = False, side: Any = None, **options: Any
) -> None:
    """Count the edges that each value does not lie below."""
    require(options.get("sorter") is None, "searchsorted with a sorter")
    if edges.dim() > 1:
        edges = edges.unsqueeze(-2)
    is_below = p.map(Op.LESS if right or side == "right" else Op.LESS_EQUAL, as_tensor(values).unsqueeze(-1), edges)
    p.map(Op.SUB, edges.shape[-1], p.reduce(Op.SUM, [-1], is_below).view(out.shape), out=out)


@rule("bucketize")
def _bucketize(p: Program, out: Tensor, values: Value, edges: Tensor, **options: Any) -> None:
    _searchsorted(p, out, edges, values, **options)


def _running(op: Op, p: Program, out: Tensor, a: Tensor, dim: int, dtype: Any = None) -> None:
    require_same_values(a, out)
    p.along(op, dim, [out], a)


for _name, _op in {"cumsum": Op.CUMSUM, "cumprod": Op.CUMPROD, "logcumsumexp": Op.LOGCUMSUMEXP}.items():
    RULES[_name] = partial(_running, _op)


@rule("prod")
def _prod(p: Program, out: Tensor, a: Tensor, dim: int | None = None, keepdim: bool = False, dtype: Any = None) -> None:
    require_same_values(a, out)
    if dim is None:
        a = p.contiguous(a).view(-1)
    rows = torch.atleast_1d(a).movedim(dim or 0, -1)
    products = p.new(rows.shape)
    p.along(Op.CUMPROD, -1, [products], rows)
    p.copy(products[..., -1].view(out.shape), out)
