"""A run, as users hold it."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from offrl.errors import OffrlError
from offrl.files import PathLike
from offrl.runs.folder import RunFolder

if TYPE_CHECKING:
    import pandas as pd


class Run:
    """A run folder. It can be used wherever a run's path can.

    It is not constructed directly: `train`, `finetune`, `resume` and `open_run` return one.
    """

    def __init__(self, path: PathLike, parts: Mapping[str, Any] | None = None) -> None:
        self._folder = RunFolder(path, parts)
        self.path = self._folder.path  # in the cache, if it was opened by URL
        self._absolute = self._folder.location.url or self.path.absolute()

    def __fspath__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[type["Run"], tuple[PathLike, dict[str, Any]]]:
        """Pickle it as its path or URL."""
        return Run, (self._absolute, self._folder.parts)

    def __repr__(self) -> str:
        record = self._folder.record
        return f"<Run {self._folder.address}: {record.algo}, {record.mode}>"

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, as it was used."""
        return dict(self._folder.record.settings)

    @property
    def metrics(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.read_csv(self.path / "metrics.csv")

    @property
    def checkpoints(self) -> list[int]:
        """The clock at each checkpoint that is kept."""
        return self._folder.checkpoints.numbers()

    def summary(self) -> dict[str, Any]:
        """Return what was run and how far it got, as of the last checkpoint. `updates` counts all, online ones too.

        Each of `warnings` has a `code`, a `message` and a `remedy`, and says why that checkpoint may not be trusted.
        """
        checkpoints = self._folder.checkpoints
        index = checkpoints.index()
        counts = checkpoints.counts(checkpoints.find("last"))
        return {
            "run": self._folder.address,
            **{name: getattr(self._folder.record, name) for name in ("algo", "mode", "engine", "device", "seed")},
            **{name: counts[name] for name in ("updates", "steps", "eval_return")},
            **{name: counts.get(name) for name in ("eval_length", "eval_success")},
            "finished": index["finished"],
            "best_checkpoint": index.get("best"),
            "best_return": index.get("best_return"),
            "best_estimate": index.get("best_estimate"),
            "warnings": counts.get("warnings", []),
        }


def open_run(path: PathLike) -> Run:
    """Open the run in a folder, or at an `s3://` URL."""
    check_names_a_run(path)
    return path if isinstance(path, Run) else Run(path)


def check_names_a_run(run: object) -> None:
    if not isinstance(run, str | os.PathLike):
        raise OffrlError(
            f"run must be a Run or a run folder's path, not {type(run).__name__}. Pass what train returned."
        )


def open_folder(run: Run | PathLike) -> RunFolder:
    """Return the folder behind whatever a public function was given as a run."""
    return open_run(run)._folder
