"""The rules that make, fill, copy, shift and join tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offrl.engines.tape.lowering.registry import element_of, require, rule
from offrl.engines.tape.machine.instruction_set import Op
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
    _convert(p, out, element_of(out, value))


@rule("zeros", "ones", "full", "arange", "eye", "scalar_tensor", "zero")
@rule("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
def _constant(p: Program, out: Tensor, *arguments: Any, **options: Any) -> None:
    """Copy the result, although it is the same at every step, because the step may go on to change it."""
    value = out.detach().float().clone()
    if value.unique().numel() == 1:
        value = value.flatten()[0]
    p.map(Op.COPY, value, out=out)


@rule("linspace", "logspace")
def _spaced(p: Program, out: Tensor, start: Value, end: Value, *arguments: Any, **options: Any) -> None:
    require(not any(isinstance(value, Tensor) for value in (start, end)), "linspace or logspace between tensors")
    _constant(p, out)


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


@rule("diagonal_backward")
def _diagonal_backward(p: Program, out: Tensor, gradient: Tensor, sizes: Sequence[int], *which: int) -> None:
    p.map(Op.COPY, 0, out=out)
    p.copy(gradient, out.diagonal(*which))


@rule("repeat")
def _repeat(p: Program, out: Tensor, a: Tensor, repeats: Sequence[int]) -> None:
    sizes = [1] * (len(repeats) - a.dim()) + list(a.shape)
    tiles = out.view([count for pair in zip(repeats, sizes, strict=True) for count in pair])
    p.copy(a.view([count for size in sizes for count in (1, size)]), tiles)


@rule("roll")
def _roll(p: Program, out: Tensor, a: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> None:
    if not dims:
        _roll(p, out.view(-1), p.contiguous(a).view(-1), shifts, [0])
        return
    for number, (shift, dim) in enumerate(zip(shifts, dims, strict=True), start=1):
        rolled = out if number == len(dims) else p.new(a.shape)
        head, tail = a.tensor_split([-shift % a.shape[dim]], dim)
        _cat(p, rolled, [tail, head], dim)
        a = rolled


@rule("constant_pad_nd")
def _pad(p: Program, out: Tensor, a: Tensor, pad: Sequence[int], value: float = 0) -> None:
    """Pad the last axes, from the last backwards. A negative width cuts instead."""
    p.map(Op.COPY, element_of(out, value), out=out)
    for number, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True), start=1):
        kept = a.shape[-number] + min(before, 0) + min(after, 0)
        a = a.narrow(-number, max(-before, 0), kept)
        out = out.narrow(-number, max(before, 0), kept)
    p.copy(a, out)


@rule("tril")
def _tril(p: Program, out: Tensor, a: Tensor, diagonal: int = 0) -> None:
    p.map(Op.WHERE, torch.ones(a.shape[-2:]).tril(diagonal), a, 0, out=out)


@rule("triu")
def _triu(p: Program, out: Tensor, a: Tensor, diagonal: int = 0) -> None:
    p.map(Op.WHERE, torch.ones(a.shape[-2:]).triu(diagonal), a, 0, out=out)
