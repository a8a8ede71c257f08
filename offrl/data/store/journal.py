"""All-or-nothing changes to one file, for HDF5, which has no protection against a crash of its own.

A transaction sends writes past the file's old end straight to disk, where they harm nothing, and holds
back the others. To commit, it saves the bytes that those will replace in a journal, applies them, and
deletes the journal. While a journal exists, the true content is the file with the saved bytes put back.
"""

import fcntl
import hashlib
import io
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from offrl import files
from offrl.errors import OffrlError

_ENTRY = struct.Struct("<QQ")  # offset and length; the old and the new bytes follow


class _Change(NamedTuple):
    offset: int
    old: bytes
    new: bytes


def journal_path(path: Path) -> Path:
    # Not hidden: after a crash it has to travel with the file.
    return path.with_name(path.name + "-journal")


def _write_all(descriptor: int, content: bytes, offset: int) -> None:
    done = 0
    while done < len(content):
        done += os.pwrite(descriptor, content[done:], offset + done)


def _read_journal(path: Path, descriptor: int) -> list[_Change]:
    """The changes of an unfinished commit, once it is certain that they belong to this file."""
    journal = journal_path(path)
    try:
        content = journal.read_bytes()
    except FileNotFoundError:
        return []
    body, position, changes = content[:-32], 0, []
    if hashlib.sha256(body).digest() != content[-32:]:
        raise OffrlError(f"{journal} is damaged, so {path} cannot be recovered. Restore it from a copy.")
    while position < len(body):
        offset, length = _ENTRY.unpack_from(body, position)
        start = position + _ENTRY.size
        position = start + 2 * length
        changes.append(_Change(offset, body[start : start + length], body[start + length : position]))
    for change in changes:
        found = os.pread(descriptor, len(change.old), change.offset)
        now, old, new = (np.frombuffer(part, np.uint8) for part in (found, change.old, change.new))
        if len(now) != len(old) or not ((now == old) | (now == new)).all():
            raise OffrlError(f"{journal} belongs to another file than {path}. Move the journal away.")
    return changes


def roll_back(path: Path) -> None:
    """Undo a commit that did not finish, if there is one. Only the sole writer may call this."""
    if not journal_path(path).exists():
        return
    with files.folder_lock(path, fcntl.LOCK_EX), path.open("r+b", buffering=0) as file:
        for change in _read_journal(path, file.fileno()):
            _write_all(file.fileno(), change.old, change.offset)
        os.fsync(file.fileno())
        journal_path(path).unlink()
        files.sync(path.parent)


class PatchedFile(io.RawIOBase):
    """A file with some byte ranges replaced in memory, in the form that h5py's file-object driver takes."""

    def __init__(self, path: Path, flags: int) -> None:
        self.descriptor = -1
        self.descriptor = os.open(path, flags)
        self.patches: list[tuple[int, bytes]] = []
        self.size = os.fstat(self.descriptor).st_size
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, length = self._position, len(buffer)
        content = bytearray(os.pread(self.descriptor, length, start).ljust(length, b"\0"))
        for offset, patch in self.patches:
            low, high = max(start, offset), min(start + length, offset + len(patch))
            if low < high:
                content[low - start : high - start] = patch[low - offset : high - offset]
        memoryview(buffer).cast("B")[:] = content
        self._position += length
        return length

    def close(self) -> None:
        if not self.closed and self.descriptor >= 0:
            os.close(self.descriptor)
        super().close()


@contextmanager
def committed_content(path: Path) -> Iterator[PatchedFile]:
    """The file as of its last commit, without writing to it. Commits wait until the block ends."""
    with files.folder_lock(path, fcntl.LOCK_SH), PatchedFile(path, os.O_RDONLY) as file:
        file.patches = [(change.offset, change.old) for change in _read_journal(path, file.descriptor)]
        yield file


class Transaction(PatchedFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, os.O_RDWR)
        self._path, self._old_size = path, self.size
        # An error raised inside a write can crash the HDF5 library, so it waits here for `check`.
        self._error: OSError | KeyboardInterrupt | None = None

    def write(self, buffer: Any) -> int:
        content, start = bytes(buffer), self._position
        held = min(max(self._old_size - start, 0), len(content))
        if self._error is None:
            try:
                _write_all(self.descriptor, content[held:], start + held)
                if len(content) - held >= 1 << 18:
                    files.start_syncing(self.descriptor, start + held, len(content) - held)
            except (OSError, KeyboardInterrupt) as error:
                self._error = error
        if self._error is not None:
            held = len(content)
        if held:
            self.patches.append((start, content[:held]))
        self._position += len(content)
        self.size = max(self.size, self._position)
        return len(content)

    def truncate(self, size: int | None = None) -> int:
        # Never shrink: a reader that has mapped the end would die of SIGBUS.
        self.size = max(self.size, self._position if size is None else size)
        return self.size

    def check(self) -> None:
        if self._error is not None:
            raise self._error

    def commit(self) -> None:
        self.check()
        os.ftruncate(self.descriptor, self.size)
        os.fsync(self.descriptor)
        changes = []
        for offset, length in sorted({(offset, len(patch)) for offset, patch in self.patches}):
            self.seek(offset)
            changes.append(_Change(offset, os.pread(self.descriptor, length, offset), self.read(length)))
        body = b"".join(_ENTRY.pack(offset, len(old)) + old + new for offset, old, new in changes)
        with files.folder_lock(self._path, fcntl.LOCK_EX):
            files.write_file(journal_path(self._path), body + hashlib.sha256(body).digest())
            self._old_size = self.size  # the new end may be referred to from here on, so `abort` keeps it
            for change in changes:
                _write_all(self.descriptor, change.new, change.offset)
            os.fsync(self.descriptor)
            journal_path(self._path).unlink()
            files.sync(self._path.parent)
        self.close()

    def abort(self) -> None:
        with suppress(OSError):  # if this fails too, the journal stays and still protects the file
            roll_back(self._path)
            os.ftruncate(self.descriptor, self._old_size)
        self.close()
