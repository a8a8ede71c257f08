"""offrl's speed beside its peers', with equal settings, on one thread and one core.

Each side runs all of its jobs in one process: offrl's are in speed_jobs.py, and the peers' in peers/*_speed.py.
A figure is the median of three timings after a warm-up.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import cached_property
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box
from harness import conclude, peer_python, print_table, run_peer

import offrl
from offrl.engines.tape.machine.kernels import has_fast_bfloat16

VENVS = {"sb3": "sb3", "torch": "sb3", "d3rlpy": "d3rlpy", "buffers": "buffers", "minari": "minari", "jax": "jax"}
OBS, ACTION, WIDTH, BATCH = 17, 6, 256, 256
DQN = {"gamma": 0.9, "lr": 1e-3, "target_interval": 100}  # at a gamma of 0.99, plain DQN diverges on random rows
LARGE = {"hidden": [WIDTH, WIDTH], "batch_size": BATCH}


class Bench:
    """The sizes and the data. A dataset is named without its suffix: .zarr is offrl's, and .npz the peers'."""

    def __init__(self, folder, quick):
        self.folder, self.quick = folder, quick

    def size(self, count):
        return max(count // 128 * 4, 4) if self.quick else count

    @cached_property
    def cartpole(self):
        name = f"{self.folder}/cartpole"
        data = offrl.collect("CartPole-v1", f"{name}.zarr", self.size(100_000), num_envs=32, progress=False)
        np.savez(name, **data.transitions())
        return name

    @cached_property
    def block(self):
        """A million random rows, in episodes of 1,000."""
        count, rng = self.size(1_000_000) // 1000 * 1000, np.random.default_rng(0)
        obs, action = rng.standard_normal((count + 1, OBS), np.float32), rng.random((count, ACTION), np.float32)
        rows = {"obs": obs[:-1], "next_obs": obs[1:], "action": 2 * action - 1, "reward": rng.random(count, np.float32)}
        return rows | {"terminated": np.arange(count) % 1000 == 999}

    @cached_property
    def million(self):
        np.savez(f"{self.folder}/1M", **self.block)
        return self.millions(1)

    def frames(self, shape):
        """A thousand random images, which cost a network what a game's do."""
        name, rng = f"{self.folder}/frames{shape[1]}", np.random.default_rng(0)
        obs = rng.integers(256, size=(1001, *shape), dtype=np.uint8)
        rows = {"obs": obs[:-1], "next_obs": obs[1:], "action": rng.integers(6, size=1000), "reward": rng.random(1000)}
        space = Box(0, 255, shape, np.uint8)
        ends = np.arange(1000) % 100 == 99
        offrl.from_arrays(f"{name}.zarr", **rows, terminated=ends, observation_space=space, overwrite=True)
        return name

    def millions(self, blocks):
        name = f"{self.folder}/{blocks}M"
        for index in range(blocks):
            offrl.from_arrays(f"{name}.zarr", **self.block, append=index > 0)
        return name


def job(side, function, **arguments):
    return side, function, arguments


def times(slow, fast):
    return f"{slow / fast:.1f}x"


def share(part, whole):
    return f"{part / whole:.0%}"


def micro(*seconds):
    return [f"{1e6 * value:,.0f}" for value in seconds]


def rates(*seconds):
    return [f"{1 / value:,.0f}" for value in seconds]


def product_flops(algo):
    """Of the matrix products that one update needs. Gradients that nothing uses are not counted."""

    def passes(inputs, outputs):
        forward = WIDTH * (inputs + WIDTH + outputs)
        return forward, 3 * forward - WIDTH * inputs

    (actor, train_actor), (value, train_value) = passes(OBS, ACTION), passes(OBS, 1)
    critic, train_critic = passes(OBS + ACTION, 1)
    through_critic = 2 * critic - WIDTH * OBS  # forward, and back to the action
    rest = {"td3bc": actor + (train_actor + through_critic) / 2, "iql": value + train_value + train_actor}
    return 2 * BATCH * (2 * critic + 2 * train_critic + rest[algo])


# A row is a generator. It yields its jobs and is sent their results, then yields a header, its cells and its targets.


