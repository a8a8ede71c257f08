"""Turning raw observations into what a network takes."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch import Tensor, nn

from offrl.data.schema import spaces
from offrl.data.schema.encoding import LABELS, Encoding
from offrl.nets.labels import MOST_ONE_HOT, Labels

FENCE_WIDTHS = 1  # of a feature's usual range, from each end of that to its fence


class Normalizer(nn.Module):
    """Standardises each feature with the mean and spread of all its values so far. NaN is no value.

    Beyond any `fences`, a feature grows only with the logarithm of its distance, so that a wild value swamps nothing.
    """

    mean: Tensor
    scale: Tensor
    moments: Tensor
    fences: Tensor | None  # the lower, the upper, and the unit of distance beyond them

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("scale", torch.ones(shape))
        self.register_buffer("moments", torch.zeros((3, *shape), dtype=torch.float64))  # count, mean, variance
        self.register_buffer("fences", None)

    def forward(self, values: Tensor) -> Tensor:
        return (self._tamed(values) - self.mean) * self.scale

    def tame_outside(self, low: np.ndarray, high: np.ndarray) -> None:
        """Put fences some way outside each feature's usual range. One whose range is NaN gets none."""
        if np.isnan(low).all():
            return
        width = high - low
        farthest = float(np.finfo(np.float32).max)
        lower = np.nan_to_num(low - FENCE_WIDTHS * width, nan=-farthest)
        upper = np.nan_to_num(high + FENCE_WIDTHS * width, nan=farthest)
        self.fences = torch.tensor(np.stack([lower, upper, np.nan_to_num(width, nan=1)]), dtype=torch.float32)

    def _tamed(self, values: Tensor) -> Tensor:
        if self.fences is None:
            return values
        lower, upper, unit = self.fences.to(values.device)
        inside = values.maximum(lower).minimum(upper)
        beyond = values - inside
        return inside + unit * beyond.sign() * ((unit + beyond.abs()).log() - unit.log())

    def observe(self, rows: np.ndarray) -> None:
        """Merge in the moments of `rows` (Chan et al., 1979)."""
        count, mean, variance = self.moments.cpu().numpy()
        if self.fences is not None:
            rows = self._tamed(torch.tensor(rows, dtype=torch.float64)).numpy()
        new_count, new_mean, new_variance = moments_of(rows)
        share = new_count / np.maximum(count + new_count, 1)
        shift = new_mean - mean
        variance = (1 - share) * (variance + share * shift**2) + share * new_variance
        mean = mean + share * shift
        self.moments.copy_(torch.as_tensor(np.stack([count + new_count, mean, variance])))

        spread = np.sqrt(variance)
        # A feature that has been constant keeps its scale, or its first change would be blown up.
        is_constant = spread <= 1e-7 * np.abs(mean) + 1e-12
        self.mean.copy_(torch.as_tensor(mean))
        self.scale.copy_(torch.as_tensor(1 / np.where(is_constant, 1.0, spread)))


def moments_of(rows: np.ndarray) -> tuple[int | np.ndarray, np.ndarray, np.ndarray]:
    """Return each feature's count, mean and variance, leaving out NaN. They are 0 for a feature with no value."""
    is_missing = np.isnan(rows)
    if not is_missing.any():
        return len(rows), rows.mean(axis=0, dtype=np.float64), rows.var(axis=0, dtype=np.float64)
    count = len(rows) - is_missing.sum(axis=0)
    mean = np.nansum(rows, axis=0, dtype=np.float64) / np.maximum(count, 1)
    return count, mean, np.nansum((rows - mean) ** 2, axis=0) / np.maximum(count, 1)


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


def randomly_shifted(images: Tensor, most: int) -> Tensor:
    """Move each image by up to `most` pixels along each side, and repeat its edges (Kostrikov et al., 2021)."""
    return _with_rows_shifted(_with_rows_shifted(images.mT, most).mT, most)


