"""A sweep trains a grid of learners, datasets and settings across seeds, locally or on Ray, and ranks them.

A *point* is one combination of the grid's values. The *shared* options are those that all runs have.
"""

import json
import shlex
from collections import Counter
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
from offrl.learners.registry import Algorithm
from offrl.models.settings import Settings, form_taking, resolve
from offrl.progress import show_progress
from offrl.settings import read_config
from offrl.training.request import open_data
from offrl.training.train import train
from offrl.workers.jobs import Job, Result, encode_env_args, to_plain
from offrl.workers.pool import WorkerPool, open_pool
from offrl.workflows.sweep_grid import check_grid, find_learners, grid_points, settings_by_learner, settings_of
from offrl.workflows.sweep_job import finish_run
from offrl.workflows.sweep_table import data_label, folder_name, rank_points, warn_of_problems

NOT_SHARED = ("seed", "save_data", "overwrite", "callback")
_TRAIN_PARAMETERS = signature(train).parameters  # any other option is a setting


@dataclass(frozen=True)
class Sweep:
    """Holds what `sweep` found. It can be used wherever its folder's path can."""

    path: Path
    runs: list[dict[str, Any]]
    """Each with its `path`, `settings`, `seed`, `status` (finished or failed), `error`, `score` and `by`.

    `settings` has its values of the grid, with `algo` and `data` if the sweep ranges over those.
    An estimate also has its `warnings`, and in `logged` the logging policy's value.
    """
    table: pd.DataFrame
    """A row for each point of the grid, best first within a dataset: its seeds' mean `score`, and a 95% interval."""

    def __fspath__(self) -> str:
        return str(self.path)


