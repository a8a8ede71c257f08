"""Where tensors live."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from offrl.errors import OffrlError

CPU = torch.device("cpu")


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


def generator_of(device: torch.device) -> torch.Generator:
    """Return the generator that random operations on this device draw from."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


@contextmanager
def lent_generator(device: torch.device) -> Iterator[torch.Generator]:
    """Give this device's generator, to be seeded at will. It has the caller's state again at the end."""
    generator = generator_of(device)
    before = generator.get_state()
    try:
        yield generator
    finally:
        generator.set_state(before)


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed this device's generator and no other, and give the caller's state back at the end."""
    with lent_generator(device) as generator:
        generator.manual_seed(seed)
        yield


def draws_random_numbers(device: torch.device, function: Callable[[], object]) -> bool:
    """Call a function, and say whether it drew from the device's generator."""
    with lent_generator(device) as generator:
        before = generator.get_state()
        function()
        return not torch.equal(before, generator.get_state())


def is_cuda(device: torch.device) -> bool:
    """Say whether to take the GPU path. Call it through the module: tests replace it, to use a scripted device."""
    return device.type == "cuda"