def _with_rows_shifted(images: Tensor, most: int) -> Tensor:
    count, channels, height, width = images.shape
    shifts = torch.randint(-most, most + 1, (count, 1, 1), device=images.device)
    rows = (torch.arange(height, device=images.device) + shifts).clamp(0, height - 1)
    first_rows = height * torch.arange(count * channels, device=images.device).view(count, channels, 1)
    return images.reshape(-1, width).index_select(0, (first_rows + rows).flatten()).view(images.shape)


def _has_channels_last(first: int, middle: int, last: int) -> bool:
    """Guess from an image's shape whether its channels come last.

    Two equal sides are the picture, as a board may have more planes than rows. Otherwise channels are fewest.
    """
    if middle in (first, last):
        return first == middle
    return last <= first and min(first, middle) >= 8


class Amounts(nn.Module):
    """Passes on numbers that are neither ids nor pixels. With `normalize`, those of a Box are standardised.

    It keeps any `origin` that the caller has subtracted from them, before they were rounded to float32.
    """

    origin: Tensor | None

    def __init__(self, leaf: spaces.Leaf, normalize: bool) -> None:
        super().__init__()
        shape = spaces.shape_of(leaf)
        self.normalizer = Normalizer(shape) if normalize and isinstance(leaf, Box) else nn.Identity()
        self.register_buffer("origin", None)

    def forward(self, values: Tensor) -> Tensor:
        values = self.normalizer(values.float())
        return values.unsqueeze(1) if values.dim() == 1 else values


class LoggedAmounts(Amounts):
    """Passes on a log's numbers, with a feature's mean in place of NaN.

    Each feature that `has_gaps` gets one more value after all the numbers, which is 1 where it is missing.
    """

    def __init__(self, leaf: Box, normalize: bool, has_gaps: np.ndarray) -> None:
        super().__init__(leaf, normalize)
        self._rank = len(leaf.shape)
        self.unapplied = None if normalize else Normalizer(spaces.shape_of(leaf))  # kept for its means
        edges = np.flatnonzero(np.diff(has_gaps.ravel(), prepend=False, append=False))
        self._stretches_with_gaps = edges.reshape(-1, 2).tolist()  # of neighbouring features: start and stop

    @property
    def statistics(self) -> Normalizer:
        statistics = self.unapplied or self.normalizer
        assert isinstance(statistics, Normalizer)
        return statistics

    def forward(self, values: Tensor) -> Tensor:
        values = values.float()
        is_missing = values.isnan()
        amounts = super().forward(torch.where(is_missing, self.statistics.mean, values))
        if not self._stretches_with_gaps:
            return amounts

        flat = (*values.shape[: values.dim() - self._rank], self.statistics.mean.numel())  # (B, [frames,] features)
        flags = is_missing.float().reshape(flat)
        parts = [flags[..., start:stop] for start, stop in self._stretches_with_gaps]
        return torch.cat([amounts.reshape(flat), *parts], dim=-1)


Observer: TypeAlias = Normalizer | Labels
"""A module that takes statistics of a column, through `observe`."""


