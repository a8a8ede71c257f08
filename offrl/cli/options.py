"""Commands share these options, and these ways to print a result."""

import ast
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from functools import wraps
from typing import Any

import click

from offrl.errors import printable

EXIT_ERROR = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130  # as a shell reports Ctrl-C


def split_pair(text: str) -> tuple[str, str]:
    if "=" not in text:
        raise click.BadParameter(f'"{text}" is not of the form name=value.')
    name, value = text.split("=", 1)
    return name.strip(), value.strip()


def pairs(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    """Make a dict of a repeated `name=value` option. This is a callback for click."""
    return dict(map(split_pair, texts))


def _literal(text: str) -> Any:
    """Read a value as JSON or as a Python literal, and leave it as text if it is neither."""
    for read in (json.loads, ast.literal_eval):
        try:
            return read(text)
        except (SyntaxError, ValueError):
            continue
    return text


def _env_args(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    return {name: _literal(text) for name, text in pairs(context, option, texts).items()}


def _unless_empty(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> tuple[str, ...] | None:
    return texts or None


def _comma_separated(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> str | None:
    return ",".join(texts) if texts else None


def examples(*commands: str) -> str:
    """Make the end of a command's help, with each example on a line of its own."""
    return "\b\nExample: " + "\n         ".join(commands)


def together(options: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """Make one decorator of several options. Help lists them in this order."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


env = click.option("--env", metavar="ENV", help="A Gymnasium id, or module:Id. Default: the one recorded.")
env_args = click.option(
    "--env-arg", "env_args", multiple=True, metavar="K=V", callback=_env_args, help="An argument of the environment."
)
_wrapper = click.option(
    "--wrapper",
    "wrappers",
    multiple=True,
    metavar="module:Name",
    callback=_unless_empty,
    help="A wrapper of the environment; repeat it, innermost first. A recorded one must be named again.",
)
_obs_keys = click.option(
    "--obs-keys",
    multiple=True,
    metavar="K1,K2",
    callback=_comma_separated,
    help="The parts of a Dict observation to keep, as in image,direction.",
)
wrapping = together([_wrapper, _obs_keys])
algo = click.option("--algo", metavar="module:Class", help="Your own learner, if the run was trained with one.")
checkpoint = click.option("--checkpoint", default="last", show_default=True, metavar="last|best|N", help="Of the run.")
seed = click.option("--seed", type=int, default=0, show_default=True, help="The same seed gives the same result.")
horizon = click.option("--horizon", type=int, metavar="H", help="Value the total over H decisions, with no discount.")
ray = click.option("--ray", metavar="ADDRESS", help="Run the workers on the Ray cluster at HOST:PORT, or auto.")
overwrite = click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
quiet = click.option("--quiet", "progress", is_flag=True, flag_value=False, default=True, help="Show no progress.")


def prints(as_text: Callable[[Any], str]) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Print what a command returns: as text, or with --json as one object. Nothing else reaches stdout."""

    def decorate(command: Callable[..., Any]) -> Callable[..., None]:
        @click.option("--json", "as_json", is_flag=True, help="Print the result as one JSON object.")
        @wraps(command)
        def run(as_json: bool, **arguments: Any) -> None:
            with redirect_stdout(sys.stderr):
                result = command(**arguments)
            click.echo(json.dumps(result) if as_json else printable(as_text(result)))

        return run

    return decorate


def table(rows: Iterable[tuple[Any, ...]]) -> str:
    """Lay rows out in left-aligned columns. A row that holds None is left out."""
    texts = [[printable(str(cell)) for cell in row] for row in rows if None not in row]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in texts)


def some(names: Sequence[str], most: int = 12) -> str:
    """List the names with commas. Of more than `most`, list the first ones and the last, and give the count."""
    if len(names) <= most:
        return ", ".join(names)
    return ", ".join([*names[: most - 2], "...", f"{names[-1]} ({len(names):,} in all)"])


def lift(entry: dict[str, Any]) -> str:
    """Write an estimate's lift, and its interval."""
    if entry["lift_low"] is None:
        return "none"
    return f"{entry['lift']:+.4g} ({entry['lift_low']:+.4g} to {entry['lift_high']:+.4g})"


def number(value: float) -> str:
    """Write a number with one decimal, or with three digits if it is below 10."""
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"
