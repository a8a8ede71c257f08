"""Ranks the points of a sweep's grid, and says what the ranking does not show."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from offrl.errors import notify

T_QUANTILE = 0.975  # for an interval of 95%
LABELLED_FINGERPRINT = 8  # characters


def folder_name(point: Mapping[str, Any], seed: int | str, labels: Mapping[str, str]) -> str:
    """Name a run's folder, as in `hidden=64x64,lr=0.001,seed=0`. `labels` has each dataset's, by its address."""
    values = {name: _shown(value) for name, value in point.items()}
    if "algo" in point:
        values["algo"] = _as_file_name(point["algo"])
    if "data" in point:
        values["data"] = labels[point["data"]]
    settings = [f"{name}={values[name]}" for name in sorted(values)]
    return ",".join([*settings, f"seed={seed}"])


def data_label(address: str, fingerprint: str) -> str:
    """Name a dataset within a folder's name. Its fingerprint keeps it from taking over the runs of a namesake."""
    return f"{_as_file_name(Path(address).name)}-{fingerprint[:LABELLED_FINGERPRINT]}"


def _as_file_name(text: str) -> str:
    return re.sub(r"[^\w.-]", "-", text)


def _shown(value: Any) -> Any:
    """Write layer widths as 64x64, and leave any other value as it is."""
    return "x".join(map(str, value)) if isinstance(value, tuple) else value


def rank_points(
    points: list[dict[str, Any]], runs: list[dict[str, Any]], labels: Mapping[str, str] = {}
) -> pd.DataFrame:
    """Make a table with a row for each point, best first. Scores compare within a dataset, so its rows stay together.

    A point that lacks a score for some seed ranks after all that do not, because its mean is of the lucky seeds.
    """
    names = list(dict.fromkeys(name for point in points for name in point))
    rows = []
    for point in points:
        own_runs = [run for run in runs if run["settings"] == point]
        settings = {name: _shown(point.get(name)) for name in names}
        rows.append(settings | _summarise_runs(own_runs, folder_name(point, "*", labels)))
    datasets = [point.get("data") for point in points]
    rows.sort(key=lambda row: (row["missing"] > 0, -np.nan_to_num(row["score"], nan=-np.inf)))
    rows.sort(key=lambda row: datasets.index(row.get("data")))

    table = pd.DataFrame(rows)
    for name in names:
        if not all(name in point for point in points):  # pandas would turn its whole numbers into floats
            table[name] = pd.Series([row[name] for row in rows], dtype=object)
    return table


def _summarise_runs(runs: list[dict[str, Any]], folders: str) -> dict[str, Any]:
    scores = np.array([run["score"] for run in runs if run["score"] is not None])
    logged = [run["logged"] for run in runs if run["logged"] is not None]
    count = len(scores)
    mean = scores.mean() if count else np.nan
    half_width = stdtrit(count - 1, T_QUANTILE) * scores.std(ddof=1) / count**0.5 if count > 1 else np.nan

    return {
        "score": mean,
        "low": mean - half_width,
        "high": mean + half_width,
        "scored": count,
        "missing": len(runs) - count,
        "by": next((run["by"] for run in runs if run["by"]), None),
        "logged": np.mean(logged) if logged else np.nan,
        "warned": sum(bool(run["warnings"]) for run in runs),
        "runs": folders,
        "failure": next((f"Seed {run['seed']}: {run['error']}" for run in runs if run["error"]), None),
    }


def warn_of_problems(runs: list[dict[str, Any]]) -> None:
    """Give one note about the runs that failed, and one about the estimates that have warnings."""
    failed = [run for run in runs if run["error"]]
    if failed:
        notify(f"{len(failed)} of {len(runs)} runs failed. The first is {failed[0]['path']}: {failed[0]['error']}")

    warned = [run for run in runs if run["warnings"]]
    if warned:
        best = max(warned, key=lambda run: -np.inf if run["score"] is None else run["score"])
        notify(
            f"{len(warned)} of {len(runs)} estimates have warnings, which the intervals across seeds do not reflect. "
            f"`offrl report` shows all. For {best['path']}: {' '.join(best['warnings'])}"
        )
