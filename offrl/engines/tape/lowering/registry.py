"""The table of rules, by the names of ATen's operations."""

from collections.abc import Callable
from typing import Any, TypeVar

from offrl.engines.engine import UnsupportedError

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
