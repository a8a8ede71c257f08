"""A sweep of 8 runs: on one worker, on two, and on two Ray nodes of which one is killed midway.

Times include starting the workers. Then collection, on one worker and on two.
"""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import psutil
from cluster import LoopbackCluster, kill
from harness import conclude, print_table

import offrl

REPEATS = 5


def sweep(data, out, **where):
    """The seconds that it took and that its workers computed for, and each run's score and final weights."""
    started, before = time.perf_counter(), os.times()
    result = offrl.sweep("cql", data=data, out=out, grid={"lr": [3e-4, 1e-3]}, seeds=4, progress=False, **where)
    seconds = time.perf_counter() - started
    busy = os.times().children_user + os.times().children_system - before.children_user - before.children_system
    weights = [Path(run["path"], "checkpoints/20000/weights.safetensors").read_bytes() for run in result.runs]
    return seconds, busy, [run["score"] for run in result.runs], weights


def run_on(node):
    """The run whose lock a process of `node` holds."""
    for process in psutil.Process(node.pid).children(recursive=True):
        for path in (Path(file.path) for file in process.open_files()):
            if path.name.startswith(".lr=") and path.suffix == ".lock":
                return path.with_name(path.stem[1:])
    return None


def kill_midway(node, out):
    """Once half of the runs have begun, and the node's own is half done. Returns that run."""
    deadline = time.monotonic() + 600
    while time.monotonic() < deadline:
        time.sleep(0.2)
        run = run_on(node) if len(list(out.glob("lr=*"))) >= 4 else None
        if run and (run / "checkpoints/10000").exists() and not (run / "checkpoints/18000").exists():
            kill(node)
            return run
    raise TimeoutError("The second node never had a run in progress.")


def on_ray(data, out):
    with LoopbackCluster() as cluster, ThreadPoolExecutor() as pool:
        killed = pool.submit(kill_midway, cluster.add_node("second"), out)
        result = sweep(data, out, ray=cluster.address)
        print(f"The second node was killed during {killed.result().name}.")
    return result


def collect(out, workers):
    started = time.perf_counter()
    offrl.collect("Acrobot-v1", out, 500_000, workers=workers, overwrite=True, progress=False)
    return time.perf_counter() - started


def row(name, one, two):
    ratios = sorted(first / second for first, second in zip(one, two, strict=True))
    spread = f"{median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    return [name, f"{median(one):.1f} s", f"{median(two):.1f} s", spread], median(ratios)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = offrl.collect("CartPole-v1", folder / "data.zarr", 100_000, num_envs=32, progress=False)
        offrl.train("cql", data=data, out=folder / "compiles", updates=10, progress=False)
        local = [sweep(data, folder / f"{i}-{workers}", workers=workers) for i in range(REPEATS) for workers in (1, 2)]
        seconds, _, *on_nodes = on_ray(data, folder / "ray")
        collecting = [collect(folder / "collected.zarr", workers) for _ in range(3) for workers in (1, 2)]
    times, busy, results = [run[0] for run in local], [run[1] for run in local], [list(run[2:]) for run in local]
    cells, ratio = row("Sweep", times[::2], times[1::2])
    others = [row("Its processor time", busy[::2], busy[1::2]), row("Collect", collecting[::2], collecting[1::2])]
    print_table(["", "One worker", "Two workers", "Ratio"], [cells, *(cells for cells, _ in others)])
    print(f"On two Ray nodes, one of them killed: {seconds:.1f} s")
    conclude(
        {
            "1.7x on two workers": ratio >= 1.7,
            "the same scores and weights on two workers": None not in results[0][0]
            and all(result == results[0] for result in results),
            "the same scores and weights on Ray, with a node killed": on_nodes == results[0],
        }
    )
