"""Films an episode. Each frame goes straight to the file, so memory does not grow with its length."""

import subprocess
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from PIL import GifImagePlugin, Image

from offrl import files
from offrl.data.store.writer import check_outside_stores
from offrl.errors import OffrlError, missing_extra, notify

MOST_FRAMES = 10_000
DEFAULT_FPS = 30
FASTEST_GIF = 50  # frames a second: browsers slow down anything faster
GIF_TRAILER = b";"
MOST_LOG_BYTES = 300  # of ffmpeg's, in an error

Encoder: TypeAlias = Generator[None, Image.Image | None, None]
"""A generator that is sent frames of one size, and then None, at which it completes its file."""


def check_video(path: Path, overwrite: bool) -> None:
    """Raise unless a video can be saved as `path`."""
    if path.suffix.lower() not in (".gif", ".mp4") or path.is_dir():
        raise OffrlError(f"Cannot save a video as {path}. Pass a file name that ends in .gif or .mp4.")
    check_outside_stores(path)
    files.check_free(path, overwrite)
    if path.suffix.lower() == ".mp4":
        _ffmpeg()


def able_to_render(env: gym.Env, name: str, remake: Callable[[], gym.Env] | None) -> gym.Env:
    """Return `env` if it draws pictures, or else one from `remake`. A trial frame brings out any problem early."""
    if env.render_mode != "rgb_array":
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise OffrlError(f'Cannot film {name}: it has no "rgb_array" among its render_modes. Leave out --video.')
        if remake is None:
            raise OffrlError(
                f'Cannot film {name} as it was made. Make it with render_mode="rgb_array", or pass its id.'
            )
        env = remake()
    env.reset(seed=0)
    _frame(env, name)
    return env


@contextmanager
def filming(env: gym.Env, name: str, path: Path, overwrite: bool) -> Iterator[gym.Env]:
    """Yield `env`, wrapped so that all it goes through in the block ends up in `path`."""
    encode = _gif if path.suffix.lower() == ".gif" else _mp4
    fps = env.metadata.get("render_fps") or DEFAULT_FPS
    with files.sole_writer(path):
        check_video(path, overwrite)
        with files.drafting(path) as draft, closing(encode(draft, fps)) as encoder:
            next(encoder)  # runs it up to where it waits for the first frame
            camera = _Camera(env, name, encoder)
            yield camera
            next(encoder, None)  # sends None, which completes the file
    if camera.frames > MOST_FRAMES:
        notify(f"{path} shows the first {MOST_FRAMES:,} of the episode's {camera.frames:,} frames.")


class _Camera(gym.Wrapper):
    """Sends a frame to the encoder after each reset and step. All get the size of the first."""

    def __init__(self, env: gym.Env, name: str, encoder: Encoder) -> None:
        super().__init__(env)
        self.frames = 0
        self._name = name
        self._encoder = encoder
        self._size: tuple[int, int] | None = None

    def reset(self, **options: Any) -> Any:
        outcome = self.env.reset(**options)
        self._capture()
        return outcome

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self._capture()
        return outcome

    def _capture(self) -> None:
        self.frames += 1
        if self.frames <= MOST_FRAMES:
            frame = _frame(self.env, self._name)
            self._size = self._size or frame.size
            self._encoder.send(frame.resize(self._size))


def _frame(env: gym.Env, name: str) -> Image.Image:
    try:
        pixels = np.asarray(env.render())
    except Exception as error:
        if isinstance(error, gym.error.DependencyNotInstalled | ImportError) and "pygame" in str(error):
            raise missing_extra(f"Drawing {name} needs pygame", "'gymnasium[classic-control]'", "video") from error
        cause = str(error).rstrip(".") or type(error).__name__
        raise OffrlError(f"Cannot draw {name}: {cause}. Fix that, or leave out --video.") from error
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise OffrlError(
            f"Cannot film {name}: render() gave {pixels.dtype} of shape {pixels.shape}. "
            "It must return uint8 of shape (height, width, 3)."
        )
    return Image.fromarray(pixels).convert("RGB")


def _gif(path: Path, fps: float) -> Encoder:
    """Write a GIF frame by frame, where `Image.save` would hold every frame until the end."""
    stride = int(np.ceil(fps / FASTEST_GIF))
    milliseconds = 10 * round(100 * stride / fps)  # a GIF counts in hundredths of a second
    count = 0
    with path.open("wb") as file:
        while (frame := (yield)) is not None:
            if count % stride == 0:
                frame = frame.quantize(method=Image.Quantize.FASTOCTREE)
                if count == 0:
                    header, _ = GifImagePlugin.getheader(frame, info={"loop": 0})
                    file.writelines(header)
                blocks = GifImagePlugin.getdata(frame, duration=milliseconds, include_color_table=True)
                file.writelines(blocks)
                blocks.clear()  # the list belongs to a class, which only the garbage collector frees
            count += 1
        file.write(GIF_TRAILER)


def _mp4(path: Path, fps: float) -> Encoder:
    """Pipe raw frames to ffmpeg. imageio-ffmpeg's own writer ignores ffmpeg's exit status."""
    frame = yield
    assert frame is not None
    source = f"-f rawvideo -pix_fmt rgb24 -s {frame.width}x{frame.height} -r {fps} -i -"
    target = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -pix_fmt yuv420p -movflags +faststart -f mp4"  # sides must be even
    command = [_ffmpeg(), "-v", "error", *source.split(), *target.split(), f"file:{path}"]
    with tempfile.TemporaryFile() as log:
        with suppress(BrokenPipeError), subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log) as process:
            assert process.stdin is not None
            while frame is not None:
                process.stdin.write(frame.tobytes())
                frame = yield
        if process.wait() or frame is not None:
            log.seek(0)
            words = log.read()[-MOST_LOG_BYTES:].decode(errors="replace").split()
            raise OSError(f"ffmpeg failed ({' '.join(words)})")


def _ffmpeg() -> str:
    """Return the path of the ffmpeg program."""
    try:
        import imageio_ffmpeg

        return str(imageio_ffmpeg.get_ffmpeg_exe())
    except (ImportError, RuntimeError) as error:
        raise missing_extra("An .mp4 needs ffmpeg; a .gif does not", "imageio-ffmpeg", "video") from error