def dqn_row(width, batch_size, count, peer_count, target):
    def row(bench):
        shared = {"data": bench.cartpole, "hidden": [width, width], "batch_size": batch_size, **DQN}
        ours, eager, sb3, plain = yield [
            job("offrl", "dqn", count=bench.size(count), **shared),
            job("offrl", "dqn", count=bench.size(peer_count), engine="eager", **shared),
            *(job(side, "dqn", count=bench.size(peer_count), **shared) for side in ("sb3", "torch")),
        ]
        name = f"{width}x{width}, batch {batch_size}"
        yield (
            ("DQN update, us", "offrl", "offrl, `--engine eager`", "SB3", "Plain PyTorch", "vs SB3", "vs PyTorch"),
            [name, *micro(ours, eager, sb3, plain), times(sb3, ours), times(plain, ours)],
            {f"DQN update at {name}: {target}x SB3": sb3 / ours >= target} if target else {},
        )

    return row


def actor_critic_row(algo, name):
    def row(bench):
        shared = {"algo": algo, "data": bench.million, **LARGE}
        ours, peer, limit = yield [
            job("offrl", "update", count=bench.size(120), **shared),
            job("d3rlpy", "update", count=bench.size(40), **shared),
            job("offrl", "product_rate", count=bench.size(320)),
        ]
        rate = product_flops(algo) / ours
        yield (
            ("256x256 update, batch 256, us", "offrl", "d3rlpy", "Ratio", "GFLOP/s", "Machine's GFLOP/s", "Share"),
            [
                name,
                *micro(ours, peer),
                times(peer, ours),
                f"{rate / 1e9:.0f}",
                f"{limit / 1e9:.0f}",
                share(rate, limit),
            ],
            {f"{name}: 2.3x d3rlpy": peer / ours >= 2.3, f"{name}: 75% of the product rate": rate / limit >= 0.75},
        )

    return row


def jax_row(algo, name, count, target, precision="fp32"):
    def row(bench):
        shared = {"algo": algo, "data": bench.million, "count": bench.size(count), **LARGE}
        ours, peer = yield [job("offrl", "update", precision=precision, **shared), job("jax", "update", **shared)]
        yield (
            ("256x256 update, batch 256, us", "offrl", "JAX", "Ratio"),
            [name, *micro(ours, peer), f"{peer / ours:.2f}x"],
            {f"{name}: {target}x JAX": peer / ours >= target},
        )

    return row


def pixels_row(name, shape, width, count, target, precision="fp32"):
    def row(bench):
        shared = {"data": bench.frames(shape), "hidden": [width], "batch_size": 32, "count": bench.size(count), **DQN}
        ours, eager = yield [
            job("offrl", "pixels", engine="tape", precision=precision, **shared),
            job("offrl", "pixels", engine="eager", **shared),
        ]
        yield (
            ("DQN update on images, batch 32, us", "offrl", "offrl, `--engine eager`", "Ratio"),
            [name, *micro(ours, eager), f"{eager / ours:.2f}x"],
            {f"DQN on {name}: {target}x eager": eager / ours >= target},
        )

    return row


def online_sac(bench):
    shared = {"count": bench.size(200), "warmup": bench.size(100), **LARGE}
    ours, peer = yield [job(side, "online_sac", **shared) for side in ("offrl", "jax")]
    yield (
        ("Pendulum, steps a second", "offrl", "SBX", "Ratio"),
        ["Online SAC", *rates(ours, peer), f"{peer / ours:.2f}x"],
        {"Online SAC: 1.5x SBX": peer / ours >= 1.5},
    )


def threads(bench):
    shared = {"algo": "iql", "data": bench.million, "count": bench.size(120), **LARGE}
    one, two = yield [job("offrl on all cores", "update", threads=count, **shared) for count in (1, 2)]
    yield (
        ("256x256 update, batch 256, us", "`threads=1`", "`threads=2`", "Ratio"),
        ["IQL", *micro(one, two), f"{one / two:.2f}x"],
        {"IQL: 1.75x with two threads": one / two >= 1.75},
    )


def online_result(name, ours, peer, target):
    return (
        ("CartPole, steps a second", "offrl", "SB3", "Ratio"),
        [name, *rates(ours, peer), times(peer, ours)],
        {f"{name}: {target}x SB3": peer / ours >= target},
    )


def online_dqn(bench):
    shared = {"hidden": [64, 64], "batch_size": 32, "epsilon": 0.05, "warmup": 100, **DQN}
    counts = {"offrl": 5000, "sb3": 400}
    ours, peer = yield [job(side, "online_dqn", count=bench.size(count), **shared) for side, count in counts.items()]
    yield online_result("Online DQN", ours, peer, 12)


