"""Turning a path or a URL into files on this machine."""

import os
from pathlib import Path

from offrl.data.location import Location
from offrl.errors import OffrlError
from offrl.files import PathLike, is_url


def fetch(given: PathLike, needs: str | None = None) -> Location:
    """A URL is downloaded, unless the cache has it. A folder that lacks the file `needs` is refused before that."""
    if isinstance(given, Location):
        return given
    if not is_url(given):
        return Location(_unless_published(Path(given)))
    from offrl.data.buckets.download import download

    return download(given, needs)


def _unless_published(path: Path) -> Path:
    if os.path.isfile(path / "offrl.json") and any(path.glob("v[0-9]*-*/")):
        raise OffrlError(
            f"{path} is a copy of what was published. Use its s3:// URL, or move the `edition` folder that its "
            f"offrl.json names to a place of its own, as {path.name}."
        )
    return path
