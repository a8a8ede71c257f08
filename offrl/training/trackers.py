"""What a run tells of its progress, besides writing metrics.csv."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeAlias

from offrl.errors import missing_extra

Tracker: TypeAlias = Callable[[dict[str, Any]], object]
"""Is called with each row of metrics."""


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise missing_extra("tensorboard=true needs TensorBoard", "tensorboard", "tensorboard")


@contextmanager
def tensorboard(run: Path, first_clock: int) -> Iterator[Tracker]:
    """Yield a tracker that writes TensorBoard's events.

    Those that a stopped run left from `first_clock` on are replaced.
    """
    from torch.utils.tensorboard import SummaryWriter

    def track(row: dict[str, Any]) -> None:
        for name in row.keys() - {"clock", "phase"}:
            writer.add_scalar(name, row[name], row["clock"])

    with SummaryWriter(str(run / "tensorboard"), purge_step=first_clock) as writer:
        yield track
