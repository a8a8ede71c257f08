"""CQL updates a second on a CPU: one process against two ranks under torchrun, on the same joined batch.

Through `offrl.train`. The ranks have one thread each, and talk through gloo on the loopback interface.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import ROOT, machine, print_table

import offrl

NETWORKS = {  # the dataset, updates between log rows, and settings
    "MLP 64x64, batch 64": ("vectors.h5", 200, {"hidden": (64, 64), "batch_size": 64}),
    "MLP 1024x1024, batch 1,024": ("vectors.h5", 8, {"hidden": (1024, 1024), "batch_size": 1024}),
    "Atari CNN, batch 64": ("frames.h5", 8, {"hidden": (512,), "batch_size": 64, "frame_stack": 4}),
}
LOG_ROWS = 5  # the first includes start-up, and is left out of the rate


def random_data(path: Path, obs: np.ndarray) -> None:
    rng, rows = np.random.default_rng(0), len(obs) - 1
    cut = np.arange(1, rows + 1) % 100 == 0
    columns = {"action": rng.integers(4, size=rows), "reward": rng.random(rows)}
    offrl.from_arrays(path, obs=obs[:-1], next_obs=obs[1:], terminated=cut & False, truncated=cut, **columns)


def measure(folder: Path, threads: int) -> list[float]:
    rates = []
    for data, every, settings in NETWORKS.values():
        options = settings | {"log_every": every, "eval_every": 0, "checkpoint_every": 0, "progress": False}
        options |= {"updates": every * LOG_ROWS, "threads": threads, "overwrite": True}
        run = offrl.train("cql", data=folder / data, out=folder / "run", **options)
        rates.append(float(run.metrics["updates_per_second"][1:].median()))
    return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--as-rank", type=Path, help=argparse.SUPPRESS)
    if folder := parser.parse_args().as_rank:
        (folder / "rates.json").write_text(json.dumps(measure(folder, 1)))  # both ranks write the same
        return
    with tempfile.TemporaryDirectory() as name:
        folder, rng = Path(name), np.random.default_rng(0)
        random_data(folder / "vectors.h5", rng.standard_normal((100_001, 17), np.float32))
        random_data(folder / "frames.h5", rng.integers(256, size=(2001, 84, 84), dtype=np.uint8))
        columns = [measure(folder, 1), measure(folder, 2)]
        subprocess.run([sys.executable, "-m", "tests.torchrun", __file__, f"--as-rank={folder}"], cwd=ROOT, check=True)
        columns.append(json.loads((folder / "rates.json").read_text()))
    print(machine(), end="\n\n")
    rows = [[name, *(f"{rate:,.1f}" for rate in rates)] for name, *rates in zip(NETWORKS, *columns, strict=True)]
    print_table(["Network", "1 process, 1 thread", "1 process, 2 threads", "2 ranks"], rows)


if __name__ == "__main__":
    main()
