"""The rules for rounding, activations and other functions that take several elementwise instructions."""

import math

import torch
from torch import Tensor

from offrl.engines.tape.lowering.registry import require, rule
from offrl.engines.tape.machine.instruction_set import Op
from offrl.engines.tape.program import Program, Value

GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # the tanh form of GELU is x * sigmoid(SLOPE * x + CUBIC * x**3)
GELU_CUBIC = 0.044715 * GELU_SLOPE


@rule("ceil")
def _ceil(p: Program, out: Tensor, a: Tensor) -> None:
    p.map(Op.MUL, p.map(Op.FLOOR, p.map(Op.MUL, a, -1)), -1, out=out)


@rule("round")
def _round(p: Program, out: Tensor, a: Tensor, decimals: int = 0) -> None:
    require(decimals >= 0, "rounding to tens")
    p.map(Op.DIV, p.map(Op.ROUND, p.map(Op.MUL, a, 10**decimals)), 10**decimals, out=out)


def _check_divisor(p: Program, out: Tensor, b: Value) -> None:
    if isinstance(b, Tensor) and not out.is_floating_point():
        p.check(p.map(Op.EQUAL, b, 0), 0, 1, "An integer is divided by zero")


@rule("fmod")
def _fmod(p: Program, out: Tensor, a: Value, b: Value) -> None:
    _check_divisor(p, out, b)
    p.map(Op.FMOD, a, b, out=out)


def _rest(p: Program, out: Tensor, a: Value, b: Value) -> tuple[Tensor, Tensor]:
    """Return what `a / b` leaves when rounded towards 0, and whether rounding down would go one further."""
    _check_divisor(p, out, b)
    rest = p.map(Op.FMOD, a, b)
    sign_of_b = p.map(Op.WHERE, p.map(Op.LESS, b, 0), -1, 1)
    return rest, p.map(Op.LESS, p.map(Op.MUL, rest, sign_of_b), 0)


@rule("remainder")
def _remainder(p: Program, out: Tensor, a: Value, b: Value) -> None:
    rest, goes_further = _rest(p, out, a, b)
    p.map(Op.WHERE, goes_further, p.map(Op.ADD, rest, b), rest, out=out)


@rule("floor_divide")
def _floor_divide(p: Program, out: Tensor, a: Value, b: Value) -> None:
    """Divide as Python does. The floor of a rounded quotient could be one too high."""
    rest, goes_further = _rest(p, out, a, b)
    whole = p.map(Op.ROUND, p.map(Op.DIV, p.map(Op.SUB, a, rest), b))
    p.map(Op.WHERE, p.map(Op.EQUAL, b, 0), p.map(Op.DIV, a, b), p.map(Op.SUB, whole, goes_further), out=out)


@rule("div")
def _div(p: Program, out: Tensor, a: Value, b: Value, rounding_mode: str | None = None) -> None:
    if rounding_mode == "floor":
        _floor_divide(p, out, a, b)
    elif rounding_mode == "trunc":
        _check_divisor(p, out, b)
        p.map(Op.TRUNC, p.map(Op.DIV, a, b), out=out)
    else:
        p.map(Op.DIV, a, b, out=out)


@rule("tan")
def _tan(p: Program, out: Tensor, a: Tensor) -> None:
    p.map(Op.DIV, p.map(Op.SIN, a), p.map(Op.COS, a), out=out)


@rule("atan")
def _atan(p: Program, out: Tensor, a: Tensor) -> None:
    p.map(Op.ATAN2, a, 1, out=out)


@rule("exp2")
def _exp2(p: Program, out: Tensor, a: Tensor) -> None:
    p.map(Op.POW, 2, a, out=out)


@rule("polygamma")
def _polygamma(p: Program, out: Tensor, order: int, a: Tensor) -> None:
    require(order in (0, 1), f"polygamma of order {order}")
    p.map(Op.TRIGAMMA if order else Op.DIGAMMA, a, out=out)


@rule("nan_to_num")
def _nan_to_num(
    p: Program, out: Tensor, a: Tensor, nan: float | None = None, high: float | None = None, low: float | None = None
) -> None:
    largest = torch.finfo(torch.float32).max
    result = p.map(Op.WHERE, p.map(Op.EQUAL, a, math.inf), largest if high is None else high, a)
    result = p.map(Op.WHERE, p.map(Op.EQUAL, a, -math.inf), -largest if low is None else low, result)
    p.map(Op.WHERE, p.map(Op.EQUAL, a, a), result, nan or 0, out=out)


@rule("sigmoid_backward")
def _sigmoid_backward(p: Program, out: Tensor, gradient: Tensor, result: Tensor) -> None:
    p.map(Op.MUL, gradient, p.map(Op.MUL, result, p.map(Op.SUB, 1, result)), out=out)


@rule("softplus")
def _softplus(p: Program, out: Tensor, a: Tensor, beta: float = 1, threshold: float = 20) -> None:
    scaled = p.map(Op.MUL, a, beta)
    curve = p.map(Op.DIV, p.map(Op.SOFTPLUS, scaled), beta)
    p.map(Op.WHERE, p.map(Op.LESS, threshold, scaled), a, curve, out=out)


def _gelu_share(p: Program, a: Tensor, square: Tensor) -> Tensor:
    """Return what the tanh form of GELU multiplies `a` by."""
    return p.map(Op.SIGMOID, p.map(Op.MUL, a, p.map(Op.MUL_ADD, square, GELU_CUBIC, GELU_SLOPE)))


@rule("gelu")
def _gelu(p: Program, out: Tensor, a: Tensor, approximate: str = "none") -> None:
    if approximate == "none":
        p.map(Op.GELU, a, out=out)
    else:
        p.map(Op.MUL, a, _gelu_share(p, a, p.map(Op.MUL, a, a)), out=out)


@rule("gelu_backward")
def _gelu_backward(p: Program, out: Tensor, gradient: Tensor, a: Tensor, approximate: str = "none") -> None:
    if approximate == "none":
        p.map(Op.GELU_BACKWARD, gradient, a, out=out)
        return
    square = p.map(Op.MUL, a, a)
    share = _gelu_share(p, a, square)
    through_share = p.new(a.shape)
    inner_slope = p.map(Op.MUL_ADD, square, 3 * GELU_CUBIC, GELU_SLOPE)
    _sigmoid_backward(p, through_share, p.map(Op.MUL, a, inner_slope), share)
    p.map(Op.MUL, gradient, p.map(Op.ADD, share, through_share), out=out)
