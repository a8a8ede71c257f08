"""Holds the temporary files that reading a source needs."""

import fcntl
import shutil
import tempfile
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path

from offrl import files

_PREFIX = ".offrl-scratch-"
_LOCK = "lock"  # in each folder, and held for as long as its process lives


class Scratch(ExitStack):
    """A temporary folder, and the files that a reader keeps open. Leaving it closes those and removes the folder.

    `parent` is where to make the folder. That is usually beside the output, as /tmp may be memory. The folders that
    killed processes left there are removed.
    """

    def __init__(self, parent: Path | None = None) -> None:
        super().__init__()
        self.parent = parent
        self._place = parent or Path(tempfile.gettempdir())
        for folder in self._place.glob(f"{_PREFIX}*"):
            _remove_if_abandoned(folder)

    @cached_property
    def folder(self) -> Path:
        """The folder, which is made when it is first asked for."""
        self._place.mkdir(parents=True, exist_ok=True)
        self.enter_context(files.naming_when_full(self._place))
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix=_PREFIX, dir=self._place)))
        # The lock gets its name only once it is held, so that no other process finds it free.
        draft = folder / f"{_LOCK}.draft"
        files.lock_if_supported(self.enter_context(draft.open("wb")).fileno(), fcntl.LOCK_EX)
        draft.rename(folder / _LOCK)
        return folder


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):  # it is in use, or another user's, or on a file system that has no locks
        with (folder / _LOCK).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
