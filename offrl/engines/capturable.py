"""Finding what a CUDA graph cannot hold before capturing it, since a capture that fails says little about why."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from offrl.engines.engine import UnsupportedError

aten = torch.ops.aten
_COPIES = (aten._to_copy, aten.copy_, aten.cat, aten.stack, aten.where)


class Capturable(TorchDispatchMode):
    """A context that raises at the first operation that needs the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._kind = device.type

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if torch.Tag.data_dependent_output in func.tags:
            raise UnsupportedError("it reads a tensor's value in Python")
        if _has_dynamic_shape(func, args, kwargs or {}):
            raise UnsupportedError(f"the shape that {name} gives depends on a tensor's values")
        if func.overloadpacket is aten.lift_fresh and args[0].device.type == self._kind:
            raise UnsupportedError("it makes a tensor from Python values at every step")
        self._check_devices(func, (args, kwargs))
        result = func(*args, **kwargs or {})
        self._check_devices(func, result)
        return result

    def _check_devices(self, func: Any, values: Any) -> None:
        for value in tree_leaves(values):
            if not isinstance(value, Tensor) or value.device.type == self._kind or value.numel() == 0:
                continue
            # A kernel takes a scalar from the CPU as an argument, but a copy would go back to its memory.
            if value.dim() > 0 or func.overloadpacket in _COPIES:
                raise UnsupportedError(f"{func.overloadpacket.__name__} uses a tensor that is on the CPU")


def _has_dynamic_shape(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func.overloadpacket is aten.index:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    return torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None
