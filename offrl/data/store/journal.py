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
_DIGEST_BYTES = 32  # a journal ends in the SHA-256 of its entries
_FEWEST_BYTES_TO_SYNC_EARLY = 1 << 18


class _Change(NamedTuple):
    """A range of the file, as it is before and after a commit."""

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


def _encode_journal(changes: list[_Change]) -> bytes:
    body = b"".join(_ENTRY.pack(offset, len(old)) + old + new for offset, old, new in changes)
    return body + hashlib.sha256(body).digest()


def _decode_entries(body: bytes) -> list[_Change]:
    changes = []
    position = 0
    while position < len(body):
        offset, length = _ENTRY.unpack_from(body, position)
        old_start = position + _ENTRY.size
        new_start = old_start + length
        position = new_start + length
        changes.append(_Change(offset, old=body[old_start:new_start], new=body[new_start:position]))
    return changes


def _belongs_to(change: _Change, descriptor: int) -> bool:
    """Say whether each byte in the change's range of the file is the old or the new one.

    A torn write leaves a mixture.
    """
    found = np.frombuffer(os.pread(descriptor, len(change.old), change.offset), np.uint8)
    old = np.frombuffer(change.old, np.uint8)
    new = np.frombuffer(change.new, np.uint8)
    return len(found) == len(old) and bool(((found == old) | (found == new)).all())


def _read_journal(path: Path, descriptor: int) -> list[_Change]:
    """Read the changes of an unfinished commit, and make certain that they belong to this file."""
    journal = journal_path(path)
    try:
        content = journal.read_bytes()
    except FileNotFoundError:
        return []
    body = content[:-_DIGEST_BYTES]
    if hashlib.sha256(body).digest() != content[-_DIGEST_BYTES:]:
        raise OffrlError(f"{journal} is damaged, so {path} cannot be recovered. Restore it from a copy.")
    changes = _decode_entries(body)
    if not all(_belongs_to(change, descriptor) for change in changes):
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
        self.descriptor = -1  # for `close`, which runs even if opening fails
        self.descriptor = os.open(path, flags)
        self.patches: list[tuple[int, bytes]] = []  # offset and content; of those that overlap, the later wins
        self.size = os.fstat(self.descriptor).st_size
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        length = len(buffer)
        content = bytearray(os.pread(self.descriptor, length, start).ljust(length, b"\0"))
        for offset, patch in self.patches:
            low = max(start, offset)
            high = min(start + length, offset + len(patch))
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
    """Yield the file as of its last commit, without writing to it. Commits wait until the block ends."""
    with files.folder_lock(path, fcntl.LOCK_SH), PatchedFile(path, os.O_RDONLY) as file:
        file.patches = [(change.offset, change.old) for change in _read_journal(path, file.descriptor)]
        yield file


class Transaction(PatchedFile):
    """A file whose changes take effect all at once at `commit`, or not at all."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, os.O_RDWR)
        self._path = path
        self._old_size = self.size
        # An error raised inside a write can crash the HDF5 library, so it waits here for `check`.
        self._error: OSError | KeyboardInterrupt | None = None

    def write(self, buffer: Any) -> int:
        content = bytes(buffer)
        start = self._position
        held = min(max(self._old_size - start, 0), len(content))  # the bytes that fall within the old file
        if self._error is None:
            self._write_past_old_end(content[held:], start + held)
        if self._error is not None:  # HDF5 must still be able to read back what it wrote
            held = len(content)
        if held:
            self.patches.append((start, content[:held]))
        self._position += len(content)
        self.size = max(self.size, self._position)
        return len(content)

    def _write_past_old_end(self, content: bytes, offset: int) -> None:
        try:
            _write_all(self.descriptor, content, offset)
            if len(content) >= _FEWEST_BYTES_TO_SYNC_EARLY:
                files.start_syncing(self.descriptor, offset, len(content))
        except (OSError, KeyboardInterrupt) as error:
            self._error = error

    def truncate(self, size: int | None = None) -> int:
        # Never shrink: a reader that has mapped the end would die of SIGBUS.
        self.size = max(self.size, self._position if size is None else size)
        return self.size

    def check(self) -> None:
        """Raise the error of a write that failed, if there was one."""
        if self._error is not None:
            raise self._error

    def commit(self) -> None:
        """Apply the writes that were held back, under the protection of a journal, and close the file."""
        self.check()
        os.ftruncate(self.descriptor, self.size)
        os.fsync(self.descriptor)
        changes = self._held_changes()
        with files.folder_lock(self._path, fcntl.LOCK_EX):
            files.write_file(journal_path(self._path), _encode_journal(changes))
            self._old_size = self.size  # the new end may be referred to from here on, so `abort` keeps it
            for change in changes:
                _write_all(self.descriptor, change.new, change.offset)
            os.fsync(self.descriptor)
            journal_path(self._path).unlink()
            files.sync(self._path.parent)
        self.close()

    def _held_changes(self) -> list[_Change]:
        changes = []
        ranges = {(offset, len(patch)) for offset, patch in self.patches}
        for offset, length in sorted(ranges):
            old = os.pread(self.descriptor, length, offset)
            self.seek(offset)
            changes.append(_Change(offset, old, new=self.read(length)))
        return changes

    def abort(self) -> None:
        """Return the file to its last commit, and close it."""
        with suppress(OSError):  # if this fails too, the journal stays and still protects the file
            roll_back(self._path)
            os.ftruncate(self.descriptor, self._old_size)
        self.close()
