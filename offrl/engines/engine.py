"""What every engine takes and offers."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from offrl.data.schema.spaces import Columns


@dataclass(frozen=True)
class Job:
    """A step for an engine to run again and again, such as an update or the choice of an action."""

    step: Callable[[dict[str, Tensor], Hashable], Tensor | None]
    """Takes the inputs and a variant. It must not read a tensor's value in Python."""
    state: Sequence[Tensor]
    """Every tensor that lasts from one step to the next."""
    examples: Columns
    """Plausible inputs for two steps, stacked."""
    variants: Sequence[Hashable] = (None,)
    """The branches that the step can take. Each is traced on its own."""
    most_steps: int = 1
    """The most steps in one call of `run`."""
    needs_eager: str | None = None
    """A reason known beforehand why only the eager engine will do."""
    wants_bfloat16: bool = False
    """Whether to take bfloat16 for large products, where that is faster."""
    output_weights: Sequence[Tensor] = ()
    """Those of its networks' last layers, whose results must not be rounded to bfloat16."""


class Engine(Protocol):
    name: str

    def run(self, inputs: Columns, variants: Sequence[Hashable], seed: int = 0) -> np.ndarray | None:
        """Run a step for each variant given. Inputs and results are stacked; results last until the next call.

        The first step's random numbers come from `seed`, the next one's from `seed + 1`, and so on. So they do not
        depend on how steps are grouped into calls, and there is no generator to save. The caller's is left as it was.

        Inputs have the examples' dtypes. On a GPU, an input may also be a tensor that is there already.
        """


class UnsupportedError(Exception):
    """An engine cannot run a job. The message completes "... because"."""

    line: str = ""
    """The user's line, where the engine knows it better than the traceback does: for a gradient, the forward one."""