class Preprocess(nn.Module):
    """Keeps an observation's structure and makes each part float32: one-hot ids, pixels, or scaled amounts.

    With a log's `encoding`, a float may be NaN and a label's id unknown. See `Labels` for `most_one_hot`.
    """

    def __init__(
        self,
        space: Space,
        frame_stack: int,
        normalize: bool,
        encoding: Encoding | None = None,
        most_one_hot: float = MOST_ONE_HOT,
    ) -> None:
        super().__init__()
        self._space = space
        self._frames = (frame_stack,) if frame_stack > 1 else ()
        self._leaves = spaces.leaves(space, "obs")
        had_gaps = features_with_gaps(space, encoding)
        self.parts = nn.ModuleDict()
        for name, leaf in self._leaves.items():
            if encoding is None or name not in had_gaps:
                self.parts[name] = _part(leaf, normalize)
            elif isinstance(leaf, Box):
                self.parts[name] = LoggedAmounts(leaf, normalize, had_gaps[name])
            else:
                self.parts[name] = Labels(encoding.texts, most_one_hot)

    def forward(self, obs: Any, is_training: bool = False, most_shift: int = 0) -> Any:
        outputs = {}
        for name, values in spaces.flatten(self._space, obs, "obs").items():
            part = self.parts[name]
            outputs[name] = part(part.hide_some(values) if is_training and isinstance(part, Labels) else values)
            if most_shift and isinstance(part, Pixels):
                outputs[name] = randomly_shifted(outputs[name], most_shift)
        return spaces.unflatten(self._space, outputs, "obs")

    def example(self) -> Any:
        """Return the output for a batch of two, from which networks take their input sizes.

        It has each text column's last label, and so tells how many rows an embedding needs.
        """
        outputs = {}
        for name, leaf in self._leaves.items():
            part = self.parts[name]
            zeros = torch.zeros(2, *self._frames, *spaces.shape_of(leaf))
            outputs[name] = part.example(zeros.shape) if isinstance(part, Labels) else part(zeros)
        return spaces.unflatten(self._space, outputs, "obs")

    def normalizers(self) -> Iterable[tuple[str, Normalizer]]:
        """Yield each normaliser, after the name of the column that it must observe."""
        for name, part in self.parts.items():
            if isinstance(part, Amounts) and isinstance(part.normalizer, Normalizer):
                yield name, part.normalizer

    def origins(self) -> spaces.Columns:
        """Return what must be subtracted from raw values before they are passed, for the columns that have that."""
        amounts = {name: part for name, part in self.parts.items() if isinstance(part, Amounts)}
        return {name: part.origin.numpy(force=True) for name, part in amounts.items() if part.origin is not None}

    def set_origins(self, origins: spaces.Columns) -> None:
        """Take the origins of the columns that are standardised. The others' values must reach a network as given."""
        for name, _ in self.normalizers():
            if name in origins:
                self.parts[name].origin = torch.tensor(origins[name], dtype=torch.float64)

    def make_room_for(self, saved: Mapping[str, Tensor]) -> None:
        """Take the origins and fences of a saved state. A new module has no place for them."""
        for name, normalizer in self.normalizers():
            self.parts[name].register_buffer("origin", _copy_of(saved.get(f"parts.{name}.origin")))
            normalizer.fences = _copy_of(saved.get(f"parts.{name}.normalizer.fences"))

    def stand_ins(self) -> Iterable[tuple[str, Observer]]:
        """Do as `normalizers` does, for the statistics that serve only to stand in for what is missing."""
        for name, part in self.parts.items():
            if isinstance(part, Labels):
                yield name, part
            elif isinstance(part, LoggedAmounts) and part.unapplied:
                yield name, part.unapplied

    def observers(self) -> list[tuple[str, Observer]]:
        """List all that must observe a dataset before training on it."""
        return [*self.normalizers(), *self.stand_ins()]


def _copy_of(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.clone()


def features_with_gaps(space: Space, encoding: Encoding | None) -> spaces.Columns:
    """Mark the values of an observation whose column in the log had gaps.

    It has an entry for each leaf that can hold a gap at all: the labels and the floats, if they came from a log.
    """
    if encoding is None:
        return {}
    marks = encoding.gaps(space)
    return {
        name: marks.get(name, np.zeros(spaces.shape_of(leaf), bool))
        for name, leaf in spaces.leaves(space, "obs").items()
        if np.dtype(leaf.dtype).kind == "f" or (name == LABELS and encoding.texts)
    }


def _part(leaf: spaces.Leaf, normalize: bool) -> nn.Module:
    if isinstance(leaf, Discrete | MultiDiscrete):
        return OneHot(leaf)
    if isinstance(leaf, Box) and spaces.is_image(leaf):
        return Pixels(leaf)
    return Amounts(leaf, normalize)
