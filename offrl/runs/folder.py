"""An opened run folder. It is what the rest of offrl works with, behind a public `Run`."""

from collections.abc import Container, Mapping
from typing import Any

from offrl.data.buckets.fetch import fetch
from offrl.errors import OffrlError
from offrl.files import PathLike
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.record import Record, SourceRecord


class RunFolder:
    """A run's record and checkpoints. `parts` are the user's own modules, if it was just trained with them."""

    def __init__(self, path: PathLike, parts: Mapping[str, Any] | None = None) -> None:
        self.location = fetch(path, needs="run.json")
        self.path = self.location.path  # in the cache, if it was opened by URL
        self.address = self.location.address
        with self.location.named_in_errors():
            self.record = Record.read(self.path)
        self.checkpoints = Checkpoints(self.path)
        self.parts = dict(parts or {})

    def own_parts(self, given: Mapping[str, Any], wanted: Container[str]) -> dict[str, Any]:
        """Return those of the user's own modules and functions that the run needs and that are `wanted`.

        Code is never saved, so each must be among those `given`, unless the run was just trained with it.
        """
        available = self.parts | dict(given)
        names = [name for name in self.record.parts if name in wanted]
        missing = [name for name in names if name not in available]
        if missing:
            raise OffrlError(
                f"{self.path} was trained with your own {' and '.join(missing)}, and code is never saved. "
                f"Pass it again from Python, as {missing[0]}=..."
            )
        return {name: available[name] for name in names}

    def as_source(self, checkpoint: str | int) -> SourceRecord:
        """Return what a run that goes on from this one notes about it."""
        source: SourceRecord = {"run": str(self.path.resolve()), "checkpoint": self.checkpoints.find(checkpoint)}
        if self.location.url:
            source["url"] = self.location.url
        return source
