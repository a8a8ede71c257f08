"""CUDA streams that belong to one engine.

`torch.cuda.Stream` hands out 32 streams in turn, so two engines could get the same. cuBLAS keeps a workspace for each
stream, and freeing one engine's graph would free the workspace that the other's still uses (pytorch/pytorch#193402).
"""

import ctypes
import weakref
from collections import defaultdict

import torch

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING

# Streams are used again and never destroyed, because PyTorch's allocator keeps memory under each.
_spare: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def lend_stream(owner: object, device: torch.device) -> torch.cuda.Stream:
    """Return a stream that nothing else is given for as long as `owner` lives."""
    spare = _spare[device]
    stream = spare.pop() if spare else _new_stream(device)
    weakref.finalize(owner, spare.append, stream)
    return stream


def _new_stream(device: torch.device) -> torch.cuda.Stream:
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.current_stream().synchronize()  # gives this thread the device's context, which the driver needs
        status = ctypes.CDLL("libcuda.so.1").cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING)
    if status or handle.value is None:
        raise RuntimeError(f"cuStreamCreate gave CUDA error {status}")
    return torch.cuda.ExternalStream(handle.value, device)