def ppo(bench):
    steps, rollouts = bench.size(2048), {"offrl": 2, "sb3": 1}
    ours, peer = yield [job(side, "ppo", count=count * steps, rollout_steps=steps) for side, count in rollouts.items()]
    yield online_result("PPO", ours, peer, 10)


def batch_job(bench, side, function, data=None, count=2000, **arguments):
    return job(side, function, data=data or bench.million, count=bench.size(count), batch_size=BATCH, **arguments)


BATCHES = ("Batch of 256, us", "offrl", "cpprb", "SB3", "TorchRL memmap", "Ratio")


def sample(bench):
    sides = [("offrl", "sample"), ("buffers", "cpprb"), ("sb3", "sample"), ("buffers", "torchrl")]
    ours, cpprb, *others = yield [batch_job(bench, *side) for side in sides]
    cells = ["1M rows", *micro(ours, cpprb, *others), f"{times(cpprb, ours)} cpprb"]
    yield BATCHES, cells, {"Batch: 3x cpprb": cpprb / ours >= 3}


def sample_hdf5(bench):
    offrl.from_arrays(f"{bench.million}.h5", **bench.block)
    ours, cpprb = yield [batch_job(bench, "offrl", "sample", suffix="h5"), batch_job(bench, "buffers", "cpprb")]
    cells = ["1M rows, HDF5", *micro(ours, cpprb), "", "", f"{times(cpprb, ours)} cpprb"]
    yield BATCHES, cells, {"Batch from HDF5: 3x cpprb": cpprb / ours >= 3}


def n_step(bench):
    """cpprb sums rewards as rows are added, so its n-step batches cost what its plain ones do."""
    ours, cpprb = yield [batch_job(bench, "offrl", "sample", n_step=3), batch_job(bench, "buffers", "cpprb")]
    cells = ["1M rows, 3-step returns", *micro(ours, cpprb), "", "", f"{times(cpprb, ours)} cpprb"]
    yield BATCHES, cells, {"Batch with 3-step returns: 2x cpprb": cpprb / ours >= 2}


def large_store(bench):
    small, large = yield [batch_job(bench, "offrl", "sample", data) for data in (bench.million, bench.millions(30))]
    cells = ["30M rows, warm", *micro(large), "", "", "", f"{times(large, small)} the time at 1M"]
    yield BATCHES, cells, {"Batch at 30M rows: within 2.5x of the time at 1M": large / small <= 2.5}


def prioritized(bench):
    ours, cpprb = yield [batch_job(bench, "offrl", "prioritized"), batch_job(bench, "buffers", "cpprb_prioritized")]
    cells = ["1M rows, prioritised, with the update", *micro(ours, cpprb), "", "", f"{times(cpprb, ours)} cpprb"]
    yield BATCHES, cells, {"Prioritised batch: 2.5x cpprb": cpprb / ours >= 2.5}


COLLECTING = (
    "Collecting CartPole, steps a second",
    "offrl",
    "Minari",
    "Bare environment",
    "vs Minari",
    "Share of bare",
)


def collect(bench):
    ours, bare, minari = yield [
        *(job("offrl", function, count=bench.size(50_000), num_envs=1) for function in ("collect", "bare")),
        job("minari", "collect", count=bench.size(3000)),
    ]
    cells = ["One environment", *rates(ours, minari, bare), times(minari, ours), share(bare, ours)]
    yield COLLECTING, cells, {"Collecting with one environment: 10x Minari": minari / ours >= 10}


def collect_many(bench):
    ours, bare = yield [job("offrl", name, count=bench.size(1_024_000), num_envs=256) for name in ("collect", "bare")]
    cells = ["256 native environments", *rates(ours), "", *rates(bare), "", share(bare, ours)]
    yield COLLECTING, cells, {"Collecting with 256 environments: 40% of the bare rate": bare / ours >= 0.4}


def disk(bench):
    ours, minari = yield [job("offrl", "disk", count=bench.size(50_000)), job("minari", "disk", count=bench.size(3000))]
    cells = ["Random CartPole", f"{ours:.1f}", f"{minari:,.0f}"]
    yield ("Disk, bytes a step", "offrl", "Minari"), cells, {"Disk: under 45 bytes a step": ours < 45}


