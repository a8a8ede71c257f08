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
from offrl.data.buckets.client import ChangedError, MissingError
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
    """Refuse a URL that holds what offrl did not publish, or that is taken and may not be overwritten."""
    names = [name for name in client.objects_under(url) if not is_of_edition(name)]
    is_object = client.find(url) is not None
    if is_folder:
        is_taken = MANIFEST in names
        is_foreign = is_object or (bool(names) and not is_taken)
    else:
        is_taken = is_object
        is_foreign = bool(names)
    if is_foreign:
        raise OffrlError(f"{url} holds other objects, which offrl will not replace. Choose another name.")
    if is_taken and not overwrite:
        raise _taken(url)


def upload_file(path: Path, url: Url, overwrite: bool, sent: Sent) -> None:
    """Publish a file as one object, with its SHA-256 in the object's metadata."""
    metadata = {SHA256: sha256_of(path)}
    try:
        client.put_file(url, path, sent, overwrite=overwrite, Metadata=metadata)
    except ChangedError:
        headers = client.find(url)
        if headers is None or client.metadata_of(headers) != metadata:  # else the answer to our own write was lost
            raise _overtaken(url) from None


def upload_folder(paths: dict[str, Path], url: Url, overwrite: bool, sent: Sent) -> None:
    """Publish files, given by their relative names, as the next edition of a folder."""
    previous, previous_etag = _current_manifest(url)
    if previous and not overwrite:
        raise _taken(url)
    files = {name: File(path.stat().st_size, sha256_of(path)) for name, path in paths.items()}
    manifest = Manifest.of(files, previous.number + 1 if previous else 1)

    client.put(url / f"{manifest.edition}.json", manifest.to_bytes())  # first, to say which objects are offrl's
    _upload_missing(paths, url / manifest.edition, files, sent)
    _make_current(url, manifest, previous_etag)
    try:
        _delete_older(url, manifest.number)
    except OffrlError as error:
        notify(f"{url} is published, but what it replaced still takes up room. {error}")


def _make_current(url: Url, manifest: Manifest, previous_etag: str | None) -> None:
    """Write the manifest if the previous one is still there. If another publisher was quicker, clean up and raise."""
    condition = {"IfMatch": previous_etag} if previous_etag else {"IfNoneMatch": "*"}
    with suppress(ChangedError, MissingError):
        _, etag = _current_manifest(url)
        if etag == previous_etag:  # for servers that ignore conditions
            client.put(url / MANIFEST, manifest.to_bytes(), **condition)
            return

    winner, _ = _current_manifest(url)
    if winner == manifest:  # the answer to our own write was lost, or someone published the same files
        return
    if winner and winner.number >= manifest.number:
        with suppress(OffrlError):
            _delete_edition(url, manifest)
    raise _overtaken(url)


def _upload_missing(paths: dict[str, Path], folder: Url, files: dict[str, File], sent: Sent) -> None:
    """Upload the files that an edition's folder lacks: small ones side by side, and large ones in turn, in parts."""
    sizes_there = {name: entry["Size"] for name, entry in client.objects_under(folder).items()}
    missing = [name for name, file in files.items() if sizes_there.get(name) != file.size]
    small = [name for name in missing if files[name].size <= client.BLOCK_BYTES]
    large = sorted(set(missing) - set(small))
    done = sum(files[name].size for name in files.keys() - missing)

    def upload_whole(name: str) -> int:
        content = paths[name].read_bytes()
        if hashlib.sha256(content).hexdigest() != files[name].sha256:
            raise OffrlError(f"{paths[name]} changed while it was being published. Publish it again.")
        client.put(folder / name, content)
        return len(content)

    def report_part(count: int) -> None:
        sent(done + count)

    with closing(client.in_parallel(upload_whole, small)) as sizes:
        for size in sizes:
            done += size
            sent(done)
    for name in large:
        client.put_file(folder / name, paths[name], report_part)
        done += files[name].size


def _delete_older(url: Url, number: int) -> None:
    """Delete the editions whose numbers are below `number`."""
    for name in client.objects_under(url):
        if not name.endswith(".json"):
            continue
        edition = EDITION.fullmatch(name.removesuffix(".json"))
        if edition and int(edition["number"]) < number:
            with suppress(MissingError):  # another publisher was quicker
                old, _ = read_manifest(url / name)
                if old.edition == edition.group():
                    _delete_edition(url, old)


def _delete_edition(url: Url, manifest: Manifest) -> None:
    """Delete only the objects that an edition lists, and the list last, so that the next publisher can finish this."""
    list(client.in_parallel(client.delete, (url / manifest.edition / name for name in manifest.files)))
    client.delete(url / f"{manifest.edition}.json")


def _current_manifest(url: Url) -> tuple[Manifest, str] | tuple[None, None]:
    """Read the manifest of a published folder and its ETag, if there is one."""
    with suppress(MissingError):
        return read_manifest(url / MANIFEST)
    return None, None


def _taken(url: Url) -> OffrlError:
    return OffrlError(f"{url} exists. Choose another name, or pass --overwrite to replace it.")


def _overtaken(url: Url) -> OffrlError:
    return OffrlError(f"Someone else published {url} meanwhile. To replace theirs, publish again with --overwrite.")
