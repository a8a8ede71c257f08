"""A grid of settings across seeds, on local processes or a Ray cluster."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import gymnasium as gym
import pandas as pd
import torch

from offrl import files
from offrl.data.dataset import Dataset, store_of
from offrl.envs.make import has_text_keys
from offrl.errors import OffrlError, notify, unknown, whole_number
from offrl.files import PathLike
from offrl.interrupts import deferred_interrupts
from offrl.learners.registry import Algorithm, find_algorithm
from offrl.models.settings import parse, resolve
from offrl.progress import show_progress
from offrl.settings import read_config
from offrl.training.request import open_data
from offrl.training.train import train
from offrl.workers.pool import Crew, gather_crew, plain, sendable
from offrl.workers.process import Job, Result
from offrl.workflows.sweep_table import folder_name, ranked, tell_cautions

NOT_SHARED = ("seed", "save_data", "overwrite", "callback")


@dataclass(frozen=True)
class Sweep:
    """What `sweep` returns. It can be used wherever its folder's path can."""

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
    out, algorithm, grid = Path(out), find_algorithm(algo), dict(grid or {})
    shared, points = _shared(algorithm, grid, options), _points(algorithm, grid)
    settings = {name: value for name, value in shared.items() if name not in signature(train).parameters}
    resolved = [resolve(algorithm, settings, point) for point in points]
    gamma, silent = max(one.learner.gamma for one in resolved), [one.loop.eval_every == 0 for one in resolved]
    if any(silent) and (by == "return" or (by is None and not all(silent))):
        raise OffrlError("Runs with eval_every=0 have no return to be ranked by. Pass --by estimate, or evaluate them.")
    identity, env_args = {"algo": algo} | shared, options.get("env_args") or shared.get("env_args", {})
    if not has_text_keys(env_args):
        raise OffrlError("A run could not be resumed with env_args whose keys are not all text. Make them text.")
    data = open_data(shared["data"], shared.get("env"), env_args) if "data" in shared else None
    _tell_of_ranking(by, data, shared.get("env"))
    if data is not None:
        identity["data"], shared["data"] = data.fingerprint, store_of(data).origin.url or str(data.path.absolute())
    runs: list[dict[str, Any]] = [
        {"path": str(out / folder_name(point, seed)), "settings": point, "seed": seed}
        for seed in range(whole_number("seeds", seeds))
        for point in points
    ]
    jobs = [
        {
            "algo": algo,
            "path": str(Path(run["path"]).absolute()),
            "options": shared | run["settings"] | {"seed": run["seed"]},
            "env_args": sendable(env_args),
            "fingerprint": identity.get("data"),
            "by": by,
            "gamma": gamma,
        }
        for run in runs
    ]
    cpus, gpus = whole_number("threads", shared.get("threads", 1)), str(shared.get("device")).startswith("cuda")
    with gather_crew(workers, ray, cpus=cpus, gpus=int(gpus)) as crew, files.sole_writer(out):
        _claim(out, identity)
        results = _work(crew, jobs, out, progress)
        for run, result in zip(runs, results, strict=True):
            run |= {"status": "failed" if "error" in result else "finished"}
            run |= {name: result.get(name) for name in ("by", "score", "error", "logged")}
            run |= {"warnings": result.get("warnings", [])}
        table = ranked(points, runs)
        files.write_file(out / "results.csv", table.to_csv(index=False).encode())
    tell_cautions(runs)
    return Sweep(out, runs, table)


def _shared(algorithm: Algorithm, grid: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of every run as plain values, without those that are `train`'s defaults."""
    if stray := sorted(options.keys() & set(NOT_SHARED)):
        remedy = "Pass --seeds N, to use 0 to N - 1" if stray[0] == "seed" else "Leave it out"
        raise OffrlError(f"{stray[0]} cannot be the same for all runs of a sweep. {remedy}.")
    if twice := sorted(options.keys() & grid.keys()):
        raise OffrlError(f"{twice[0]} is both in the grid and set for all runs. Give it in one place.")
    arguments, given = signature(train).parameters, dict(options)
    given = read_config(given.pop("config", None)) | given
    if isinstance(given.get("data"), Dataset):
        given["data"] = store_of(given["data"]).address
    shared = parse(algorithm, {name: value for name, value in given.items() if name not in arguments})
    for name in given.keys() & arguments.keys():
        value = plain(name, str(given[name]) if isinstance(given[name], torch.device) else given[name])
        shared |= {} if value in (arguments[name].default, {}) else {name: value}
    return dict(plain("settings", shared))


def _points(algorithm: Algorithm, grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    for name, values in grid.items():
        if name == "seed":
            raise OffrlError("Seeds are not part of the grid. Pass --seeds N, to use 0 to N - 1.")
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise OffrlError(f"The grid's {name} must be a list of values, not {values!r}.")
    points = (parse(algorithm, dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values()))
    return list({repr(point): point for point in points}.values())


def _tell_of_ranking(by: str | None, data: Dataset | None, env: str | None) -> None:
    """Before any training, as the remedy is another command."""
    recorded = store_of(data).header.env if data is not None else None
    if by == "estimate" and data is None:
        notify("Runs will have no score, because an estimate needs --data. Leave out --by to rank by return.")
    elif by == "estimate" or env or data is None or (recorded and recorded.id in gym.registry):
        return
    elif recorded or by == "return":
        name = f"{recorded.module or 'MODULE'}:{recorded.id}" if recorded else "ENV"
        outcome = "have no score" if by else "be ranked by estimate"
        notify(f"Runs have no environment, and will {outcome}. For returns, start anew with --env {name}.")


def _claim(out: Path, identity: dict[str, Any]) -> None:
    """Runs that are there already count, so they must have been made with the same options and data."""
    path = out / "sweep.json"
    if not path.exists() and out.exists() and (out.is_file() or any(out.iterdir())):
        raise OffrlError(f"{out} exists and is not a sweep's folder. Choose another --out.")
    if path.exists() and any(out.glob("*/run.json")):
        before = json.loads(path.read_bytes())
        if changed := sorted(
            name for name in before.keys() | identity.keys() if before.get(name) != identity.get(name)
        ):
            if changed == ["data"]:
                raise OffrlError(f"{out} was swept with another dataset, or this one has changed. Use another --out.")
            was, now = (side.get(changed[0], "the default") for side in (before, identity))
            raise OffrlError(f"{out} was swept with another {changed[0]}: {was}, not {now}. Use another --out.")
    out.mkdir(exist_ok=True)
    files.write_json(path, identity)


def _work(crew: Crew, jobs: list[Job], out: Path, progress: bool) -> list[Result]:
    with deferred_interrupts() as stopping, show_progress("sweep", len(jobs), progress) as report:
        task = "offrl.workflows.sweep_job:finish_run"
        results = crew.work(task, jobs, out, stopping, lambda done: report(min(done, len(jobs) - 1), ""))
        if stopping.is_set():
            raise KeyboardInterrupt("Repeat the command to finish the sweep.")
        report(len(jobs), "")
    return results