def startup(bench):
    warm, torch, cold = yield [
        job("offrl", "warm_start", data=bench.cartpole, repeats=1 if bench.quick else 3),
        job("offrl", "import_torch"),
        job("offrl", "cold_start", data=bench.cartpole),
    ]
    yield (
        ("Start-up, seconds", "Caches warm", "`import torch`", "Difference", "First run, which compiles"),
        ["`offrl train dqn` to its first update", *(f"{value:.1f}" for value in (warm, torch, warm - torch, cold))],
        {"First update: within 3 s of `import torch`": warm - torch <= 3},
    )


ROWS = {
    "dqn64": dqn_row(64, 32, count=10_000, peer_count=400, target=22),
    "dqn128": dqn_row(128, 64, count=3000, peer_count=300, target=7),
    "dqn256": dqn_row(256, 256, count=400, peer_count=100, target=None),
    "td3bc": actor_critic_row("td3bc", "TD3+BC"),
    "iql": actor_critic_row("iql", "IQL"),
    "td3bc_jax": jax_row("td3bc", "TD3+BC", count=120, target=1.1),
    "sac_jax": jax_row("sac", "SAC, ten critics", count=24, target=1.1),
    "minatar": pixels_row("10x10x4, as MinAtar", (10, 10, 4), 128, count=400, target=3),
    "atari": pixels_row("84x84x4, as Atari", (4, 84, 84), 512, count=16, target=1.1),
    **{row.__name__: row for row in (threads, online_dqn, online_sac, ppo)},
    **{row.__name__: row for row in (sample, sample_hdf5, n_step, large_store, prioritized)},
    **{row.__name__: row for row in (collect, collect_many, disk, startup)},
}
if has_fast_bfloat16():  # the other side stays in float32
    ROWS |= {
        "td3bc_bf16": jax_row("td3bc", "TD3+BC, bf16", count=120, target=1.8, precision="bf16"),
        "sac_bf16": jax_row("sac", "SAC, ten critics, bf16", count=24, target=1.8, precision="bf16"),
        "atari_bf16": pixels_row("84x84x4, as Atari, bf16", (4, 84, 84), 512, count=16, target=1.7, precision="bf16"),
    }


def run_side(side, jobs):
    """In a process held to one core where the system allows it, so that background threads gain nothing."""
    if side in VENVS:
        peer_python(VENVS[side])
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") and side != "offrl on all cores" else None
    if cores:
        os.sched_setaffinity(0, {max(cores)})
    try:
        if side in VENVS:
            return run_peer(VENVS[side], f"{side}_speed.py", jobs=jobs)
        command = [sys.executable, Path(__file__).with_name("speed_jobs.py"), json.dumps({"jobs": jobs})]
        one_thread = os.environ | {f"{pool}_NUM_THREADS": "1" for pool in ("OMP", "MKL", "OPENBLAS")}
        return json.loads(subprocess.check_output(command, text=True, env=one_thread).splitlines()[-1])
    finally:
        if cores:
            os.sched_setaffinity(0, cores)


def measure(asked):
    """The results for each list of jobs. A job that several rows ask for runs once."""
    sides, results = defaultdict(dict), {}
    for side, *call in (job for jobs in asked for job in jobs):
        sides[side][repr((side, *call))] = call
    for side, calls in sides.items():
        started = time.perf_counter()
        results |= zip(calls, run_side(side, list(calls.values())), strict=True)
        print(f"{side} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
    return [[results[repr(job)] for job in jobs] for jobs in asked]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=f"all by default: {' '.join(ROWS)}")
    parser.add_argument("--quick", action="store_true", help="only prove that the rows run; the figures mean nothing")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"no row is named {unknown[0]}. The rows are: {' '.join(ROWS)}")

    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(folder, options.quick)
        rows = [row(bench) for name, row in ROWS.items() if name in options.rows]
        asked = [next(row) for row in rows]
        os.sync()  # so that writing the data out does not slow the timings
        results = measure(asked)

    tables, targets = defaultdict(list), {}
    for row, figures in zip(rows, results, strict=True):
        header, cells, met = row.send(figures)
        tables[header].append(cells)
        targets |= met
    for header, lines in tables.items():
        print_table(header, lines)
    conclude({} if options.quick else targets)


if __name__ == "__main__":
    main()
