"""The table of rules, by the names of ATen's operations, and what all rules share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from offrl.engines.engine import UnsupportedError
from offrl.engines.tape.program import Value

Rule = TypeVar("Rule", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    """Register the decorated function as the rule for these operations."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def require(condition: bool, otherwise: str) -> None:
    """Refuse a form of an operation that its rule does not cover. `otherwise` completes "it uses ..."."""
    if not condition:
        raise UnsupportedError(f"it uses {otherwise}")


def require_same_values(a: Tensor, out: Tensor) -> None:
    """Refuse a `dtype=` that would change the values of `a` before they are added or multiplied."""
    require(torch.can_cast(a.dtype, out.dtype) and out.dtype != torch.bool, f"a total in {out.dtype}")


def element_of(out: Tensor, value: Value) -> Tensor:
    """Return a number as `out` would hold it: 1.7 is 1 among integers. A tensor stays as it is."""
    return value if isinstance(value, Tensor) else torch.tensor(value).to(out.dtype)
