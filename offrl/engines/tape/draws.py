"""Random numbers on the tape. The machine makes none: PyTorch draws them before a call, exactly as it does in eager.

An operation whose draws depend only on a shape is repeated as it is. One that depends on a tensor's values is first
spelled as such a draw and arithmetic, in the way that PyTorch's own kernel works.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from offrl.engines.engine import UnsupportedError

LARGEST_EXACT_INTEGER = 2**24
_OF_NOTHING = {"rand", "randn", "randint", "randperm", "normal"}
_OF_A_SHAPE = {  # their first argument gives only that
    *("rand_like", "randn_like", "randint_like", "bernoulli"),
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "cauchy_", "log_normal_", "geometric_"),
}


@dataclass(frozen=True)
class Draw:
    """A random operation of a step. The step's instructions read its result from `tensor`."""

    tensor: Tensor
    repeat: Callable[[], Tensor]


def repeater(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Tensor] | None:
    """Return a function that makes this draw again, or None if it is none that depends only on a shape."""
    name = func.overloadpacket.__name__
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if name in _OF_NOTHING and not tensors:
        return partial(func, *args, **kwargs)
    if name in _OF_A_SHAPE and len(tensors) == 1 and func is not torch.ops.aten.bernoulli.default:
        like, *rest = args
        blank = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)  # the layout decides the order
        return partial(func, blank, *rest, **kwargs)
    return None


def check_is_exact(drawn: Tensor) -> None:
    if not drawn.is_floating_point() and (drawn.double().abs() > LARGEST_EXACT_INTEGER).any():
        raise UnsupportedError(f"it draws integers above {LARGEST_EXACT_INTEGER:,}")


def _bernoulli(probability: Tensor, generator: None = None) -> Tensor:
    return (torch.rand(probability.shape) < probability).to(probability.dtype)


def _normal(mean: Tensor | float, std: Tensor | float = 1.0, generator: None = None) -> Tensor:
    shape = torch.broadcast_shapes(*(value.shape for value in (mean, std) if isinstance(value, Tensor)))
    return torch.randn(shape) * std + mean


def _multinomial(weights: Tensor, count: int, replacement: bool = False, generator: None = None) -> Tensor:
    if replacement and count > 1:
        raise UnsupportedError("it uses multinomial with replacement")
    race = weights / torch.empty_like(weights).exponential_()
    return race.argmax(dim=-1, keepdim=True) if count == 1 else race.topk(count).indices


SPELLINGS: dict[Any, Callable[..., Tensor]] = {
    torch.ops.aten.bernoulli.default: _bernoulli,
    torch.ops.aten.normal.Tensor_Tensor: _normal,
    torch.ops.aten.normal.Tensor_float: _normal,
    torch.ops.aten.normal.float_Tensor: _normal,
    torch.ops.aten.multinomial.default: _multinomial,
}
"""The random operations that depend on a tensor's values."""
