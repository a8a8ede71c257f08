"""The convert command, and its account of how a source was read."""

import warnings
from pathlib import Path
from typing import Any

import click

import offrl
from offrl.cli import options
from offrl.cli.data import describe
from offrl.files import size_on_disk

_MOST_LISTED_ROWS = 20
_ROLE_HELP = {
    "obs": "The features. Default: obs*, state* or feature*, or else all that have no other role. "
    "Of a robot dataset, the arrays to keep, such as observation.state.",
    "action": "The action. Of a robot dataset, the arrays that make it up.",
    "reward": "The reward, or none for demonstrations.",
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
    "time": "Times to keep for `split --by`, beside the order or a column named like timestamp.",
    "group": "Columns to keep for `split --group`, beside those of the episode.",
}
_ROLE_OPTIONS = [
    click.option(f"--{role.replace('_', '-')}", metavar="COLS", help=text) for role, text in _ROLE_HELP.items()
]
_READ_OPTIONS = [
    click.option("--time-limit", type=int, metavar="N", help="Episodes of N steps were cut off; shorter ones ended."),
    click.option("--episode-end", metavar="terminated|truncated", help="How episodes end, where SRC does not say."),
    click.option("--one-step", is_flag=True, default=None, help="Each row is a whole episode, as in a bandit."),
    click.option(
        "--actions",
        metavar="discrete|multi-discrete|continuous",
        help="Whether an action is one choice, a choice in each column, or amounts.",
    ),
    click.option("--env", metavar="ENV", help="A Gymnasium id, for the spaces and the time limit."),
    options.env_args,
    options.wrapping,
    click.option("--drop-incomplete", is_flag=True, default=None, help="Skip episodes that lack a value."),
    click.option("--blank-reward", type=float, metavar="X", help="What an empty reward counts as, such as 0."),
    click.option("--decimal", metavar=".|,", help="The decimal mark, where 1.234 could be either."),
    click.option("--date-format", metavar="FORMAT", help="Of the order and of --time, as in %d/%m/%Y."),
    click.option("--encoding", metavar="NAME", help="Of text that is not UTF-8, UTF-16 or Windows-1252."),
    click.option("--sheet", metavar="NAME", help="Of a workbook."),
    click.option("--image-size", metavar="N|HxW", help="Shrink a robot dataset's frames to this size."),
    click.option("--mapping", metavar="FILE", help="Take options from this TOML file."),
    click.option("--save-mapping", metavar="FILE", help="Write the roles and options that were used."),
]
reading_options = options.together([*_ROLE_OPTIONS, *_READ_OPTIONS])


def _describe_conversion(info: dict[str, Any]) -> str:
    """Say how the source was read, and then what was written."""
    from offrl.data.ingest.importing import describe_rows
    from offrl.data.store.tags import Tag, as_options

    reading = info["reading"]
    if not reading:
        return describe(info)

    lines = [f"Read {reading['source']} as {reading['format']}."]
    if columns := _columns_by_role(reading):
        lines.append(options.table((f"  {role}", options.some(names)) for role, names in columns.items()))
    if tags := reading.get("tags"):
        lines.append(f"`offrl split` can take {as_options(Tag(**tag) for tag in tags)}.")
    lines += reading["notes"]
    lines += [describe_rows(remark, _MOST_LISTED_ROWS) for remark in reading["rows"]]
    return "\n".join([*lines, "", describe(info)])


def _columns_by_role(reading: dict[str, Any]) -> dict[str, list[str]]:
    mapping = reading["mapping"]
    columns = {role: mapping[role] for role in _ROLE_HELP if isinstance(mapping.get(role), list)}
    if reading["unused"]:
        columns["not used"] = reading["unused"]
    return columns


@click.command(epilog="Example: offrl convert log.csv log.zarr --episode user_id --action offer --reward spend")
@click.argument("src")
@click.argument("dst")
@click.option("--to", metavar="minari|d4rl|d3rlpy|parquet|csv", help="Default: follows from the suffix of DST.")
@reading_options
@click.option("--compress/--no-compress", default=None, help="Default: compress images only.")
@options.overwrite
@options.quiet
@options.prints(_describe_conversion)
def convert(**arguments: Any) -> dict[str, Any]:
    """Write the log or dataset SRC as DST.

    SRC is a table (CSV, TSV, JSON Lines, Parquet, xlsx), a dataset of Minari, D4RL, d3rlpy, RLlib, Stable-Baselines,
    imitation, LeRobot, robomimic or OGBench, or a store. Columns with usual names need no option.

    COLS are names or globs, separated by commas, or none.
    """
    from offrl.data.export import format_for
    from offrl.data.ingest.importing import ReadingWarning
    from offrl.data.open import find_location, is_store

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ReadingWarning)  # the account below has them all
        written = offrl.info(offrl.convert(**arguments))

    dst = Path(arguments["dst"])
    if exported := format_for(dst, arguments["to"]):
        written |= {"path": str(dst), "format": exported, "compressed": False, "bytes": size_on_disk(dst)}
    if is_store(find_location(arguments["src"]).path):
        written["reading"] = None  # the account that a store keeps is of an earlier conversion
    return written
