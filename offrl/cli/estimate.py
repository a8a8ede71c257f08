"""The estimate command ranks runs by their value on logged episodes."""

from typing import Any

import click

import offrl
from offrl.cli import options


def _describe(result: dict[str, Any]) -> str:
    """Write the ranking and each estimator's figure as tables, with the warnings as numbered footnotes."""
    estimates = result["estimates"]
    entries = [*estimates, result["behaviour"]]
    footnotes = list(dict.fromkeys(warning for entry in entries for warning in entry["warnings"]))

    best = estimates[0]
    horizon = result["horizon"]
    measure = f"Total over {horizon:,} decisions" if horizon else f"Discounted return at gamma {result['gamma']:g}"
    lines = [
        f"{measure}, from {result['episodes']:,} episodes, by {best['estimator']}. Intervals are of 95%.",
        _ranking_table(result, footnotes),
        "",
        "The lift by each estimator. One in brackets rests on too few rows to trust.",
        _estimators_table(estimates),
    ]
    lines += [f"[{number}] {footnote}" for number, footnote in enumerate(footnotes, 1)]
    if not best["usable"]:
        lines.append("The data cannot support an answer for any of these policies.")
    return "\n".join(lines)


def _ranking_table(result: dict[str, Any], footnotes: list[str]) -> str:
    def marks(entry: dict[str, Any]) -> str:
        return " ".join(f"[{footnotes.index(warning) + 1}]" for warning in entry["warnings"])

    rows = [("rank", "policy", "checkpoint", "lift", "value", "warnings")]
    for place, entry in enumerate(result["estimates"], 1):
        rank = str(place) if entry["usable"] else "-"
        rows.append((rank, *_name(entry), options.lift(entry), _value(entry), marks(entry)))

    behaviour = result["behaviour"]
    rows.append(("", "logging policy", "", "", _value(result["logged"]), marks(behaviour)))
    if behaviour["continued"]:
        rows.append(("", "logging policy, until the log stops", "", "", _value(behaviour), ""))
    return options.table(rows)


def _estimators_table(estimates: list[dict[str, Any]]) -> str:
    def cell(figure: dict[str, Any] | None) -> str:
        if figure is None or "lift" not in figure:
            return ""
        return options.lift(figure) if figure["trusted"] else f"[{options.lift(figure)}]"

    names = list(dict.fromkeys(name for entry in estimates for name in entry["estimators"]))
    rows = [(*_name(entry), *(cell(entry["estimators"].get(name)) for name in names)) for entry in estimates]
    return options.table([("policy", "checkpoint", *names), *rows])


def _name(entry: dict[str, Any]) -> tuple[str, str]:
    return entry["run"], "" if entry["checkpoint"] is None else str(entry["checkpoint"])


def _value(entry: dict[str, Any]) -> str:
    if entry["low"] is None:
        return "none"
    return f"{entry['value']:.4g} ({entry['low']:.4g} to {entry['high']:.4g})"


@click.command(epilog="Example: offrl estimate runs/a runs/b random --data test.zarr")
@click.argument("runs", nargs=-1, required=True)
@click.option("--data", required=True, metavar="DATA", help="The logged episodes to estimate from.")
@click.option("--algo", multiple=True, metavar="module:Class", help="Your own learner of a run; repeat it for several.")
@click.option("--gamma", type=float, help="The discount. Default: the runs'.")
@options.horizon
@click.option("--checkpoint", metavar="last|best|all|N", help="Default: all of one run, or the last of several.")
@click.option("--held-out", is_flag=True, help="Use only the episodes that the runs held out.")
@click.option(
    "--group", metavar="COL", help="Episodes that share its value, such as a customer's, are not independent."
)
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
    """Rank RUNS by their value, estimated from logged episodes alone.

    In place of a run, `random` is the uniform policy, and module:function is a rule of your own.
    """
    return offrl.estimate(**arguments)
