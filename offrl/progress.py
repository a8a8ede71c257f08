"""Progress on stderr: a bar on a terminal, plain lines in a pipe."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from offrl.errors import printable

Report: TypeAlias = Callable[[int, str], None]
"""Takes the amount done so far and a few words on how it is going."""

SECONDS_BETWEEN_LINES = 5.0

# In characters.
_TEXT_WIDTH = 90  # kept free for the label, the counts and the status
_NARROWEST_BAR = 10
_WIDEST_BAR = 40


@contextmanager
def show_progress(label: str, total: int | None, enabled: bool) -> Iterator[Report]:
    """Yield a function to report progress to. `total` is None if it is not known."""
    if not enabled:
        yield lambda done, status: None
        return
    display = _bar if sys.stderr.isatty() else _lines
    with display(printable(label), total) as report:
        yield report


@contextmanager
def _bar(label: str, total: int | None) -> Iterator[Report]:
    from rich import console, progress, table

    terminal = console.Console(stderr=True)
    bar_width = min(max(terminal.width - _TEXT_WIDTH, _NARROWEST_BAR), _WIDEST_BAR)
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width, table_column=table.Column(no_wrap=True)),
        progress.MofNCompleteColumn(table_column=table.Column(no_wrap=True)),
        progress.TimeRemainingColumn(elapsed_when_finished=True, table_column=table.Column(no_wrap=True)),
        progress.TextColumn("{task.fields[status]}", markup=False, table_column=table.Column(overflow="fold")),
        console=terminal,
        refresh_per_second=4,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(label, total=total, status="")
        yield lambda done, status: bar.update(task, completed=done, status=status)


@contextmanager
def _lines(label: str, total: int | None) -> Iterator[Report]:
    due = time.monotonic() + SECONDS_BETWEEN_LINES

    def report(done: int, status: str) -> None:
        nonlocal due
        is_finished = total is not None and done >= total
        if is_finished or time.monotonic() >= due:
            due = time.monotonic() + SECONDS_BETWEEN_LINES
            amount = f"{done:,}" if total is None else f"{done:,}/{total:,}"
            print(f"{label}: {amount} {status}".rstrip(), file=sys.stderr, flush=True)

    yield report
