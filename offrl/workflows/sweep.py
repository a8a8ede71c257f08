"""A sweep trains a grid of settings across seeds, on local processes or a Ray cluster, and ranks them.

A *point* is one combination of the grid's values. The *shared* options are those that all runs have.
"""

import itertools
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from offrl import files
from offrl.data.dataset import Dataset, store_of
from offrl.data.store.reader import Store
from offrl.envs.choice import EnvChoice, options_for
from offrl.envs.make import has_text_keys
from offrl.errors import OffrlError, notify, unknown, whole_number
from offrl.files import PathLike
from offrl.interrupts import deferred_interrupts
from offrl.learners.registry import Algorithm, find_algorithm
from offrl.models.settings import Settings, parse, resolve
from offrl.progress import show_progress
from offrl.settings import read_config
from offrl.training.request import open_data
from offrl.training.train import train
from offrl.workers.jobs import Job, Result, encode_env_args, to_plain
from offrl.workers.pool import WorkerPool, open_pool
from offrl.workflows.sweep_job import finish_run
from offrl.workflows.sweep_table import folder_name, rank_points, warn_of_problems

NOT_SHARED = ("seed", "save_data", "overwrite", "callback")
_TRAIN_PARAMETERS = signature(train).parameters  # any other option is a setting


@dataclass(frozen=True)
class Sweep:
    """Holds what `sweep` found. It can be used wherever its folder's path can."""

    path: Path
    runs: list[dict[str, Any]]
    """Each with its `path`, `settings`, `seed`, `status` (finished or failed), `error`, `score` and `by`.

    An estimate also has its `warnings`, and in `logged` the logging policy's value.
    """
    table: pd.DataFrame
    """A row for each setting of the grid, best first: the mean `score` of its seeds, and a 95% interval."""

    def __fspath__(self) -> str:
        return str(self.path)


