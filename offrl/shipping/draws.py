"""Turns the random numbers that a policy draws into inputs, so that an exported graph is a plain function."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from offrl.errors import OffrlError
from offrl.nets.devices import CPU, lent_generator

DISTRIBUTIONS = {torch.randn: "normal", torch.randn_like: "normal", torch.rand: "uniform", torch.rand_like: "uniform"}
PROBE_ROWS = (5, 7)


class Draw(NamedTuple):
    """One call that draws: standard normal numbers, or uniform ones in 0..1, in this shape for each row."""

    distribution: str
    shape: tuple[int, ...]

    def sample(self, rows: int, rng: np.random.Generator) -> np.ndarray:
        draw = rng.standard_normal if self.distribution == "normal" else rng.random
        return draw((rows, *self.shape), np.float32)


def find_draws(run: Callable[[int], object]) -> dict[str, Draw]:
    """Name and describe each draw that `run` makes for a number of rows. Refuse any that cannot be an input."""
    found = []
    for rows in PROBE_ROWS:
        with lent_generator(CPU), _NotedDraws(rows) as noted:
            run(rows)
        found.append(noted.draws)
    if found[0] != found[1]:
        raise _not_by_row()
    return {f"draw/{number}": draw for number, draw in enumerate(found[0])}


class GivenDraws(TorchFunctionMode):
    """While it is active, each call that would draw returns the next of these tensors."""

    def __init__(self, values: Iterable[Tensor]) -> None:
        super().__init__()
        self._values = iter(values)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DISTRIBUTIONS:
            return next(self._values).clone()  # the policy may change it in place
        return func(*args, **(kwargs or {}))


class _NotedDraws(TorchFunctionMode):
    """Lists the draws that are made for so many `rows` while it is active."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self.draws: list[Draw] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        if func in DISTRIBUTIONS:
            if result.shape[:1] != (self._rows,) or result.dtype != torch.float32:
                raise _not_by_row()
            self.draws.append(Draw(DISTRIBUTIONS[func], tuple(result.shape[1:])))
        elif not torch.equal(before, torch.get_rng_state()):
            raise OffrlError(
                f"The policy draws random numbers with {func.__name__}, which cannot be exported. "
                "Make them from torch.randn, torch.rand or their _like forms, which become inputs of the graph."
            )
        return result


def _not_by_row() -> OffrlError:
    return OffrlError(
        "The policy's random numbers cannot become inputs of the graph. "
        "Draw them as float32, in a shape that begins with the batch's rows and is otherwise fixed."
    )
