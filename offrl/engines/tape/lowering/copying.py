"""The rules that make, fill, copy and join tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offrl.engines.tape.instruction_set import Op
from offrl.engines.tape.lowering.registry import rule
from offrl.engines.tape.program import Program, Value


@rule("_to_copy", "clone")
def _convert(p: Program, out: Tensor, a: Tensor, **placement: Any) -> None:
    """Change a tensor's type.

    The machine has only float32, so this just keeps the values to those that the new type has.
    """
    if out.dtype == torch.bool and a.dtype != torch.bool:
        p.map(Op.NOT_EQUAL, a, 0, out=out)
    elif a.is_floating_point() and not out.is_floating_point():
        p.map(Op.TRUNC, a, out=out)
    else:
        p.map(Op.COPY, a, out=out)


@rule("copy")
def _copy(p: Program, out: Tensor, a: Tensor, source: Tensor, non_blocking: bool = False) -> None:
    _convert(p, out, source)


@rule("fill")
def _fill(p: Program, out: Tensor, a: Tensor, value: Value) -> None:
    p.map(Op.COPY, value, out=out)


@rule("zeros", "ones", "full", "arange", "eye", "scalar_tensor", "zero")
@rule("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
def _constant(p: Program, out: Tensor, *arguments: Any, **options: Any) -> None:
    """Copy the result, although it is the same at every step, because the step may go on to change it."""
    value = out.detach().float().clone()
    if value.unique().numel() == 1:
        value = value.flatten()[0]
    p.map(Op.COPY, value, out=out)


@rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def _empty(p: Program, out: Tensor, *arguments: Any, **options: Any) -> None:
    p.map(Op.COPY, 0, out=out)


@rule("cat")
def _cat(p: Program, out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> None:
    tensors = [tensor for tensor in tensors if tensor.numel()]
    parts = out.split([tensor.shape[dim] for tensor in tensors], dim)
    for tensor, part in zip(tensors, parts, strict=True):
        p.map(Op.COPY, tensor, out=part)


@rule("stack")
def _stack(p: Program, out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> None:
    _cat(p, out, [tensor.unsqueeze(dim) for tensor in tensors], dim)


@rule("slice_backward")
def _slice_backward(
    p: Program, out: Tensor, gradient: Tensor, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> None:
    p.map(Op.COPY, 0, out=out)
    p.map(Op.COPY, gradient, out=torch.ops.aten.slice(out, dim, start, end, step))


@rule("select_backward")
def _select_backward(p: Program, out: Tensor, gradient: Tensor, sizes: Sequence[int], dim: int, index: int) -> None:
    start = index % sizes[dim]
    _slice_backward(p, out, gradient.unsqueeze(dim), sizes, dim, start, end=start + 1, step=1)
