"""Changing files so that a crash leaves the old state or the new one, never a mixture, and locking them.

The locks are plain `flock` calls: `filelock` cannot lock a folder or a read-only file, nor take a shared `flock`.
"""

import errno
import fcntl
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

from offrl.errors import OffrlError

PathLike: TypeAlias = str | os.PathLike[str]

SECONDS_TO_APPEAR = 10.0  # for what another machine wrote to a network file system
DOWNLOAD_MARK = ".offrl-download"  # holds the URL that its folder has a copy of
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SCHEMES = "s3|s3a|gs|gcs|az|abfss?|hf|https?"


def is_url(given: object) -> bool:
    """Say whether `given` is a URL, or what `Path` makes of one, which has a single slash."""
    text = os.fspath(given) if isinstance(given, str | os.PathLike) else ""
    return bool(re.match(rf"[a-z][a-z\d+]+://|({_SCHEMES}):/", text, re.IGNORECASE))


def check_writable(*outputs: PathLike | None) -> None:
    """Refuse an output that is a URL, even one that was made an absolute `Path`, or lies in the download of one."""
    for out in filter(None, outputs):
        if is_url(out) or re.search(rf"(^|/)({_SCHEMES}):(/|$)", os.fspath(out), re.IGNORECASE):
            raise OffrlError(  # without the URL, which may hold a secret
                "An output cannot be a URL. Write to a local path, then upload a store or a run with "
                "`offrl publish PATH s3://BUCKET/NAME`."
            )
        for folder in Path(out).resolve().parents:
            mark = folder / DOWNLOAD_MARK
            if os.path.isfile(mark):
                raise OffrlError(
                    f"Cannot write into the cached copy of {mark.read_text()}. Copy it out of {folder} to change it."
                )


def beside(path: Path, suffix: str) -> Path:
    """Name a hidden neighbour of `path`. It is on the same file system, so it can be renamed onto `path`."""
    return path.with_name(f".{path.name}.{suffix}")


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def start_syncing(descriptor: int, offset: int, length: int) -> None:
    """Begin to write these bytes to the disk, on Linux, so that `sync` has less to wait for. Length 0 is all."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def discard(path: Path) -> None:
    """Remove a folder so that half of it is never seen under its name."""
    hidden = beside(path, "old")
    remove(hidden)
    with suppress(FileNotFoundError):
        path.rename(hidden)
    remove(hidden)


def lock_if_supported(descriptor: int, mode: int) -> None:
    """Wait for an `flock`, or go on without one where the file system has none, as some network ones do not."""
    with suppress(OSError):
        fcntl.flock(descriptor, mode)


@contextmanager
def folder_lock(path: Path, mode: int) -> Iterator[None]:
    """Wait for, and hold, an `flock` on the folder that `path` is in. That works even when it is read-only."""
    descriptor = os.open(path.parent, os.O_RDONLY)
    try:
        lock_if_supported(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def publish(draft: Path, path: Path) -> None:
    """Rename a finished file or folder to `path`, replacing what is there."""
    if path.is_dir():
        _replace_folder(draft, path)
    else:
        os.replace(draft, path)
    sync(path.parent)


def _replace_folder(draft: Path, path: Path) -> None:
    # No portable call swaps folders, so the old one steps aside until the new one is in place.
    replaced = beside(path, "replaced")
    remove(replaced)
    with folder_lock(path, fcntl.LOCK_EX):
        try:
            os.replace(path, replaced)
            os.replace(draft, path)
        except BaseException:
            if not path.exists():
                os.replace(replaced, path)
            raise
    os.replace(replaced, draft)  # `recover` must never find half of it
    remove(draft)


def recover(path: Path) -> None:
    """Put back a folder that had stepped aside when `publish` was killed."""
    if path.exists():
        return
    replaced = beside(path.resolve(), "replaced")
    if not replaced.is_dir():
        return
    try:
        with folder_lock(replaced, fcntl.LOCK_EX):
            if not path.exists():  # or else the writer was alive, and has finished
                os.replace(replaced, path.resolve())
    except OSError as error:
        raise OffrlError(
            f"An interrupted overwrite left {path} as {replaced}, and it cannot be renamed back: {error.strerror}. "
            "Rename or copy it yourself."
        ) from error


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a hidden name to write a file or folder under. It becomes `path` if the block ends well."""
    draft = beside(path, "draft")
    try:
        remove(draft)
        yield draft
        for written in [*draft.rglob("*"), draft]:
            sync(written)
        publish(draft, path)
    except OSError as error:
        raise OffrlError(f"Cannot write {path}: {error.strerror or error}. What was there is unchanged.") from error
    finally:
        remove(draft)


