"""Copying what a URL stands for into the cache, once.

An entry is named after the versions of all its objects, and each file only grows, so whatever a killed process left
is a beginning of the right bytes. The entry is complete once it has its mark, which is written after verifying it.
"""

import hashlib
import re
import shutil
import sys
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from offrl import files
from offrl.data import cache
from offrl.data.buckets import client
from offrl.data.buckets.client import ChangedError, DeniedError, MissingError
from offrl.data.buckets.listing import Object, objects_of
from offrl.data.buckets.manifest import sha256_of
from offrl.data.buckets.urls import Url, parse
from offrl.data.location import Location
from offrl.errors import OffrlError
from offrl.files import PathLike
from offrl.progress import show_progress

MOST_VERSIONS = 5  # that one download follows, if each is replaced before it is complete
FEWEST_BYTES_TO_SHOW = 32 << 20


def download(given: PathLike, needs: str | None) -> Location:
    url = parse(given)
    objects = objects_of(url)
    for _ in range(MOST_VERSIONS):
        if needs and f"{url.name}/{needs}" not in objects:
            raise OffrlError(f"{url} is not the right kind of folder: it has no {needs}. Check the name.")
        try:
            return _copy(url, objects)
        except (ChangedError, DeniedError, MissingError) as error:
            before, objects = objects, objects_of(url)
            if objects == before:
                raise OffrlError(f"Cannot download all of {url}: {error}") from None
        except OSError as error:
            raise OffrlError(
                f"Cannot download {url} into {cache.cache_folder()}: {error.strerror or error}. "
                "Set OFFRL_CACHE to a writable folder with room."
            ) from error
    raise OffrlError(f"{url} keeps changing while it is downloaded. Wait until its upload has finished.")


def _copy(url: Url, objects: dict[str, Object]) -> Location:
    versions = [(name, found.size, found.etag, found.sha256) for name, found in sorted(objects.items())]
    folder = cache.cache_folder().absolute() / "downloads" / cache.digest([str(url), versions])
    hold, mark = cache.Hold(folder, str(url)), folder / files.DOWNLOAD_MARK
    copies = {folder / name: found for name, found in objects.items()}
    if not _is_complete(copies, mark):
        with cache.sole_maker(folder):
            if not _is_complete(copies, mark):
                mark.unlink(missing_ok=True)
                _complete(url, copies)
                mark.write_text(str(url))
                cache.make_room(folder, str(url))
    return Location(folder / url.name, str(url), hold)


def _is_complete(copies: dict[Path, Object], mark: Path) -> bool:
    """Also false if a file was touched after it was verified."""
    try:
        verified = mark.stat().st_mtime_ns
        statuses = ((path.stat(), found) for path, found in copies.items())
        return all(status.st_size == found.size and status.st_mtime_ns <= verified for status, found in statuses)
    except FileNotFoundError:
        return False


def _complete(url: Url, copies: dict[Path, Object]) -> None:
    for _ in range(2):
        _fetch_rest(url, copies)
        verdicts = list(client.in_parallel(lambda copy: _is_faithful(*copy), copies.items()))
        copies = {path: copies[path] for path, is_faithful in zip(copies, verdicts, strict=True) if not is_faithful}
        if not copies:
            return
        for path in copies:
            path.unlink()
    damaged = next(iter(copies.values())).url
    raise OffrlError(f"{damaged} does not match its checksum, in two downloads. Publish or upload it again.")


def _fetch_rest(url: Url, copies: dict[Path, Object]) -> None:
    for path in copies:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()
    starts = {path: path.stat().st_size for path in copies}
    total, done = sum(found.size for found in copies.values()), sum(starts.values())
    if total - done > shutil.disk_usage(cache.cache_folder()).free:
        raise OSError(f"it needs {(total - done) / 1e9:,.1f} GB, which the disk does not have")

    def fetch(block: tuple[Path, int]) -> tuple[Path, int, bytes]:
        path, start = block
        found = copies[path]
        stop = min(start + client.BLOCK_BYTES, found.size)
        condition = {"IfMatch": found.etag} if found.etag else {}
        content, etag = client.get(found.url, Range=f"bytes={start}-{stop - 1}", **condition)
        if len(content) != stop - start or (found.etag or etag).strip('"') != etag.strip('"'):
            raise ChangedError(f"{found.url} is not the object that was listed. Publish or upload it again.")
        return path, start, content

    blocks = ((path, start) for path in copies for start in range(starts[path], copies[path].size, client.BLOCK_BYTES))
    is_shown = total - done >= FEWEST_BYTES_TO_SHOW and sys.stderr.isatty()
    with (
        show_progress(f"download {url.name}", total >> 20, is_shown) as report,
        closing(client.in_parallel(fetch, blocks)) as fetched,
    ):
        for path, start, content in fetched:
            with path.open("r+b") as file:
                file.seek(start)  # where there are no locks, other processes write the same bytes there
                done += file.write(content)
            report(done >> 20, "MiB")


def _is_faithful(path: Path, found: Object) -> bool:
    """By the publisher's SHA-256, or else by the ETag where that is made of MD5s."""
    files.sync(path)
    if path.stat().st_size != found.size:
        return False
    if found.sha256:
        return sha256_of(path) == found.sha256
    if not (etag := re.fullmatch(r'"?([0-9a-f]{32})(?:-(\d+))?"?', found.etag or "")):
        return True

    def part_size(number: int) -> int:
        return int(client.head(found.url, PartNumber=number, IfMatch=found.etag)["ContentLength"])

    def matches(sizes: list[int]) -> bool:
        parts = _md5s(path, sizes)
        return (hashlib.md5(parts, usedforsecurity=False).digest() if etag[2] else parts).hex() == etag[1]

    count = int(etag[2] or 1)
    if matches([part_size(1) if count > 1 else found.size] * count):
        return True
    if count > 1:  # parts need not be of one size, and not every server tells their sizes
        sizes = [part_size(number + 1) for number in range(count)]
        if sum(sizes) != found.size or matches(sizes):
            return True
    encryption = client.head(found.url, IfMatch=found.etag).get("ServerSideEncryption", "")
    return encryption.startswith("aws:") or found.url.bucket.endswith("--x-s3")  # their ETags only look like MD5s


def _md5s(path: Path, sizes: Iterable[int]) -> bytes:
    """Of consecutive parts of a file, joined."""
    digests = []
    with path.open("rb") as file:
        for size in sizes:
            md5 = hashlib.md5(usedforsecurity=False)
            while content := file.read(min(size, 1 << 20)):
                md5.update(content)
                size -= len(content)
            digests.append(md5.digest())
    return b"".join(digests)
