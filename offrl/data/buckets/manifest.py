"""How a published folder lies in a bucket. docs/formats.md is the reference.

Each publication puts its files into a subfolder of its own, an edition. The manifest names the current one.
"""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from offrl.data.buckets import client
from offrl.data.buckets.urls import Url, is_plain
from offrl.errors import OffrlError

FORMAT_VERSION = 1
MANIFEST = "offrl.json"
SHA256 = "offrl-sha256"  # in the metadata of a file that is published as one object
EDITION = re.compile(r"v(?P<number>\d+)-[0-9a-f]{32}")  # a serial number, and a hash of the files


@dataclass(frozen=True)
class File:
    """What a manifest says about one file."""

    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    """The list of an edition's files, by relative name."""

    edition: str  # the folder that holds the files
    files: dict[str, File]

    @staticmethod
    def of(files: dict[str, File], number: int) -> "Manifest":
        """Make the manifest of edition `number`.

        The same files get the same folder, so a publisher finds what a killed one had uploaded.
        """
        content = json.dumps([(name, file.sha256) for name, file in sorted(files.items())])
        return Manifest(f"v{number}-{hashlib.sha256(content.encode()).hexdigest()[:32]}", files)

    @property
    def number(self) -> int:
        """The edition's serial number, counted from 1."""
        return int(self.edition.removeprefix("v").partition("-")[0])

    def to_bytes(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}).encode()


def read_manifest(url: Url) -> tuple[Manifest, str]:
    """Download and check a manifest, and return it with its ETag."""
    text, etag = client.get(url)
    try:
        content = json.loads(text)
        version = content["format_version"]
        if version <= FORMAT_VERSION:
            return _from_json(content), etag
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise OffrlError(f"{url} is damaged, or is not offrl's. Delete it, and publish again.") from None
    raise OffrlError(f"{url} has format version {version}, and this offrl reads up to {FORMAT_VERSION}. Upgrade offrl.")


def _from_json(content: dict[str, Any]) -> Manifest:
    files = {name: File(entry["size"], entry["sha256"]) for name, entry in content["files"].items()}
    are_sound = all(_is_sound(name, file) for name, file in files.items())
    if not (files and are_sound and EDITION.fullmatch(content["edition"])):
        raise ValueError("malformed manifest")
    return Manifest(content["edition"], files)


def _is_sound(name: str, file: File) -> bool:
    has_size = type(file.size) is int and 0 <= file.size < 1 << 63
    return is_plain(name) and has_size and bool(re.fullmatch("[0-9a-f]{64}", file.sha256))


def is_of_edition(name: str) -> bool:
    """Say whether an object belongs to a publication, finished or not, and so means nothing without a manifest."""
    return any(EDITION.fullmatch(part) for part in name.removesuffix(".json").split("/"))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