def wait_until(condition: Callable[[], bool]) -> bool:
    """Say whether `condition` holds now or soon. A network file system is slow to show what another machine wrote."""
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.1)
    return True


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse an output that cannot be written, or that exists and may not be replaced."""
    check_writable(path)
    if path.exists() and not overwrite:
        raise OffrlError(f"{path} exists. Choose another name, or pass --overwrite to replace it.")


def overlap(one: PathLike, other: PathLike) -> bool:
    """Say whether two paths are the same place, or one lies within the other."""
    one = Path(one).resolve()
    other = Path(other).resolve()
    return one.is_relative_to(other) or other.is_relative_to(one)


def check_apart(out: Path, source: object) -> None:
    """Refuse an output that would replace, or lie within, what it is made from."""
    if isinstance(source, Path) and overlap(out, source):
        raise OffrlError(f"Writing {out} would change {source}, which it is made from. Choose another name.")


def size_on_disk(path: Path) -> int:
    """Count the bytes of a file, or of the files in a folder that are not hidden."""
    paths = path.rglob("[!.]*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in paths if file.is_file())


@contextmanager
def naming_when_full(path: Path) -> Iterator[None]:
    """Make an error for lack of room name `path`. One that is raised by writing to an open file names nothing."""
    try:
        yield
    except OSError as error:
        if error.errno in NO_ROOM and error.filename is None:
            error.filename = str(path)
        raise


def write_file(path: Path, content: bytes) -> None:
    """Replace a file's content all at once, and wait until it is on the disk."""
    draft = beside(path, "draft")
    try:
        draft.write_bytes(content)
        sync(draft)
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    write_file(path, json.dumps(content, indent=2).encode() + b"\n")


@contextmanager
def file_lock(path: Path, mode: int) -> Iterator[None]:
    """Hold an `flock` on a file that exists only for that. The lock dies with its process."""
    while True:
        with path.open("a+b") as lock:
            fcntl.flock(lock, mode)
            if not _is_at(lock.fileno(), path):  # the last holder deleted the file that we opened
                continue
            try:
                yield
                return
            finally:
                with suppress(OSError):  # others share the lock, and the last of them deletes it
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if _is_at(lock.fileno(), path):
                        path.unlink()


def _is_at(descriptor: int, path: Path) -> bool:
    """Say whether an open file is still the one that `path` names."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Keep any other writer of `path` out until the block ends, or raise if there is one already."""
    check_writable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        try:
            stack.enter_context(file_lock(beside(path.resolve(), "lock"), fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            raise OffrlError(
                f"{path} is being written by another writer, or published. Wait for it to finish."
            ) from None
        yield


@contextmanager
def no_writer(path: Path) -> Iterator[None]:
    """Refuse `path` if it is being written, and keep writers out meanwhile. Readers can do so together."""
    lock = beside(path.resolve(), "lock")
    mode = fcntl.LOCK_SH | fcntl.LOCK_NB
    with ExitStack() as stack:
        try:
            if os.access(lock.parent, os.W_OK):
                stack.enter_context(file_lock(lock, mode))
            elif lock.exists():
                file = stack.enter_context(lock.open("rb"))
                fcntl.flock(file, mode)
        except BlockingIOError:
            raise OffrlError(f"{path} is being written. Wait for that to finish.") from None
        yield
