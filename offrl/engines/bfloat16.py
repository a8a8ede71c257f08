"""What `precision=bf16` means: large products round their factors to bfloat16, and all else stays in float32.

A layer with few inputs or outputs is too narrow to gain. It stays in float32.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from offrl.engines.engine import Job, UnsupportedError
from offrl.nets import devices

SHORTEST_SIDE = 32  # of a product that saves more than rounding its factors costs

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_WEIGHT_PLACES: dict[Any, int] = {  # of each product's second factor, among its arguments
    **dict.fromkeys([*_CONVOLUTIONS, functional.linear, torch.matmul, Tensor.matmul, torch.mm, torch.bmm], 1),
    **dict.fromkeys([torch.addmm, torch.baddbmm], 2),
}


def check_gains(device: torch.device) -> None:
    """Raise `UnsupportedError` unless this device multiplies faster in bfloat16."""
    if devices.is_cuda(device):
        if torch.cuda.get_device_capability(device) < (8, 0):
            raise UnsupportedError("this GPU is older than Ampere")
        return
    from offrl.engines.tape.machine import kernels

    if not kernels.has_fast_bfloat16():
        raise UnsupportedError("it needs AMD's Zen 4 or a later processor, an Intel Xeon with AMX, or a recent GPU")


def with_autocast(job: Job, device: torch.device) -> Job:
    """Return the job with its large products under PyTorch's autocast. Their gradients follow by themselves."""

    def step(inputs: dict[str, Tensor], variant: Hashable) -> Tensor | None:
        with _Autocast(device, job.output_weights):
            return job.step(inputs, variant)

    return replace(job, step=step)


class _Autocast(TorchFunctionMode):
    """Autocasts each large product by itself, and widens its result. So a learner's code meets only float32.

    That result has been rounded, which would make ties among close values. So last layers are left alone.
    """

    def __init__(self, device: torch.device, output_weights: Sequence[Tensor]) -> None:
        super().__init__()
        self._kept = set(map(id, output_weights))
        self._device_type = device.type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_large_product(func, args) or not self._kept.isdisjoint(map(id, args)):
            return func(*args, **(kwargs or {}))
        # The cache of rounded weights would outlast their update, and cannot be captured.
        with torch.autocast(self._device_type, torch.bfloat16, cache_enabled=False):
            return func(*args, **(kwargs or {})).float()


def _is_large_product(func: Any, args: Any) -> bool:
    place = _WEIGHT_PLACES.get(func)
    if place is None or place >= len(args):
        return False
    weight = args[place]
    sides = weight.flatten(1).shape if func in _CONVOLUTIONS else weight.shape[-2:]
    return weight.dtype == torch.float32 and len(sides) == 2 and min(sides) >= SHORTEST_SIDE
