"""A worker is a process that takes jobs and gives results as lines of JSON.

It is started as a program, so nothing is pickled and the caller's script is not imported again. `LocalWorker` is the
caller's side of the pipes, and `serve` is the worker's.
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
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from offrl import files
from offrl.errors import OffrlError, OffrlWarning
from offrl.workers.jobs import Job, JobFunction, Result

POLL_SECONDS = 0.1
PARENT_POLL_SECONDS = 0.5
SECONDS_FOR_A_LOST_WRITER = 120  # a Ray node that is cut off stops itself after a minute

_PROGRAM = """\
import os, sys
results = os.dup(1)
os.dup2(2, 1)  # what is printed from here on must not pass for a result
sys.path[:] = sys.argv[1:]  # it imports from where its parent does
from {module} import serve
serve({function_name!r}, results, {parent})
"""


class Worker(Protocol):
    """Runs one job at a time."""

    def run(self, job: Job, stopping: threading.Event) -> Result:
        """Run the job and wait for it. Once `stopping` is set, the job saves what it has and ends."""

    def close(self) -> None: ...


class LocalWorker:
    """Calls a function, named as `module:function`, on each job in a child process.

    The process starts at the first job, and again after it was lost.
    """

    def __init__(self, function_name: str) -> None:
        program = _PROGRAM.format(module=__name__, function_name=function_name, parent=os.getpid())
        self._command = [sys.executable, "-P", "-c", program, *sys.path]
        self._process: subprocess.Popen[str] | None = None

    def run(self, job: Job, stopping: threading.Event) -> Result:
        if self._process is None:
            # In a session of its own, so that Ctrl-C reaches it once, from here.
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
            )
        process = self._process
        with suppress(BrokenPipeError):
            print(json.dumps(job), file=process.stdin, flush=True)

        line = _await_line(process, stopping)
        if line.endswith("\n"):
            return dict(json.loads(line))

        self.close()
        if process.returncode < 0:
            return {"lost": f"was ended by {signal.Signals(-process.returncode).name}"}
        return {"lost": f"exited with {process.returncode}"}

    def close(self) -> None:
        """Close the pipes, which tells the process to end, and wait for it."""
        process = self._process
        if process is None:
            return
        self._process = None
        with suppress(BrokenPipeError):
            process.__exit__(None, None, None)
        process.wait()


def _await_line(process: subprocess.Popen[str], stopping: threading.Event) -> str:
    """Wait for the process's next line, and pass on a request to stop. If it dies, the line lacks its newline."""
    assert process.stdout
    was_told_to_stop = False
    while True:
        readable, _, _ = select.select([process.stdout], [], [], POLL_SECONDS)
        if readable:
            return process.stdout.readline()
        # Its own children may outlive it and keep the pipe open, so the pipe's end is not the only sign of its death.
        if process.poll() is not None:
            return ""
        if stopping.is_set() and not was_told_to_stop:
            process.terminate()
            was_told_to_stop = True


def serve(function_name: str, descriptor: int, parent: int) -> None:
    """Serve as a worker: read jobs from stdin until it ends, and write each one's result to the file `descriptor`."""
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_stop_when_orphaned, args=[parent], daemon=True).start()
    function = _import_function(function_name)
    results = os.fdopen(descriptor, "w")

    with suppress(KeyboardInterrupt, BrokenPipeError):
        for line in sys.stdin:
            result = _run_job(function, json.loads(line))
            print(json.dumps(result), file=results, flush=True)


def _run_job(function: JobFunction, job: Job) -> Result:
    """Return what the function does, or its `error`. Either comes with offrl's warnings, as `notes`."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            _wait_for_writer(Path(job["path"]))
            result = function(job)
        except OffrlError as error:
            result = {"error": str(error)}
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
    notes = [str(warning.message) for warning in caught if issubclass(warning.category, OffrlWarning)]
    return result | {"notes": notes}


def _import_function(function_name: str) -> JobFunction:
    module, name = function_name.split(":")
    # What is imported stays until the end, and searching it for garbage would add a second to a worker's life.
    gc.disable()
    function = getattr(importlib.import_module(module), name)
    gc.freeze()
    gc.enable()
    return function


def _stop_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(PARENT_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)


def _wait_for_writer(path: Path) -> None:
    """Wait until nobody writes `path`. A worker that was given up for lost may still be saving what it has."""
    deadline = time.monotonic() + SECONDS_FOR_A_LOST_WRITER
    while time.monotonic() < deadline:
        with suppress(OffrlError), files.sole_writer(path):
            return
        time.sleep(POLL_SECONDS)
