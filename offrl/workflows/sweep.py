"""A grid of settings across seeds, on local processes."""

import itertools
import json
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from offrl import files
from offrl.data.dataset import Dataset
from offrl.errors import OffrlError, notify, unknown, whole_number
from offrl.files import PathLike
from offrl.interrupts import deferred_interrupts
from offrl.learners.registry import find_algorithm
from offrl.progress import show_progress
from offrl.settings import read_config
from offrl.training.settings import parse, resolve
from offrl.training.train import train
from offrl.workflows.workers import Worker

ATTEMPTS = 3  # at a run whose worker dies
NOT_SHARED = ("seed", "save_data", "overwrite", "callback")


@dataclass(frozen=True)
class Sweep:
    """What `sweep` returns. It can be used wherever its folder's path can."""

    path: Path
    runs: list[dict[str, Any]]
    """Each with its `path`, `settings`, `seed`, `status` (finished or failed), `score` and `error`."""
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
    by: str | None = None,
    progress: bool = True,
    **options: Any,
) -> Sweep:
    """Train every combination in `grid` with the seeds 0 to `seeds - 1`, each into a run folder under `out`.

    Other keyword arguments go to `train`, and must be plain values: paths, ids and settings. Calling it again finishes
    only what is missing, so the grid and the seeds can grow. A run that fails is reported, and stops no other.

    `by` is `"return"` or `"estimate"`, of the last checkpoint. The default is the return, if runs are evaluated.
    """
    if by not in (None, "return", "estimate"):
        raise unknown("way to rank", by, ["return", "estimate"])
    out, (shared, gamma, points) = Path(out), _checked(algo, grid or {}, options)
    runs = [
        {"path": str(out / _folder_name(point, seed)), "settings": point, "seed": seed}
        for seed in range(whole_number("seeds", seeds))
        for point in points
    ]
    jobs = [
        {
            "algo": algo,
            "path": run["path"],
            "options": shared | run["settings"] | {"seed": run["seed"]},
            "by": by,
            "gamma": gamma,
        }
        for run in runs
    ]
    count = min((os.cpu_count() or 1) if workers is None else whole_number("workers", workers), len(jobs))
    with files.sole_writer(out):
        _claim(out, {"algo": algo, "options": shared})
        results = _work(jobs, count, progress)
        for note in dict.fromkeys(note for result in results for note in result.get("notes", ())):
            notify(note)
        for run, result in zip(runs, results, strict=True):
            run |= {"status": "failed" if "error" in result else "finished"}
            run |= {name: result.get(name) for name in ("by", "score", "error")}
        table = _ranked(points, runs)
        files.write_file(out / "results.csv", table.to_csv(index=False).encode())
    if failed := [run for run in runs if run["error"]]:
        notify(f"{len(failed)} of {len(runs)} runs failed. The first is {failed[0]['path']}: {failed[0]['error']}")
    return Sweep(out, runs, table)


