"""A sweep of 8 runs, on one worker and on two. The time includes starting the workers."""

import tempfile
import time

from harness import conclude, print_table

import offrl

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        data = offrl.collect("CartPole-v1", f"{folder}/data.zarr", 100_000, num_envs=32, progress=False)
        offrl.train("cql", data=data, out=f"{folder}/compiles", updates=10, progress=False)
        seconds, scores = {}, {}
        for workers in (1, 2):
            started, grid = time.perf_counter(), {"lr": [3e-4, 1e-3]}
            result = offrl.sweep("cql", data=data, out=f"{folder}/{workers}", grid=grid, seeds=4, workers=workers)
            seconds[workers], scores[workers] = time.perf_counter() - started, [run["score"] for run in result.runs]
    ratio = seconds[1] / seconds[2]
    print_table(
        ["One worker", "Two workers", "Ratio"], [[f"{seconds[1]:.1f} s", f"{seconds[2]:.1f} s", f"{ratio:.2f}x"]]
    )
    conclude({"1.7x on two workers": ratio >= 1.7, "the same scores": None not in scores[1] and scores[1] == scores[2]})
