"""The command line. It parses and prints; each command calls the function of the same name."""

import os
import re
import sys
import sysconfig
import traceback
import warnings
from pathlib import Path
from typing import Any, NoReturn

import click

from offrl.cli import cache, convert, data, estimate, publish, report, runs, shipping, sweep
from offrl.errors import OffrlError, OffrlWarning

_EXAMPLES = """\b
Try it:
  offrl demo
  offrl collect CartPole-v1 data.zarr --steps 100000
  offrl train cql --data data.zarr --out runs/offline
  offrl finetune runs/offline --out runs/tuned --steps 20000
  offrl evaluate runs/tuned"""


@click.group(epilog=_EXAMPLES, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="offrl")
def cli() -> None:
    """Offline reinforcement learning: collect datasets, train from them, fine-tune online."""


for _command in (*data.COMMANDS, *runs.COMMANDS, *shipping.COMMANDS):
    cli.add_command(_command)
for _command in (cache.cache, convert.convert, estimate.estimate, publish.publish, report.report, sweep.sweep):
    cli.add_command(_command)


def _fail(message: str, status: int) -> NoReturn:
    """A URL that was given where none is taken may be in the message, so its credentials and query are hidden."""
    message = re.sub(r"(\w://?)[^\s/:@]*:\S*@", r"\1***@", message)
    click.echo(re.sub(r"(\w://?[^\s?]*\?)\S*=\S*", r"\1***", message), err=True)
    sys.exit(status)


def _users_line(error: BaseException | None) -> str:
    """The innermost line of the user's own code that an error, or its cause, passed through."""
    if error is None:
        return ""
    libraries = [Path(__file__).parents[1], *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename).resolve()
        is_library = "site-packages" in path.parts or any(path.is_relative_to(p.resolve()) for p in libraries)
        if path.is_file() and not is_library:
            return f" (in {frame.filename}, line {frame.lineno})"
    return _users_line(error.__cause__)


def _usage(error: click.UsageError) -> str:
    advice = f"See `{error.ctx.command_path if error.ctx else 'offrl'} --help`."
    takes_settings = error.ctx and any(option.name == "settings" for option in error.ctx.command.params)
    if isinstance(error, click.NoSuchOption) and takes_settings:
        advice = f"If it is a setting, write --set {error.option_name.lstrip('-').replace('-', '_')}=VALUE. {advice}"
    return f"Error: {error.format_message()}\n{advice}"


def main(args: list[str] | None = None) -> None:
    show_other, shown = warnings.showwarning, set()

    def show(message: Warning | str, category: type[Warning], *details: Any) -> None:
        if not issubclass(category, OffrlWarning):
            show_other(message, category, *details)
        elif str(message) not in shown:
            shown.add(str(message))
            click.echo(f"Note: {message}", err=True)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show  # type: ignore[assignment]
            cli.main(args, prog_name="offrl", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        _fail(error.format_message(), 2)
    except click.UsageError as error:
        _fail(_usage(error), 2)
    except click.Abort as error:
        _fail(f"Stopped. {error.__cause__ or ''}".strip(), 130)
    except Exception as error:
        if os.environ.get("OFFRL_TRACEBACK"):
            raise
        where = _users_line(error)
        if isinstance(error, OffrlError):
            _fail(f"Error: {error}{where}", 1)
        if isinstance(error, OSError) and error.filename:
            _fail(f"Error: {error.filename}: {error.strerror}{where}.", 1)
        _fail(f"Error: {type(error).__name__}: {error}{where}\nSet OFFRL_TRACEBACK=1 to see where it arose.", 1)
