"""Ranking a sweep's combinations, and saying what the ranking does not show."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from offrl.errors import notify


def setting_text(value: Any) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)


def folder_name(point: Mapping[str, Any], seed: int | str) -> str:
    return ",".join([*(f"{name}={setting_text(point[name])}" for name in sorted(point)), f"seed={seed}"])


def ranked(points: list[dict[str, Any]], runs: list[dict[str, Any]]) -> pd.DataFrame:
    """A setting that lacks a score for some seed ranks after all that do not: its mean is of the lucky ones."""
    rows = [_row(point, [run for run in runs if run["settings"] == point]) for point in points]
    rows.sort(key=lambda row: (row["missing"] > 0, -np.nan_to_num(row["score"], nan=-np.inf)))
    return pd.DataFrame(rows)


def _row(point: dict[str, Any], runs: list[dict[str, Any]]) -> dict[str, Any]:
    scores = np.array([run["score"] for run in runs if run["score"] is not None])
    count, logged = len(scores), [run["logged"] for run in runs if run["logged"] is not None]
    mean = scores.mean() if count else np.nan
    half = stdtrit(count - 1, 0.975) * scores.std(ddof=1) / count**0.5 if count > 1 else np.nan
    return {name: setting_text(value) if isinstance(value, tuple) else value for name, value in point.items()} | {
        "score": mean,
        "low": mean - half,
        "high": mean + half,
        "scored": count,
        "missing": len(runs) - count,
        "by": next((run["by"] for run in runs if run["by"]), None),
        "logged": np.mean(logged) if logged else np.nan,
        "warned": sum(bool(run["warnings"]) for run in runs),
        "runs": folder_name(point, "*"),
        "failure": next((f"Seed {run['seed']}: {run['error']}" for run in runs if run["error"]), None),
    }


def tell_cautions(runs: list[dict[str, Any]]) -> None:
    if failed := [run for run in runs if run["error"]]:
        notify(f"{len(failed)} of {len(runs)} runs failed. The first is {failed[0]['path']}: {failed[0]['error']}")
    if warned := [run for run in runs if run["warnings"]]:
        best = max(warned, key=lambda run: -np.inf if run["score"] is None else run["score"])
        notify(
            f"{len(warned)} of {len(runs)} estimates have warnings, which the intervals across seeds do not reflect. "
            f"`offrl report` shows all. For {best['path']}: {' '.join(best['warnings'])}"
        )
