"""What a run tells of its progress, besides writing metrics.csv."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from numba.core import event

from offrl.errors import missing_extra

Tracker: TypeAlias = Callable[[dict[str, Any]], object]
"""Is called with each row of metrics."""


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise missing_extra("tensorboard=true needs TensorBoard", "tensorboard", "tensorboard")


@contextmanager
def tensorboard(run: Path, first_clock: int) -> Iterator[Tracker]:
    """A tracker that writes TensorBoard's events. Those that a stopped run left from `first_clock` on are replaced."""
    from torch.utils.tensorboard import SummaryWriter

    def track(row: dict[str, Any]) -> None:
        for name in row.keys() - {"clock", "phase"}:
            writer.add_scalar(name, row[name], row["clock"])

    with SummaryWriter(str(run / "tensorboard"), purge_step=first_clock) as writer:
        yield track


def announce_compiling(say: Callable[[str], None]) -> AbstractContextManager[object]:
    """Within this context, explain the wait if Numba has to compile offrl's code, and not just load it."""
    return event.install_listener("numba:compile", _CompileListener(say))


class _CompileListener(event.Listener):
    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._has_said = False

    def on_start(self, compiling: Any) -> None:
        if not self._has_said and compiling.data["dispatcher"].py_func.__module__.startswith("offrl."):
            self._say("Compiling code for this machine. Later runs reuse it.")
            self._has_said = True

    def on_end(self, compiling: Any) -> None:
        """Numba requires this method."""
