"""metrics.csv, and the measurements of speed and memory that go into it."""

import csv
import io
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch

from offrl import files

FIRST_COLUMNS = ["clock", "phase", "updates", "steps"]
BYTES_IN_MAXRSS = 1 if sys.platform == "darwin" else 1024


class MetricsFile:
    """A run's metrics.csv. It gains a column when a metric first appears, and leaves empty what was not measured."""

    def __init__(self, run: Path) -> None:
        self._path = run / "metrics.csv"
        self._columns = list(FIRST_COLUMNS)
        self._rows = 0

    def append(self, row: dict[str, Any]) -> None:
        new = [name for name in row if name not in self._columns]
        if new:
            self._columns += new
            self._rewrite()
        with self._path.open("a", newline="") as file:
            csv.DictWriter(file, self._columns, lineterminator="\n").writerow(row)
        self._rows += 1

    def state(self) -> dict[str, Any]:
        files.sync(self._path)
        return {"columns": self._columns, "rows": self._rows}

    def restore(self, state: dict[str, Any] | None) -> None:
        """Drop the rows written since `state`, or with None start an empty file."""
        self._columns = state["columns"] if state else list(FIRST_COLUMNS)
        self._rows = state["rows"] if state else 0
        self._rewrite()

    def reopen(self) -> None:
        """Go on after the rows that are there."""
        header, *rows = csv.reader(io.StringIO(self._path.read_text()))
        self._columns = header
        self._rows = len(rows)

    def _rewrite(self) -> None:
        rows = list(csv.DictReader(io.StringIO(self._path.read_text())))[: self._rows] if self._rows else []
        text = io.StringIO()
        writer = csv.DictWriter(text, self._columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        files.write_file(self._path, text.getvalue().encode())


def has_progress(run: Path) -> bool:
    """Say whether a row was logged after the start."""
    path = run / "metrics.csv"
    return path.exists() and any(row["clock"] != "0" for row in csv.DictReader(io.StringIO(path.read_text())))


class Gauges:
    """Measures time, speed and memory. `seconds` is how long the run had lasted before it was resumed."""

    def __init__(self, device: torch.device, seconds: float = 0.0) -> None:
        self._device = device
        self._started = time.perf_counter() - seconds
        self.mark(0, 0)

    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def mark(self, updates: int, steps: int) -> None:
        """Measure the next speeds from here. Marking after an evaluation leaves its time out."""
        self._mark = time.perf_counter(), updates, steps

    def read(self, updates: int, steps: int) -> dict[str, float]:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)  # the updates are only queued so far
        now = time.perf_counter()
        then, updates_then, steps_then = self._mark
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * BYTES_IN_MAXRSS
        readings = {
            "seconds": now - self._started,
            "updates_per_second": (updates - updates_then) / (now - then),
            "steps_per_second": (steps - steps_then) / (now - then),
            "peak_memory_mb": peak / 1e6,
        }
        if self._device.type == "cuda":
            readings["gpu_memory_mb"] = torch.cuda.max_memory_allocated(self._device) / 1e6
        return {name: round(value, 3) for name, value in readings.items()}