def sweep(
    algo: str,
    *,
    out: PathLike,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: int = 3,
    workers: int | None = None,
    ray: str | None = None,
    by: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Sweep:
    """Train every combination in `grid` with the seeds 0 to `seeds - 1`, each into a run folder under `out`.

    Other keyword arguments go to `train`, and must be plain values: paths, ids and settings. Calling it again finishes
    only what is missing, so the grid and the seeds can grow. A run that fails is reported, and stops no other.

    `by` is `"return"` or `"estimate"`, of the last checkpoint. The default is the return, if runs are evaluated.
    `workers` defaults to one for each core, of this machine or of the Ray cluster at the address `ray`.
    """
    if by not in (None, "return", "estimate"):
        raise unknown("way to rank", by, ["return", "estimate"])
    if not isinstance(algo, str):
        raise OffrlError("A sweep's workers cannot be sent code. Name a built-in algorithm, or call train in a loop.")
    files.check_writable(out)
    out = Path(out)
    algorithm = find_algorithm(algo)
    grid = dict(grid or {})

    shared = _shared_options(algorithm, grid, options)
    points = _grid_points(algorithm, grid)
    resolved = [resolve(algorithm, _only_settings(shared), point) for point in points]
    _check_rankable(by, resolved)
    gamma = max(settings.learner.gamma for settings in resolved)  # all estimates use one, so that they compare
    env_args = options.get("env_args") or shared.get("env_args", {})  # as given, since `shared` has lost any tuples
    if not has_text_keys(env_args):
        raise OffrlError("A run could not be resumed with env_args whose keys are not all text. Make them text.")

    choice = EnvChoice.of(shared.get("env"), env_args, shared.get("wrappers"), shared.get("obs_keys"))

    identity = {"algo": algo} | shared  # what must stay the same when the sweep is repeated
    data = None
    if "data" in shared:
        data = store_of(open_data(shared["data"], choice))
        identity["data"] = data.header.fingerprint()
        shared["data"] = data.origin.url or str(data.origin.path.absolute())
    _warn_of_ranking(by, data, choice)

    runs = _list_runs(out, points, whole_number("seeds", seeds))
    common = {
        "algo": algo,
        "env_args": encode_env_args(env_args),
        "fingerprint": identity.get("data"),
        "by": by,
        "gamma": gamma,
    }
    jobs = [common | _own_part_of_job(run, shared) for run in runs]

    cpus = whole_number("threads", shared.get("threads", 1))
    gpus = 1 if str(shared.get("device")).startswith("cuda") else 0
    with open_pool(workers, ray, cpus=cpus, gpus=gpus) as pool, files.sole_writer(out):
        _claim_folder(out, identity)
        results = _run_jobs(pool, jobs, out, progress)
        runs = [run | _outcome(result) for run, result in zip(runs, results, strict=True)]
        table = rank_points(points, runs)
        files.write_file(out / "results.csv", table.to_csv(index=False).encode())
    warn_of_problems(runs)
    return Sweep(out, runs, table)


def _shared_options(algorithm: Algorithm, grid: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of every run as plain values, without those that are `train`'s defaults."""
    _check_shareable(grid, options)
    given = dict(options)
    config = given.pop("config", None)
    given = read_config(config) | given
    if isinstance(given.get("data"), Dataset):
        given["data"] = store_of(given["data"]).address

    shared = parse(algorithm, _only_settings(given))
    for name, value in given.items():
        if name not in _TRAIN_PARAMETERS:
            continue
        if isinstance(value, torch.device):
            value = str(value)
        value = to_plain(name, value)
        if value not in (_TRAIN_PARAMETERS[name].default, {}):
            shared[name] = value
    return dict(to_plain("settings", shared))


def _check_shareable(grid: Mapping[str, Any], options: Mapping[str, Any]) -> None:
    unshareable = options.keys() & set(NOT_SHARED)
    if unshareable:
        name = min(unshareable)
        remedy = "Pass --seeds N, to use 0 to N - 1" if name == "seed" else "Leave it out"
        raise OffrlError(f"{name} cannot be the same for all runs of a sweep. {remedy}.")
    given_twice = options.keys() & grid.keys()
    if given_twice:
        raise OffrlError(f"{min(given_twice)} is both in the grid and set for all runs. Give it in one place.")


def _only_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _TRAIN_PARAMETERS}


def _grid_points(algorithm: Algorithm, grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each combination of the grid's values, parsed. Those that parse to the same come once."""
    for name, values in grid.items():
        if name == "seed":
            raise OffrlError("Seeds are not part of the grid. Pass --seeds N, to use 0 to N - 1.")
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise OffrlError(f"The grid's {name} must be a list of values, not {values!r}.")

    points = {}
    for values in itertools.product(*grid.values()):
        point = parse(algorithm, dict(zip(grid, values, strict=True)))
        points[repr(point)] = point
    return list(points.values())


def _check_rankable(by: str | None, resolved: list[Settings]) -> None:
    """Refuse a ranking by return in which some runs would have none."""
    is_evaluated = [settings.loop.eval_every != 0 for settings in resolved]
    ranks_by_return = by == "return" or (by is None and any(is_evaluated))
    if ranks_by_return and not all(is_evaluated):
        raise OffrlError("Runs with eval_every=0 have no return to be ranked by. Pass --by estimate, or evaluate them.")


def _warn_of_ranking(by: str | None, data: Store | None, choice: EnvChoice) -> None:
    """Say if runs will not get the expected score. That comes before any training, as the remedy is another command."""
    if data is None:
        if by == "estimate":
            notify("Runs will have no score, because an estimate needs --data. Leave out --by to rank by return.")
        return

    recorded = data.header.env
    if choice.is_explicit:
        choice.completed(recorded, data.address)  # refuses now what every run would refuse
        return
    missing = options_for(recorded) if recorded else ["--env", "ENV"]
    if by != "estimate" and missing and (recorded or by == "return"):
        outcome = "have no score" if by else "be ranked by estimate"
        notify(f"Runs have no environment, and will {outcome}. For returns, start anew with {shlex.join(missing)}.")


def _list_runs(out: Path, points: list[dict[str, Any]], seeds: int) -> list[dict[str, Any]]:
    return [
        {"path": str(out / folder_name(point, seed)), "settings": point, "seed": seed}
        for seed in range(seeds)
        for point in points
    ]


def _own_part_of_job(run: dict[str, Any], shared: dict[str, Any]) -> Job:
    return {"path": str(Path(run["path"]).absolute()), "options": shared | run["settings"] | {"seed": run["seed"]}}


def _claim_folder(out: Path, identity: dict[str, Any]) -> None:
    """Make `out` this sweep's folder. Runs that are there already count, so they must have the same `identity`."""
    path = out / "sweep.json"
    if path.exists():
        if any(out.glob("*/run.json")):
            _check_same_sweep(out, json.loads(path.read_bytes()), identity)
    elif out.exists() and (out.is_file() or any(out.iterdir())):
        raise OffrlError(f"{out} exists and is not a sweep's folder. Choose another --out.")
    out.mkdir(exist_ok=True)
    files.write_json(path, identity)


def _check_same_sweep(out: Path, earlier: dict[str, Any], identity: dict[str, Any]) -> None:
    changed = sorted(name for name in earlier | identity if earlier.get(name) != identity.get(name))
    if changed == ["data"]:
        raise OffrlError(f"{out} was swept with another dataset, or this one has changed. Use another --out.")
    if changed:
        name = changed[0]
        old = earlier.get(name, "the default")
        new = identity.get(name, "the default")
        raise OffrlError(f"{out} was swept with another {name}: {old}, not {new}. Use another --out.")


def _run_jobs(pool: WorkerPool, jobs: list[Job], out: Path, progress: bool) -> list[Result]:
    with deferred_interrupts() as stopping, show_progress("sweep", len(jobs), progress) as report:
        # A job that was stopped is over too, so the count is not shown as complete until that is ruled out.
        results = pool.run(finish_run, jobs, out, stopping, lambda over: report(min(over, len(jobs) - 1), ""))
        if stopping.is_set():
            raise KeyboardInterrupt("Repeat the command to finish the sweep.")
        report(len(jobs), "")
    return results


def _outcome(result: Result) -> dict[str, Any]:
    """Return what an entry of `Sweep.runs` says of a worker's result."""
    return {
        "status": "failed" if "error" in result else "finished",
        "by": result.get("by"),
        "score": result.get("score"),
        "error": result.get("error"),
        "logged": result.get("logged"),
        "warnings": result.get("warnings", []),
    }
