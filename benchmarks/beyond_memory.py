"""Training from a store four times the size of the memory that the process may use.

    python benchmarks/beyond_memory.py FOLDER

The store and offrl's cache stay in FOLDER for the next run. Each measurement is a process of its own. Cold ones begin
with none of the store in memory, and run in a new cgroup below the current one if that can be made. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box

import offrl
from offrl.data.schema.schema import Schema
from offrl.data.store.memory_limit import memory_cgroups
from offrl.data.store.writer import Writer

OBS, ACTION, EPISODE, ROWS_AT_ONCE = 376, 17, 1000, 10_000  # the sizes of Humanoid-v4


class TimeIsUpError(Exception):
    pass


def build(path: Path, size: float) -> None:
    rng, appends = np.random.default_rng(0), int(size / (4 * (OBS + ACTION)) / ROWS_AT_ONCE) + 1
    rows = {
        "obs": rng.standard_normal((ROWS_AT_ONCE, OBS), np.float32),
        "action": rng.uniform(-1, 1, (ROWS_AT_ONCE, ACTION)).astype(np.float32),
        "reward": rng.random(ROWS_AT_ONCE),
        "terminated": np.arange(1, ROWS_AT_ONCE + 1) % EPISODE == 0,
        "truncated": np.zeros(ROWS_AT_ONCE, bool),
    }
    schema = Schema(Box(-np.inf, np.inf, (OBS,)), Box(-1, 1, (ACTION,)))
    with Writer(path, schema, source={"made_by": "benchmark"}, expected_rows=appends * ROWS_AT_ONCE) as writer:
        for _ in range(appends):
            writer.append(rows, {"obs": rows["obs"][::EPISODE]})
        writer.commit()


def train(store: Path, sampler: str, seconds: float) -> dict[str, float]:
    """The rate between the first row of metrics and the last, and the most private memory at any of them."""
    start, times, private, every = time.perf_counter(), [], [], 20

    def note(*_: Any) -> None:
        times.append(time.perf_counter())
        private.append(int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024)
        if times[-1] - times[0] > seconds:
            raise TimeIsUpError

    how: dict[str, Any] = {"sampler": sampler, "hidden": (64, 64), "log_every": every, "eval_every": 0}
    with tempfile.TemporaryDirectory(dir=store.parent) as folder, suppress(TimeIsUpError):
        offrl.train("bc", data=store, out=Path(folder) / "run", updates=10**7, callback=note, progress=False, **how)
    rate = every * (len(times) - 1) / (times[-1] - times[0])
    return {"start": times[0] - start, "rate": rate, "private": max(private)}


@contextmanager
def capped(limit: int) -> Iterator[Path | None]:
    """A new cgroup with this memory limit, or None."""
    group = None
    try:
        try:
            own = memory_cgroups()[0]
            (own.parent / f"offrl-{os.getpid()}").mkdir()
            group = own.parent / f"offrl-{os.getpid()}"
            (group / own.name).write_text(str(limit))
        except (IndexError, OSError) as error:
            print(f"Memory is NOT limited: no cgroup can be made here ({error}). Cold runs only begin cold.")
            yield None
        else:
            print(f"Cold runs are limited to {limit / 1e9:.2f} GB, page cache included, by a cgroup.")
            yield group
    finally:
        if group:
            group.rmdir()


def measure(label: str, store: Path, sampler: str, seconds: float, group: Path | None = None) -> None:
    command = [sys.executable, __file__, str(store.parent), "--child", sampler, "--seconds", str(seconds)]
    join = (lambda: (group / "cgroup.procs").write_text(str(os.getpid()))) if group else None
    found = json.loads(subprocess.run(command, preexec_fn=join, stdout=subprocess.PIPE, check=True).stdout)
    rate = f"{found['rate']:7,.0f} updates/s" if seconds else ""
    print(f"{label:5} {sampler:8} start {found['start']:5.1f} s  private {found['private'] / 1e6:4.0f} MB  {rate}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--gigabytes", type=float, default=8, help="of the store, if it has to be built")
    parser.add_argument("--seconds", type=float, default=4, help="of training in each measurement")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    store, os.environ["OFFRL_CACHE"] = options.folder / "beyond_memory.h5", str(options.folder / "cache")
    if options.child:
        print(json.dumps(train(store, options.child, options.seconds)))
        return
    if not store.exists():
        build(store, options.gigabytes * 1e9)
    size = store.stat().st_size
    print(f"{size / 1e9:.2f} GB of ({OBS}, {ACTION}) rows; bc, 64x64, batch 256, one thread.", flush=True)
    with store.open("rb", buffering=0) as file:
        block = bytearray(1 << 22)
        while file.readinto(block):
            pass
        if not (options.folder / "cache").exists():
            measure("first", store, "shuffle", 0)  # verifies the store and computes its statistics
        for sampler in ("shuffle", "blocks"):
            measure("warm", store, sampler, options.seconds)
        with capped(size // 4) as group:
            for sampler in ("shuffle", "blocks"):
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                measure("cold", store, sampler, options.seconds, group)


if __name__ == "__main__":
    main()
