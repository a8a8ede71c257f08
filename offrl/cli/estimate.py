"""The estimate command ranks runs by their value on logged episodes."""

from typing import Any

import click

import offrl
from offrl.cli import options

_ESTIMATORS = {"fqe": "fitted Q evaluation", "dr": "doubly robust"}


def _describe(result: dict[str, Any]) -> str:
    """Write the ranking as a table, with the warnings as numbered footnotes."""
    estimates = result["estimates"]
    behaviour = result["behaviour"]
    footnotes = list(dict.fromkeys(warning for entry in [*estimates, behaviour] for warning in entry["warnings"]))

    best = estimates[0]
    method = _ESTIMATORS.get(best["estimator"], best["estimator"])
    lines = [
        f"Discounted return at gamma {result['gamma']:g}, from {result['episodes']:,} episodes: {method}.",
        _ranking_table(estimates, behaviour, footnotes),
    ]
    lines += [f"[{number}] {footnote}" for number, footnote in enumerate(footnotes, 1)]
    if not best["usable"]:
        lines.append("The data cannot support an answer for any of these policies.")
    return "\n".join(lines)


def _ranking_table(estimates: list[dict[str, Any]], behaviour: dict[str, Any], footnotes: list[str]) -> str:
    def marks(entry: dict[str, Any]) -> str:
        return " ".join(f"[{footnotes.index(warning) + 1}]" for warning in entry["warnings"])

    rows = [("rank", "policy", "checkpoint", "value", "95% interval", "warnings")]
    for place, entry in enumerate(estimates, 1):
        rank = str(place) if entry["usable"] else "-"
        checkpoint = "" if entry["checkpoint"] is None else entry["checkpoint"]
        rows.append((rank, entry["run"], checkpoint, *_value_and_interval(entry), marks(entry)))

    rows.append(("", "logging policy, as observed", "", *_value_and_interval(behaviour), marks(behaviour)))
    if behaviour["continued"]:
        rows.append(("", "logging policy, continued", "", *_value_and_interval(behaviour["continued"]), ""))
    return options.table(rows)


def _value_and_interval(entry: dict[str, Any]) -> tuple[str, str]:
    if entry["low"] is None:
        return "none", ""
    return f"{entry['value']:.4g}", f"{entry['low']:.4g} to {entry['high']:.4g}"


@click.command(epilog="Example: offrl estimate runs/a runs/b random --data test.zarr")
@click.argument("runs", nargs=-1, required=True)
@click.option("--data", required=True, metavar="DATA", help="The logged episodes to estimate from.")
@click.option("--algo", multiple=True, metavar="module:Class", help="Your own learner of a run; repeat it for several.")
@click.option("--gamma", type=float, help="The discount. Default: the runs'.")
@click.option("--checkpoint", metavar="last|best|all|N", help="Default: all of one run, or the last of several.")
@click.option("--held-out", is_flag=True, help="Use only the episodes that the runs held out.")
@click.option(
    "--refits",
    type=int,
    help="Fits behind an FQE interval, at least 3. Fewer widen it. Default: 10, or 200 for a table.",
)
@click.option("--set", "fqe", multiple=True, metavar="K=V", callback=options.pairs, help="A setting of FQE's network.")
@options.seed
@options.quiet
@options.prints(_describe)
def estimate(**arguments: Any) -> dict[str, Any]:
    """Rank RUNS by their value, estimated from logged episodes alone. `random` is the uniform policy."""
    return offrl.estimate(**arguments)
