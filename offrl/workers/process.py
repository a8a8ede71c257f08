"""Worker processes that take jobs and give results as lines of JSON.

They are started as programs, so nothing is pickled and the caller's script is not imported again.
"""

import gc
import importlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from offrl import files
from offrl.errors import OffrlError, OffrlWarning

Job: TypeAlias = dict[str, Any]
"""Plain values, among them the `path` that the job writes."""
Result: TypeAlias = dict[str, Any]
"""What the job's function returned, or its `error`, or how its worker was `lost`."""

SECONDS_BETWEEN_LOOKS = 0.1
SECONDS_FOR_A_LOST_WRITER = 120  # a Ray node that is cut off stops itself after a minute


class Worker(Protocol):
    def run(self, job: Job, stopping: threading.Event) -> Result:
        """Once `stopping` is set, the job saves what it has and ends."""

    def close(self) -> None: ...


class LocalWorker:
    """Calls `task`, a `module:function`, on each job. It starts at the first job, and again after it was lost."""

    def __init__(self, task: str) -> None:
        # It imports from where this process does. What is printed from then on must not pass for an answer.
        start = "import os, sys; answers = os.dup(1); os.dup2(2, 1); sys.path[:] = sys.argv[1:]"
        start += f"; from {__name__} import serve; serve({task!r}, answers, {os.getpid()})"
        self._command = [sys.executable, "-P", "-c", start, *sys.path]
        self._process: subprocess.Popen[str] | None = None

    def run(self, job: Job, stopping: threading.Event) -> Result:
        if self._process is None:
            # In a session of its own, so that Ctrl-C reaches it once, from here.
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        process, was_told = self._process, False
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(job), file=process.stdin, flush=True)
        # Its own children may outlive it and keep the pipe open, so the pipe's end is not the only sign of its death.
        while not (is_ready := select.select([process.stdout], [], [], SECONDS_BETWEEN_LOOKS)[0]):
            if process.poll() is not None:
                break
            if stopping.is_set() and not was_told:
                process.terminate()
                was_told = True
        if is_ready and (answer := process.stdout.readline()).endswith("\n"):
            return dict(json.loads(answer))
        self.close()
        status = process.returncode
        return {"lost": f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"}

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError):
                process.__exit__(None, None, None)
            process.wait()


def serve(task: str, descriptor: int, parent: int) -> None:
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_stop_when_orphaned, args=[parent], daemon=True).start()
    work, answers = _load(task), os.fdopen(descriptor, "w")
    with suppress(KeyboardInterrupt, BrokenPipeError):
        for job in map(json.loads, sys.stdin):
            with warnings.catch_warnings(record=True) as caught:
                try:
                    _wait_for_writer(Path(job["path"]))
                    result = work(job)
                except OffrlError as error:
                    result = {"error": str(error)}
                except Exception as error:
                    result = {"error": f"{type(error).__name__}: {error}"}
            notes = [str(warning.message) for warning in caught if issubclass(warning.category, OffrlWarning)]
            print(json.dumps(result | {"notes": notes}), file=answers, flush=True)


def _load(task: str) -> Callable[[Job], Result]:
    """What is imported stays until the end, and searching it for garbage would add a second to a worker's life."""
    module, function = task.split(":")
    gc.disable()
    work = getattr(importlib.import_module(module), function)
    gc.freeze()
    gc.enable()
    return work


def _stop_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)


def _wait_for_writer(path: Path) -> None:
    """A worker that was given up for lost may still be saving what it has."""
    deadline = time.monotonic() + SECONDS_FOR_A_LOST_WRITER
    while time.monotonic() < deadline:
        with suppress(OffrlError), files.sole_writer(path):
            return
        time.sleep(SECONDS_BETWEEN_LOOKS)
