"""Worker processes that take jobs and give results as lines of JSON.

They are started as programs, so nothing is pickled and the caller's script is not imported again.
"""

import json
import os
import subprocess
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from offrl.errors import OffrlError, OffrlWarning


class Worker:
    """Runs `module`, whose `main` calls `serve`. It starts at the first job, and again after it was lost."""

    def __init__(self, module: str) -> None:
        # It imports from where this process does. What is printed from then on must not pass for an answer.
        start = f"import os, sys; answers = os.dup(1); os.dup2(2, 1); sys.path[:] = sys.argv[1:]; import {module} as m"
        self._command = [sys.executable, "-P", "-c", f"{start}; m.main(answers)", *sys.path]
        self.status: int | None = None  # with which it last exited
        self._process: subprocess.Popen[str] | None = None

    def run(self, job: dict[str, Any]) -> dict[str, Any] | None:
        """The job's result, with its `error` if it failed; None if the process died."""
        if self._process is None:
            # In a session of its own, so that Ctrl-C reaches it once, through `stop`.
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(job), file=process.stdin, flush=True)
        if answer := process.stdout.readline():
            return dict(json.loads(answer))
        self.close()
        return None

    def stop(self) -> None:
        """A run in progress writes a checkpoint first."""
        if process := self._process:
            process.terminate()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.communicate()
            self.status = process.returncode


def serve(work: Callable[[dict[str, Any]], dict[str, Any]], descriptor: int) -> None:
    answers = os.fdopen(descriptor, "w")
    with suppress(KeyboardInterrupt, BrokenPipeError):
        for line in sys.stdin:
            with warnings.catch_warnings(record=True) as caught:
                try:
                    result = work(json.loads(line))
                except Exception as error:
                    result = {
                        "error": str(error) if isinstance(error, OffrlError) else f"{type(error).__name__}: {error}"
                    }
            notes = [str(warning.message) for warning in caught if issubclass(warning.category, OffrlWarning)]
            print(json.dumps(result | {"notes": notes}), file=answers, flush=True)
