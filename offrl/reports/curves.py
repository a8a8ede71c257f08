"""Plots metrics over the course of training, across the seeds of each group."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import EngFormatter, MaxNLocator

from offrl.reports.charts import COLOURS, GREY, chart
from offrl.reports.groups import Group
from offrl.reports.history import AXES, History
from offrl.reports.markup import Html, card, counted, join, note, number, tag

RETURN = "eval_return"
MOST_POINTS = 500
FEWEST_POINTS_WITHOUT_MARKERS = 3
# Columns of metrics.csv that get no chart among the training curves.
_SHOWN_ELSEWHERE = ("phase", "updates", "steps", "eval_return", "eval_return_std")
_RESOURCES = ("seconds", "updates_per_second", "steps_per_second", "peak_memory_mb", "gpu_memory_mb")


def across_seeds(curves: Sequence[pd.Series]) -> pd.DataFrame:
    """Return the `mean`, `min` and `max` at each clock, over the runs that got that far.

    Neighbouring clocks are pooled where there are more than `MOST_POINTS`.
    """
    curves = [curve for curve in curves if len(curve)]
    if not curves:
        return pd.DataFrame(columns=["mean", "min", "max"])
    clock = np.unique(np.concatenate([curve.index for curve in curves]))
    interpolated = [np.interp(clock, curve.index, curve, left=np.nan, right=np.nan) for curve in curves]
    by_run = pd.DataFrame(dict(enumerate(interpolated)), clock)
    points = pd.DataFrame(
        {"clock": clock, "mean": by_run.mean(axis=1), "min": by_run.min(axis=1), "max": by_run.max(axis=1)}
    )
    bins = np.arange(len(clock)) * min(MOST_POINTS, len(clock)) // len(clock)
    return points.groupby(bins).agg({"clock": "mean", "mean": "mean", "min": "min", "max": "max"}).set_index("clock")


def learning_curves(groups: Sequence[Group], data_returns: Mapping[str, float]) -> Html:
    """Plot the evaluated returns of at most as many groups as there are colours, and mark the datasets' returns."""

    def draw(figure: Figure) -> None:
        panels = draw_metric(figure, groups, RETURN)
        panels[0].set_ylabel("return")
        mark_data(panels, data_returns.values())

    legend = _group_legend(groups)
    for name, value in data_returns.items():
        legend.append(_legend_entry(GREY, "dashed", f"mean return in {name}: {number(value)}"))
    caption = note("A line is the mean over the runs that got that far, and its band goes from the worst to the best.")
    return tag("div.beside", chart(draw, (5.2, 3.0), left=0.8), tag("div", tag("ul.legend", *legend), caption))


def training_curves(groups: Sequence[Group]) -> Html:
    """Plot a chart for each metric, which `val_NAME` shares with `NAME`. Those with validation come first."""
    runs = [run for group in groups for run in group.runs]
    logged = dict.fromkeys(name for run in runs for name in map(str, run.metrics) if len(run.metric(name)))
    names = dict.fromkeys(name.removeprefix("val_") for name in logged if name not in _SHOWN_ELSEWHERE + _RESOURCES)
    if not names:
        return note("No metrics have been logged.")

    validated = [name for name in names if f"val_{name}" in logged]
    others = [name for name in names if name not in validated]
    cards = []
    for name in validated + others:
        title = name if name in logged else f"val_{name}"
        cards.append(card(title, chart(partial(draw_metric, groups=groups, name=name), (3.6, 2.3))))

    legend = _group_legend(groups)
    if validated:
        legend += [_legend_entry(GREY, "solid", "training"), _legend_entry(GREY, "dashed", "validation")]
    return join([tag("ul.legend.row", *legend), tag("div.cards.large", *cards)])


def draw_metric(figure: FigureBase, groups: Sequence[Group], name: str) -> list[Axes]:
    """Draw a metric by offline updates, and beside that by environment steps, as far as the runs have each."""
    runs = [run for group in groups for run in group.runs]
    columns = (name, f"val_{name}")
    labels = [axis for axis in AXES if any(len(_stretch(run, column, axis)) for run in runs for column in columns)]
    panels = list(figure.subplots(1, len(labels), sharey=True, squeeze=False)[0])
    for axes, axis in zip(panels, labels, strict=True):
        _draw_panel(axes, groups, name, axis)
    return panels


def _stretch(run: History, name: str, axis: str) -> pd.Series:
    """Only a return means the same in a run and in its source, whose learner may be another."""
    return run.stretch(name, name == RETURN, axis)


def _draw_panel(axes: Axes, groups: Sequence[Group], name: str, axis: str) -> None:
    """Draw each group's mean and range of a metric, and dashed those of its validation."""
    for index, (group, colour) in enumerate(zip(groups, COLOURS, strict=False)):
        # A fine-tuned run repeats its source's curve, which must not be hidden. Otherwise earlier groups are on top.
        layer = (2 if group.runs[0].start else 3) - index / 100
        for column, style in [(name, "-"), (f"val_{name}", "--")]:
            points = across_seeds([_stretch(run, column, axis) for run in group.runs])
            if points.empty:
                continue
            marker = "o" if len(points) < FEWEST_POINTS_WITHOUT_MARKERS else ""
            axes.plot(points["mean"], linestyle=style, marker=marker, color=colour, linewidth=1.7, zorder=layer)
            axes.fill_between(points.index, points["min"], points["max"], color=colour, alpha=0.14, linewidth=0)

    axes.set_xlabel(axis)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")


def mark_data(panels: Sequence[Axes], returns: Iterable[float]) -> None:
    for axes, value in product(panels, returns):
        axes.axhline(value, color=GREY, linestyle="--", linewidth=1.2)


def by_chart(groups: Sequence[Group]) -> list[Sequence[Group]]:
    """Split the groups so that no chart needs more colours than there are."""
    return [groups[start : start + len(COLOURS)] for start in range(0, len(groups), len(COLOURS))]


def _group_legend(groups: Sequence[Group]) -> list[Html]:
    return [
        _legend_entry(colour, "solid", f"{group.label} ({counted(len(group.runs), 'run')})")
        for group, colour in zip(groups, COLOURS, strict=False)
    ]


def _legend_entry(colour: str, line: str, text: str) -> Html:
    return tag("li", tag("span.key", style=f"border-top-style:{line};color:{colour}"), tag("span", text))
