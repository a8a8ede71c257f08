"""The improve command takes a log to a better policy, and a verdict on it."""

from typing import Any

import click

import offrl
from offrl.cli import options
from offrl.cli.convert import reading_options
from offrl.errors import in_words


def _describe(result: dict[str, Any]) -> str:
    rows: list[tuple[str, Any]] = [("verdict", result["verdict"])]
    if result["verdict"] != "cannot-tell":
        rows += [
            ("lift", options.lift(result)),
            ("value", f"{result['value']:.4g}"),
            ("logged", f"{result['logged']:.4g}"),
        ]
    if result["played"]:
        rows.append(("played", f"a mean return of {options.number(result['played']['return_mean'])}"))
    rows += [("run", result["run"]), ("report", result["report"])]
    warnings = [f"Warning: {in_words(caution)} ({caution['code']})" for caution in result["warnings"]]
    return "\n".join([result["summary"], "", options.table(rows), *warnings])


@click.command(epilog="Example: offrl improve log.csv --out better --episode user_id --action offer --reward spend")
@click.argument("data")
@click.option("--out", required=True, metavar="DIR", help="The folder to work in. Name it again to go on.")
@click.option("--gamma", type=float, help="What each step counts, as a share of the one before. Default: 0.9.")
@options.horizon
@reading_options
@click.option("--accept", multiple=True, metavar="CODE", help="A warning that you have ruled out; repeat it.")
@click.option("--workers", type=int, help="Candidates to train at a time. Default: one for each core.")
@options.seed
@options.overwrite
@options.quiet
@options.prints(_describe)
def improve(**arguments: Any) -> dict[str, Any]:
    """Learn a policy from the log DATA, and say whether it would beat the one that made the log.

    DATA is a store, or anything that `offrl convert` reads with these options. With --env, the policy is also played.
    """
    return offrl.improve(**arguments)
