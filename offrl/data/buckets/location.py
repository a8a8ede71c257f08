"""What a path or a URL names, as files on this machine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from offrl.errors import OffrlError
from offrl.files import PathLike, is_url


@dataclass(frozen=True)
class Source:
    path: Path
    url: str | None = None  # what `path` is a downloaded copy of
    hold: object = field(default=None, compare=False)  # keeps that copy in the cache

    def __fspath__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_source, (self.url or self.path,)

    @property
    def address(self) -> str:
        """What to call it, and how to find it again."""
        return self.url or str(self.path)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """The user knows a download by its URL, and not by its place in the cache."""
        try:
            yield
        except OffrlError as error:
            if self.url:
                error.args = (str(error).replace(str(self.path), self.url),)
            raise


def as_source(given: PathLike, needs: str | None = None) -> Source:
    """A URL is downloaded, unless the cache has it. A folder that lacks the file `needs` is refused before that."""
    if isinstance(given, Source):
        return given
    if not is_url(given):
        return Source(_unless_published(Path(given)))
    from offrl.data.buckets.download import download

    return download(given, needs)


def _unless_published(path: Path) -> Path:
    if os.path.isfile(path / "offrl.json") and any(path.glob("v[0-9]*-*/")):
        raise OffrlError(
            f"{path} is a copy of what was published. Use its s3:// URL, or move the `edition` folder that its "
            f"offrl.json names to a place of its own, as {path.name}."
        )
    return path