def _checked(
    algo: str, grid: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[dict[str, Any], float, list[dict[str, Any]]]:
    """The options that all runs share, one discount to estimate them at, and the grid's points."""
    if not isinstance(algo, str):
        raise OffrlError("A sweep's workers cannot be sent code. Name a built-in algorithm, or call train in a loop.")
    algorithm, shared = (
        find_algorithm(algo),
        {name: value for name, value in options.items() if value not in (None, {})},
    )
    if stray := sorted(shared.keys() & set(NOT_SHARED)) or sorted(shared.keys() & grid.keys()):
        raise OffrlError(f"{stray[0]} cannot be the same for all runs of this sweep. Leave it out.")
    shared = read_config(shared.pop("config", None)) | shared
    if data := shared.get("data"):
        shared["data"] = str(
            path.resolve() if (path := Path(data.path if isinstance(data, Dataset) else data)).exists() else path
        )
    settings = parse(
        algorithm, {name: value for name, value in shared.items() if name not in signature(train).parameters}
    )
    for name, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise OffrlError(f"The grid's {name} must be a list of values, not {values!r}.")
    combinations = (
        parse(algorithm, dict(zip(grid, values, strict=True))) for values in itertools.product(*grid.values())
    )
    points = list({repr(point): point for point in combinations}.values())
    gamma = max(resolve(algorithm, settings, point).learner.gamma for point in points)
    try:
        shared = json.loads(json.dumps(shared | settings))
    except TypeError as error:
        raise OffrlError(f"A sweep's workers take plain values, such as an environment's id: {error}.") from None
    return shared, gamma, points


def _text(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _folder_name(point: Mapping[str, Any], seed: int) -> str:
    return ",".join([*(f"{name}={_text(point[name])}" for name in sorted(point)), f"seed={seed}"])


def _claim(out: Path, shared: dict[str, Any]) -> None:
    """Runs that are there already count, so they must have been made with the same options."""
    path = out / "sweep.json"
    if not path.exists() and out.exists() and (out.is_file() or any(out.iterdir())):
        raise OffrlError(f"{out} exists and is not a sweep's folder. Choose another --out.")
    if path.exists() and any(out.glob("*/run.json")):
        before = json.loads(path.read_bytes())
        old, new = ({"algo": side["algo"]} | side["options"] for side in (before, shared))
        if changed := sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name)):
            raise OffrlError(f"{out} was swept with another {' and '.join(changed)}. Use the same, or another --out.")
    out.mkdir(exist_ok=True)
    files.write_json(path, shared)


def _work(jobs: list[dict[str, Any]], count: int, progress: bool) -> list[dict[str, Any]]:
    results: dict[int, dict[str, Any]] = {}
    waiting, crew = enumerate(jobs), [Worker("offrl.workflows.sweep_job") for _ in range(count)]

    def keep_busy(worker: Worker, stopping: threading.Event) -> None:
        try:
            for number, job in waiting:
                tries = (worker.run(job) for _ in range(ATTEMPTS) if not stopping.is_set())
                results[number] = next(filter(None, tries), {"error": "Its worker died each time. Is memory short?"})
        finally:
            worker.close()

    with (
        deferred_interrupts() as stopping,
        show_progress("sweep", len(jobs), progress) as report,
        ThreadPoolExecutor(count) as pool,
    ):
        threads = [pool.submit(keep_busy, worker, stopping) for worker in crew]
        while not all(thread.done() for thread in threads) and not stopping.wait(0.1):
            report(min(len(results), len(jobs) - 1), "")
        if stopping.is_set():
            for worker in crew:
                worker.stop()
            raise KeyboardInterrupt("Repeat the command to finish the sweep.")
        for thread in threads:
            thread.result()
        report(len(jobs), "")
    return [results[number] for number in range(len(jobs))]


def _ranked(points: list[dict[str, Any]], runs: list[dict[str, Any]]) -> pd.DataFrame:
    """A setting that lacks a score for some seed ranks after all that do not: its mean is of the lucky ones."""
    rows = []
    for point in points:
        own = [run for run in runs if run["settings"] == point]
        scores = np.array([run["score"] for run in own if run["score"] is not None])
        mean = scores.mean() if len(scores) else np.nan
        half = stats.t.ppf(0.975, len(scores) - 1) * stats.sem(scores) if len(scores) > 1 else np.nan
        figures = {
            "score": mean,
            "low": mean - half,
            "high": mean + half,
            "seeds": len(scores),
            "missing": len(own) - len(scores),
        }
        cells = {name: _text(value) if isinstance(value, tuple) else value for name, value in point.items()}
        rows.append(cells | figures | {"by": next((run["by"] for run in own if run["by"]), None)})
    rows.sort(key=lambda row: (row["missing"] > 0, -np.nan_to_num(row["score"], nan=-np.inf)))
    return pd.DataFrame(rows)
