"""Which objects a URL stands for: one file, a published folder, or a folder that another tool uploaded."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from offrl.data.buckets import client
from offrl.data.buckets.client import DeniedError, MissingError
from offrl.data.buckets.manifest import MANIFEST, SHA256, is_of_edition, read_manifest
from offrl.data.buckets.urls import Url, is_plain, parse
from offrl.data.store.journal import journal_path
from offrl.errors import OffrlError
from offrl.files import PathLike


@dataclass(frozen=True)
class Object:
    url: Url
    size: int
    etag: str | None  # None in a published folder, whose objects never change
    sha256: str | None


def objects_of(url: Url) -> dict[str, Object]:
    """By the names of their copies, which begin with the URL's last part."""
    if found := _file(url):
        return found
    if not (inside := _published(url) or _uploaded(url)):
        raise OffrlError(f"{url} does not exist. Check the name, or put it there with `offrl publish`.")
    if nested := [name.removesuffix(f"/{MANIFEST}") for name in inside if name.endswith(f"/{MANIFEST}")]:
        raise OffrlError(f"{url} is a folder of published stores or runs. Name one, such as {url / nested[0]}.")
    if odd := [name for name in inside if not is_plain(name)]:
        raise OffrlError(f"{url} holds {odd[0]!r}, which cannot be a file's name. Delete or rename that object.")
    return {f"{url.name}/{name}": entry for name, entry in inside.items()}


def runs_under(given: PathLike) -> list[str]:
    """The URLs of the runs in a folder of runs, and none for anything else."""
    url = parse(given)
    if _file(url) or _published(url):
        return []
    runs = []
    for name in _uploaded(url):
        folder, _, last = name.rpartition("/")
        is_visible = folder and not any(part.startswith(".") for part in folder.split("/"))
        if is_visible and (last == "run.json" or (last == MANIFEST and "run.json" in _published(url / folder))):
            runs.append(str(url / folder))
    return runs


def _file(url: Url) -> dict[str, Object]:
    if not (found := _object(url)):
        return {}
    journal = Url(url.bucket, str(journal_path(Path(url.key))))
    if url.name.lower().endswith((".h5", ".hdf5")) and not found.sha256 and (unfinished := _object(journal)):
        return {url.name: found, journal.name: unfinished}
    return {url.name: found}


def _object(url: Url) -> Object | None:
    with suppress(MissingError, DeniedError):
        if (found := client.head(url))["ContentLength"]:  # some tools mark a folder with an empty object
            metadata = {name.lower(): value for name, value in found.get("Metadata", {}).items()}
            return Object(url, found["ContentLength"], found["ETag"], metadata.get(SHA256))
    return None


def _published(url: Url) -> dict[str, Object]:
    try:
        manifest, _ = read_manifest(url / MANIFEST)
    except (MissingError, DeniedError):
        return {}
    folder = url / manifest.edition
    return {name: Object(folder / name, file.size, None, file.sha256) for name, file in manifest.files.items()}


def _uploaded(url: Url) -> dict[str, Object]:
    found = client.objects_under(url)
    if MANIFEST in found:  # it was published just now, or else this says why it cannot be read
        read_manifest(url / MANIFEST)
        return _published(url)
    folders = {name[:place] for name in found for place, letter in enumerate(name) if letter == "/"}
    return {
        name: Object(url / name, entry["Size"], entry["ETag"], None)
        for name, entry in found.items()
        if not is_of_edition(name) and (entry["Size"] or name not in folders)  # some tools mark a folder so
    }
