"""Shrinks the camera frames among a source's arrays, as `--image-size` asks."""

import re
from dataclasses import replace

import numpy as np

from offrl.data.formats.arrays import lazy
from offrl.errors import OffrlError

SHORTEST_SIDE = 8  # of what the networks take as an image


def parse_size(size: int | str) -> tuple[int, int]:
    """Return the height and the width that "N" or "HxW" stands for."""
    match = re.fullmatch(r"(\d{1,5})(?:[xX](\d{1,5}))?", str(size).strip())
    if match:
        height = int(match[1])
        width = int(match[2] or match[1])
        if min(height, width) >= SHORTEST_SIDE:
            return height, width
    raise OffrlError(f"image_size must be N or HxW, such as 96 or 96x128, and at least {SHORTEST_SIDE}, not {size!r}.")


def are_frames(array: lazy.Array) -> bool:
    """Say whether each row is a uint8 image: (H, W), (H, W, C) or (C, H, W)."""
    if array.dtype != np.uint8 or len(array.shape) not in (3, 4):
        return False
    return all(array.shape[axis] >= SHORTEST_SIDE for axis in _side_axes(array.shape))


def _side_axes(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the axes of height and width in an array of frames."""
    has_channels_first = len(shape) == 4 and shape[1] < shape[3]
    return (2, 3) if has_channels_first else (1, 2)


def shrunk(frames: lazy.Array, size: tuple[int, int]) -> lazy.Array:
    """Return the frames at this height and width. A side that is shorter already stays as it is."""
    from PIL import Image

    axes = _side_axes(frames.shape)
    shape = list(frames.shape)
    for axis, side in zip(axes, size, strict=True):
        shape[axis] = min(shape[axis], side)
    height, width = (shape[axis] for axis in axes)

    def shrink(block: np.ndarray) -> np.ndarray:
        planes = np.moveaxis(block, axes, (-2, -1))  # (rows, channels, H, W), or without channels
        small = np.empty((*planes.shape[:-2], height, width), np.uint8)
        for index in np.ndindex(planes.shape[:-2]):
            plane = Image.fromarray(planes[index]).resize((width, height), Image.Resampling.BILINEAR)
            small[index] = np.asarray(plane)
        return np.moveaxis(small, (-2, -1), axes)

    def read(start: int, stop: int) -> np.ndarray:
        # A block of small frames is many blocks of large ones.
        return np.concatenate([shrink(block) for block in frames.sliced(start, stop).blocks()])

    return replace(frames, shape=tuple(shape), read=read)
