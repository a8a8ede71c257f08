"""The report command writes an HTML page about datasets and runs."""

from typing import Any

import click

import offrl
from offrl.cli import options


@click.command(epilog="Example: offrl report data.zarr runs --out report.html")
@click.argument("sources", nargs=-1, required=True, metavar="RUN|DATA...")
@click.option("--out", required=True, metavar="FILE", help="An .html page, or a .png, .svg or .pdf figure.")
@click.option("--metric", metavar="NAME", help="What a figure shows. Default: eval_return.")
@options.overwrite
@options.prints(lambda result: result["report"])
def report(**arguments: Any) -> dict[str, str]:
    """Describe datasets and compare runs in one HTML file, which works offline.

    A folder stands for all runs and sweeps under it. Runs that differ only in their seed are shown together.
    """
    return {"report": str(offrl.report(**arguments))}
