"""These commands collect, inspect and edit datasets."""

import math
from itertools import pairwise
from typing import Any

import click

import offrl
from offrl.cli import options
from offrl.cli.options import number, table
from offrl.errors import in_words

_LONGEST_BAR = 40  # characters


def describe(info: dict[str, Any]) -> str:
    """Write what `offrl.info` returns as a table, with a histogram of the returns."""
    compressed = ", compressed" if info["compressed"] else ""
    extras = [name for name, key in [("propensity", "has_propensity"), ("action_mask", "has_mask")] if info[key]]
    facts = table(
        [
            ("data", f"{info['path']} ({info['format']}{compressed})"),
            ("environment", info["env"]),
            ("observations", info["observation_space"]),
            ("actions", _describe_actions(info)),
            ("also holds", ", ".join(extras) or None),
            ("transitions", f"{info['transitions']:,}"),
            ("episodes", f"{info['episodes']:,} ({_describe_endings(info)})"),
            ("size on disk", _describe_size(info)),
            ("return", _describe_returns(info)),
        ]
    )
    histogram = info["return_histogram"]
    if len(histogram["counts"]) < 2:
        return facts
    return f"{facts}\n{_draw_histogram(histogram['edges'], histogram['counts'])}"


def _describe_actions(info: dict[str, Any]) -> str:
    """Name the action space, and what each action was called in the log, if it came from one."""
    if not info["columns"] or not info["columns"]["choices"]:
        return info["action_space"]
    labels = [" ".join(map(str, choice)) for choice in info["columns"]["choices"]]
    return f"{info['action_space']}: {options.some(labels)}"


def _describe_endings(info: dict[str, Any]) -> str:
    if info["terminated"] is None:
        return "it does not say how they end"
    return f"{info['terminated']:,} terminated, {info['truncated']:,} truncated"


def _describe_size(info: dict[str, Any]) -> str:
    size = f"{number(info['bytes'] / 1e6)} MB"
    if not info["transitions"]:
        return size
    return f"{size} ({info['bytes'] / info['transitions']:,.0f} bytes a transition)"


def _describe_returns(info: dict[str, Any]) -> str | None:
    if not info["has_reward"]:
        return "none: the data has no reward"
    if not info["transitions"]:
        return None
    return ", ".join(f"{name} {number(info[f'return_{name}'])}" for name in ("mean", "std", "min", "median", "max"))


def _draw_histogram(edges: list[float], counts: list[int]) -> str:
    largest = max(*counts, 1)
    rows = []
    for (low, high), count in zip(pairwise(edges), counts, strict=True):
        bar = "#" * math.ceil(_LONGEST_BAR * count / largest)
        rows.append(("", f"{number(low):>9} to {number(high)}", f"{count:>7,}", bar))
    return table(rows)


@click.command(epilog="Example: offrl collect CartPole-v1 data.zarr --steps 100000 --num-envs 16")
@click.argument("env")
@click.argument("out")
@click.option("--steps", type=int, required=True, help="Transitions to collect.")
@click.option("--policy", default="random", show_default=True, metavar="random|RUN|module:function", help="Who acts.")
@options.algo
@options.checkpoint
@click.option("--epsilon", type=float, default=0.0, help="Chance of a random action instead of the policy's.")
@click.option("--noise", type=float, default=0.0, help="Noise on continuous actions, as a share of half their range.")
@click.option("--num-envs", type=int, help="Environments that each process steps together.")
@click.option("--workers", type=int, help="Processes that share the steps. Default: 1, or a cluster's CPUs.")
@options.ray
@options.env_args
@options.wrapping
@options.seed
@click.option("--compress/--no-compress", default=None, help="Default: compress images only.")
@click.option("--append", is_flag=True, help="Add to the store if it exists.")
@options.overwrite
@options.quiet
@options.prints(describe)
def collect(**arguments: Any) -> dict[str, Any]:
    """Collect transitions from ENV into the store OUT (.h5, .hdf5 or .zarr)."""
    return offrl.info(offrl.collect(**arguments))


@click.command(epilog="Example: offrl info data.zarr --json")
@click.argument("data")
@options.prints(describe)
def info(data: str) -> dict[str, Any]:
    """Show a dataset's spaces, counts, returns and size."""
    return offrl.info(data)


def _describe_check(result: dict[str, Any]) -> str:
    verdict = f"{result['path']} is intact: {result['transitions']:,} transitions in {result['episodes']:,} episodes."
    lines = [verdict, *(f"Warning: {in_words(warning)} ({warning['code']})" for warning in result["warnings"])]
    if result["unseen"]:
        lines.append(result["unseen"])
    return "\n".join(lines)


@click.command(epilog="Example: offrl check data.zarr")
@click.argument("data")
@options.prints(_describe_check)
def check(data: str) -> dict[str, Any]:
    """Verify a dataset's checksums and structure, and warn of what looks wrong or spoils it as evidence."""
    return offrl.check(data)


@click.command(epilog="Example: offrl merge may.zarr june.zarr --out both.zarr")
@click.argument("sources", nargs=-1, required=True)
@click.option("--out", required=True, metavar="DATA", help="The store to write.")
@options.overwrite
@options.prints(describe)
def merge(**arguments: Any) -> dict[str, Any]:
    """Join the episodes of several datasets."""
    return offrl.info(offrl.merge(**arguments))


@click.command(epilog="Example: offrl split data.zarr train.zarr test.zarr --fraction 0.9")
@click.argument("data")
@click.argument("first")
@click.argument("second")
@click.option("--fraction", type=float, default=0.8, show_default=True, help="Share of the episodes that FIRST gets.")
@click.option("--by", metavar="COL", help="Give FIRST the episodes that start earliest by this time or number.")
@click.option("--group", metavar="COL", help="Keep episodes with the same value of this on one side.")
@options.seed
@options.overwrite
@options.prints(lambda parts: "\n\n".join(map(describe, parts.values())))
def split(**arguments: Any) -> dict[str, Any]:
    """Deal the episodes of DATA into the stores FIRST and SECOND, at random unless --by gives an order.

    COL is a feature, or a column that `offrl convert` kept: the log's time and episode columns, and those that its
    --time and --group named.
    """
    first, second = offrl.split(**arguments)
    return {"first": offrl.info(first), "second": offrl.info(second)}


@click.command("filter", epilog="Example: offrl filter data.zarr best.zarr --top 0.1")
@click.argument("data")
@click.argument("out")
@click.option("--min-return", type=float, help="Keep episodes that earned at least this.")
@click.option("--max-return", type=float, help="And at most this.")
@click.option("--min-length", type=int, help="Keep episodes of at least this many steps.")
@click.option("--max-length", type=int, help="And at most this many.")
@click.option("--top", type=float, help="Of those, keep this fraction with the highest returns.")
@options.overwrite
@options.prints(describe)
def filter_episodes(**arguments: Any) -> dict[str, Any]:
    """Copy some episodes of DATA to the store OUT."""
    return offrl.info(offrl.filter(**arguments))


COMMANDS = [collect, info, check, merge, split, filter_episodes]
