"""Where a dataset or a run lies on this machine, and what the user calls it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from offrl.errors import OffrlError


@dataclass(frozen=True)
class Location:
    """A path on this machine, with the URL that it was downloaded from, if any."""

    path: Path
    url: str | None = None  # what `path` is a downloaded copy of
    hold: object = field(default=None, compare=False)  # keeps that copy in the cache

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def address(self) -> str:
        """What to call it, and how to find it again: the URL if it came from one, or else the path."""
        return self.url or str(self.path)

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Make errors name a download by its URL, as the user knows it, and not by its place in the cache."""
        try:
            yield
        except OffrlError as error:
            if self.url:
                error.args = (str(error).replace(str(self.path), self.url),)
            raise
