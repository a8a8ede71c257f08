"""The command line only parses and prints. Each command calls the public function of the same name."""

import os
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import click

from offrl.cli import cache, convert, data, estimate, improve, publish, report, runs, shipping, sweep
from offrl.cli.options import EXIT_ERROR, EXIT_INTERRUPTED, EXIT_USAGE
from offrl.errors import OffrlError, OffrlWarning, printable
from offrl.files import NO_ROOM

_EXAMPLES = """\b
Try it:
  offrl demo
  offrl improve log.csv --out better
  offrl collect CartPole-v1 data.zarr --steps 100000
  offrl train cql --data data.zarr --out runs/offline
  offrl finetune runs/offline --out runs/tuned --steps 20000
  offrl evaluate runs/tuned"""
_URL_CREDENTIALS = re.compile(r"(\w://?)[^\s/:@]*:\S*@")
_URL_QUERY = re.compile(r"(\w://?[^\s?]*\?)\S*=\S*")


@click.group(epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="offrl")
def cli() -> None:
    """Offline reinforcement learning: collect datasets, train from them, fine-tune online."""


for _command in (*data.COMMANDS, *runs.COMMANDS, *shipping.COMMANDS):
    cli.add_command(_command)
for _command in (
    cache.cache,
    convert.convert,
    estimate.estimate,
    improve.improve,
    publish.publish,
    report.report,
    sweep.sweep,
):
    cli.add_command(_command)


def main(args: list[str] | None = None) -> None:
    """Run a command. If it fails, print a short message and exit."""
    try:
        with _warnings_as_notes():
            cli.main(args, prog_name="offrl", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        _fail(error.format_message(), EXIT_USAGE)
    except click.UsageError as error:
        _fail(_describe_usage_error(error), EXIT_USAGE)
    except click.Abort as error:
        _fail(f"Stopped. {error.__cause__ or ''}".strip(), EXIT_INTERRUPTED)
    except Exception as error:
        if os.environ.get("OFFRL_TRACEBACK"):
            raise
        _fail(_describe_error(error), EXIT_ERROR)


@contextmanager
def _warnings_as_notes() -> Iterator[None]:
    """Print each of offrl's warnings once, as a plain line. Those of other libraries look as usual."""
    show_as_usual = warnings.showwarning
    shown = set()

    def show(message: Warning | str, category: type[Warning], *details: Any) -> None:
        if not issubclass(category, OffrlWarning):
            show_as_usual(message, category, *details)
        elif str(message) not in shown:
            shown.add(str(message))
            click.echo(f"Note: {message}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _fail(message: str, status: int) -> NoReturn:
    # A URL that was given where none is taken may be in the message, so its credentials and query are hidden.
    message = _URL_CREDENTIALS.sub(r"\1***@", message)
    message = _URL_QUERY.sub(r"\1***", message)
    click.echo(printable(message), err=True)
    sys.exit(status)


def _describe_usage_error(error: click.UsageError) -> str:
    command = error.ctx.command_path if error.ctx else "offrl"
    advice = f"See `{command} --help`."
    parameters = error.ctx.command.params if error.ctx else []
    takes_settings = any(parameter.name == "settings" for parameter in parameters)
    if isinstance(error, click.NoSuchOption) and takes_settings:
        name = error.option_name.lstrip("-").replace("-", "_")
        advice = f"If it is a setting, write --set {name}=VALUE. {advice}"
    return f"Error: {error.format_message()}\n{advice}"


def _describe_error(error: Exception) -> str:
    where = _line_in_users_code(error)
    if isinstance(error, OffrlError):
        return f"Error: {error}{where}"
    if isinstance(error, OSError) and error.filename and error.errno in NO_ROOM:
        return f"Error: Cannot write to {error.filename}: {os.strerror(error.errno)}{where}. Make room there."
    if isinstance(error, OSError) and error.filename:
        return f"Error: {error.filename}: {error.strerror}{where}."
    return f"Error: {type(error).__name__}: {error}{where}\nSet OFFRL_TRACEBACK=1 to see where it arose."


def _line_in_users_code(error: BaseException | None) -> str:
    """Name the innermost line of the user's own code that an error, or its cause, passed through, if there is one."""
    if error is None:
        return ""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename).resolve()
        if path.is_file() and not _is_library_code(path):
            return f" (in {frame.filename}, line {frame.lineno})"
    return _line_in_users_code(error.__cause__)


def _is_library_code(path: Path) -> bool:
    offrl_folder = Path(__file__).parents[1]
    libraries = [offrl_folder, Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))]
    return "site-packages" in path.parts or any(path.is_relative_to(folder.resolve()) for folder in libraries)
