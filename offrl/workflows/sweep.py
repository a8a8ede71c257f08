"""A grid of settings across seeds, on local processes or a Ray cluster."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import stdtrit

from offrl import files
from offrl.data.dataset import Dataset, address_of, source_of
from offrl.envs.make import has_text_keys
from offrl.errors import OffrlError, notify, unknown, whole_number
from offrl.files import PathLike
from offrl.interrupts import deferred_interrupts
from offrl.learners.registry import Algorithm, find_algorithm
from offrl.progress import show_progress
from offrl.settings import read_config
from offrl.training.planning import open_data
from offrl.training.settings import parse, resolve
from offrl.training.train import train
from offrl.workflows.crew import Crew, gather_crew, plain, sendable
from offrl.workflows.workers import Job, Result

NOT_SHARED = ("seed", "save_data", "overwrite", "callback")


@dataclass(frozen=True)
class Sweep:
    """What `sweep` returns. It can be used wherever its folder's path can."""

    path: Path
    runs: list[dict[str, Any]]
    """Each with its `path`, `settings`, `seed`, `status` (finished or failed), `error`, `score` and `by`."""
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
    if "data" in shared:
        data = open_data(shared["data"], shared.get("env"), env_args)
        identity["data"], shared["data"] = data.fingerprint, source_of(data).url or str(data.path.absolute())
    runs: list[dict[str, Any]] = [
        {"path": str(out / _folder_name(point, seed)), "settings": point, "seed": seed}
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
            run |= {name: result.get(name) for name in ("by", "score", "error")}
        table = _ranked(points, runs)
        files.write_file(out / "results.csv", table.to_csv(index=False).encode())
    if failed := [run for run in runs if run["error"]]:
        notify(f"{len(failed)} of {len(runs)} runs failed. The first is {failed[0]['path']}: {failed[0]['error']}")
    return Sweep(out, runs, table)


def _shared(algorithm: Algorithm, grid: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of every run as plain values, without those that are `train`'s defaults."""
    if stray := sorted(options.keys() & {*NOT_SHARED, *grid}):
        remedy = "Pass seeds, to use 0, 1 and so on" if stray[0] == "seed" else "Leave it out"
        raise OffrlError(f"{stray[0]} cannot be the same for all runs of this sweep. {remedy}.")
    arguments, given = signature(train).parameters, dict(options)
    given = read_config(given.pop("config", None)) | given
    if isinstance(given.get("data"), Dataset):
        given["data"] = address_of(given["data"])
    shared = parse(algorithm, {name: value for name, value in given.items() if name not in arguments})
    for name in given.keys() & arguments.keys():
        value = plain(name, str(given[name]) if isinstance(given[name], torch.device) else given[name])
        shared |= {} if value in (arguments[name].default, {}) else {name: value}
    return dict(plain("settings", shared))


def _points(algorithm: Algorithm, grid: Mapping[str, Any]) -> list[dict[str, Any]]:
    for name, values in grid.items():
        if name == "seed":
            raise OffrlError("Seeds are not part of the grid. Pass seeds, to use 0, 1 and so on.")
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise OffrlError(f"The grid's {name} must be a list of values, not {values!r}.")
    points = (parse(algorithm, dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values()))
    return list({repr(point): point for point in points}.values())


def _text(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _folder_name(point: Mapping[str, Any], seed: int) -> str:
    return ",".join([*(f"{name}={_text(point[name])}" for name in sorted(point)), f"seed={seed}"])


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


def _ranked(points: list[dict[str, Any]], runs: list[dict[str, Any]]) -> pd.DataFrame:
    """A setting that lacks a score for some seed ranks after all that do not: its mean is of the lucky ones."""
    rows: list[dict[str, Any]] = []
    for point in points:
        own = [run for run in runs if run["settings"] == point]
        scores = np.array([run["score"] for run in own if run["score"] is not None])
        mean = scores.mean() if (count := len(scores)) else np.nan
        half = stdtrit(count - 1, 0.975) * scores.std(ddof=1) / count**0.5 if count > 1 else np.nan
        figures = {"score": mean, "low": mean - half, "high": mean + half, "scored": count, "missing": len(own) - count}
        cells = {name: _text(value) if isinstance(value, tuple) else value for name, value in point.items()}
        rows.append(cells | figures | {"by": next((run["by"] for run in own if run["by"]), None)})
    rows.sort(key=lambda row: (row["missing"] > 0, -np.nan_to_num(row["score"], nan=-np.inf)))
    return pd.DataFrame(rows)
