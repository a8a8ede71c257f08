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
from typing import NamedTuple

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
_MIB = 1 << 20
_MD5_ETAG = re.compile(r'"?(?P<md5>[0-9a-f]{32})(?:-(?P<parts>\d+))?"?')


class _Block(NamedTuple):
    """The part of a file that one request fetches."""

    path: Path
    source: Object
    start: int


def download(given: PathLike, needs: str | None) -> Location:
    """Copy what a URL stands for into the cache, unless it is there. A folder must have the file `needs`, if given."""
    url = parse(given)
    objects = objects_of(url)
    for _ in range(MOST_VERSIONS):
        if needs and f"{url.name}/{needs}" not in objects:
            raise OffrlError(f"{url} is not the right kind of folder: it has no {needs}. Check the name.")
        try:
            return _copy_version(url, objects)
        except (ChangedError, DeniedError, MissingError) as error:
            newer = objects_of(url)
            if newer == objects:
                raise OffrlError(f"Cannot download all of {url}: {error}") from None
            objects = newer
        except OSError as error:
            raise OffrlError(
                f"Cannot download {url} into {cache.cache_folder()}: {error.strerror or error}. "
                "Set OFFRL_CACHE to a writable folder with room."
            ) from error
    raise OffrlError(f"{url} keeps changing while it is downloaded. Wait until its upload has finished.")


def _copy_version(url: Url, objects: dict[str, Object]) -> Location:
    """Find or make the cache entry for exactly these versions of the objects."""
    versions = [(name, found.size, found.etag, found.sha256) for name, found in sorted(objects.items())]
    folder = cache.cache_folder().absolute() / "downloads" / cache.digest([str(url), versions])
    hold = cache.Hold(folder, str(url))
    mark = folder / files.DOWNLOAD_MARK
    copies = {folder / name: found for name, found in objects.items()}
    if not _is_complete(copies, mark):
        with cache.sole_maker(folder):
            if not _is_complete(copies, mark):  # another process may have finished while this one waited
                mark.unlink(missing_ok=True)
                _fetch_and_verify(url, copies)
                mark.write_text(str(url))
                cache.make_room(folder, str(url))
    return Location(folder / url.name, str(url), hold)


def _is_complete(copies: dict[Path, Object], mark: Path) -> bool:
    """Say whether all copies were verified, and none was touched since."""
    try:
        verified_ns = mark.stat().st_mtime_ns
        for path, found in copies.items():
            status = path.stat()
            if status.st_size != found.size or status.st_mtime_ns > verified_ns:
                return False
    except FileNotFoundError:
        return False
    return True


def _fetch_and_verify(url: Url, copies: dict[Path, Object]) -> None:
    """Finish the copies, and download once more any that do not match their checksums."""
    for _ in range(2):
        _fetch_rest(url, copies)
        copies = _mismatched(copies)
        if not copies:
            return
        for path in copies:
            path.unlink()
    damaged = next(iter(copies.values())).url
    raise OffrlError(f"{damaged} does not match its checksum, in two downloads. Publish or upload it again.")


def _fetch_rest(url: Url, copies: dict[Path, Object]) -> None:
    """Download what each copy still lacks at its end."""
    for path in copies:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("ab").close()  # unlike `touch`, it leaves the time of an existing file alone
    starts = {path: path.stat().st_size for path in copies}
    total = sum(found.size for found in copies.values())
    done = sum(starts.values())
    if total - done > shutil.disk_usage(cache.cache_folder()).free:
        raise OSError(f"it needs {(total - done) / 1e9:,.1f} GB, which the disk does not have")

    blocks = [
        _Block(path, found, start)
        for path, found in copies.items()
        for start in range(starts[path], found.size, client.BLOCK_BYTES)
    ]
    is_shown = total - done >= FEWEST_BYTES_TO_SHOW and sys.stderr.isatty()
    with (
        show_progress(f"download {url.name}", total // _MIB, is_shown) as report,
        closing(client.in_parallel(_fetch_block, blocks)) as contents,
    ):
        for block, content in zip(blocks, contents, strict=True):
            with block.path.open("r+b") as file:
                file.seek(block.start)  # where there are no locks, other processes write the same bytes there
                done += file.write(content)
            report(done // _MIB, "MiB")


def _fetch_block(block: _Block) -> bytes:
    """Download a block, or raise `ChangedError` if its object is not the version that was listed."""
    source = block.source
    stop = min(block.start + client.BLOCK_BYTES, source.size)
    condition = {"IfMatch": source.etag} if source.etag else {}
    content, etag = client.get(source.url, Range=f"bytes={block.start}-{stop - 1}", **condition)
    expected_etag = source.etag or etag
    if len(content) != stop - block.start or etag.strip('"') != expected_etag.strip('"'):
        raise ChangedError(f"{source.url} is not the object that was listed. Publish or upload it again.")
    return content


def _mismatched(copies: dict[Path, Object]) -> dict[Path, Object]:
    """Pick the copies that differ from their objects."""
    matches = list(client.in_parallel(lambda path: _matches(path, copies[path]), copies))
    return {path: copies[path] for path, is_match in zip(copies, matches, strict=True) if not is_match}


def _matches(path: Path, found: Object) -> bool:
    """Say whether a copy matches its object: by the publisher's SHA-256, or else by the ETag."""
    files.sync(path)
    if path.stat().st_size != found.size:
        return False
    if found.sha256:
        return sha256_of(path) == found.sha256
    return _matches_etag(path, found)


def _matches_etag(path: Path, found: Object) -> bool:
    """Say whether a copy matches its object's ETag. It passes if the ETag cannot tell.

    The usual ETag is the object's MD5. After an upload in parts it is the MD5 of the parts' MD5s, and their count.
    """
    etag = _MD5_ETAG.fullmatch(found.etag or "")
    if not etag:
        return True

    def part_size(number: int) -> int:
        return int(client.head(found.url, PartNumber=number, IfMatch=found.etag)["ContentLength"])

    def matches_with(part_sizes: list[int]) -> bool:
        digest = _md5s(path, part_sizes)
        if etag["parts"]:
            digest = hashlib.md5(digest, usedforsecurity=False).digest()
        return digest.hex() == etag["md5"]

    count = int(etag["parts"] or 1)
    first_size = part_size(1) if count > 1 else found.size
    if matches_with([first_size] * count):
        return True
    if count > 1:  # parts need not be of one size, and not every server tells their sizes
        sizes = [part_size(number) for number in range(1, count + 1)]
        if sum(sizes) != found.size or matches_with(sizes):
            return True

    # The ETags of objects under KMS encryption, and in directory buckets, only look like MD5s.
    encryption = client.head(found.url, IfMatch=found.etag).get("ServerSideEncryption", "")
    return encryption.startswith("aws:") or found.url.bucket.endswith("--x-s3")


def _md5s(path: Path, sizes: Iterable[int]) -> bytes:
    """Join the MD5 digests of consecutive parts of a file."""
    digests = []
    with path.open("rb") as file:
        for size in sizes:
            md5 = hashlib.md5(usedforsecurity=False)
            while content := file.read(min(size, _MIB)):
                md5.update(content)
                size -= len(content)
            digests.append(md5.digest())
    return b"".join(digests)
