"""The watcher of a step's calls to PyTorch's Python functions, before they become the operations that `trace` sees.

It steers the few functions that would read a value in Python or take a fused kernel, and it notes the user's lines.
While it watches, PyTorch's attention layers leave their fused paths by themselves.
"""

import bisect
import inspect
import itertools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from offrl.engines.lines import users_line


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes == -1:  # the shape then depends on the values
        return torch.nn.functional.one_hot(tensor)
    return tensor.new_zeros(*tensor.shape, num_classes).scatter_(-1, tensor.unsqueeze(-1), 1)


def _lstm(*args: Any, **kwargs: Any) -> Any:
    """Run an LSTM cell by cell, and not as oneDNN's one operation."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        return torch.lstm(*args, **kwargs)
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _is_all_true(valid: Tensor) -> bool:
    """Answer a check of `torch.distributions`. The rule for this operation repeats the check at every step."""
    answer = torch._is_all_true(valid)
    with _disable_current_modes():
        return bool(answer)


_STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.one_hot: _one_hot,
    torch.lstm: _lstm,
    torch._is_all_true: _is_all_true,
}


class Calls(TorchFunctionMode):
    """Watches the calls that are made from below the function that creates it."""

    def __init__(self) -> None:
        super().__init__()
        self._outside = inspect.currentframe().f_back  # type: ignore[union-attr]
        self._lines = [""]
        self._first_nodes = [-1]  # for each call, the number that autograd gives the next node that it makes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = traceback.walk_stack(inspect.currentframe())
        self._lines.append(users_line(itertools.takewhile(lambda frame: frame[0] is not self._outside, frames)))
        self._first_nodes.append(torch.autograd._get_sequence_nr())
        return _STAND_INS.get(func, func)(*args, **(kwargs or {}))

    def line(self) -> str:
        """Return the user's line for what runs now. In a backward pass, it is the line whose gradient that is."""
        node = torch._C._current_autograd_node()
        if node is None:
            return self._lines[-1]
        return self._lines[bisect.bisect_right(self._first_nodes, node._sequence_nr()) - 1]
