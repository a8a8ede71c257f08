"""Decodes the frames of an MP4 file, by their times, with PyAV."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.formats.arrays import lazy
from offrl.data.schema import limits
from offrl.errors import OffrlError, missing_extra

_SEEK_MARGIN = 1.0  # seconds; a seek aims this much earlier, as frames may be stored out of order
_FARTHEST_DECODED_GAP = 5.0  # seconds; a frame further ahead is reached by a seek


class Video:
    """A video that is opened when it is first read. Reading it in order decodes each frame once."""

    def __init__(self, path: Path, fps: float) -> None:
        try:
            import av
        except ImportError as error:
            cause = f"{path} is a video, which needs PyAV unless --obs leaves it out"
            raise missing_extra(cause, "av", "lerobot") from error
        self.path = path
        self._av = av
        self._faults = (av.FFmpegError, OSError, OverflowError, UnicodeError)
        self._tolerance = 0.5 / fps  # so that a time matches only the nearest frame
        self._upcoming: Iterator[Any] = iter(())
        self._frame: Any = None

    @cached_property
    def _container(self) -> Any:
        # Left to guess the format, FFmpeg would take a playlist too, and open the files and URLs that it names.
        container = self._av.open(str(self.path.absolute()), format="mp4")
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise OffrlError(f"{self.path} holds no video that PyAV can decode. Copy or download it again.")
        return container

    def frame_shape(self) -> tuple[int, int, int]:
        """Return the (height, width, 3) that the file declares."""
        with lazy.explained(self.path, self._faults):
            stream = self._container.streams.video[0]
        limits.within(stream.height * stream.width * 3, limits.MOST_VALUES, self.path, "values in a frame")
        return stream.height, stream.width, 3

    def read(self, times: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return the RGB frame at each of these times in seconds. Each must have this shape."""
        if self.frame_shape() != shape:
            raise self._wrong_shape(self.frame_shape(), shape)
        pixels = np.empty((len(times), *shape), np.uint8)
        with lazy.explained(self.path, self._faults):
            for row, time in enumerate(times.tolist()):
                frame = self._frame_at(time)
                if (frame.height, frame.width, 3) != shape:
                    raise self._wrong_shape((frame.height, frame.width, 3), shape)
                if frame.format.components[0].bits > 8:
                    raise OffrlError(f"{self.path} has more than 8 bits a value. Leave it out with --obs.")
                pixels[row] = frame.to_ndarray(format="rgb24")
        return pixels

    def _wrong_shape(self, found: tuple[int, ...], wanted: tuple[int, ...]) -> OffrlError:
        return OffrlError(
            f"{self.path} has frames of the shape {found}, and the first episode's are {wanted}. "
            "Encode all at one size, or leave this camera out with --obs."
        )

    def _frame_at(self, time: float) -> Any:
        is_near = self._frame is not None and -self._tolerance <= time - self._frame.time <= _FARTHEST_DECODED_GAP
        if not is_near:
            self._seek(time)
        while self._frame is not None and self._frame.time < time - self._tolerance:
            self._frame = next(self._upcoming, None)
        if self._frame is None or self._frame.time > time + self._tolerance:
            raise OffrlError(
                f"{self.path} has no frame at {time:.3f} s, which a row asks for. "
                "Copy or download it again, or leave this camera out with --obs."
            )
        return self._frame

    def _seek(self, time: float) -> None:
        """Go to a key frame before a time."""
        stream = self._container.streams.video[0]
        self._container.seek(int(max(time - _SEEK_MARGIN, 0) / stream.time_base), stream=stream)
        self._upcoming = (frame for frame in self._container.decode(stream) if frame.time is not None)
        self._frame = next(self._upcoming, None)
