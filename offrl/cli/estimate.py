"""The estimate command."""

from typing import Any

import click

import offrl
from offrl.cli import options

_ESTIMATORS = {"fqe": "fitted Q evaluation", "dr": "doubly robust"}


def _figures(entry: dict[str, Any]) -> tuple[str, str]:
    if entry["low"] is None:
        return "none", ""
    return f"{entry['value']:.4g}", f"{entry['low']:.4g} to {entry['high']:.4g}"


def _describe(result: dict[str, Any]) -> str:
    estimates, behaviour = result["estimates"], result["behaviour"]
    notes = list(dict.fromkeys(warning for entry in [*estimates, behaviour] for warning in entry["warnings"]))

    def marks(entry: dict[str, Any]) -> str:
        return " ".join(f"[{notes.index(warning) + 1}]" for warning in entry["warnings"])

    rows = [
        (
            rank if entry["usable"] else "-",
            entry["run"],
            "" if entry["checkpoint"] is None else entry["checkpoint"],
            *_figures(entry),
            marks(entry),
        )
        for rank, entry in enumerate(estimates, 1)
    ]
    rows.append(("", "logging policy, as observed", "", *_figures(behaviour), marks(behaviour)))
    rows += (
        [("", "logging policy, continued", "", *_figures(behaviour["continued"]), "")] if behaviour["continued"] else []
    )
    method = _ESTIMATORS[estimates[0]["estimator"]]
    return "\n".join(
        [
            f"Discounted return at gamma {result['gamma']:g}, from {result['episodes']:,} episodes: {method}.",
            options.table([("rank", "policy", "checkpoint", "value", "95% interval", "warnings"), *rows]),
            *(f"[{number}] {note}" for number, note in enumerate(notes, 1)),
            *([] if estimates[0]["usable"] else ["The data cannot support an answer for any of these policies."]),
        ]
    )


@click.command(epilog="Example: offrl estimate runs/a runs/b random --data test.zarr")
@click.argument("runs", nargs=-1, required=True)
@click.option("--data", required=True, metavar="DATA", help="The logged episodes to judge by.")
@click.option("--gamma", type=float, help="The discount. Default: the runs'.")
@click.option("--checkpoint", metavar="last|best|all|N", help="Default: all of one run, or the last of several.")
@click.option("--held-out", is_flag=True, help="Use only the episodes that the runs held out.")
@click.option("--refits", type=int, help="Fits behind an FQE interval. Default: 10, or 200 for a table.")
@click.option("--set", "fqe", multiple=True, metavar="K=V", callback=options.pairs, help="A setting of FQE's network.")
@options.seed
@options.quiet
@options.prints(_describe)
def estimate(**arguments: Any) -> dict[str, Any]:
    """Rank RUNS by their value, estimated from logged episodes alone. `random` is the uniform policy."""
    return offrl.estimate(**arguments)
