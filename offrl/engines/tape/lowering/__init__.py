"""Instructions for each PyTorch operation that the tape knows.

A rule takes the program, the operation's real result, and its arguments as ATen names them. An in-place
operation shares the rule of its plain form. Other operations reach these through PyTorch's decompositions.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from offrl.engines.engine import UnsupportedError
from offrl.engines.tape.machine import Op
from offrl.engines.tape.program import Operand, Program, Value

RULES: dict[str, Callable[..., Any]] = {}
MEAN, SUM = 1, 2  # ATen's codes for a loss's reduction


def rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise UnsupportedError(f"it uses {what}")


# Elementwise


def _direct(op: Op, order: int, p: Program, out: Tensor, *values: Value) -> None:
    p.map(op, *values[::order], out=out)


for _name, _op in {
    **{name: Op[name.upper()] for name in ["mul", "maximum", "minimum", "where", "lerp", "relu", "tanh"]},
    **{name: Op[name.upper()] for name in ["tanh_backward", "exp", "expm1", "log", "log1p", "erf", "sqrt", "abs"]},
    "lt": Op.LESS,
    "le": Op.LESS_EQUAL,
    "eq": Op.EQUAL,
    "ne": Op.NOT_EQUAL,
    "clamp_min": Op.MAXIMUM,
    "clamp_max": Op.MINIMUM,
}.items():
    RULES[_name] = partial(_direct, _op, 1)
RULES["gt"], RULES["ge"] = partial(_direct, Op.LESS, -1), partial(_direct, Op.LESS_EQUAL, -1)


@rule("add")
def _add(p: Program, out: Tensor, a: Value, b: Value, alpha: float = 1) -> None:
    if out.dtype == torch.bool:
        p.map(Op.MAXIMUM, a, b, out=out)
    elif alpha == 1:
        p.map(Op.ADD, a, b, out=out)
    else:
        p.map(Op.MUL_ADD, b, alpha, a, out=out)


@rule("sub")
def _sub(p: Program, out: Tensor, a: Value, b: Value, alpha: float = 1) -> None:
    p.map(Op.SUB, a, b if alpha == 1 else p.map(Op.MUL, b, alpha), out=out)


@rule("div")
def _div(p: Program, out: Tensor, a: Value, b: Value, rounding_mode: str | None = None) -> None:
    _require(rounding_mode is None, "division with rounding")
    p.map(Op.DIV, a, b, out=out)


@rule("pow")
def _pow(p: Program, out: Tensor, a: Value, exponent: Value) -> None:
    if isinstance(exponent, Tensor) or exponent not in (1, 2):
        p.map(Op.POW, a, exponent, out=out)
    else:
        p.map(Op.MUL, a, a if exponent == 2 else 1, out=out)


@rule("clamp")
def _clamp(p: Program, out: Tensor | None, a: Tensor, min: Value | None = None, max: Value | None = None) -> Tensor:
    if max is None:
        return p.map(Op.MAXIMUM, a, -math.inf if min is None else min, out=out)
    return p.map(Op.MINIMUM, a if min is None else p.map(Op.MAXIMUM, a, min), max, out=out)


@rule("threshold_backward")
def _threshold_backward(p: Program, out: Tensor, gradient: Tensor, a: Tensor, threshold: float) -> None:
    p.map(Op.RELU_BACKWARD, gradient, p.map(Op.SUB, a, threshold) if threshold else a, out=out)


def _truth(p: Program, a: Value) -> Value:
    return a if isinstance(a, Tensor) and a.dtype == torch.bool else p.map(Op.NOT_EQUAL, a, 0)


def _logical(op: Op, p: Program, out: Tensor, a: Value, b: Value = 0) -> None:
    _require(out.dtype == torch.bool, "bitwise arithmetic on integers")
    p.map(op, _truth(p, a), _truth(p, b), out=out)


for _name, _op in {"and": Op.MUL, "or": Op.MAXIMUM, "xor": Op.NOT_EQUAL, "not": Op.EQUAL}.items():
    RULES[f"logical_{_name}"] = RULES[f"bitwise_{_name}"] = partial(_logical, _op)

RULES["rsub"] = lambda p, out, a, b, alpha=1: _sub(p, out, b, a, alpha)
RULES["neg"] = lambda p, out, a: p.map(Op.MUL, a, -1, out=out)
RULES["reciprocal"] = lambda p, out, a: p.map(Op.DIV, 1, a, out=out)
RULES["rsqrt"] = lambda p, out, a: p.map(Op.DIV, 1, p.map(Op.SQRT, a), out=out)
RULES["isnan"] = lambda p, out, a: p.map(Op.NOT_EQUAL, a, a, out=out)
RULES["sigmoid"] = lambda p, out, a: p.map(Op.DIV, 1, p.map(Op.ADD, p.map(Op.EXP, p.map(Op.MUL, a, -1)), 1), out=out)
RULES["masked_fill"] = lambda p, out, a, mask, value: p.map(Op.WHERE, mask, value, a, out=out)
RULES["sgn"] = RULES["sign"] = lambda p, out, a: p.map(Op.SUB, p.map(Op.LESS, 0, a), p.map(Op.LESS, a, 0), out=out)


# Copying and filling


@rule("_to_copy", "clone")
def _convert(p: Program, out: Tensor, a: Tensor, **placement: Any) -> None:
    if out.dtype == torch.bool and a.dtype != torch.bool:
        p.map(Op.NOT_EQUAL, a, 0, out=out)
    else:
        p.map(Op.TRUNC if a.is_floating_point() and not out.is_floating_point() else Op.COPY, a, out=out)


@rule("zeros", "ones", "full", "arange", "eye", "scalar_tensor", "zero")
@rule("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
def _constant(p: Program, out: Tensor, *arguments: Any, **options: Any) -> None:
    """The result is the same at every step. It is still copied, because the step may go on to change it."""
    value = out.detach().float().clone()
    p.map(Op.COPY, value.flatten()[0] if value.unique().numel() == 1 else value, out=out)


@rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def _empty(p: Program, out: Tensor, *arguments: Any, **options: Any) -> None:
    p.map(Op.COPY, 0, out=out)


@rule("cat")
def _cat(p: Program, out: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> None:
    tensors = [tensor for tensor in tensors if tensor.numel()]
    for tensor, part in zip(tensors, out.split([tensor.shape[dim] for tensor in tensors], dim), strict=True):
        p.map(Op.COPY, tensor, out=part)


@rule("slice_backward")
def _slice_backward(p: Program, out: Tensor, gradient: Tensor, sizes: Any, dim: int, *extent: int) -> None:
    p.map(Op.COPY, 0, out=out)
    p.map(Op.COPY, gradient, out=torch.ops.aten.slice(out, dim, *extent))


RULES["select_backward"] = lambda p, out, gradient, sizes, dim, index: _slice_backward(
    p, out, gradient.unsqueeze(dim), sizes, dim, index % sizes[dim], index % sizes[dim] + 1, 1
)
RULES["stack"] = lambda p, out, tensors, dim=0: _cat(p, out, [tensor.unsqueeze(dim) for tensor in tensors], dim)
RULES["copy"] = lambda p, out, a, source, non_blocking=False: _convert(p, out, source)
RULES["fill"] = lambda p, out, a, value: p.map(Op.COPY, value, out=out)


# Reductions


def _dims(a: Tensor, dim: int | Sequence[int] | None) -> Sequence[int]:
    return [dim] if isinstance(dim, int) else dim or range(a.dim())


@rule("sum")
def _sum(p: Program, out: Tensor, a: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> None:
    p.reduce(Op.SUM, _dims(a, dim), a, out=out)


@rule("mean")
def _mean(p: Program, out: Tensor, a: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> None:
    p.map(Op.DIV, p.reduce(Op.SUM, _dims(a, dim), a).view(out.shape), a.numel() // out.numel(), out=out)


@rule("max", "amax")
def _max(p: Program, out: Any, a: Tensor, dim: Any = None, keepdim: bool = False) -> None:
    values, *indices = out if isinstance(out, tuple) else [out]
    p.reduce(Op.MAX, _dims(a, dim), a, out=values)
    if indices:
        p.reduce(Op.ARGMAX, _dims(a, dim), a, out=indices[0])


@rule("min", "amin")
def _min(p: Program, out: Any, a: Tensor, dim: Any = None, keepdim: bool = False) -> None:
    _max(p, out, p.map(Op.MUL, a, -1), dim)
    values = out[0] if isinstance(out, tuple) else out
    p.map(Op.MUL, values, -1, out=values)


@rule("argmax")
def _argmax(p: Program, out: Tensor, a: Tensor, dim: int | None = None, keepdim: bool = False) -> None:
    p.reduce(Op.ARGMAX, _dims(a, dim), a, out=out)


@rule("linalg_vector_norm")
def _norm(p: Program, out: Tensor, a: Tensor, ord: float = 2, dim: Any = None, *keep: bool, dtype: Any = None) -> None:
    _require(ord == 2, f"a norm of order {ord}")
    p.map(Op.SQRT, p.reduce(Op.DOT, _dims(a, dim), a, a).view(out.shape), out=out)


@rule("var")
def _var(p: Program, out: Tensor, a: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> None:
    dims, count = _dims(a, dim), a.numel() // out.numel()
    centred = p.map(Op.MUL_ADD, p.reduce(Op.SUM, dims, a), -1 / count, a)
    squares = p.reduce(Op.DOT, dims, centred, centred).view(out.shape)
    p.map(Op.DIV, squares, count - (1 if correction is None else correction), out=out)


@rule("std")
def _std(p: Program, out: Tensor, *arguments: Any, **options: Any) -> None:
    _var(p, out, *arguments, **options)
    p.map(Op.SQRT, out, out=out)


def _log_sum_exp(p: Program, a: Tensor, largest: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    """`a` less its largest value, and the log-sum-exp of that difference."""
    shifted = p.map(Op.SUB, a, largest)
    return shifted, p.map(Op.LOG, p.reduce(Op.SUM, dims, p.map(Op.EXP, shifted)))


@rule("logsumexp")
def _logsumexp(p: Program, out: Tensor, a: Tensor, dim: Sequence[int], keepdim: bool = False) -> None:
    limit = torch.finfo(torch.float32).max  # an infinite shift would turn an infinite result into NaN
    largest = _clamp(p, None, p.reduce(Op.MAX, dim, a), -limit, limit)
    _, rest = _log_sum_exp(p, a, largest, dim)
    p.map(Op.ADD, largest.view(out.shape), rest.view(out.shape), out=out)


@rule("_log_softmax")
def _log_softmax(p: Program, out: Tensor | None, a: Tensor, dim: int, half_to_float: bool = False) -> Tensor:
    return p.map(Op.SUB, *_log_sum_exp(p, a, p.reduce(Op.MAX, [dim], a), [dim]), out=out)


RULES["_softmax"] = lambda p, out, a, dim, half_to_float: p.map(Op.EXP, _log_softmax(p, None, a, dim), out=out)


# Indexing, as comparison with every position: a wrong index cannot reach outside the tensor.


def _chosen(p: Program, a: Tensor, dim: int, index: Tensor) -> Tensor:
    dim %= a.dim()
    _require(index.shape == (*a.shape[:dim], 1, *a.shape[dim + 1 :]), "indexing other than one value a row")
    return p.map(Op.EQUAL, torch.arange(float(a.shape[dim])).view(-1, *[1] * (a.dim() - dim - 1)), index)


@rule("gather")
def _gather(p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> None:
    p.reduce(Op.SUM, [dim], p.map(Op.WHERE, _chosen(p, a, dim, index), a, 0), out=out)


@rule("scatter")
def _scatter(p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor, source: Value) -> None:
    _require(not isinstance(source, Tensor) or source.shape == index.shape, "scattering part of a tensor")
    p.map(Op.WHERE, _chosen(p, a, dim, index), source, a, out=out)


@rule("scatter_add")
def _scatter_add(p: Program, out: Tensor, a: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    _require(source.shape == index.shape, "scattering part of a tensor")
    p.map(Op.ADD, p.map(Op.WHERE, _chosen(p, a, dim, index), source, 0), a, out=out)


# Layers, losses and the optimiser


@rule("addmm")
def _addmm(p: Program, out: Tensor, bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> None:
    _require(beta == alpha == 1, "a scaled matrix product")
    p.matmul(out, a, b, bias)


RULES["mm"] = lambda p, out, a, b: p.matmul(out, a, b)


@rule("native_layer_norm")
def _layer_norm(p: Program, outs: Any, a: Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> None:
    scale, shift = torch.ones(shape) if weight is None else weight, torch.zeros(shape) if bias is None else bias
    p.dense(Op.LAYER_NORM, math.prod(shape), outs, a, scale, shift, torch.tensor(eps, dtype=torch.float32))


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    p: Program, outs: Any, gradient: Tensor, a: Tensor, shape: Any, mean: Tensor, inverse_std: Tensor, *rest: Any
) -> None:
    outs = [p.new(size) if out is None else out for out, size in zip(outs, (a.shape, shape, shape), strict=True)]
    weight = torch.ones(shape) if rest[0] is None else rest[0]
    p.dense(Op.LAYER_NORM_BACKWARD, math.prod(shape), outs, gradient, a, mean, inverse_std, weight)


def _reduced(p: Program, out: Tensor, a: Tensor, b: Tensor, reduction: int) -> None:
    """The product of `a` and `b`, reduced as a loss is."""
    if reduction in (MEAN, SUM):
        (_mean if reduction == MEAN else _sum)(p, out, p.map(Op.MUL, a, b))
    else:
        p.map(Op.MUL, a, b, out=out)


@rule("mse_loss")
def _mse(p: Program, out: Tensor, a: Tensor, target: Tensor, reduction: int = MEAN) -> None:
    error = p.map(Op.SUB, a, target)
    _reduced(p, out, error, error, reduction)


@rule("mse_loss_backward")  # PyTorch's decomposition of it imports sympy, which would slow every start
def _mse_backward(p: Program, out: Tensor, gradient: Tensor, a: Tensor, target: Tensor, reduction: int) -> None:
    slope = p.map(Op.MUL, p.map(Op.SUB, a, target), 2 / out.numel() if reduction == MEAN else 2)
    p.map(Op.MUL, slope, gradient, out=out)


@rule("huber_loss")
def _huber(p: Program, out: Tensor, a: Tensor, target: Tensor, reduction: int = MEAN, delta: float = 1.0) -> None:
    error = p.map(Op.SUB, a, target)
    slope = _clamp(p, None, error, -delta, delta)
    _reduced(p, out, slope, p.map(Op.MUL_ADD, slope, -0.5, error), reduction)


@rule("huber_loss_backward")
def _huber_backward(
    p: Program, out: Tensor, gradient: Tensor, a: Tensor, target: Tensor, reduction: int, delta: float
) -> None:
    slope = _clamp(p, None, p.map(Op.SUB, a, target), -delta, delta)
    p.map(Op.MUL, slope, p.map(Op.DIV, gradient, out.numel()) if reduction == MEAN else gradient, out=out)


@rule("_fused_adam")
def _adam(p: Program, out: None, *tensors: Sequence[Tensor], lr: Value, **options: Any) -> None:
    weights, gradients, means, squares, _, steps = tensors
    is_plain = not any(options.get(name) for name in ("weight_decay", "amsgrad", "maximize"))
    _require(is_plain and all(step is steps[0] for step in steps), "a variant of Adam")
    numbers = p.new([5])
    constants = torch.tensor([0, 0, 1 - options["beta1"], 1 - options["beta2"], options["eps"]])
    for value, place in [(constants, numbers), (steps[0], numbers[0]), (lr, numbers[1])]:
        p.map(Op.COPY, value, out=place)
    for group in zip(weights, gradients, means, squares, strict=True):
        is_flat = all(tensor.is_contiguous() and tensor.shape == group[0].shape for tensor in group)
        _require(is_flat, "weights that are not contiguous")
        p.emit(Op.ADAM, (1, group[0].numel(), 0), *(Operand(tensor) for tensor in (*group, numbers)))


@rule("_foreach_norm")
def _foreach_norm(p: Program, outs: Sequence[Tensor], tensors: Sequence[Tensor], ord: float = 2) -> None:
    for out, tensor in zip(outs, tensors, strict=True):
        _norm(p, out, tensor, ord)


@rule("_foreach_mul")
def _foreach_mul(p: Program, outs: Sequence[Tensor] | None, tensors: Sequence[Tensor], factor: Any) -> None:
    _require(not isinstance(factor, Sequence), "_foreach_mul with a list of factors")
    for out, tensor in zip(outs or tensors, tensors, strict=True):
        p.map(Op.MUL, tensor, factor, out=out)
