"""Where tensors live."""

import torch

from offrl.errors import OffrlError


def resolve_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise OffrlError(f'Unknown device "{name}". Use cpu, cuda or cuda:N.') from None
    try:
        torch.empty(1, device=device)
    except (AssertionError, ImportError, RuntimeError):
        raise OffrlError(f'This PyTorch cannot use the device "{name}" here. Use --device cpu.') from None
    return device
