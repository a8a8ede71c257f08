"""Turning raw observations into what a network takes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor, nn

from offrl.data.schema import spaces


class Normalizer(nn.Module):
    """Standardises each feature with the mean and spread of all rows seen so far."""

    mean: Tensor
    scale: Tensor
    moments: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self.register_buffer("moments", torch.zeros((3, *shape), dtype=torch.float64))  # count, mean, variance

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) * self.scale

    def observe(self, rows: np.ndarray) -> None:
        """Merge in the moments of `rows` (Chan et al., 1979)."""
        count, mean, variance = self.moments.cpu().numpy()
        share = len(rows) / (count + len(rows))
        shift = rows.mean(axis=0, dtype=np.float64) - mean
        variance = (1 - share) * (variance + share * shift**2) + share * rows.var(axis=0, dtype=np.float64)
        mean = mean + share * shift
        self.moments.copy_(torch.as_tensor(np.stack([count + len(rows), mean, variance])))

        spread = np.sqrt(variance)
        # A feature that has been constant keeps its scale, or its first change would be blown up.
        is_constant = spread <= 1e-7 * np.abs(mean) + 1e-12
        self.mean.copy_(torch.as_tensor(mean))
        self.scale.copy_(torch.as_tensor(1 / np.where(is_constant, 1.0, spread)))


class OneHot(nn.Module):
    """Encodes each id of a Discrete or MultiDiscrete space as a one-hot vector, and puts those side by side."""

    ids: Tensor

    def __init__(self, leaf: Discrete | MultiDiscrete) -> None:
        super().__init__()
        id_range = spaces.id_range(leaf)
        assert id_range is not None
        low, high = map(np.ravel, id_range)
        self._sizes = (high - low + 1).tolist()
        self._rank = len(spaces.shape_of(leaf))
        ids = np.concatenate([np.arange(first, last + 1) for first, last in zip(low, high, strict=True)])
        self.register_buffer("ids", torch.as_tensor(ids), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        values = values.reshape(*values.shape[: values.dim() - self._rank], len(self._sizes))
        parts = [values[..., i : i + 1] == ids for i, ids in enumerate(self.ids.split(self._sizes))]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
        return joined.float()


class Pixels(nn.Module):
    """Turns an image into (channels, height, width) in 0..1. Stacked frames become more channels."""

    def __init__(self, leaf: Box) -> None:
        super().__init__()
        shape = leaf.shape
        self._channels_last = len(shape) == 3 and _has_channels_last(*shape)
        self._size = shape[:2] if self._channels_last else shape[-2:]
        self._scale = 1 / max(float(leaf.high.max()), 1.0)

    def forward(self, values: Tensor) -> Tensor:
        if self._channels_last:
            values = values.movedim(-1, -3)
        return values.reshape(values.shape[0], -1, *self._size).float() * self._scale


def _has_channels_last(first: int, middle: int, last: int) -> bool:
    """Guess from an image's shape whether its channels come last.

    Two equal sides are the picture, as a board may have more planes than rows. Otherwise channels are fewest.
    """
    if middle in (first, last):
        return first == middle
    return last <= first and min(first, middle) >= 8


class Amounts(nn.Module):
    """Passes on numbers that are neither ids nor pixels. With `normalize`, those of a Box are standardised."""

    def __init__(self, leaf: spaces.Leaf, normalize: bool) -> None:
        super().__init__()
        shape = spaces.shape_of(leaf)
        self.normalizer = Normalizer(shape) if normalize and isinstance(leaf, Box) else nn.Identity()

    def forward(self, values: Tensor) -> Tensor:
        values = self.normalizer(values.float())
        return values.unsqueeze(1) if values.dim() == 1 else values


class Preprocess(nn.Module):
    """Keeps an observation's structure and makes each part float32: one-hot ids, pixels, or scaled amounts."""

    def __init__(self, space: Space, frame_stack: int, normalize: bool) -> None:
        super().__init__()
        self._space = space
        self._frames = (frame_stack,) if frame_stack > 1 else ()
        self._leaves = spaces.leaves(space, "obs")
        self.parts = nn.ModuleDict({name: _part(leaf, normalize) for name, leaf in self._leaves.items()})

    def forward(self, obs: Any) -> Any:
        raw = spaces.flatten(self._space, obs, "obs")
        return spaces.unflatten(self._space, {name: part(raw[name]) for name, part in self.parts.items()}, "obs")

    def example(self) -> Any:
        """Return the output for a batch of two, from which networks take their input sizes."""
        raw = {name: torch.zeros(2, *self._frames, *spaces.shape_of(leaf)) for name, leaf in self._leaves.items()}
        return self(spaces.unflatten(self._space, raw, "obs"))

    def normalizers(self) -> Iterable[tuple[str, Normalizer]]:
        """Yield each normaliser, after the name of the column that it must observe."""
        for name, part in self.parts.items():
            if isinstance(part, Amounts) and isinstance(part.normalizer, Normalizer):
                yield name, part.normalizer


def _part(leaf: spaces.Leaf, normalize: bool) -> nn.Module:
    if isinstance(leaf, Discrete | MultiDiscrete):
        return OneHot(leaf)
    if isinstance(leaf, Box) and spaces.is_image(leaf):
        return Pixels(leaf)
    return Amounts(leaf, normalize)
