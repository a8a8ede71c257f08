"""TD3+BC updates a second on a GPU: eager against cuda-graph, and data on the device against data streamed to it.

Through `offrl.train`, with 17 observed values, 6 actions, 256x256 networks and batches of 256.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import machine, print_table

import offrl

PAPER = {"hidden": (256, 256), "batch_size": 256, "layer_norm": False, "n_step": 1}
LOG_ROWS = 5  # the first includes start-up, and is left out of the rate


def random_data(path: Path, rows: int) -> offrl.Dataset:
    rng = np.random.default_rng(0)
    obs, cut = rng.standard_normal((rows + 1, 17), np.float32), np.arange(1, rows + 1) % 1000 == 0
    cut[-1] = True
    columns = {"action": rng.uniform(-1, 1, (rows, 6)).astype(np.float32), "reward": rng.random(rows)}
    return offrl.from_arrays(path, obs=obs[:-1], next_obs=obs[1:], terminated=cut & False, truncated=cut, **columns)


def measure(data: offrl.Dataset, out: Path, device: str, engine: str, updates: int) -> tuple[float, float]:
    """Updates a second, and the seconds before the first. A log row waits for the GPU, so its time is true."""
    times, every, start = [], updates // LOG_ROWS, time.perf_counter()
    options = PAPER | {"log_every": every, "eval_every": 0, "checkpoint_every": 0, "progress": False}
    options |= {"device": device, "engine": engine, "callback": lambda row: times.append(time.perf_counter())}
    offrl.train("td3bc", data=data, out=out, updates=every * LOG_ROWS, overwrite=True, **options)
    interval = float(np.median(np.diff(times[-LOG_ROWS:])))
    return every / interval, times[-LOG_ROWS] - start - interval


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--updates", type=int, default=20_000, help="for cuda-graph; the others run a fifth as many")
    parser.add_argument("--cpu-only", action="store_true", help="measure only the tape, to check this script")
    arguments = parser.parse_args()
    if not (arguments.cpu_only or torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} sees no CUDA GPU. docs/gpu.md says how to install a build that does.")
    cases = [("cpu", "tape", "mapped")]
    if not arguments.cpu_only:
        cases += [("cuda", engine, place) for engine in ("eager", "cuda-graph") for place in ("streamed", "resident")]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        data = random_data(Path(folder) / "data.h5", arguments.rows)
        for device, engine, place in cases:
            os.environ["OFFRL_GPU_DATA_GB"] = "inf" if place == "resident" else "0"
            updates = arguments.updates // (1 if engine == "cuda-graph" else 5)
            rate, start_up = measure(data, Path(folder) / "run", device, engine, updates)
            rows.append([device, engine, place, f"{rate:,.0f}", f"{start_up:.1f}"])
    print(machine() if arguments.cpu_only else f"{torch.cuda.get_device_name()}, {machine()}", end="\n\n")
    print_table(["Device", "Engine", "Data", "Updates a second", "Start-up (s)"], rows)


if __name__ == "__main__":
    main()
