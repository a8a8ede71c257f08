"""The rules for arithmetic, comparisons and logic, which work on each element apart."""

import math
from functools import partial

import torch
from torch import Tensor

from offrl.engines.tape.lowering.registry import RULES, element_of, require, rule
from offrl.engines.tape.machine.instruction_set import Op
from offrl.engines.tape.program import Program, Value

# Operations that are one instruction, with the same arguments in the same order.
DIRECT = {
    "mul": Op.MUL,
    "maximum": Op.MAXIMUM,
    "minimum": Op.MINIMUM,
    "clamp_min": Op.MAXIMUM,
    "clamp_max": Op.MINIMUM,
    "lt": Op.LESS,
    "le": Op.LESS_EQUAL,
    "eq": Op.EQUAL,
    "ne": Op.NOT_EQUAL,
    "where": Op.WHERE,
    "lerp": Op.LERP,
    "relu": Op.RELU,
    "tanh": Op.TANH,
    "tanh_backward": Op.TANH_BACKWARD,
    "exp": Op.EXP,
    "expm1": Op.EXPM1,
    "log": Op.LOG,
    "log1p": Op.LOG1P,
    "erf": Op.ERF,
    "sqrt": Op.SQRT,
    "abs": Op.ABS,
    "trunc": Op.TRUNC,
    "floor": Op.FLOOR,
    "sigmoid": Op.SIGMOID,
    "sin": Op.SIN,
    "cos": Op.COS,
    "asin": Op.ASIN,
    "acos": Op.ACOS,
    "atan2": Op.ATAN2,
    "sinh": Op.SINH,
    "cosh": Op.COSH,
    "asinh": Op.ASINH,
    "acosh": Op.ACOSH,
    "atanh": Op.ATANH,
    "log2": Op.LOG2,
    "log10": Op.LOG10,
    "erfc": Op.ERFC,
    "erfinv": Op.ERFINV,
    "lgamma": Op.LGAMMA,
    "digamma": Op.DIGAMMA,
}
# Logic, as arithmetic on 0 and 1. "not" compares its one argument with 0.
LOGICAL = {"and": Op.MUL, "or": Op.MAXIMUM, "xor": Op.NOT_EQUAL, "not": Op.EQUAL}


def _direct(op: Op, p: Program, out: Tensor, *values: Value) -> None:
    p.map(op, *values, out=out)


def _logical(op: Op, p: Program, out: Tensor, a: Value, b: Value = 0) -> None:
    require(out.dtype == torch.bool, "bitwise arithmetic on integers")
    p.map(op, _as_bool(p, a), _as_bool(p, b), out=out)


def _as_bool(p: Program, a: Value) -> Tensor:
    if isinstance(a, Tensor) and a.dtype == torch.bool:
        return a
    return p.map(Op.NOT_EQUAL, a, 0)


for _name, _op in DIRECT.items():
    RULES[_name] = partial(_direct, _op)
for _name, _op in LOGICAL.items():
    RULES[f"logical_{_name}"] = RULES[f"bitwise_{_name}"] = partial(_logical, _op)


@rule("add")
def _add(p: Program, out: Tensor, a: Value, b: Value, alpha: float = 1) -> None:
    if out.dtype == torch.bool:
        p.map(Op.MAXIMUM, a, b, out=out)
    elif alpha == 1:
        p.map(Op.ADD, a, b, out=out)
    else:
        p.map(Op.MUL_ADD, b, alpha, a, out=out)


@rule("addcmul")
def _addcmul(p: Program, out: Tensor, a: Tensor, b: Tensor, c: Tensor, value: float = 1) -> None:
    p.map(Op.MUL_ADD, b if value == 1 else p.map(Op.MUL, b, element_of(out, value)), c, a, out=out)


@rule("sub")
def _sub(p: Program, out: Tensor, a: Value, b: Value, alpha: float = 1) -> None:
    if alpha != 1:
        b = p.map(Op.MUL, b, alpha)
    p.map(Op.SUB, a, b, out=out)


@rule("rsub")
def _rsub(p: Program, out: Tensor, a: Value, b: Value, alpha: float = 1) -> None:
    _sub(p, out, b, a, alpha)


@rule("neg")
def _neg(p: Program, out: Tensor, a: Tensor) -> None:
    p.map(Op.MUL, a, -1, out=out)


@rule("reciprocal")
def _reciprocal(p: Program, out: Tensor, a: Tensor) -> None:
    p.map(Op.DIV, 1, a, out=out)


@rule("rsqrt")
def _rsqrt(p: Program, out: Tensor, a: Tensor) -> None:
    p.map(Op.DIV, 1, p.map(Op.SQRT, a), out=out)


@rule("pow")
def _pow(p: Program, out: Tensor, a: Value, exponent: Value) -> None:
    if isinstance(exponent, Tensor) or exponent not in (1, 2, 3):
        p.map(Op.POW, a, exponent, out=out)
    elif exponent == 3:
        p.map(Op.MUL, p.map(Op.MUL, a, a), a, out=out)
    elif exponent == 2:
        p.map(Op.MUL, a, a, out=out)
    else:
        p.map(Op.MUL, a, 1, out=out)


@rule("sign", "sgn")
def _sign(p: Program, out: Tensor, a: Tensor) -> None:
    is_positive = p.map(Op.LESS, 0, a)
    is_negative = p.map(Op.LESS, a, 0)
    p.map(Op.SUB, is_positive, is_negative, out=out)


@rule("gt")
def _gt(p: Program, out: Tensor, a: Value, b: Value) -> None:
    p.map(Op.LESS, b, a, out=out)


@rule("ge")
def _ge(p: Program, out: Tensor, a: Value, b: Value) -> None:
    p.map(Op.LESS_EQUAL, b, a, out=out)


@rule("isnan")
def _isnan(p: Program, out: Tensor, a: Tensor) -> None:
    p.map(Op.NOT_EQUAL, a, a, out=out)


@rule("masked_fill")
def _masked_fill(p: Program, out: Tensor, a: Tensor, mask: Tensor, value: Value) -> None:
    p.map(Op.WHERE, mask, element_of(out, value), a, out=out)


@rule("clamp")
def clamp(p: Program, out: Tensor | None, a: Tensor, min: Value | None = None, max: Value | None = None) -> Tensor:
    if max is None:
        return p.map(Op.MAXIMUM, a, -math.inf if min is None else min, out=out)
    if min is not None:
        a = p.map(Op.MAXIMUM, a, min)
    return p.map(Op.MINIMUM, a, max, out=out)


@rule("threshold_backward")
def _threshold_backward(p: Program, out: Tensor, gradient: Tensor, a: Tensor, threshold: float) -> None:
    if threshold:
        a = p.map(Op.SUB, a, threshold)
    p.map(Op.RELU_BACKWARD, gradient, a, out=out)
