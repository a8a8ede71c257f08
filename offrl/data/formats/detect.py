"""Which tool wrote a dataset, and how to write one for each."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from offrl.data.dataset import Dataset
from offrl.data.incoming import Incoming, Reading

Reader: TypeAlias = Callable[[Path, Reading], Incoming]
Exporter: TypeAlias = Callable[[Dataset, Path, Path], None]
"""Takes the data, a path that does not exist yet to write it to, and the path that this will be renamed to."""

EXPORTERS: dict[str, Exporter] = {}


def locate(name: Path) -> Path:
    """Where a source lies: at its path, or else in Minari's folder of local datasets."""
    return name


def find_reader(path: Path) -> Reader | None:
    """None if `path` is not another tool's dataset."""
    return None
