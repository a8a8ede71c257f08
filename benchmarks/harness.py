"""What the benchmark scripts share: peers' environments, and reporting."""

import argparse
import json
import multiprocessing
import os
import platform
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OUT = ROOT / "benchmarks" / "out"
SAMPLES = ROOT.parent / "shared" / "samples"
PEERS = {  # the arguments of each `pip install`. rl_zoo3 is there only for its files of tuned settings.
    "sb3": [["stable-baselines3==2.9.2", "pyyaml"], ["--no-deps", "rl_zoo3==2.9.2"]],
    "d3rlpy": [["d3rlpy==2.8.1", "imageio", "mujoco"]],
    "minari": [["minari[arrow,create,hdf5]==0.5.4", "pillow"]],
    "jax": [["sbx-rl==0.28.0"]],  # which brings JAX and Optax
    "buffers": [["cpprb==11.0.0", "torchrl==0.15.0"]],
}


def peer_python(peer):
    """The interpreter of a peer's own virtual environment, which is made on first use."""
    folder = ROOT / ".peers" / peer
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [folder / "bin" / "pip", "install", "-q", "-c", ROOT / "constraints.txt"]
        for packages in [["torch"], *PEERS[peer]]:
            subprocess.run([*install, *packages], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"


def run_peer(peer, script, **arguments):
    """Run a script from peers/ on one thread. It takes JSON arguments and prints a JSON result last."""
    command = [peer_python(peer), ROOT / "benchmarks" / "peers" / script, json.dumps(arguments, default=str)]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=one_thread)
    return json.loads(done.stdout.splitlines()[-1])


def machine():
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.processor())
    return f"{model}, {os.cpu_count()} cores, Python {platform.python_version()}, torch {version('torch')}"


def print_table(header, rows):
    """As Markdown, ready for docs/benchmarks.md."""
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()


def kept(job, *arguments):
    """Run a job, unless its result is on disk."""
    path = OUT / ("-".join(map(str, [job.__name__, *arguments])) + ".json")
    if not path.exists():
        result = job(*arguments)
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(result))
    return json.loads(path.read_text())


def run_tables(description, tables):
    """A table is a generator: it submits its jobs, yields, and then prints their results and yields its targets."""
    every = {table.__name__: table for table in tables}
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", default=list(every))
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        chosen = [every[name](lambda *job: pool.submit(kept, *job)) for name in options.tables]
        for table in chosen:
            next(table)
        met = {target: is_met for table in chosen for target, is_met in next(table).items()}
    conclude(met)


def conclude(targets):
    """Say which targets were met, and fail if any was not."""
    for target, is_met in targets.items():
        print(f"{'met' if is_met else 'MISSED'}: {target}")
    print(machine())
    sys.exit(not all(targets.values()))
