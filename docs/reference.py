"""Writes cli.md and api.md from the commands' help and the public docstrings. A test keeps them current."""

import ast
import inspect
import re
import textwrap
from dataclasses import is_dataclass
from pathlib import Path

import click

import offrl
from offrl.cli import cli

CLI = """\
# Command line

`offrl COMMAND --help` prints the same. `python -m offrl` works too, and every command is [a function](api.md).

- Results go to stdout, and progress and notes to stderr. `--json` prints the result as one object, and `--quiet` turns
  progress off.
- Nothing is replaced without `--overwrite`. The same `--seed` gives the same result.
- An error is a line or two with the cause and the remedy. The exit status is then 1, or 2 for a mistyped command,
  or 130 after Ctrl-C, and stdout is empty.
- DATA is a store, a table or another tool's dataset. RUN is a run folder. Either can be an [`s3://` URL](buckets.md).

| Variable | Sets |
| --- | --- |
| `OFFRL_TRACEBACK=1` | A traceback for errors |
| `OFFRL_CACHE`, `OFFRL_CACHE_LIMIT` | The [cache](formats.md#cache) and its size |
| `OFFRL_S3_ANONYMOUS=1` | Reading [public buckets](buckets.md#credentials) |
| `OFFRL_GPU_DATA_GB` | How much data [may lie on a GPU](gpu.md#data) |
| `OFFRL_RANK_WAIT` | How long [a rank waits](data-parallel.md#ranks-that-train-separately) for the others |
"""
COMMON_FLAGS = ("--json", "--quiet", "--overwrite", "--seed")
COMMANDS = (
    "demo collect convert info check merge split filter train finetune resume sweep settings evaluate estimate "
    "improve report predict export publish cache"
)

API = """\
# Python API

The public interface is these names of the `offrl` package; module paths are not part of it. A program that uses them
keeps working in later releases. Where data is expected, a `Dataset` or a path will do, and likewise a `Run`. Types
are in the source, and the arguments that a command shares are described [with it](cli.md).
"""
GROUPS = {
    "Datasets": "collect RecordDataset from_arrays convert open_dataset Dataset info check merge split filter relabel "
    "publish cache",
    "Batches": "Loader Batch RingBuffer",
    "Training": "train finetune resume sweep Sweep list_settings open_run Run Agent demo",
    "Policies": "load_policy Policy evaluate estimate improve report predict export",
    "Your own learners": "Learner LearnerSettings setting Target TanhGaussian",
    "Errors": "OffrlError DivergedError OffrlWarning",
}
DESCRIBED_ELSEWHERE = {
    "Batch": "loader.md#batch",
    "Learner": "extending.md#your-own-learner",
    "LearnerSettings": "extending.md#your-own-learner",
    "Target": "extending.md#your-own-learner",
}
NOT_CONSTRUCTED = ("Dataset", "Policy", "Run", "Sweep")


def cli_page():
    assert sorted(COMMANDS.split()) == sorted(cli.commands), "every command needs a place in COMMANDS"
    return "\n".join([CLI, *(command_section(name, cli.commands[name]) for name in COMMANDS.split())])


def command_section(name, command):
    context = click.Context(command)
    arguments = [piece for parameter in command.params for piece in parameter.get_usage_pieces(context)]
    records = [option.get_help_record(context) for option in command.params if isinstance(option, click.Option)]
    common = [f"[{flag}]" for flag, _ in records if flag.split()[0] in COMMON_FLAGS]
    rows = [f"| `{flag}` | {text} |" for flag, text in map(as_cells, records) if flag.split()[0] not in COMMON_FLAGS]
    lines = [
        f"## {name}",
        "",
        "```text",
        " ".join(["offrl", name, *arguments, *(["[OPTIONS]"] if rows else []), *common]),
        "```",
        "",
    ]
    lines += [inspect.cleandoc(command.help).replace("\b\n", ""), ""]
    return "\n".join([*lines, "| Option | Meaning |", "| --- | --- |", *rows, ""] if rows else lines)


def as_cells(record):
    return [re.sub(r"\s+", " ", text).replace("|", "\\|").replace("*", "\\*") for text in record]


def api_page():
    assert sorted(" ".join(GROUPS.values()).split()) == dir(offrl), "every public name needs a place in GROUPS"
    parts = [API]
    for title, names in GROUPS.items():
        parts += [f"## {title}\n", *(name_section(name, getattr(offrl, name)) for name in names.split())]
    return "\n".join(parts)


def name_section(name, thing):
    lines = [f"### {name}", ""]
    if name in DESCRIBED_ELSEWHERE:
        return "\n".join([*lines, f"Described [on its own page]({DESCRIBED_ELSEWHERE[name]}).", ""])
    function = vars(thing).get("__init__") if inspect.isclass(thing) else thing
    if function and name not in NOT_CONSTRUCTED:
        lines += ["```text", textwrap.fill(call(name, function), 116, subsequent_indent="    "), "```", ""]
    for text in dict.fromkeys([thing.__doc__, None if is_dataclass(thing) or not function else function.__doc__]):
        lines += [inspect.cleandoc(text), ""] if text else []
    members = list(members_of(thing)) if inspect.isclass(thing) else []
    return "\n".join([*lines, *members, ""] if members else lines)


def members_of(kind):
    nodes = ast.parse(inspect.getsource(kind)).body[0].body
    for node, after in zip(nodes, [*nodes[1:], None], strict=True):
        if isinstance(node, ast.AnnAssign):
            name, text = node.target.id, isinstance(after, ast.Expr) and after.value.value
        elif isinstance(node, ast.FunctionDef):
            member, text = getattr(kind, node.name), ast.get_docstring(node)
            name = call(node.name, member) if callable(member) else node.name
        else:
            continue
        if not name.startswith("_"):
            entry = f"- `{name}`" + (f": {' '.join(text.split())}" if text else "")
            yield textwrap.fill(entry, 120, subsequent_indent="  ", break_on_hyphens=False)


def call(name, function):
    """Without types, `self` or private parameters."""
    shown = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.name.startswith("_")
    ]
    return f"{name}{inspect.Signature(shown)}".replace("'", '"')


PAGES = {"cli.md": cli_page, "api.md": api_page}

if __name__ == "__main__":
    for page, write in PAGES.items():
        Path(__file__).with_name(page).write_text(write())
