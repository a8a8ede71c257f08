"""Shows final returns across seeds, and finds the return of the data that the runs learned from."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import numpy as np

from offrl.data.store.reader import Store
from offrl.errors import OffrlError
from offrl.reports.charts import COLOURS
from offrl.reports.groups import Group
from offrl.reports.history import History, data_name
from offrl.reports.intervals import IntervalRow, interval_rows
from offrl.reports.markup import Html, cautions, counted, join, note
from offrl.runs.data import find_data
from offrl.runs.record import DataRecord

RESAMPLES = 10_000
LEAST_SEEDS = 3  # for an interval
ENOUGH_SEEDS = 10  # for one without a caution


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Average the last axis without its lowest and its highest quarter, rounded down (Agarwal et al., 2021)."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(axis=-1)


def bootstrap_interval(values: np.ndarray) -> tuple[float, float]:
    """Return the middle 95% of the interquartile means of resampled runs."""
    resampled = np.random.default_rng(0).choice(np.sort(values), (RESAMPLES, len(values)))
    low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5])
    return float(low), float(high)


def final_returns(groups: Sequence[Group]) -> Html:
    """Show each group's final return with its interval, and caution about too few seeds."""
    rows = [_final_row(group, colour) for group, colour in zip(groups, cycle(COLOURS))]
    remarks = [remark for group in groups for remark in _seed_remarks(group)]
    caption = "The interquartile mean of each run's last evaluation, with a 95% bootstrap interval. A tick is a run."
    return join([note(caption), interval_rows(rows), cautions(remarks)])


def _scored(group: Group) -> list[History]:
    """Return the runs that have a final return."""
    return [run for run in group.runs if run.is_finished and len(run.metric("eval_return"))]


def _count_seeds(runs: list[History]) -> int:
    return len({run.record.seed for run in runs})


def _final_row(group: Group, colour: str) -> IntervalRow:
    scored = _scored(group)
    seeds = _count_seeds(scored)
    unfinished = len(group.runs) - len(scored)
    details = []
    if scored:
        details.append(counted(len(scored), "run"))
    successes = [run.metric("eval_success").iloc[-1] for run in scored if len(run.metric("eval_success"))]
    if successes:
        details.append(f"{np.mean(successes):.0%} success")
    if unfinished:
        details.append(f"{unfinished} unfinished, left out")
    if 0 < seeds < LEAST_SEEDS:
        details.append("too few seeds for an interval")

    finals = np.array([run.metric("eval_return").iloc[-1] for run in scored])
    value = float(interquartile_mean(finals)) if scored else None
    low, high = bootstrap_interval(finals) if seeds >= LEAST_SEEDS else (None, None)
    return IntervalRow(group.label, ", ".join(details), colour, value, low, high, finals.tolist())


def _seed_remarks(group: Group) -> list[str]:
    scored = _scored(group)
    seeds = _count_seeds(scored)
    remarks = []
    if seeds < len(scored):
        remarks.append(f"Some runs of {group.label} have the same seed, so they may be copies of each other.")
    if LEAST_SEEDS <= seeds < ENOUGH_SEEDS:
        remarks.append(f"With fewer than {ENOUGH_SEEDS} seeds, an interval tends to be too narrow.")
    return remarks


def data_returns(groups: Sequence[Group], given: Sequence[Store]) -> tuple[dict[str, float], list[str]]:
    """Return the mean return of each dataset that the runs learned from, and remarks on those that are not found."""
    names: dict[str, str] = {}  # both by fingerprint
    means = {store.header.fingerprint(): store.mean_return() for store in given if store.header.rows}
    for run in (run.with_data for group in groups for run in group.runs):
        if run is None or run.record.data is None:
            continue
        fingerprint = run.record.data["fingerprint"]
        names.setdefault(fingerprint, data_name(run.record.data))
        if fingerprint not in means:
            mean = _data_return(run.folder.path, run.record.data)
            if mean is not None:
                means[fingerprint] = mean

    found = {name: means[fingerprint] for fingerprint, name in names.items() if fingerprint in means}
    remarks = [
        f"{name} is gone or has changed, so its return is not marked. If it has moved, add it to the report's sources."
        for fingerprint, name in names.items()
        if fingerprint not in means
    ]
    return found, remarks


def _data_return(run: Path, data: DataRecord) -> float | None:
    """Return the mean return of a run's dataset, as recorded or else from the dataset if that is unchanged."""
    if "return_mean" in data:
        return float(data["return_mean"])
    with suppress(OffrlError):
        store = find_data(run, data, "")
        if store.header.fingerprint() == data["fingerprint"]:
            return store.mean_return()
    return None
