"""Telling the user when a wait is due to Numba compiling."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from numba.core import event


def announce_compiling(progress: bool) -> AbstractContextManager[object]:
    """Say when Numba compiles offrl's code rather than load it, within this context and if showing `progress`."""
    return event.install_listener("numba:compile", _CompileListener()) if progress else nullcontext()


class _CompileListener(event.Listener):
    def __init__(self) -> None:
        self._has_said = False

    def on_start(self, compiling: Any) -> None:
        module = compiling.data["dispatcher"].py_func.__module__ or ""  # a function made by `exec` has none
        if module.startswith("offrl.") and not self._has_said:
            print("Compiling code for this machine. Later runs reuse it.", file=sys.stderr)
            self._has_said = True

    def on_end(self, compiling: Any) -> None:
        """Do nothing. Numba requires this method."""
