"""Turning a path or a URL into files on this machine."""

import os
from pathlib import Path

from offrl.data.location import Location
from offrl.errors import OffrlError
from offrl.files import PathLike, is_url


def fetch(given: PathLike, needs: str | None = None) -> Location:
    """Find a path or a URL on this machine. A URL is downloaded, unless the cache has it.

    A URL's folder that lacks the file `needs` is refused before that.
    """
    if isinstance(given, Location):
        return given
    if not is_url(given):
        path = Path(given)
        _refuse_published_copy(path)
        return Location(path)
    from offrl.data.buckets.download import download

    return download(given, needs)


def _refuse_published_copy(path: Path) -> None:
    """Refuse a folder that another tool copied out of a bucket, manifest and all."""
    if os.path.isfile(path / "offrl.json") and any(path.glob("v[0-9]*-*/")):
        raise OffrlError(
            f"{path} is a copy of what was published. Use its s3:// URL, or move the `edition` folder that its "
            f"offrl.json names to a place of its own, as {path.name}."
        )
