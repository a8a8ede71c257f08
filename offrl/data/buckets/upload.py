"""Putting a file or a folder into a bucket, so that it appears all at once.

A file is one object. A folder's files go into an edition of their own, and one conditional write of the manifest
then makes that the current one. It can only follow the edition that was current when its publisher began, so an
edition with a lower number than the current one will never be needed again.
"""

import hashlib
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from offrl.data.buckets import client
from offrl.data.buckets.client import ChangedError, DeniedError, MissingError
from offrl.data.buckets.manifest import (
    EDITION,
    MANIFEST,
    SHA256,
    File,
    Manifest,
    is_of_edition,
    read_manifest,
    sha256_of,
)
from offrl.data.buckets.urls import Url
from offrl.errors import OffrlError, notify

Sent = Callable[[int], object]
"""Takes the bytes that are uploaded so far."""


def check_free(url: Url, is_folder: bool, overwrite: bool) -> None:
    names = [name for name in client.objects_under(url) if not is_of_edition(name)]
    is_object = _head(url) is not None
    if is_folder:
        is_taken = MANIFEST in names
        is_foreign = is_object or (bool(names) and not is_taken)
    else:
        is_taken, is_foreign = is_object, bool(names)
    if is_foreign:
        raise OffrlError(f"{url} holds other objects, which offrl will not replace. Choose another name.")
    if is_taken and not overwrite:
        raise _taken(url)


def upload_file(path: Path, url: Url, overwrite: bool, sent: Sent) -> None:
    metadata = {SHA256: sha256_of(path)}
    try:
        client.put_file(url, path, sent, overwrite=overwrite, Metadata=metadata)
    except ChangedError:
        if _head(url) != metadata:  # else the answer to our own write was lost
            raise _overtaken(url) from None


def upload_folder(paths: dict[str, Path], url: Url, overwrite: bool, sent: Sent) -> None:
    before, etag = _current(url)
    if before and not overwrite:
        raise _taken(url)
    files = {name: File(path.stat().st_size, sha256_of(path)) for name, path in paths.items()}
    manifest = Manifest.of(files, before.number + 1 if before else 1)
    client.put(url / f"{manifest.edition}.json", manifest.to_bytes())  # first, to say which objects are offrl's
    _send(paths, url / manifest.edition, files, sent)
    try:
        if _current(url)[1] != etag:  # for servers that ignore conditions
            raise ChangedError
        client.put(url / MANIFEST, manifest.to_bytes(), **({"IfMatch": etag} if etag else {"IfNoneMatch": "*"}))
    except (ChangedError, MissingError):
        if (winner := _current(url)[0]) != manifest:
            if winner and winner.number >= manifest.number:
                with suppress(OffrlError):
                    _delete(url, manifest)
            raise _overtaken(url) from None
    try:
        _delete_older(url, manifest.number)
    except OffrlError as error:
        notify(f"{url} is published, but what it replaced still takes up room. {error}")


def _send(paths: dict[str, Path], folder: Url, files: dict[str, File], sent: Sent) -> None:
    there = {name: entry["Size"] for name, entry in client.objects_under(folder).items()}
    wanted = [name for name, file in files.items() if there.get(name) != file.size]
    done = sum(files[name].size for name in files.keys() - wanted)

    def send_whole(name: str) -> int:
        if hashlib.sha256(content := paths[name].read_bytes()).hexdigest() != files[name].sha256:
            raise OffrlError(f"{paths[name]} changed while it was being published. Publish it again.")
        client.put(folder / name, content)
        return len(content)

    small = [name for name in wanted if files[name].size <= client.BLOCK_BYTES]
    with closing(client.in_parallel(send_whole, small)) as sizes:
        for size in sizes:
            sent(done := done + size)
    for name in sorted(set(wanted) - set(small)):
        client.put_file(folder / name, paths[name], lambda count: sent(done + count))  # noqa: B023
        done += files[name].size


def _delete_older(url: Url, number: int) -> None:
    for name in client.objects_under(url):
        edition = name.endswith(".json") and EDITION.fullmatch(name.removesuffix(".json"))
        if edition and int(edition[1]) < number:
            with suppress(MissingError):  # another publisher was quicker
                if (old := read_manifest(url / name)[0]).edition == edition[0]:
                    _delete(url, old)


def _delete(url: Url, manifest: Manifest) -> None:
    """Only the objects that an edition lists, and the list last, so that the next publisher can finish this."""
    list(client.in_parallel(client.delete, (url / manifest.edition / name for name in manifest.files)))
    client.delete(url / f"{manifest.edition}.json")


def _current(url: Url) -> tuple[Manifest, str] | tuple[None, None]:
    with suppress(MissingError):
        return read_manifest(url / MANIFEST)
    return None, None


def _head(url: Url) -> dict[str, str] | None:
    """An object's metadata, if it exists."""
    with suppress(MissingError, DeniedError):
        return {name.lower(): value for name, value in client.head(url).get("Metadata", {}).items()}
    return None


def _taken(url: Url) -> OffrlError:
    return OffrlError(f"{url} exists. Choose another name, or pass --overwrite to replace it.")


def _overtaken(url: Url) -> OffrlError:
    return OffrlError(f"Someone else published {url} meanwhile. To replace theirs, publish again with --overwrite.")
