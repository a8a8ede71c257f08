"""The user's cache folder: downloads, decoded columns, converted copies, and facts that took a long read to learn.

Each entry has a marker beside it. The marker says that the entry is offrl's to delete, and its time is the entry's
last use. Files are only ever renamed into place or unlinked, so a process that has one mapped keeps reading it.
A download is a folder whose files are opened by name at any time, so it stays while a process has a `Hold` on it.
"""

import fcntl
import gc
import hashlib
import json
import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from offrl import files
from offrl.errors import OffrlError

Value = TypeVar("Value")

DEFAULT_LIMIT = "20GB"
_MARKER_SUFFIX = "offrl-used"
_DRAFT_PREFIX = ".offrl-draft-"  # of a folder in which an entry is being written
_LOCK_PREFIX = ".offrl-making-"  # of the file that is locked meanwhile
_SECONDS_TO_LOCK_A_DRAFT = 60  # a draft younger than this may be alive and not locked yet
_ENTRY = re.compile(r"[0-9a-f]+/\d+\.bin|converted/[0-9a-f]{32}\.h5|facts/[0-9a-f]{32}\.json|downloads/[0-9a-f]{32}")
_KINDS = {".bin": "decoded", ".h5": "converted", ".json": "facts", "": "download"}  # by an entry's suffix


@dataclass(frozen=True)
class _Entry:
    """A file or folder that offrl put in the cache."""

    path: Path
    size: int  # in bytes
    used: float  # the time of its last use
    source: str  # the path or URL that it was made from

    def to_json(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "kind": _kind(self.path),
            "bytes": self.size,
            "used": self.used,
            "source": self.source,
        }


