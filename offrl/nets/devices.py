"""Where tensors live."""

import torch

from offrl.errors import OffrlError


def resolve_device(name: str | torch.device) -> torch.device:
    """Return the device of this name.

    "auto" is a GPU if there is one, and a GPU gets its number, so it stays the same.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise OffrlError(f'Unknown device "{name}". Use cpu, cuda, cuda:N or auto.') from None
    try:
        return torch.empty(1, device=device).device
    except (AssertionError, ImportError, RuntimeError):
        raise OffrlError(f'This PyTorch cannot use the device "{name}" here. Use --device cpu.') from None


def is_cuda(device: torch.device) -> bool:
    """Say whether to take the GPU path. Call it through the module: tests replace it, to use a scripted device."""
    return device.type == "cuda"
