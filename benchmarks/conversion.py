"""How long does converting a large log take, and in how much memory?

    python benchmarks/conversion.py [FOLDER]

It needs about 20 GB in FOLDER, which must be on a disk. Each job runs in a process of its own, with its imports
outside the timing. Private memory is the peak of that process's RssAnon, sampled every 10 ms.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
import warnings
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from harness import conclude, print_table

import offrl
import offrl.data.store.hdf5_backend
import offrl.data.store.zarr_backend
import offrl.data.tables.log
import offrl.workflows.convert

FEATURES, EPISODE, PIECE = 20, 100, 250_000
DISK = "writing as many bytes as that merge"


def write_log(path, rows, shuffled):
    """Features have 6 decimals. Returns the sum of the rewards."""
    rng, total = np.random.default_rng(0), 0.0
    order = rng.permutation(rows) if shuffled else np.arange(rows)
    with path.open("wb") as file:
        for start in range(0, rows, PIECE):
            episode, step = np.divmod(order[start : start + PIECE], EPISODE)
            table = {"episode": episode, "step": step}
            table |= {f"obs_{index}": rng.normal(size=PIECE).round(6) for index in range(FEATURES)}
            table |= {"action": rng.integers(4, size=PIECE), "reward": rng.random(PIECE).round(3)}
            table |= {"terminated": step == EPISODE - 1}
            pyarrow.csv.write_csv(pa.table(table), file, pyarrow.csv.WriteOptions(include_header=start == 0))
            total += table["reward"].sum()
    return total


def read_csv(log):
    pd.read_csv(log)


def convert(log, out):
    offrl.convert(log, out, progress=False)


def merge(store, out):
    offrl.merge([store, store], out)


def write_zeros(store, out):
    """What the disk alone takes for as many bytes as a merge writes."""
    with out.open("wb") as file:
        for _ in range(2 * store.stat().st_size >> 20):
            file.write(bytes(1 << 20))
        os.fsync(file.fileno())


def timed(seconds, job, *arguments):
    warnings.simplefilter("ignore", offrl.OffrlWarning)
    started = time.perf_counter()
    job(*arguments)
    seconds.value = time.perf_counter() - started


def measure(job, *arguments):
    """Seconds, and peak private megabytes."""
    if job is not read_csv:
        Path(arguments[-1]).unlink(missing_ok=True)
    os.sync()
    context, peak = multiprocessing.get_context("spawn"), 0
    seconds = context.Value("d")
    process = context.Process(target=timed, args=(seconds, job, *arguments))
    process.start()
    while process.is_alive():
        found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
        peak = max(peak, int(found[1]) if found else 0)
        time.sleep(0.01)
    assert process.exitcode == 0
    return seconds.value, peak * 1024 / 1e6


def main(folder):
    results = {}
    log, store = folder / "log.csv", folder / "log.h5"
    for rows in (1_000_000, 10_000_000):
        for shuffled in (False, True):
            total = write_log(log, rows, shuffled)
            jobs = {"convert, shuffled" if shuffled else "convert, ordered": (convert, log, store)}
            jobs |= {} if shuffled else {"merge two such stores": (merge, store, folder / "both.h5")}
            jobs |= {} if shuffled else {DISK: (write_zeros, store, folder / "both.h5")}
            jobs |= {"pandas.read_csv": (read_csv, log)} if rows == 1_000_000 and not shuffled else {}
            for name, job in jobs.items():
                seconds, peaks = zip(*(measure(*job) for _ in range(5 if rows == 1_000_000 else 1)), strict=True)
                results.setdefault(name, []).append((median(seconds), max(peaks)))
            found = offrl.info(store)
            assert (found["transitions"], found["terminated"]) == (rows, rows // EPISODE)
            assert np.isclose(found["reward_sum"], total)
            (folder / "both.h5").unlink(missing_ok=True)
    (peer,) = results.pop("pandas.read_csv")
    table = [["`pandas.read_csv`", f"{peer[0]:.2f} s, {peer[1]:.0f} MB", "", ""]]
    targets = {"1M ordered rows within 2x of pandas.read_csv": results["convert, ordered"][0][0] <= 2 * peer[0]}
    for name, (small, large) in results.items():
        table.append([name, *(f"{s:.2f} s, {mb:.0f} MB" for s, mb in (small, large)), f"{large[0] / small[0]:.1f}x"])
        if name != DISK:
            targets[f"{name}: time grows at most 12x"] = large[0] <= 12 * small[0]
            targets[f"{name}: under 1 GB"] = large[1] < 1000
    print_table(["Job", "1M rows", "10M rows", "Growth"], table)
    conclude(targets)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if len(sys.argv) > 1 else None) as scratch:
        main(Path(scratch))
