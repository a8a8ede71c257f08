"""Holds the temporary files that reading a source needs."""

import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path


class Scratch(ExitStack):
    """A temporary folder, and the files that a reader keeps open. Leaving it closes those and removes the folder.

    `parent` is where to make the folder. That is usually beside the output, as /tmp may be memory.
    """

    def __init__(self, parent: Path | None = None) -> None:
        super().__init__()
        self.parent = parent

    @cached_property
    def folder(self) -> Path:
        """The folder, which is made when it is first asked for."""
        if self.parent:
            self.parent.mkdir(parents=True, exist_ok=True)
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix=".offrl-", dir=self.parent)))
