"""The convert command, and its account of how a source was read."""

import warnings
from pathlib import Path
from typing import Any

import click

import offrl
from offrl.cli import options
from offrl.cli.data import describe
from offrl.files import size_on_disk

_COLUMNS = {
    "obs": "The features. Default: obs*, state* or feature*, or else all that have no other role.",
    "action": "The action.",
    "reward": "The reward.",
    "episode": "What identifies an episode.",
    "order": "A number or a time that orders an episode's rows.",
    "next_obs": "The next observation, a column for each feature.",
    "terminated": "True at a real ending. Write not:COL if it is false there.",
    "truncated": "True where an episode was cut off.",
    "propensity": "The logged action's probability, or a list of every action's.",
    "mask": "1 for each legal action.",
    "next_mask": "The same, at the next observation.",
    "ignore": "Columns to leave out.",
    "categorical": "Columns whose numbers are labels.",
}
_HOW = [
    click.option("--time-limit", type=int, metavar="N", help="Episodes of N steps were cut off; shorter ones ended."),
    click.option("--episode-end", metavar="terminated|truncated", help="How episodes end, where SRC does not say."),
    click.option("--one-step", is_flag=True, default=None, help="Each row is a whole episode, as in a bandit."),
    click.option("--actions", metavar="discrete|continuous", help="Whether actions are choices or amounts."),
    click.option("--env", metavar="ENV", help="A Gymnasium id, for the spaces and the time limit."),
    options.env_args,
    click.option("--drop-incomplete", is_flag=True, default=None, help="Skip episodes that lack a value."),
    click.option("--decimal", metavar=".|,", help="The decimal mark, where 1.234 could be either."),
    click.option("--date-format", metavar="FORMAT", help="Of the order column, as in %d/%m/%Y."),
    click.option("--encoding", metavar="NAME", help="Of text that is not UTF-8, UTF-16 or Windows-1252."),
    click.option("--sheet", metavar="NAME", help="Of a workbook."),
    click.option("--mapping", metavar="FILE", help="Take options from this TOML file."),
    click.option("--save-mapping", metavar="FILE", help="Write the roles and options that were used."),
]


def _account(info: dict[str, Any]) -> str:
    from offrl.data.ingest.importing import describe_rows

    if not (reading := info["reading"]):
        return describe(info)
    roles = [(f"  {role}", names) for role in _COLUMNS if isinstance(names := reading["mapping"].get(role), list)]
    roles += [("  not used", reading["unused"])] if reading["unused"] else []
    lines = [f"Read {reading['source']} as {reading['format']}."]
    lines += [options.table((role, options.some(names)) for role, names in roles)] if roles else []
    return "\n".join(
        [*lines, *reading["notes"], *(describe_rows(rows, 20) for rows in reading["rows"]), "", describe(info)]
    )


@click.command(epilog="Example: offrl convert log.csv log.zarr --episode user_id --action offer --reward spend")
@click.argument("src")
@click.argument("dst")
@click.option("--to", metavar="minari|d4rl|d3rlpy|parquet|csv", help="Default: follows from the suffix of DST.")
@options.together(
    [click.option(f"--{role.replace('_', '-')}", metavar="COLS", help=text) for role, text in _COLUMNS.items()]
)
@options.together(_HOW)
@click.option("--compress/--no-compress", default=None, help="Default: compress images only.")
@options.overwrite
@options.quiet
@options.prints(_account)
def convert(**arguments: Any) -> dict[str, Any]:
    """Write the log or dataset SRC as DST.

    SRC is a table (CSV, TSV, JSON Lines, Parquet, xlsx), a dataset of Minari, D4RL, d3rlpy, RLlib, Stable-Baselines or
    imitation, or a store. Columns with usual names need no option.

    COLS are names or globs, separated by commas, or none.
    """
    from offrl.data.export import format_for
    from offrl.data.ingest.importing import ReadingWarning
    from offrl.data.open import find_location, is_store

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ReadingWarning)
        written = offrl.info(offrl.convert(**arguments))
    dst = Path(arguments["dst"])
    if exported := format_for(dst, arguments["to"]):
        written |= {"path": str(dst), "format": exported, "compressed": False, "bytes": size_on_disk(dst)}
    return written | ({"reading": None} if is_store(find_location(arguments["src"]).path) else {})
