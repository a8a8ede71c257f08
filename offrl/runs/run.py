"""A run folder, as users read it."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from offrl.data.buckets.fetch import fetch
from offrl.errors import OffrlError, unknown
from offrl.files import PathLike
from offrl.learners.registry import Algorithm, find_algorithm
from offrl.models.model import Model
from offrl.models.settings import resolve
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.record import Plan

if TYPE_CHECKING:
    import pandas as pd

TRAINING_ONLY_PARTS = ("optimizer", "loss", "init", "critic")  # though discrete iql's q_values use the critic


class Run:
    """A run folder. It can be used wherever a run's path can.

    It is not constructed directly: `train`, `finetune`, `resume` and `open_run` return one.
    """

    def __init__(self, path: PathLike, parts: Mapping[str, Any] | None = None) -> None:
        self._source = fetch(path, needs="run.json")
        self.path = self._source.path  # in the cache, if it was opened by URL
        with self._source.named_in_errors():
            self._plan = Plan.read(self.path)
        self._checkpoints, self._parts = Checkpoints(self.path), dict(parts or {})

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<Run {run_address(self)}: {self._plan.algo}, {self._plan.mode}>"

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, as it was used."""
        return dict(self._plan.settings)

    @property
    def metrics(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.read_csv(self.path / "metrics.csv")

    @property
    def checkpoints(self) -> list[int]:
        """The clock at each checkpoint that is kept."""
        return self._checkpoints.numbers()

    def summary(self) -> dict[str, Any]:
        """What was run and how far it got, as of the last checkpoint. `updates` counts all, online ones too."""
        plan, index = self._plan, self._checkpoints.index()
        counts = self._checkpoints.counts(self._checkpoints.find("last"))
        return {
            "run": run_address(self),
            **{name: getattr(plan, name) for name in ("algo", "mode", "engine", "device", "seed")},
            **{name: counts[name] for name in ("updates", "steps", "eval_return")},
            "finished": index["finished"],
            "best_checkpoint": index.get("best"),
            "best_return": index.get("best_return"),
            "best_estimate": index.get("best_estimate"),
        }


def open_run(path: PathLike) -> Run:
    """The run in a folder, or at an `s3://` URL."""
    return as_run(path)


def as_run(run: Run | PathLike) -> Run:
    if not isinstance(run, str | os.PathLike):
        raise OffrlError(
            f"run must be a Run or a run folder's path, not {type(run).__name__}. Pass what train returned."
        )
    return run if isinstance(run, Run) else Run(run)


def plan_of(run: Run) -> Plan:
    return run._plan


def url_of(run: Run) -> str | None:
    return run._source.url


def run_address(run: Run) -> str:
    """The URL if it came from one, or else its path."""
    return run._source.address


def origin_record(run: Run, checkpoint: int) -> dict[str, Any]:
    """What a run that goes on from this one notes about it."""
    return {"run": str(run.path.resolve()), "checkpoint": checkpoint} | ({"url": url} if (url := url_of(run)) else {})


def parts_for(run: Run, given: Mapping[str, Any], wanted: Iterable[str]) -> dict[str, Any]:
    """The `wanted` ones of the user's own modules and functions: as given, or as the run was just trained with."""
    parts, names = run._parts | dict(given), [name for name in run._plan.parts if name in wanted]
    if missing := [name for name in names if name not in parts]:
        raise OffrlError(
            f"{run.path} was trained with your own {' and '.join(missing)}, and code is never saved. "
            f"Pass it again from Python, as {missing[0]}=..."
        )
    return {name: parts[name] for name in names}


def algorithm_of(run: Run, given: Mapping[str, Any]) -> Algorithm:
    return find_algorithm(parts_for(run, given, ["algo"]).get("algo", run._plan.algo))


def check_parts(algorithm: Algorithm, given: Mapping[str, Any]) -> None:
    for name in given.keys() - {"algo", *algorithm.learner.PARTS}:
        raise unknown("argument", name, algorithm.learner.PARTS)


def load_model(run: Run, checkpoint: str | int, given: Mapping[str, Any]) -> Model:
    plan, algorithm = run._plan, algorithm_of(run, given)
    check_parts(algorithm, given)
    optional = set(TRAINING_ONLY_PARTS) - ({"critic"} & (run._parts | dict(given)).keys())
    parts = parts_for(run, given, [name for name in algorithm.learner.PARTS if name not in optional])
    model = Model(algorithm, plan.schema, resolve(algorithm, plan.settings).learner, parts, plan.seed)
    model.load(run._checkpoints.weights(run._checkpoints.find(checkpoint)), run.path)
    model.inferred = plan.inferred
    return model
