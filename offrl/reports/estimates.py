"""The estimates that `offrl estimate` saved in run folders."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from offrl.data.location import Location
from offrl.errors import OffrlError
from offrl.reports.charts import COLOURS, GREY
from offrl.reports.intervals import Interval, interval_rows
from offrl.reports.markup import Html, Section, join, note, tag

ESTIMATORS = {"fqe": "fitted Q evaluation", "dr": "doubly robust"}


@dataclass(frozen=True)
class Estimate:
    data: str
    fingerprint: str
    gamma: float
    policy: Interval
    behaviour: Interval
    warnings: list[str]


def estimate_sections(runs: Sequence[Location]) -> list[Section]:
    """One section, or none if no run has an estimate."""
    comparable: dict[tuple[str, float, float | None], list[Estimate]] = {}
    for estimate in (estimate for run in runs for estimate in _read(run)):
        # Different episodes of one dataset, such as those that two runs held out, have different baselines.
        comparable.setdefault((estimate.fingerprint, estimate.gamma, estimate.behaviour.value), []).append(estimate)
    reading = note(
        "Discounted value, estimated from logged data, with a 95% interval. The dashed line is the log's own."
    )
    return [Section("Estimates", join([reading, *map(_ranking, comparable.values())]))] if comparable else []


def _ranking(estimates: list[Estimate]) -> Html:
    def rank(estimate: Estimate) -> tuple[bool, float]:
        return not estimate.policy.is_trusted, math.inf if estimate.policy.value is None else -estimate.policy.value

    first, ranked = estimates[0], sorted(estimates, key=rank)
    warnings = list(dict.fromkeys(warning for estimate in ranked for warning in estimate.warnings))
    rows = [first.behaviour]
    for estimate in ranked:
        numbers = [str(index) for index, warning in enumerate(warnings, 1) if warning in estimate.warnings]
        see = f", see warning{'s' * (len(numbers) > 1)} {', '.join(numbers)}" if numbers else ""
        rows.append(replace(estimate.policy, detail=estimate.policy.detail + see))
    return join(
        [
            tag("h3", f"On {first.data}, with gamma {first.gamma:g}"),
            interval_rows(rows, first.behaviour.value),
            tag("ol.caution", *(tag("li", warning) for warning in warnings)) if warnings else None,
        ]
    )


def _read(run: Location) -> Iterator[Estimate]:
    path = run.path / "estimates.json"
    if not path.exists():
        return
    try:
        for entry in json.loads(path.read_bytes())["estimates"]:
            usable, estimator = bool(entry["usable"]), ESTIMATORS.get(entry["estimator"], entry["estimator"])
            detail = f"{'' if usable else 'not usable: '}checkpoint {entry['checkpoint']}, {estimator}"
            policy = _interval(run.address, detail, COLOURS[0] if usable else GREY, entry)
            yield Estimate(
                str(entry["data"]),
                str(entry["fingerprint"]),
                float(entry["gamma"]),
                replace(policy, is_trusted=usable),
                _interval("The logging policy", "observed in the data", GREY, entry["behaviour"]),
                [str(warning) for warning in entry["warnings"]],
            )
    except (KeyError, TypeError, ValueError) as error:
        raise OffrlError(f"{path} is damaged ({error!r}). Delete it, and run `offrl estimate` again.") from error


def _interval(label: str, detail: str, colour: str, entry: dict[str, Any]) -> Interval:
    numbers = (entry[name] for name in ("value", "low", "high"))
    value, low, high = (float(each) if each is not None and math.isfinite(each) else None for each in numbers)
    return Interval(label, detail, colour, value, low, high)
