"""Finding the line of the user's code that an operation came from."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[1]}{os.sep}", contextlib.__file__)


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Return " (file, line n)" for the first frame that is neither PyTorch's nor offrl's, or "" if there is none."""
    for frame, number in frames:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f" ({frame.f_code.co_filename}, line {number})"
    return ""
