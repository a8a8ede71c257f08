"""`offrl demo` for five training seeds: its time with nothing compiled yet, and its policies on fresh seeds."""

import json
import os
import subprocess
import sys
import tempfile
import time

from harness import conclude, print_table

import offrl

EPISODES, EVALUATION_SEED = 100, 2024


def measure(seed):
    with tempfile.TemporaryDirectory() as folder:
        cold = os.environ | {"NUMBA_CACHE_DIR": f"{folder}/numba", "MPLCONFIGDIR": f"{folder}/matplotlib"}
        command = [sys.executable, "-m", "offrl", "demo", "--out", folder, "--seed", str(seed), "--json", "--quiet"]
        started = time.perf_counter()
        printed = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=cold).stdout)
        seconds = time.perf_counter() - started
        scores = [
            offrl.evaluate(f"{folder}/{run}", episodes=EPISODES, seed=EVALUATION_SEED)["return_mean"]
            for run in ("offline", "finetuned")
        ]
    return seconds, printed["data_return"], *scores


if __name__ == "__main__":
    results = [measure(seed) for seed in range(5)]
    rows = [[seed, *(f"{value:.1f}" for value in result)] for seed, result in enumerate(results)]
    print_table(["Seed", "Seconds", "Data", "Offline", "Fine-tuned"], rows)
    good = sum(offline >= 200 and tuned >= 475 for _, _, offline, tuned in results)
    conclude(
        {
            "under 60 s, compilation included": max(result[0] for result in results) < 60,
            "offline at least 200 and fine-tuned at least 475, for 4 of 5 seeds": good >= 4,
        }
    )
