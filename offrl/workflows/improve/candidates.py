"""The policies that `improve` tries, and its choice among them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from offrl.runs.checkpoints import Checkpoints
from offrl.training.resume import resume
from offrl.training.train import train
from offrl.workers.jobs import Job, Result
from offrl.workflows.improve.verdict import DECISIVE_UNSUPPORTED

HOLDOUT = 0.2  # of the training episodes, to pick on
MOST_UNSUPPORTED = DECISIVE_UNSUPPORTED / 2  # the verdict has more rows, and so nearer neighbours and a stricter test


@dataclass(frozen=True)
class Recipe:
    name: str
    algo: str
    updates: int
    settings: dict[str, Any]


# Each list is in order of preference. Noisy outcomes call for a smooth Q, and cannot show that it is the better one.
_SMOOTH = {"lr": 3e-3, "n_step": 1, "dueling": "true", "cql_alpha": 0.1, "reward_scale": "auto"}
DISCRETE = [
    Recipe("smooth", "cql", 6000, _SMOOTH | {"hidden": 128, "dropout": 0.4, "batch_size": 128}),
    Recipe("small", "cql", 6000, _SMOOTH | {"hidden": 32, "batch_size": 256}),
    Recipe("detailed", "cql", 15_000, {}),
]
_ACTOR = {"hidden": "64,64", "batch_size": 256, "lr": 1e-3}
CONTINUOUS = [
    Recipe("moderate", "rebrac", 5000, _ACTOR | {"bc_weight": 0.1}),
    Recipe("bold", "rebrac", 5000, _ACTOR | {"bc_weight": 0.025}),
    Recipe("cautious", "rebrac", 5000, _ACTOR | {"bc_weight": 0.4}),
    Recipe("timid", "rebrac", 5000, _ACTOR | {"bc_weight": 2}),
]


def finish_candidate(job: Job) -> Result:
    """Start a candidate's run, resume it, or leave it as it is. This is what the workers do."""
    path = Path(job["path"])
    if not (path / "run.json").exists():
        train(job["algo"], out=path, progress=False, threads=1, **job["options"])
    elif not Checkpoints(path).index().get("finished"):
        resume(path, progress=False)
    return {}


def pick(estimates: list[dict[str, Any]], preferred: list[str]) -> str:
    """Return the first `preferred` run that cannot be told apart from the best. `estimates` are ranked.

    Those that the data could not vouch for come last, whatever they promise.
    """

    def is_credible(entry: dict[str, Any]) -> bool:
        has_check = sum(found["trusted"] for found in entry["estimators"].values()) > 1
        return entry["usable"] and entry["unsupported"] <= MOST_UNSUPPORTED and has_check

    credible = list(filter(is_credible, estimates))
    if not credible:
        return min(estimates, key=lambda entry: (not entry["usable"], entry["unsupported"]))["run"]
    best, *others = credible
    if best is estimates[0]:  # only it has been compared with the others on the same resamples
        tied = [entry for entry in others if any(caution["code"] == "tied" for caution in entry["cautions"])]
    else:
        tied = [entry for entry in others if entry["high"] >= best["value"]]
    return min((entry["run"] for entry in (best, *tied)), key=preferred.index)
