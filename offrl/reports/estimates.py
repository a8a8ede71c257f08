"""Shows the estimates that `offrl estimate` saved in run folders."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from offrl.data.location import Location
from offrl.errors import OffrlError
from offrl.reports.charts import COLOURS, GREY
from offrl.reports.intervals import IntervalRow, interval_rows
from offrl.reports.markup import Html, Section, join, note, number, tag

METHODS = {  # any other is shown by its key
    "fqe": "fitted Q evaluation",
    "is": "importance sampling",
    "dr": "doubly robust",
    "mdr": "marginalised doubly robust",
}


@dataclass(frozen=True)
class Estimate:
    """Holds one entry of an estimates.json."""

    data: str
    fingerprint: str
    outlook: str
    policy: IntervalRow
    behaviour: IntervalRow
    warnings: list[str]


def estimate_sections(runs: Sequence[Location]) -> list[Section]:
    """Return one section, or none if no run has an estimate."""
    comparable: dict[tuple[str, str, float | None], list[Estimate]] = {}
    for run, name in zip(runs, _short_names(runs), strict=True):
        for estimate in _read(run, name):
            # Different episodes of one dataset, such as those that two runs held out, have different baselines.
            key = (estimate.fingerprint, estimate.outlook, estimate.behaviour.value)
            comparable.setdefault(key, []).append(estimate)
    if not comparable:
        return []
    caption = "Values estimated from logged data, with 95% intervals. The dashed line is the logging policy's."
    return [Section("Estimates", join([note(caption), *map(_ranking, comparable.values())]))]


def _short_names(runs: Sequence[Location]) -> list[str]:
    """Leave out the folders that all the runs' addresses begin with."""
    paths = [run.address.split("/") for run in runs]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(path[shared:]) for path in paths]


def _ranking(estimates: list[Estimate]) -> Html:
    """Show comparable estimates below the logging policy's value, best first, with their warnings as footnotes."""

    def rank(estimate: Estimate) -> tuple[bool, float]:
        policy = estimate.policy
        return not policy.is_trusted, math.inf if policy.value is None else -policy.value

    first = estimates[0]
    ranked = sorted(estimates, key=rank)
    warnings = list(dict.fromkeys(warning for estimate in ranked for warning in estimate.warnings))
    rows = [first.behaviour, *(_with_footnotes(estimate, warnings) for estimate in ranked)]
    return join(
        [
            tag("h3", f"On {first.data}, {first.outlook}"),
            interval_rows(rows, first.behaviour.value),
            tag("ol.caution", *(tag("li", warning) for warning in warnings)) if warnings else None,
        ]
    )


def _with_footnotes(estimate: Estimate, warnings: list[str]) -> IntervalRow:
    """Return the policy's row, with the numbers that its own warnings have among all `warnings`."""
    row = estimate.policy
    numbers = [str(index) for index, warning in enumerate(warnings, 1) if warning in estimate.warnings]
    if not numbers:
        return row
    noun = "warning" if len(numbers) == 1 else "warnings"
    return replace(row, detail=f"{row.detail}, see {noun} {', '.join(numbers)}")


def _read(run: Location, name: str) -> list[Estimate]:
    path = run.path / "estimates.json"
    if not path.exists():
        return []
    try:
        return [_parse(entry, name) for entry in json.loads(path.read_bytes())["estimates"]]
    except (KeyError, TypeError, ValueError) as error:
        raise OffrlError(f"{path} is damaged ({error!r}). Delete it, and run `offrl estimate` again.") from error


def _parse(entry: dict[str, Any], run_name: str) -> Estimate:
    usable = bool(entry["usable"])
    estimator = METHODS.get(entry["estimator"], entry["estimator"])
    detail = f"checkpoint {entry['checkpoint']}, {estimator}"
    if usable and entry.get("lift_low") is not None:
        detail = f"lift {number(entry['lift'])} ({number(entry['lift_low'])} to {number(entry['lift_high'])}), {detail}"
    if usable:
        policy = IntervalRow(run_name, detail, COLOURS[0], *_value_low_high(entry))
    else:
        policy = IntervalRow(run_name, f"not usable: {detail}", GREY, *_value_low_high(entry), is_trusted=False)
    horizon = entry.get("horizon")
    return Estimate(
        data=str(entry["data"]),
        fingerprint=str(entry["fingerprint"]),
        outlook=f"over {horizon:,} decisions" if horizon else f"with gamma {entry['gamma']:g}",
        policy=policy,
        behaviour=_baseline(entry),
        warnings=[str(warning) for warning in entry["warnings"]],
    )


def _baseline(entry: dict[str, Any]) -> IntervalRow:
    """Return the logging policy's value over the same horizon. The first release estimated it only for cut-off logs."""
    estimated = entry.get("logged") or entry["behaviour"].get("continued")
    detail = "estimated in the same way" if estimated else "observed in the data"
    return IntervalRow("The logging policy", detail, GREY, *_value_low_high(estimated or entry["behaviour"]))


def _value_low_high(entry: dict[str, Any]) -> tuple[float | None, float | None, float | None]:
    return _finite(entry["value"]), _finite(entry["low"]), _finite(entry["high"])


def _finite(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None
