"""How a published folder lies in a bucket. docs/formats.md is the reference."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from offrl.data.buckets import client
from offrl.data.buckets.urls import Url, is_plain
from offrl.errors import OffrlError

FORMAT_VERSION = 1
MANIFEST = "offrl.json"
SHA256 = "offrl-sha256"  # in the metadata of a file that is published as one object
EDITION = re.compile(r"v(\d+)-[0-9a-f]{32}")


@dataclass(frozen=True)
class File:
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    edition: str  # the folder that holds the files
    files: dict[str, File]

    @staticmethod
    def of(files: dict[str, File], number: int) -> "Manifest":
        """The same files get the same folder, so a publisher finds what a killed one had uploaded."""
        content = json.dumps([(name, file.sha256) for name, file in sorted(files.items())])
        return Manifest(f"v{number}-{hashlib.sha256(content.encode()).hexdigest()[:32]}", files)

    @property
    def number(self) -> int:
        return int(self.edition[1:].partition("-")[0])

    def to_bytes(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}).encode()


def read_manifest(url: Url) -> tuple[Manifest, str]:
    """With its ETag."""
    text, etag = client.get(url)
    try:
        content = json.loads(text)
        if (found := content["format_version"]) <= FORMAT_VERSION:
            files = {name: File(entry["size"], entry["sha256"]) for name, entry in content["files"].items()}
            if not (files and EDITION.fullmatch(content["edition"]) and all(map(_is_sound, files, files.values()))):
                raise ValueError
            return Manifest(content["edition"], files), etag
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise OffrlError(f"{url} is damaged, or is not offrl's. Delete it, and publish again.") from None
    raise OffrlError(f"{url} has format version {found}, and this offrl reads up to {FORMAT_VERSION}. Upgrade offrl.")


def _is_sound(name: str, file: File) -> bool:
    has_size = type(file.size) is int and 0 <= file.size < 1 << 63
    return is_plain(name) and has_size and bool(re.fullmatch("[0-9a-f]{64}", file.sha256))


def is_of_edition(name: str) -> bool:
    """Whether an object belongs to a publication, finished or not, and so means nothing without a manifest."""
    return any(EDITION.fullmatch(part) for part in name.removesuffix(".json").split("/"))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