def cache_folder() -> Path:
    if chosen := os.environ.get("OFFRL_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "offrl"


def cache_limit() -> int | None:
    """Read the most bytes that the cache should hold from the environment. None is no limit."""
    text = os.environ.get("OFFRL_CACHE_LIMIT") or DEFAULT_LIMIT
    if text.strip().lower() == "none":
        return None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", text.strip().upper())
    if not match:
        raise OffrlError(f'OFFRL_CACHE_LIMIT is "{text}", which is not a size. Set it like 500MB or 20GB, or to none.')
    amount, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    power = "KMGT".index(prefix) + 1 if prefix else 0
    return int(float(amount) * base**power)


def cache(clear: bool = False) -> dict[str, Any]:
    """Describe the cache: its `path`, its `limit` and size in `bytes`, and its `entries`, most recently used first.

    `clear=True` first deletes all that offrl put there, and `freed` is its size. Runs in progress are not disturbed:
    a download stays while a `Dataset` or `Run` of any process is using it.
    """
    limit = cache_limit()
    freed = _clear() if clear else 0
    entries = _entries()
    return {
        "path": str(cache_folder()),
        "limit": limit,
        "bytes": sum(entry.size for entry in entries),
        "freed": freed,
        "entries": [entry.to_json() for entry in reversed(entries)],
    }


def _clear() -> int:
    """Delete every entry that is not held, and return the bytes that were freed."""
    if not cache_folder().is_dir():
        return 0
    try:
        with _locked():
            _remove_abandoned_drafts()
            return sum(_evict(entry) for entry in _entries())
    except OSError as error:
        raise OffrlError(f"Cannot clear {error.filename}: {error.strerror}. Check its permissions.") from error


def mark_used(path: Path, source: Path | str) -> None:
    """Record that an entry was used just now, and the path or URL that it was made from."""
    with suppress(OSError):  # a read-only cache still serves
        _marker(path).write_bytes(os.fsencode(_source_name(source)))


class Hold:
    """Marks an entry as used, and keeps it from being evicted or cleared for as long as this object lives."""

    def __init__(self, path: Path, source: str) -> None:
        path.parent.parent.mkdir(parents=True, exist_ok=True)
        with _locked():
            path.parent.mkdir(exist_ok=True)
            mark_used(path, source)
            descriptor = os.open(_marker(path), os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            files.lock_if_supported(descriptor, fcntl.LOCK_SH)


@contextmanager
def sole_maker(path: Path) -> Iterator[None]:
    """Wait until no other process is making this entry, and have the others wait meanwhile."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with suppress(OSError):  # where there are no locks, each process makes its own
            lock = cache_folder() / f"{_LOCK_PREFIX}{path.parent.name}-{path.name}"
            stack.enter_context(files.file_lock(lock, fcntl.LOCK_EX))
        yield


def add(
    path: Path,
    source: Path | str,
    write: Callable[[Path], object],
    read: Callable[[Path], Value],
    verify: Callable[[Value], object] = lambda value: None,
) -> Value:
    """Return what `read` makes of an entry, which `write` first makes if need be.

    Of processes that want it at once, one makes it for all. An entry is made again if `read` or `verify` raises an
    `OffrlError` or `OSError` on it. A new one is written under a name of its own, and read before anyone can evict it.
    """
    limit = cache_limit()
    if _kind(path) == "facts":  # a few bytes must not evict a store
        limit = None

    def reuse() -> Value:
        path.stat()  # raises if there is no such entry
        value = read(path)
        verify(value)
        mark_used(path, source)
        return value

    with suppress(OffrlError, OSError):
        return reuse()
    with sole_maker(path):
        with suppress(OffrlError, OSError):  # another process may have made it while this one waited
            return reuse()
        with _draft_folder() as folder:
            draft = folder / path.name
            write(draft)
            with _locked():
                path.parent.mkdir(exist_ok=True)
                mark_used(path, source)
                draft.replace(path)
                value = read(path)
                _tidy(limit, path, source)
    return value


def make_room(download: Path, url: str) -> None:
    """Delete the other versions of a new download, and then whatever is past the limit."""
    with _locked():
        with suppress(OSError):
            for entry in _entries():
                if _kind(entry.path) == "download" and entry.source == url and entry.path.name != download.name:
                    _evict(entry)
        _tidy(cache_limit(), download, url)


def remembered(key: Any, source: Path, compute: Callable[[], Value]) -> Value:
    """Return what `compute` gave for this key before, or else call it. Key and value must survive JSON unchanged."""
    name = digest([key, version("offrl")])
    path = cache_folder() / "facts" / f"{name}.json"

    def read(path: Path) -> Value:
        with suppress(ValueError, TypeError):
            value, checksum = json.loads(path.read_bytes())
            if checksum == digest([name, value]):
                return value
        raise OSError(f"{path} is damaged")

    with suppress(OSError):
        value = read(path)
        mark_used(path, source)
        return value

    value = compute()

    def write(draft: Path) -> None:
        draft.write_text(json.dumps([value, digest([name, value])]))

    with suppress(OSError):  # it can be computed again
        add(path, source, write, read)
    return value


def digest(content: Any) -> str:
    """Hash anything that JSON can hold into a name for an entry."""
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


def _kind(path: Path) -> str | None:
    return _KINDS.get(path.suffix)


def _marker(path: Path) -> Path:
    return files.beside(path, _MARKER_SUFFIX)


def _source_name(source: Path | str) -> str:
    """Name a source as a marker does. A string is a URL, and stays as it is."""
    return source if isinstance(source, str) else str(source.absolute())


def _tidy(limit: int | None, newest: Path, source: Path | str) -> None:
    """Delete abandoned drafts and shrink the cache to `limit`, as far as permissions allow."""
    with suppress(OSError):
        _remove_abandoned_drafts()
        if limit is not None:
            _shrink(limit, newest, _source_name(source))


@contextmanager
def _locked() -> Iterator[None]:
    """Keep other processes from adding, holding or evicting entries until the block ends."""
    with files.folder_lock(cache_folder() / "entry", fcntl.LOCK_EX):
        yield


@contextmanager
def _draft_folder() -> Iterator[Path]:
    """Yield a folder to write an entry in. Its file `alive` is locked for as long as its writer lives."""
    with (
        tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=cache_folder()) as name,
        open(f"{name}/alive", "wb") as alive,
    ):
        files.lock_if_supported(alive.fileno(), fcntl.LOCK_EX)  # without locks, no draft counts as abandoned
        yield Path(name)


def _remove_abandoned_drafts() -> None:
    """Delete the lock files and draft folders that killed processes left."""
    for path in cache_folder().glob(f"{_LOCK_PREFIX}*"):
        with suppress(OSError), files.file_lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            pass  # letting go of it deletes it
    for path in cache_folder().glob(f"{_DRAFT_PREFIX}*/alive"):
        with suppress(OSError), path.open("r+b") as alive:
            if time.time() - path.stat().st_mtime > _SECONDS_TO_LOCK_A_DRAFT:
                fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path.parent)


def _entries() -> list[_Entry]:
    """List the entries, least recently used first."""
    entries = []
    for marker in cache_folder().glob(f"*/.*.{_MARKER_SUFFIX}"):
        path = marker.with_name(marker.name.removeprefix(".").removesuffix(f".{_MARKER_SUFFIX}"))
        if _ENTRY.fullmatch(f"{path.parent.name}/{path.name}"):
            with suppress(OSError):
                size = files.size_on_disk(path)
                used = marker.stat().st_mtime
                source = os.fsdecode(marker.read_bytes())
                entries.append(_Entry(path, size, used, source))
    return sorted(entries, key=lambda entry: entry.used)


def _evict(entry: _Entry) -> int:
    """Delete an entry unless it is held, and return the bytes that were freed."""
    marker = _marker(entry.path)
    if _is_held(marker):
        gc.collect()  # a dropped dataset can linger in a cycle, such as a caught error's traceback
        if _is_held(marker):
            return 0
    files.remove(entry.path)
    marker.unlink(missing_ok=True)
    with suppress(OSError):  # the folder holds other entries
        entry.path.parent.rmdir()
    return entry.size


def _is_held(marker: Path) -> bool:
    try:
        with marker.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _shrink(limit: int, newest: Path, source: str) -> None:
    """Evict the least recently used entries until the cache is within `limit`.

    The newest entry, its sibling columns and its source stay past the limit, or each start would remake them.
    """
    entries = _entries()
    excess = sum(entry.size for entry in entries) - limit
    for entry in entries:
        if excess <= 0:
            return
        is_sibling = _kind(newest) == "decoded" and entry.path.parent == newest.parent
        is_source = str(entry.path.absolute()) == source
        if not (entry.path == newest or is_sibling or is_source):
            excess -= _evict(entry)
