"""Which objects a URL stands for: one file, a published folder, or a folder that another tool uploaded."""

from dataclasses import dataclass
from pathlib import Path

from offrl.data.buckets import client
from offrl.data.buckets.client import DeniedError, MissingError
from offrl.data.buckets.manifest import MANIFEST, SHA256, is_of_edition, read_manifest
from offrl.data.buckets.urls import Url, is_plain, parse
from offrl.data.store.backend import SUFFIXES
from offrl.data.store.journal import journal_path
from offrl.errors import OffrlError
from offrl.files import PathLike


@dataclass(frozen=True)
class Object:
    """One version of an object in a bucket, with what its download can be verified by."""

    url: Url
    size: int
    etag: str | None  # None in a published folder, whose objects never change
    sha256: str | None


def objects_of(url: Url) -> dict[str, Object]:
    """List the objects that a URL stands for, by the names of their copies, which begin with the URL's last part."""
    if found := _single_file(url):
        return found
    inside = _published_folder(url) or _plain_folder(url)
    if not inside:
        raise OffrlError(f"{url} does not exist. Check the name, or put it there with `offrl publish`.")
    if nested := [name.removesuffix(f"/{MANIFEST}") for name in inside if name.endswith(f"/{MANIFEST}")]:
        raise OffrlError(f"{url} is a folder of published stores or runs. Name one, such as {url / nested[0]}.")
    if unsafe := [name for name in inside if not is_plain(name)]:
        raise OffrlError(f"{url} holds {unsafe[0]!r}, which cannot be a file's name. Delete or rename that object.")
    return {f"{url.name}/{name}": entry for name, entry in inside.items()}


def runs_under(given: PathLike) -> list[str]:
    """List the URLs of the runs in a folder of runs. Anything else has none."""
    url = parse(given)
    if _single_file(url) or _published_folder(url):
        return []
    runs = []
    for name in _plain_folder(url):
        folder, _, file = name.rpartition("/")
        if not folder or any(part.startswith(".") for part in folder.split("/")):
            continue
        if file == "run.json" or (file == MANIFEST and "run.json" in _published_folder(url / folder)):
            runs.append(str(url / folder))
    return runs


def _single_file(url: Url) -> dict[str, Object]:
    """List the object at `url`, if there is one, and the journal of an HDF5 store that was copied in mid-commit."""
    found = _object(url)
    if found is None:
        return {}
    objects = {url.name: found}
    is_published = bool(found.sha256)
    if url.name.lower().endswith(SUFFIXES["hdf5"]) and not is_published:
        journal_url = Url(url.bucket, str(journal_path(Path(url.key))))
        if journal := _object(journal_url):
            objects[journal_url.name] = journal
    return objects


def _object(url: Url) -> Object | None:
    found = client.find(url)
    if found is None or not found["ContentLength"]:  # some tools mark a folder with an empty object
        return None
    return Object(url, found["ContentLength"], found["ETag"], client.metadata_of(found).get(SHA256))


def _published_folder(url: Url) -> dict[str, Object]:
    """List the files of the current edition by relative name, if `url` has a manifest."""
    try:
        manifest, _ = read_manifest(url / MANIFEST)
    except (MissingError, DeniedError):
        return {}
    folder = url / manifest.edition
    return {name: Object(folder / name, file.size, None, file.sha256) for name, file in manifest.files.items()}


def _plain_folder(url: Url) -> dict[str, Object]:
    """List the files that another tool uploaded under `url`, by relative name."""
    found = client.objects_under(url)
    if MANIFEST in found:  # it was published a moment ago, or else this says why it cannot be read
        read_manifest(url / MANIFEST)
        return _published_folder(url)

    folders = {name[:place] for name in found for place, letter in enumerate(name) if letter == "/"}
    objects = {}
    for name, entry in found.items():
        marks_a_folder = name in folders and not entry["Size"]  # as some tools do
        if not marks_a_folder and not is_of_edition(name):
            objects[name] = Object(url / name, entry["Size"], entry["ETag"], sha256=None)
    return objects
