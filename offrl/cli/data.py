"""Commands about datasets."""

from itertools import pairwise
from typing import Any

import click

import offrl
from offrl.cli import options
from offrl.cli.options import number, table


def _describe(info: dict[str, Any]) -> str:
    rows, size = info["transitions"], info["bytes"]
    extras = [name for name, key in [("propensity", "has_propensity"), ("action_mask", "has_mask")] if info[key]]
    statistics = ("mean", "std", "min", "median", "max")
    lines = table(
        [
            ("store", f"{info['path']} ({info['format']}{', compressed' if info['compressed'] else ''})"),
            ("environment", info["env"]),
            ("observations", info["observation_space"]),
            ("actions", info["action_space"]),
            ("also holds", ", ".join(extras) or None),
            ("transitions", f"{rows:,}"),
            ("episodes", f"{info['episodes']:,} ({info['terminated']:,} terminated, {info['truncated']:,} truncated)"),
            (
                "size on disk",
                f"{number(size / 1e6)} MB" + (f" ({size / rows:,.0f} bytes a transition)" if rows else ""),
            ),
            ("return", ", ".join(f"{name} {number(info[f'return_{name}'])}" for name in statistics) if rows else None),
        ]
    )
    edges, counts = info["return_histogram"]["edges"], info["return_histogram"]["counts"]
    bars = [
        ("", f"{number(low):>9} to {number(high)}", f"{count:>7,}", "#" * -(-40 * count // max(*counts, 1)))
        for (low, high), count in zip(pairwise(edges), counts, strict=True)
    ]
    return lines if len(bars) < 2 else f"{lines}\n{table(bars)}"


@click.command(epilog="Example: offrl collect CartPole-v1 data.zarr --steps 100000 --num-envs 16")
@click.argument("env")
@click.argument("out")
@click.option("--steps", type=int, required=True, help="Transitions to collect.")
@click.option("--policy", default="random", show_default=True, metavar="random|RUN|module:function", help="Who acts.")
@options.checkpoint
@click.option("--epsilon", type=float, default=0.0, help="Chance of a random action instead of the policy's.")
@click.option("--noise", type=float, default=0.0, help="Noise on continuous actions, as a share of half their range.")
@click.option("--num-envs", type=int, help="Environments to step together.")
@options.env_args
@options.seed
@click.option("--compress/--no-compress", default=None, help="Default: compress images only.")
@click.option("--append", is_flag=True, help="Add to the store if it exists.")
@options.overwrite
@options.quiet
@options.prints(_describe)
def collect(**arguments: Any) -> dict[str, Any]:
    """Collect transitions from ENV into the store OUT (.h5, .hdf5 or .zarr)."""
    return offrl.info(offrl.collect(**arguments))


@click.command(epilog="Example: offrl info data.zarr --json")
@click.argument("data")
@options.prints(_describe)
def info(data: str) -> dict[str, Any]:
    """Show a dataset's spaces, counts, returns and size."""
    return offrl.info(data)


COMMANDS = [collect, info]
