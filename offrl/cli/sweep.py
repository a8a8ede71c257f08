"""The sweep command trains a grid of settings across seeds, and prints their ranking."""

import json
from itertools import groupby
from typing import Any

import click

import offrl
from offrl.cli import options
from offrl.cli.runs import MODE_OPTIONS, SHARED_TRAINING_OPTIONS, with_settings

_SCORE_COLUMNS = ("score", "low", "high", "logged")


def _grid(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, list[str]]:
    """Gather each setting's values from a repeated `name=a,b` option. This is a callback for click."""
    grid: dict[str, list[str]] = {}
    for text in texts:
        name, values = options.split_pair(text)
        grid.setdefault(name, []).extend(values.split(","))
    return grid


def _describe(result: dict[str, Any]) -> str:
    ranking = result["table"]
    hidden = ["runs", "failure"]
    if not any(row["by"] == "estimate" for row in ranking):
        hidden += ["logged", "warned"]
    columns = tuple(name for name in ranking[0] if name not in hidden)
    rows = [tuple(_cell(name, row[name]) for name in columns) for row in ranking]

    lines = [options.table([columns, *rows])]
    for _, on_one_dataset in groupby(ranking, key=lambda row: row.get("data")):
        best = next(on_one_dataset)
        if best["scored"]:
            lines.append(f"Best: {result['path']}/{best['runs']}")
    lines += [f"Failed: {run['path']}: {run['error']}" for run in result["runs"] if run["error"]]
    return "\n".join(lines)


def _cell(column: str, value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.4g}" if column in _SCORE_COLUMNS else str(value)


@click.command(
    epilog=options.examples(
        "offrl sweep cql --data data.zarr --out runs/lr --grid lr=3e-4,1e-3 --seeds 5",
        "offrl sweep bc cql --grid data=a.zarr,b.zarr --grid data_fraction=0.1,1 --out runs/all",
    )
)
@click.argument("algo", nargs=-1, required=True)
@click.option("--out", required=True, metavar="DIR", help="The folder for the runs. Repeat a sweep to finish it.")
@click.option(
    "--grid", multiple=True, metavar="K=V1,V2", callback=_grid, help="A setting's values, or data=A,B; hidden as 64x64."
)
@click.option("--seeds", type=int, default=3, show_default=True, help="Runs of each combination.")
@click.option("--workers", type=int, help="Runs at a time. Default: one for each core.")
@options.ray
@click.option("--by", metavar="return|estimate", help="What to rank by. Default: the return, if runs are evaluated.")
@options.together(MODE_OPTIONS)
@options.together(SHARED_TRAINING_OPTIONS)
@options.prints(_describe)
def sweep(algo: tuple[str, ...], grid: dict[str, list[str]], **arguments: Any) -> dict[str, Any]:
    """Train each ALGO with every combination of the --grid values, across seeds, and rank them.

    ALGO is a name or module:Class. A setting applies to the learners that have it.
    """
    learners = algo[0] if len(algo) == 1 else algo
    result = offrl.sweep(grid=grid, **with_settings(arguments | {"algo": learners}))
    if all(run["error"] for run in result.runs):
        raise offrl.OffrlError(f"Every run failed. {result.path / 'results.csv'} has the causes.")
    ranking = json.loads(result.table.to_json(orient="records"))  # plain values, with None for NaN
    return {"path": str(result.path), "runs": result.runs, "table": ranking}
