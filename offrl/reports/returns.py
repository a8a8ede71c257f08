"""Final returns across seeds, and the return of the data that the runs learned from."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import cycle

import numpy as np

from offrl.data.dataset import Dataset, store_of
from offrl.errors import OffrlError
from offrl.reports.charts import COLOURS
from offrl.reports.groups import Group
from offrl.reports.history import History, data_name
from offrl.reports.intervals import Interval, interval_rows
from offrl.reports.markup import Html, cautions, counted, join, note
from offrl.runs.data import find_data

RESAMPLES = 10_000
LEAST_SEEDS, ENOUGH_SEEDS = 3, 10


def interquartile_mean(values: np.ndarray) -> np.ndarray:
    """Along the last axis, the mean without the lowest and the highest quarter, rounded down (Agarwal et al., 2021)."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(axis=-1)


def bootstrap_interval(values: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the interquartile means of resampled runs."""
    resampled = np.random.default_rng(0).choice(np.sort(values), (RESAMPLES, len(values)))
    low, high = np.percentile(interquartile_mean(resampled), [2.5, 97.5])
    return float(low), float(high)


def final_returns(groups: Sequence[Group]) -> Html:
    rows, remarks = [], []
    for group, colour in zip(groups, cycle(COLOURS)):
        scored = [run for run in group.runs if run.is_finished and len(run.own("eval_return"))]
        finals = np.array([run.own("eval_return").iloc[-1] for run in scored])
        seeds = len({run.plan.seed for run in scored})
        details = [counted(len(scored), "run")] if scored else []
        if unfinished := len(group.runs) - len(scored):
            details.append(f"{unfinished} unfinished, left out")
        if seeds < len(scored):
            remarks.append(f"Some runs of {group.label} have the same seed, so they may be copies of each other.")
        if 0 < seeds < LEAST_SEEDS:
            details.append("too few seeds for an interval")
        elif 0 < seeds < ENOUGH_SEEDS:
            remarks.append(f"With fewer than {ENOUGH_SEEDS} seeds, an interval tends to be too narrow.")
        low, high = bootstrap_interval(finals) if seeds >= LEAST_SEEDS else (None, None)
        value = float(interquartile_mean(finals)) if scored else None
        rows.append(Interval(group.label, ", ".join(details), colour, value, low, high, finals.tolist()))
    reading = "The interquartile mean of each run's last evaluation, with a 95% bootstrap interval. A tick is a run."
    return join([note(reading), interval_rows(rows), cautions(remarks)])


def data_returns(groups: Sequence[Group], given: Sequence[Dataset]) -> tuple[dict[str, float], list[str]]:
    """The mean return of each dataset that the runs learned from, and what to say of those that cannot be found."""
    names: dict[str, str] = {}
    means = {data.fingerprint: store_of(data).mean_return() for data in given if len(data)}
    for run in (run.with_data for group in groups for run in group.runs):
        if run and (record := run.plan.data):
            names.setdefault(fingerprint := record["fingerprint"], data_name(record))
            if fingerprint not in means and (mean := _trained_on(run)) is not None:
                means[fingerprint] = mean
    remarks = [
        f"{name} is gone or has changed, so its return is not marked. If it has moved, add it to the report's sources."
        for fingerprint, name in names.items()
        if fingerprint not in means
    ]
    return {name: means[fingerprint] for fingerprint, name in names.items() if fingerprint in means}, remarks


def _trained_on(run: History) -> float | None:
    record = run.plan.data
    assert record is not None
    if "return_mean" in record:
        return float(record["return_mean"])
    with suppress(OffrlError):
        store = find_data(run.folder.path, record, "")
        if store.header.fingerprint() == record["fingerprint"]:
            return store.mean_return()
    return None
