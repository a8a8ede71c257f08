"""Saves the runs' curves as a picture, for a paper or a slide."""

import io
from collections.abc import Sequence

from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D

from offrl.data.location import Location
from offrl.data.store.reader import Store
from offrl.errors import OffrlError, unknown
from offrl.reports.charts import COLOURS, GREY, styled
from offrl.reports.curves import RETURN, by_chart, draw_metric, mark_data
from offrl.reports.groups import Group, groups_by_task
from offrl.reports.history import read_history
from offrl.reports.returns import data_returns

ROW_SIZE = (8.0, 3.2)  # inches
DOTS_PER_INCH = 200
MOST_ROWS = 40


def figure_bytes(runs: Sequence[Location], stores: Sequence[Store], metric: str | None, kind: str) -> bytes:
    """Plot a `metric`, by default the return, in a row for each task. `kind` is "png", "svg" or "pdf"."""
    metric = metric or RETURN
    histories = [read_history(run) for run in runs]
    logged = dict.fromkeys(name for run in histories for name in map(str, run.metrics) if len(run.metric(name)))
    if not logged:
        raise OffrlError("A figure shows the metrics of runs, and there are none. For a dataset, write an .html file.")
    if metric not in logged:
        remedy = f"Pass --metric with one that the runs logged: {', '.join(logged)}."
        if metric == RETURN:
            raise OffrlError(f"These runs were never played in an environment, so they have no return. {remedy}")
        raise unknown("metric", metric, logged, remedy)
    tasks = groups_by_task([run for run in histories if len(run.metric(metric))])
    rows = [(task, some) for task, groups in tasks.items() for some in by_chart(groups)]
    if len(rows) > MOST_ROWS:
        raise OffrlError(f"These runs need {len(rows)} charts, and a figure holds {MOST_ROWS}. Name fewer.")

    content = io.BytesIO()
    with styled():
        width, height = ROW_SIZE
        figure = Figure((width, height * len(rows)), dpi=DOTS_PER_INCH, layout="constrained")
        for row, (task, groups) in zip(figure.subfigures(len(rows), squeeze=False)[:, 0], rows, strict=True):
            returns = data_returns(groups, stores)[0] if metric == RETURN else {}
            _draw_row(row, task, groups, metric, list(returns.values()))
        figure.savefig(content, format=kind)
    return content.getvalue()


def _draw_row(row: SubFigure, task: str, groups: Sequence[Group], metric: str, returns: list[float]) -> None:
    panels = draw_metric(row, groups, metric)
    panels[0].set_title(task, loc="left")
    panels[0].set_ylabel("return" if metric == RETURN else metric)
    mark_data(panels, returns)
    keys = [Line2D([], [], color=colour, label=group.label) for group, colour in zip(groups, COLOURS, strict=False)]
    if returns:
        keys.append(Line2D([], [], color=GREY, linestyle="--", label="mean return in the data"))
    panels[-1].legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
