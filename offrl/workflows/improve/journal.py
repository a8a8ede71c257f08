"""The folder of `improve`: what it was asked, and the commands that would do the same by hand."""

import json
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offrl import files
from offrl.errors import OffrlError, printable

REQUEST = "improve.json"
FORMAT_VERSION = 1
PRODUCTS = ("result.json", "report.html", "candidates", "test.h5", "train.h5", "data.h5")


def claim_folder(out: Path) -> None:
    """Make `out` a folder of `improve`, unless it holds anything else."""
    is_ours = (out / REQUEST).is_file()
    if not is_ours and out.exists() and (out.is_file() or any(out.iterdir())):
        raise OffrlError(f"{out} exists and is not a folder of `offrl improve`. Choose another --out.")
    if not (out / REQUEST).exists():
        out.mkdir(parents=True, exist_ok=True)
        files.write_json(out / REQUEST, {"format_version": FORMAT_VERSION})


def record_request(out: Path, request: Mapping[str, Any], overwrite: bool) -> None:
    """Write down what the folder is for. What is in it must have been for the same, unless that is to be removed."""
    path = out / REQUEST
    if overwrite:
        for name in PRODUCTS:
            files.discard(out / name)
        files.write_json(path, {"format_version": FORMAT_VERSION})
    try:
        earlier = dict(json.loads(path.read_bytes()).get("request", request))
    except (AttributeError, TypeError, ValueError):
        raise OffrlError(f"{path} is damaged. Pass --overwrite to start again.") from None
    for name, value in request.items():
        if earlier.get(name) != value:
            raise OffrlError(f"{out} was made with another {name}. Use another --out, or --overwrite to start again.")
    files.write_json(path, {"format_version": FORMAT_VERSION, "request": dict(request)})


class Commands:
    """Collects commands, and with `shows` prints each as its step begins."""

    def __init__(self, shows: bool) -> None:
        self.lines: list[str] = []
        self._shows = shows

    def add(self, *words: object, settings: Mapping[str, Any] = {}, **options: Any) -> None:
        parts = ["offrl", *map(str, words)]
        for name, value in options.items():
            parts += _option(name, value)
        for name, value in settings.items():
            parts += ["--set", f"{name}={value}"]
        self.lines.append(shlex.join(parts))
        if self._shows:
            print(f"$ {printable(self.lines[-1])}", file=sys.stderr, flush=True)


def _option(name: str, value: Any) -> list[str]:
    flag = {"wrappers": "--wrapper", "env_args": "--env-arg"}.get(name, f"--{name.replace('_', '-')}")
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, Mapping):
        return [word for key, part in value.items() for word in (flag, f"{key}={part!r}")]
    if not isinstance(value, list | tuple):
        return [flag, str(value)]
    if name == "wrappers":
        return [word for part in value for word in (flag, str(part))]
    return [flag, ",".join(map(str, value)) or "none"]
