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
_MARK, _DRAFT, _MAKING = "offrl-used", ".offrl-draft-", ".offrl-making-"
_ENTRY = re.compile(r"[0-9a-f]+/\d+\.bin|converted/[0-9a-f]{32}\.h5|facts/[0-9a-f]{32}\.json|downloads/[0-9a-f]{32}")
_KINDS = {".bin": "decoded", ".h5": "converted", ".json": "facts", "": "download"}


@dataclass(frozen=True)
class _Entry:
    path: Path
    size: int
    used: float
    source: str


def cache_folder() -> Path:
    if chosen := os.environ.get("OFFRL_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "offrl"


def cache_limit() -> int | None:
    text = os.environ.get("OFFRL_CACHE_LIMIT") or DEFAULT_LIMIT
    if text.strip().lower() == "none":
        return None
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?", text.strip().upper())):
        raise OffrlError(f'OFFRL_CACHE_LIMIT is "{text}", which is not a size. Set it like 500MB or 20GB, or to none.')
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def cache(clear: bool = False) -> dict[str, Any]:
    """The cache's `path`, its `limit` and size in `bytes`, and its `entries`, most recently used first.

    `clear=True` first deletes all that offrl put there, and `freed` is its size. Runs in progress are not disturbed:
    a download stays while a `Dataset` or `Run` of any process is using it.
    """
    limit, freed = cache_limit(), 0
    if clear and cache_folder().is_dir():
        try:
            with _locked():
                _remove_abandoned_drafts()
                freed = sum(map(_remove, _entries()))
        except OSError as error:
            raise OffrlError(f"Cannot clear {error.filename}: {error.strerror}. Check its permissions.") from error
    entries = [
        {"path": str(e.path), "kind": _KINDS[e.path.suffix], "bytes": e.size, "used": e.used, "source": e.source}
        for e in reversed(_entries())
    ]
    size = sum(entry["bytes"] for entry in entries)  # type: ignore[misc]
    return {"path": str(cache_folder()), "limit": limit, "bytes": size, "freed": freed, "entries": entries}


def mark_used(path: Path, source: Path | str) -> None:
    with suppress(OSError):  # a read-only cache still serves
        files.beside(path, _MARK).write_bytes(os.fsencode(_named(source)))


class Hold:
    """Marks an entry as used, and keeps it from being evicted or cleared for as long as this object lives."""

    def __init__(self, path: Path, source: str) -> None:
        path.parent.parent.mkdir(parents=True, exist_ok=True)
        with _locked():
            path.parent.mkdir(exist_ok=True)
            mark_used(path, source)
            descriptor = os.open(files.beside(path, _MARK), os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            with suppress(OSError):  # where there are no locks
                fcntl.flock(descriptor, fcntl.LOCK_SH)


@contextmanager
def sole_maker(path: Path) -> Iterator[None]:
    """Wait until no other process is making this entry, and have the others wait meanwhile."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with suppress(OSError):  # where there are no locks, each process makes its own
            lock = cache_folder() / f"{_MAKING}{path.parent.name}-{path.name}"
            stack.enter_context(files.file_lock(lock, fcntl.LOCK_EX))
        yield


def add(
    path: Path,
    source: Path | str,
    write: Callable[[Path], object],
    read: Callable[[Path], Value],
    verify: Callable[[Value], object] = lambda value: None,
) -> Value:
    """`read` an entry, which `write` first makes if need be. Of processes that want it at once, one makes it for all.

    An entry is made again if `read` or `verify` raises an `OffrlError` or `OSError` on it. A new one is written under
    a name of its own, and read before anyone can evict it.
    """
    limit = cache_limit()

    def reuse() -> Value:
        path.stat()
        verify(value := read(path))
        mark_used(path, source)
        return value

    with suppress(OffrlError, OSError):
        return reuse()
    with sole_maker(path):
        with suppress(OffrlError, OSError):
            return reuse()
        with _draft_folder() as folder:
            write(folder / path.name)
            with _locked():
                path.parent.mkdir(exist_ok=True)
                mark_used(path, source)
                (folder / path.name).replace(path)
                value = read(path)
                _tidy(None if path.suffix == ".json" else limit, path, source)  # a few bytes must not evict a store
    return value


def make_room(download: Path, url: str) -> None:
    """After a download: delete the other versions of it, and then what is past the limit."""
    with _locked():
        with suppress(OSError):
            for entry in _entries():
                if entry.path.parent.name == "downloads" and entry.path.name != download.name and entry.source == url:
                    _remove(entry)
        _tidy(cache_limit(), download, url)


def remembered(key: Any, source: Path, compute: Callable[[], Value]) -> Value:
    """What `compute` gave for this key before, or else gives now. Both must survive JSON unchanged."""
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
    with suppress(OSError):  # it can be computed again
        add(path, source, lambda draft: draft.write_text(json.dumps([value, digest([name, value])])), read)
    return value


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:32]


def _named(source: Path | str) -> str:
    """A string is a URL."""
    return source if isinstance(source, str) else str(source.absolute())


def _tidy(limit: int | None, newest: Path, source: Path | str) -> None:
    with suppress(OSError):
        _remove_abandoned_drafts()
        if limit is not None:
            _shrink(limit, newest, _named(source))


@contextmanager
def _locked() -> Iterator[None]:
    with files.folder_lock(cache_folder() / "entry", fcntl.LOCK_EX):
        yield


@contextmanager
def _draft_folder() -> Iterator[Path]:
    """Its file `alive` is locked for as long as its writer lives."""
    with tempfile.TemporaryDirectory(prefix=_DRAFT, dir=cache_folder()) as name, open(f"{name}/alive", "wb") as alive:
        with suppress(OSError):  # where there are no locks, no draft counts as abandoned
            fcntl.flock(alive, fcntl.LOCK_EX)
        yield Path(name)


def _remove_abandoned_drafts() -> None:
    for path in cache_folder().glob(f"{_MAKING}*"):
        with suppress(OSError), files.file_lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            pass  # letting go of it deletes it
    for path in cache_folder().glob(f"{_DRAFT}*/alive"):
        with suppress(OSError), path.open("r+b") as alive:
            if time.time() - path.stat().st_mtime > 60:  # a new one may not be locked yet
                fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path.parent)


def _entries() -> list[_Entry]:
    """Least recently used first."""
    entries = []
    for marker in cache_folder().glob(f"*/.*.{_MARK}"):
        path = marker.with_name(marker.name[1:].removesuffix(f".{_MARK}"))
        if _ENTRY.fullmatch(f"{path.parent.name}/{path.name}"):
            with suppress(OSError):
                size = files.size_on_disk(path)
                entries.append(_Entry(path, size, marker.stat().st_mtime, os.fsdecode(marker.read_bytes())))
    return sorted(entries, key=lambda entry: entry.used)


def _remove(entry: _Entry) -> int:
    """The bytes that were freed, which are none if the entry is held."""
    marker = files.beside(entry.path, _MARK)
    if _is_held(marker):
        gc.collect()  # a dropped dataset can linger in a cycle, such as a caught error's traceback
        if _is_held(marker):
            return 0
    files.remove(entry.path)
    marker.unlink(missing_ok=True)
    with suppress(OSError):  # it holds more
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
    """The newest entry, its sibling columns and its source stay past the limit, or each start would remake them."""
    entries = _entries()
    excess = sum(entry.size for entry in entries) - limit
    for entry in entries:
        is_sibling = newest.suffix == ".bin" and entry.path.parent == newest.parent
        if excess > 0 and not (is_sibling or entry.path == newest or str(entry.path.absolute()) == source):
            excess -= _remove(entry)
