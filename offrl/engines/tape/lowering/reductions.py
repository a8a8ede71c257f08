"""The rules for sums, extremes and norms, which work along axes.

They can ignore `keepdim`, because `out` already has the right shape.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from offrl.engines.tape.lowering.elementwise import clamp
from offrl.engines.tape.lowering.registry import require, require_same_values, rule
from offrl.engines.tape.machine.instruction_set import Op
from offrl.engines.tape.program import Program

Dims: TypeAlias = int | Sequence[int] | None


def _dims(a: Tensor, dim: Dims) -> Sequence[int]:
    """List the axes that ATen's `dim` means. None, or an empty list, means all."""
    if isinstance(dim, int):
        return [dim]
    return dim or range(a.dim())


@rule("sum")
def total(p: Program, out: Tensor, a: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> None:
    require_same_values(a, out)
    p.reduce(Op.SUM, _dims(a, dim), a, out=out)


@rule("mean")
def mean(p: Program, out: Tensor, a: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> None:
    sums = p.reduce(Op.SUM, _dims(a, dim), a).view(out.shape)
    p.map(Op.DIV, sums, a.numel() // out.numel(), out=out)


@rule("max", "amax")
def _max(p: Program, out: Any, a: Tensor, dim: Dims = None, keepdim: bool = False) -> None:
    """Find the largest values along `dim`. `out` is the values, or a pair of the values and their indices."""
    values, indices = out if isinstance(out, tuple) else (out, None)
    p.reduce(Op.MAX, _dims(a, dim), a, out=values)
    if indices is not None:
        p.reduce(Op.ARGMAX, _dims(a, dim), a, out=indices)


@rule("min", "amin")
def _min(p: Program, out: Any, a: Tensor, dim: Dims = None, keepdim: bool = False) -> None:
    _max(p, out, p.map(Op.MUL, a, -1), dim)
    values = out[0] if isinstance(out, tuple) else out
    p.map(Op.MUL, values, -1, out=values)


@rule("argmax")
def _argmax(p: Program, out: Tensor, a: Tensor, dim: int | None = None, keepdim: bool = False) -> None:
    p.reduce(Op.ARGMAX, _dims(a, dim), a, out=out)


@rule("argmin")
def _argmin(p: Program, out: Tensor, a: Tensor, dim: int | None = None, keepdim: bool = False) -> None:
    _argmax(p, out, p.map(Op.MUL, a, -1), dim)


@rule("any")
def _any(p: Program, out: Tensor, a: Tensor, dim: Dims = None, keepdim: bool = False) -> None:
    trues = p.reduce(Op.SUM, _dims(a, dim), p.map(Op.NOT_EQUAL, a, 0))
    p.map(Op.NOT_EQUAL, trues.view(out.shape), 0, out=out)


@rule("all")
def _all(p: Program, out: Tensor, a: Tensor, dim: Dims = None, keepdim: bool = False) -> None:
    falses = p.reduce(Op.SUM, _dims(a, dim), p.map(Op.EQUAL, a, 0))
    p.map(Op.EQUAL, falses.view(out.shape), 0, out=out)


@rule("_is_all_true")
def _is_all_true(p: Program, out: Tensor, valid: Tensor) -> None:
    """Repeat a check that `torch.distributions` makes of its arguments."""
    p.check(valid, 1, 2, "A distribution is given a parameter or value that it does not allow")
    p.map(Op.COPY, 1, out=out)


@rule("linalg_vector_norm")
def _norm(
    p: Program, out: Tensor, a: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> None:
    if ord == 2:
        p.map(Op.SQRT, p.reduce(Op.DOT, _dims(a, dim), a, a).view(out.shape), out=out)
    elif ord == 1:
        total(p, out, p.map(Op.ABS, a), dim)
    elif ord == 0:
        total(p, out, p.map(Op.NOT_EQUAL, a, 0), dim)
    elif ord == math.inf:
        _max(p, out, p.map(Op.ABS, a), dim)
    elif ord == -math.inf:
        _min(p, out, p.map(Op.ABS, a), dim)
    else:
        total(p, out, p.map(Op.POW, p.map(Op.ABS, a), ord), dim)
        p.map(Op.POW, out, 1 / ord, out=out)


@rule("_cdist_forward")
def _distances(p: Program, out: Tensor, a: Tensor, b: Tensor, order: float, compute_mode: Any) -> None:
    _norm(p, out, p.map(Op.SUB, a.unsqueeze(-2), b.unsqueeze(-3)), order, -1)


@rule("_euclidean_dist")
def _many_distances(p: Program, out: Tensor, a: Tensor, b: Tensor) -> None:
    """Work out distances from one product. They are small differences of its terms, so it needs every digit."""
    p.matmul(out, a, b.mT, is_exact=True)
    p.map(Op.MUL_ADD, out, -2, p.reduce(Op.DOT, [-1], a, a), out=out)
    p.map(Op.ADD, out, p.reduce(Op.DOT, [-1], b, b).mT, out=out)
    p.map(Op.SQRT, p.map(Op.RELU, out), out=out)


@rule("_cdist_backward")
def _distances_backward(
    p: Program, out: Tensor, gradient: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor
) -> None:
    require(order in (1, 2), f"the gradient of cdist with p={order}")
    gaps = p.map(Op.SUB, a.unsqueeze(-2), b.unsqueeze(-3))
    lengths = distances.unsqueeze(-1) if order == 2 else p.map(Op.ABS, gaps)
    slopes = p.map(Op.WHERE, lengths, p.map(Op.DIV, gaps, lengths), 0)
    total(p, out, p.map(Op.MUL, slopes, gradient.unsqueeze(-1)), -2)


@rule("_foreach_norm")
def _foreach_norm(p: Program, outs: Sequence[Tensor], tensors: Sequence[Tensor], ord: float = 2) -> None:
    for out, tensor in zip(outs, tensors, strict=True):
        _norm(p, out, tensor, ord)


@rule("var")
def _var(
    p: Program, out: Tensor, a: Tensor, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> None:
    if correction is None:
        correction = 1
    dims = _dims(a, dim)
    count = a.numel() // out.numel()
    centred = p.map(Op.MUL_ADD, p.reduce(Op.SUM, dims, a), -1 / count, a)
    squares = p.reduce(Op.DOT, dims, centred, centred).view(out.shape)
    p.map(Op.DIV, squares, count - correction, out=out)


@rule("std")
def _std(p: Program, out: Tensor, *arguments: Any, **options: Any) -> None:
    _var(p, out, *arguments, **options)
    p.map(Op.SQRT, out, out=out)


@rule("var_mean")
def _var_mean(p: Program, outs: Sequence[Tensor], a: Tensor, dim: Dims = None, **options: Any) -> None:
    _var(p, outs[0], a, dim, **options)
    mean(p, outs[1], a, dim)


@rule("std_mean")
def _std_mean(p: Program, outs: Sequence[Tensor], *arguments: Any, **options: Any) -> None:
    _var_mean(p, outs, *arguments, **options)
    p.map(Op.SQRT, outs[0], out=outs[0])


def _log_sum_exp(p: Program, shifted: Tensor, dims: Sequence[int]) -> Tensor:
    """Compute the log of the sum of exponentials.

    It takes values that have had their largest subtracted, so that none overflows.
    """
    return p.map(Op.LOG, p.reduce(Op.SUM, dims, p.map(Op.EXP, shifted)))


@rule("logsumexp")
def _logsumexp(p: Program, out: Tensor, a: Tensor, dim: Sequence[int], keepdim: bool = False) -> None:
    limit = torch.finfo(torch.float32).max  # an infinite shift would turn an infinite result into NaN
    largest = clamp(p, None, p.reduce(Op.MAX, dim, a), -limit, limit)
    rest = _log_sum_exp(p, p.map(Op.SUB, a, largest), dim)
    p.map(Op.ADD, largest.view(out.shape), rest.view(out.shape), out=out)


@rule("_log_softmax")
def _log_softmax(p: Program, out: Tensor, a: Tensor, dim: int, half_to_float: bool) -> None:
    shifted = p.map(Op.SUB, a, p.reduce(Op.MAX, [dim], a))
    p.map(Op.SUB, shifted, _log_sum_exp(p, shifted, [dim]), out=out)
