"""Metrics over the course of training, across the seeds of each group."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from offrl.reports.charts import COLOURS, GREY, chart
from offrl.reports.groups import Group
from offrl.reports.markup import Html, card, counted, join, note, number, tag

MOST_POINTS = 500
_COUNTS = ("phase", "updates", "steps", "eval_return", "eval_return_std")
_GAUGES = ("seconds", "updates_per_second", "steps_per_second", "peak_memory_mb", "gpu_memory_mb")


def across_seeds(curves: Sequence[pd.Series]) -> pd.DataFrame:
    """The `mean`, `min` and `max` at each clock, over the runs that got that far."""
    curves = [curve for curve in curves if len(curve)]
    if not curves:
        return pd.DataFrame(columns=["mean", "min", "max"])
    clock = np.unique(np.concatenate([curve.index for curve in curves]))
    values = pd.DataFrame({i: np.interp(clock, c.index, c, np.nan, np.nan) for i, c in enumerate(curves)}, clock)
    points = pd.DataFrame({"clock": clock, "mean": values.mean(axis=1), "min": values.min(axis=1)})
    points["max"] = values.max(axis=1)
    bins = np.arange(len(clock)) * min(MOST_POINTS, len(clock)) // len(clock)
    return points.groupby(bins).agg({"clock": "mean", "mean": "mean", "min": "min", "max": "max"}).set_index("clock")


def learning_curves(groups: Sequence[Group], data_returns: Mapping[str, float]) -> Html:
    """For at most as many groups as there are colours."""

    def draw(axes: Axes) -> None:
        _draw(axes, groups, "eval_return", with_source=True)
        axes.set_ylabel("return")
        for value in data_returns.values():
            axes.axhline(value, color=GREY, linestyle="--", linewidth=1.2)

    keys = [_key(GREY, "dashed", f"mean return in {name}: {number(value)}") for name, value in data_returns.items()]
    keys += [_key(GREY, "dotted", "from offline to online")] if _boundaries(groups) else []
    reading = note("A line is the mean over the runs that got that far, and its band goes from the worst to the best.")
    return tag(
        "div.beside", chart(draw, (5.2, 3.0), left=0.8), tag("div", tag("ul.legend", *_keys(groups), *keys), reading)
    )


def training_curves(groups: Sequence[Group]) -> Html:
    """A chart for each metric, which `val_NAME` shares with `NAME`. Those with validation come first."""
    columns = dict.fromkeys(
        name for group in groups for run in group.runs for name in run.metrics if len(run.own(str(name)))
    )
    names = dict.fromkeys(str(name).removeprefix("val_") for name in columns if name not in _COUNTS + _GAUGES)
    cards = [
        card(name if name in columns else f"val_{name}", chart(partial(_draw, groups=groups, name=name), (3.6, 2.3)))
        for name in sorted(names, key=lambda name: f"val_{name}" not in columns)
    ]
    if not cards:
        return note("No metrics have been logged.")
    styles = [_key(GREY, "solid", "training"), _key(GREY, "dashed", "validation")]
    has_validation = any(f"val_{name}" in columns for name in names)
    return join([tag("ul.legend.row", *_keys(groups), *styles * has_validation), tag("div.cards.large", *cards)])


def _draw(axes: Axes, groups: Sequence[Group], name: str, with_source: bool = False) -> None:
    for index, (group, colour) in enumerate(zip(groups, COLOURS, strict=False)):
        for column, style in [(name, "-"), (f"val_{name}", "--")]:
            if len(points := across_seeds([run.curve(column, with_source) for run in group.runs])):
                # A fine-tuned run repeats its source's curve, which must not be hidden.
                layer = 2 + (not group.runs[0].start) - index / 100
                marker = "o" if len(points) < 3 else ""
                axes.plot(points["mean"], linestyle=style, marker=marker, color=colour, linewidth=1.7, zorder=layer)
                axes.fill_between(points.index, points["min"], points["max"], color=colour, alpha=0.14, linewidth=0)
    for boundary in (boundaries := _boundaries(groups)):
        axes.axvline(boundary, color=GREY, linestyle=":", linewidth=1.2)
    if len(boundaries) == 1 and with_source:
        top = (min(boundaries), 1)
        for text, side, gap in [("offline", "right", -5), ("online", "left", 5)]:
            axes.annotate(text, top, (gap, 2), ("data", "axes fraction"), "offset points", ha=side, color=GREY)
    modes = {run.plan.mode for group in groups for run in group.runs}
    is_online = not boundaries and modes <= {"online", "agent"}
    axes.set_xlabel("updates" if modes == {"offline"} else "steps" if is_online else "offline updates, then steps")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")


def _boundaries(groups: Sequence[Group]) -> set[int]:
    return {run.boundary for group in groups for run in group.runs if run.boundary}


def _keys(groups: Sequence[Group]) -> list[Html]:
    return [
        _key(colour, "solid", f"{group.label} ({counted(len(group.runs), 'run')})")
        for group, colour in zip(groups, COLOURS, strict=False)
    ]


def _key(colour: str, line: str, text: str) -> Html:
    return tag("li", tag("span.key", style=f"border-top-style:{line};color:{colour}"), tag("span", text))
