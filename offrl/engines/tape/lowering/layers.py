"""The rules for layers, losses and the optimiser."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offrl.engines.tape.lowering import reductions
from offrl.engines.tape.lowering.elementwise import clamp
from offrl.engines.tape.lowering.registry import require, rule
from offrl.engines.tape.machine import adam
from offrl.engines.tape.machine.instruction_set import Op
from offrl.engines.tape.program import Operand, Program, Value

MEAN, SUM = 1, 2  # ATen's codes for a loss's reduction


@rule("mm", "bmm")
def _mm(p: Program, out: Tensor, a: Tensor, b: Tensor) -> None:
    p.matmul(out, a, b)


@rule("mv")
def _mv(p: Program, out: Tensor, a: Tensor, b: Tensor) -> None:
    p.matmul(out.unsqueeze(1), a, b.unsqueeze(1))


@rule("dot")
def _dot(p: Program, out: Tensor, a: Tensor, b: Tensor) -> None:
    p.reduce(Op.DOT, [0], a, b, out=out)


@rule("addmm", "baddbmm")
def _addmm(p: Program, out: Tensor, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> None:
    if alpha != 1:
        a = p.map(Op.MUL, a, alpha)
    if beta != 1:
        bias = p.map(Op.MUL, bias, beta)
    p.matmul(out, a, b, bias if beta else None)  # with a beta of 0, not even a NaN in the bias counts


def _layer_parts(a: Tensor, shape: Sequence[int], *weights: Tensor | None) -> tuple[int, tuple[int, int, int]]:
    """Return in how many parts a LayerNorm runs, and their sizes. An ensemble's has no weights, and runs by member."""
    is_by_member = a.dim() > len(shape) + 1 and a.numel() and all(weight is None for weight in weights)
    parts = len(a) if is_by_member else 1
    return parts, (a.numel() // math.prod(shape) // parts, math.prod(shape), 0)


@rule("native_layer_norm")
def _layer_norm(
    p: Program, outs: Any, a: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> None:
    parts, sizes = _layer_parts(a, shape, weight, bias)
    if weight is None:
        weight = torch.ones(parts, *shape)
    if bias is None:
        bias = torch.zeros(parts, *shape)
    p.dense(Op.LAYER_NORM, sizes, outs, a, weight, bias, torch.full([parts], eps, dtype=torch.float32), parts=parts)


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    p: Program,
    outs: Any,
    gradient: Tensor,
    a: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    inverse_std: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: Sequence[bool],
) -> None:
    """Write the gradients of the input, weight and bias, even those that PyTorch leaves out as None."""
    parts, sizes = _layer_parts(a, shape, weight, bias)
    shapes = a.shape, (parts, *shape), (parts, *shape)
    outs = [p.new(size) if out is None else out for out, size in zip(outs, shapes, strict=True)]
    if weight is None:
        weight = torch.ones(parts, *shape)
    p.dense(Op.LAYER_NORM_BACKWARD, sizes, outs, gradient, a, mean, inverse_std, weight, parts=parts)


def _reduce_product(p: Program, out: Tensor, a: Tensor, b: Tensor, reduction: int) -> None:
    """Multiply `a` by `b`, and reduce the product as a loss is reduced."""
    if reduction == MEAN:
        reductions.mean(p, out, p.map(Op.MUL, a, b))
    elif reduction == SUM:
        reductions.total(p, out, p.map(Op.MUL, a, b))
    else:
        p.map(Op.MUL, a, b, out=out)


@rule("mse_loss")
def _mse(p: Program, out: Tensor, a: Tensor, target: Tensor, reduction: int = MEAN) -> None:
    error = p.map(Op.SUB, a, target)
    _reduce_product(p, out, error, error, reduction)


@rule("mse_loss_backward")  # PyTorch's decomposition of it imports sympy, which would slow every start
def _mse_backward(p: Program, out: Tensor, gradient: Tensor, a: Tensor, target: Tensor, reduction: int) -> None:
    error = p.map(Op.SUB, a, target)
    factor = 2 / out.numel() if reduction == MEAN else 2
    slope = p.map(Op.MUL, error, factor)
    p.map(Op.MUL, slope, gradient, out=out)


@rule("huber_loss")
def _huber(p: Program, out: Tensor, a: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> None:
    """Compute the loss as `slope * (error - slope / 2)`, which holds on both sides of `delta`."""
    error = p.map(Op.SUB, a, target)
    slope = clamp(p, None, error, -delta, delta)
    _reduce_product(p, out, slope, p.map(Op.MUL_ADD, slope, -0.5, error), reduction)


@rule("huber_loss_backward")
def _huber_backward(
    p: Program, out: Tensor, gradient: Tensor, a: Tensor, target: Tensor, reduction: int, delta: float
) -> None:
    slope = clamp(p, None, p.map(Op.SUB, a, target), -delta, delta)
    if reduction == MEAN:
        gradient = p.map(Op.DIV, gradient, out.numel())
    p.map(Op.MUL, slope, gradient, out=out)


@rule("_fused_adam")
def _adam(p: Program, out: None, *tensors: Sequence[Tensor], lr: Value, **options: Any) -> None:
    weights, gradients, means, squares, _amsgrad_squares, steps = tensors
    is_plain = not any(options.get(name) for name in ("weight_decay", "amsgrad", "maximize"))
    require(is_plain and all(step is steps[0] for step in steps), "a variant of Adam")

    # The step count and the learning rate change from step to step, so they are copied in over the constants.
    constants = torch.zeros(adam.ADAM_NUMBERS)
    constants[adam.MEAN_RATE] = 1 - options["beta1"]
    constants[adam.SQUARE_RATE] = 1 - options["beta2"]
    constants[adam.EPS] = options["eps"]
    numbers = p.map(Op.COPY, constants)
    p.map(Op.COPY, steps[0], out=numbers[adam.STEP_COUNT])
    p.map(Op.COPY, lr, out=numbers[adam.LR])

    for group in zip(weights, gradients, means, squares, strict=True):
        weight = group[0]
        is_flat = all(tensor.is_contiguous() and tensor.shape == weight.shape for tensor in group)
        require(is_flat, "weights that are not contiguous")
        p.emit(Op.ADAM, (1, weight.numel(), 0), *map(Operand, group), Operand(numbers))


@rule("_foreach_mul")
def _foreach_mul(p: Program, outs: Sequence[Tensor] | None, tensors: Sequence[Tensor], factor: Any) -> None:
    """Multiply each tensor by `factor`. The in-place form, which clips gradients, has no `outs`."""
    require(not isinstance(factor, Sequence), "_foreach_mul with a list of factors")
    for out, tensor in zip(outs or tensors, tensors, strict=True):
        p.map(Op.MUL, tensor, factor, out=out)
