"""The sweep command."""

import json
from typing import Any

import click

import offrl
from offrl.cli import options
from offrl.cli.runs import SHARED_TRAINING_OPTIONS, with_settings


def _grid(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, list[str]]:
    grid: dict[str, list[str]] = {}
    for text in texts:
        ((name, values),) = options.pairs(context, option, (text,)).items()
        grid.setdefault(name, []).extend(values.split(","))
    return grid


def _describe(result: dict[str, Any]) -> str:
    def cell(name: str, value: Any) -> Any:
        return "" if value is None else f"{value:.4g}" if name in ("score", "low", "high", "logged") else value

    table, best = result["table"], result["table"][0]
    hidden = ["runs", "failure", *([] if any(row["by"] == "estimate" for row in table) else ["logged", "warned"])]
    names = tuple(name for name in best if name not in hidden)
    lines = [options.table([names, *(tuple(cell(name, row[name]) for name in names) for row in table)])]
    lines += [f"Best: {result['path']}/{best['runs']}"] if best["scored"] else []
    return "\n".join([*lines, *(f"Failed: {run['path']}: {run['error']}" for run in result["runs"] if run["error"])])


@click.command(epilog="Example: offrl sweep cql --data data.zarr --out runs/lr --grid lr=3e-4,1e-3 --seeds 5")
@click.argument("algo")
@click.option("--out", required=True, metavar="DIR", help="The folder for the runs. Repeat a sweep to finish it.")
@click.option("--grid", multiple=True, metavar="K=V1,V2", callback=_grid, help="A setting's values; hidden as 64x64.")
@click.option("--seeds", type=int, default=3, show_default=True, help="Runs of each combination.")
@click.option("--workers", type=int, help="Runs at a time. Default: one for each core.")
@options.ray
@click.option("--by", metavar="return|estimate", help="What to rank by. Default: the return, if runs are evaluated.")
@click.option("--updates", type=int, help="Offline gradient updates. Default: 20000.")
@click.option("--epochs", type=float, help="Passes over the dataset, instead of --updates.")
@click.option("--steps", type=int, help="Environment steps online.")
@click.option("--mode", metavar="online|offline|offline-online", help="Default: follows from --data and --steps.")
@click.option("--preset/--no-preset", default=True, help="Online, start from settings tuned for the environment.")
@options.together(SHARED_TRAINING_OPTIONS)
@options.prints(_describe)
def sweep(grid: dict[str, list[str]], **arguments: Any) -> dict[str, Any]:
    """Train ALGO with every combination of the --grid settings, across seeds, and rank them."""
    result = offrl.sweep(grid=grid, **with_settings(arguments))
    if all(run["error"] for run in result.runs):
        raise offrl.OffrlError(f"Every run failed. {result.path / 'results.csv'} has the causes.")
    return {"path": str(result.path), "runs": result.runs, "table": json.loads(result.table.to_json(orient="records"))}