def sweep(
    algo: str | Sequence[str],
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

    `algo` is a name or `"module:Class"`, or a list of those to compare. A setting applies to the learners that have
    it. Besides settings, such as `data_fraction`, `grid` may list datasets under `"data"`.

    Other keyword arguments go to `train`, and must be plain values: paths, ids and settings. Calling it again finishes
    only what is missing, so the grid and the seeds can grow. A run that fails is reported, and stops no other.

    `by` is `"return"` or `"estimate"`, of the last checkpoint. The default is the return, if runs are evaluated.
    `workers` defaults to one for each core, of this machine or of the Ray cluster at the address `ray`.
    """
    if by not in (None, "return", "estimate"):
        raise unknown("way to rank", by, ["return", "estimate"])
    learners = find_learners(algo)
    files.check_writable(out)
    out = Path(out)
    earlier = _earlier_identity(out)
    names_learner = not isinstance(algo, str) or (earlier is not None and "algo" not in earlier)
    grid = dict(grid or {})
    check_grid(grid)

    given = _given_options(grid, options)
    if "holdout_seed" not in given | grid:  # a sweep that records none holds out by each run's seed
        given["holdout_seed"] = 0 if earlier is None else earlier.get("holdout_seed")
    shared = _shared_arguments(given)
    shared_settings = settings_by_learner(learners, _only_settings(given))
    env_args = options.get("env_args") or shared.get("env_args", {})  # as given, since `shared` has lost any tuples
    if not has_text_keys(env_args):
        raise OffrlError("A run could not be resumed with env_args whose keys are not all text. Make them text.")
    choice = EnvChoice.of(shared.get("env"), env_args, shared.get("wrappers"), shared.get("obs_keys"))

    if "data" in grid:
        grid["data"] = [to_plain("data", _address(data)) for data in grid["data"]]
    points = grid_points(learners, grid, names_learner=names_learner)
    fixed = {"algo": next(iter(learners)), "data": shared.get("data")}  # for points that lack these
    gamma = _check_points([fixed | point for point in points], learners, shared_settings, by)

    addresses = grid.get("data", [shared["data"]] if "data" in shared else [])
    stores = {address: store_of(open_data(address, choice)) for address in addresses}
    if by == "estimate" and not stores:
        notify("Runs will have no score, because an estimate needs --data. Leave out --by to rank by return.")
    for store in stores.values():
        _warn_of_ranking(by, store, choice)
    labels = {address: data_label(address, store.header.fingerprint()) for address, store in stores.items()}
    _check_distinct(points, labels)

    identity = {} if names_learner else {"algo": algo}  # what must stay the same when the sweep is repeated
    identity |= shared
    for settings in shared_settings.values():
        identity |= to_plain("settings", settings)
    if "data" in shared:
        identity["data"] = stores[shared["data"]].header.fingerprint()

    runs = _list_runs(out, points, labels, whole_number("seeds", seeds))
    common = {"env_args": encode_env_args(env_args), "by": by, "gamma": gamma}
    jobs = []
    for run in runs:
        point = fixed | run["settings"]
        run_options = shared | shared_settings[point["algo"]] | settings_of(point) | {"seed": run["seed"]}
        jobs.append(common | _own_part_of_job(run["path"], point["algo"], stores.get(point["data"]), run_options))

    cpus = whole_number("threads", shared.get("threads", 1))
    gpus = 1 if str(shared.get("device")).startswith("cuda") else 0
    with open_pool(workers, ray, cpus=cpus, gpus=gpus) as pool, files.sole_writer(out):
        _claim_folder(out, identity)
        results = _run_jobs(pool, jobs, out, progress)
        runs = [run | _outcome(result) for run, result in zip(runs, results, strict=True)]
        table = rank_points(points, runs, labels)
        files.write_file(out / "results.csv", table.to_csv(index=False).encode())
    warn_of_problems(runs)
    return Sweep(out, runs, table)


def _given_options(grid: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of every run, with those of any `config` file."""
    given = dict(options)
    if given.get("data") is None:
        given.pop("data", None)
    _check_shareable(grid, given)
    config = given.pop("config", None)
    return read_config(config) | given


def _shared_arguments(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are no settings as plain values, without those that are `train`'s defaults."""
    shared = {}
    for name, value in given.items():
        if name not in _TRAIN_PARAMETERS:
            continue
        if isinstance(value, torch.device):
            value = str(value)
        value = to_plain(name, _address(value))
        if value not in (_TRAIN_PARAMETERS[name].default, {}):
            shared[name] = value
    return shared


def _address(value: Any) -> Any:
    """Replace a `Dataset` by its path or URL, and leave any other value as it is."""
    return store_of(value).address if isinstance(value, Dataset) else value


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


def _check_points(
    points: list[dict[str, Any]],
    learners: Mapping[str, Algorithm],
    shared_settings: Mapping[str, Mapping[str, Any]],
    by: str | None,
) -> float:
    """Check each point's settings as a whole. Return the one discount of all estimates, which lets them compare."""
    resolved = []
    used_gammas = []
    for point in points:
        given = {**shared_settings[point["algo"]], **settings_of(point)}
        algorithm = form_taking(learners[point["algo"]], given)
        settings = resolve(algorithm, given)
        resolved.append(settings)
        if "gamma" not in algorithm.unused:
            used_gammas.append(settings.learner.gamma)
    _check_rankable(by, resolved)
    return max(used_gammas or [settings.learner.gamma for settings in resolved])


def _check_distinct(points: list[dict[str, Any]], labels: Mapping[str, str]) -> None:
    """Refuse points that would share a folder, as one dataset does that is named in two ways."""
    for name, count in Counter(folder_name(point, "*", labels) for point in points).items():
        if count > 1:
            raise OffrlError(f"The sweep has the runs {name} twice. Name each dataset and learner once.")


def _check_rankable(by: str | None, resolved: list[Settings]) -> None:
    """Refuse a ranking by return in which some runs would have none."""
    is_evaluated = [settings.loop.eval_every != 0 for settings in resolved]
    ranks_by_return = by == "return" or (by is None and any(is_evaluated))
    if ranks_by_return and not all(is_evaluated):
        raise OffrlError("Runs with eval_every=0 have no return to be ranked by. Pass --by estimate, or evaluate them.")


def _warn_of_ranking(by: str | None, data: Store, choice: EnvChoice) -> None:
    """Say if runs will not get the expected score. That comes before any training, as the remedy is another command."""
    recorded = data.header.env
    if choice.is_explicit:
        choice.completed(recorded, data.address)  # refuses now what every run would refuse
        return
    missing = options_for(recorded) if recorded else ["--env", "ENV"]
    if by != "estimate" and missing and (recorded or by == "return"):
        outcome = "have no score" if by else "be ranked by estimate"
        notify(f"Runs have no environment, and will {outcome}. For returns, start anew with {shlex.join(missing)}.")


def _list_runs(out: Path, points: list[dict[str, Any]], labels: Mapping[str, str], seeds: int) -> list[dict[str, Any]]:
    return [
        {"path": str(out / folder_name(point, seed, labels)), "settings": point, "seed": seed}
        for seed in range(seeds)
        for point in points
    ]


def _own_part_of_job(path: str, algo: str, data: Store | None, options: dict[str, Any]) -> Job:
    job = {"path": str(Path(path).absolute()), "algo": algo, "options": options, "fingerprint": None}
    if data is not None:
        job["options"] = options | {"data": data.origin.url or str(data.origin.path.absolute())}
        job["fingerprint"] = data.header.fingerprint()
    return job


def _earlier_identity(out: Path) -> dict[str, Any] | None:
    """Read what the runs in `out` were swept with, if there are any. It is compared, and nothing in it is imported."""
    path = out / "sweep.json"
    if not (path.exists() and any(out.glob("*/run.json"))):
        return None
    return dict(json.loads(path.read_bytes()))


def _claim_folder(out: Path, identity: dict[str, Any]) -> None:
    """Make `out` this sweep's folder. Runs that are there already count, so they must have the same `identity`."""
    path = out / "sweep.json"
    earlier = _earlier_identity(out)
    if earlier is not None:
        _check_same_sweep(out, earlier, identity)
    elif not path.exists() and out.exists() and (out.is_file() or any(out.iterdir())):
        raise OffrlError(f"{out} exists and is not a sweep's folder. Choose another --out.")
    out.mkdir(exist_ok=True)
    files.write_json(path, identity)


def _check_same_sweep(out: Path, earlier: dict[str, Any], identity: dict[str, Any]) -> None:
    if "algo" in earlier and "algo" not in identity:
        raise OffrlError(f"{out} is a sweep of {earlier['algo']} alone. For several learners, use another --out.")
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
