"""offrl's side of speed.py, and the limits that it is held against. Times are in seconds for one unit of work."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import gymnasium as gym
import numpy as np
import torch
from peers.timing import REPEATS, bytes_in, seconds_a_call, seconds_each, serve

import offrl

ENV = "CartPole-v1"
LIKE_SB3 = {"target": "max", "loss": "huber", "clip_grad_norm": 10}
LIKE_PAPERS = {"layer_norm": False, "n_step": 1, "tau": 0.005, "lr": 3e-4, "normalize_obs": True, "average_over": 0}
BY_ALGO = {"sac": {"critics": 10, "layer_norm": True}}


def steady(algo, budget, count, threads=1, **settings):
    """Time stretches of `count` in one call of `train`, each with four log points. The first is the warm-up."""
    times = {}
    # The last quarter keeps the final checkpoint out of the timings.
    settings |= {budget: (REPEATS + 1) * count + count // 4, "log_every": count // 4, "lr_end_factor": 1}
    settings |= {"eval_every": 0, "checkpoint_every": 0, "threads": threads, "preset": False, "progress": False}
    with tempfile.TemporaryDirectory() as folder:
        offrl.train(
            algo,
            out=f"{folder}/run",
            callback=lambda row: times.update({row["clock"]: time.perf_counter()}),
            **settings,
        )
    return median(np.diff([times[(stretch + 1) * count] for stretch in range(REPEATS + 1)])) / count


def offline(algo, data, count, **settings):
    return steady(algo, "updates", count, data=f"{data}.zarr", sampler="uniform", holdout=0, **settings)


dqn = partial(offline, "dqn", **LIKE_SB3)
pixels = partial(offline, "dqn")


def update(algo, **settings):
    return offline(algo, **LIKE_PAPERS | BY_ALGO.get(algo, {}) | settings)


def online_sac(count, **settings):
    return steady("sac", "steps", count, env="Pendulum-v1", **LIKE_PAPERS | {"normalize_obs": False}, **settings)


def online_dqn(count, epsilon, **settings):
    settings |= {"epsilon_start": epsilon, "epsilon_end": epsilon, "updates_per_step": 1, "train_every": 1}
    return steady("dqn", "steps", count, env=ENV, **LIKE_SB3, **settings)


def ppo(count, rollout_steps):
    settings = {"num_envs": 1, "rollout_steps": rollout_steps, "rollout_epochs": 10, "batch_size": 64, "lr": 3e-4}
    settings |= {"hidden": (64, 64), "activation": "tanh", "normalize_obs": False, "normalize_reward": False}
    return steady("ppo", "steps", count, env=ENV, **settings)


def product_rate(count):
    """The best float32 FLOPs a second of NumPy and torch, on square matrices of 256 and of 1,024."""
    rates = []
    for size in (256, 1024):
        arrays = np.random.default_rng(0).random((3, size, size), np.float32)
        for multiply, (left, right, out) in [(np.matmul, arrays), (torch.mm, torch.from_numpy(arrays))]:
            calls = max(count * 256**3 // size**3, 1)
            rates.append(2 * size**3 / seconds_a_call(partial(multiply, left, right, out=out), calls))
    return max(rates)


def sample(data, count, batch_size, n_step=1, suffix="zarr"):
    loader = offrl.Loader(f"{data}.{suffix}", batch_size, n_step, sampler="uniform")
    for _ in range(len(offrl.open_dataset(f"{data}.{suffix}")) // batch_size // 10):  # touches nearly every page
        loader.sample()
    return seconds_a_call(loader.sample, count)


def prioritized(data, count, batch_size):
    loader = offrl.Loader(f"{data}.zarr", batch_size, sampler="prioritized")
    errors = torch.from_numpy(np.random.default_rng(0).random(batch_size, np.float32))
    return seconds_a_call(lambda: loader.update_priorities(loader.sample().index, errors), count)


def record(folder, num_envs, steps):
    return offrl.collect(ENV, f"{tempfile.mkdtemp(dir=folder)}/data.zarr", steps, num_envs=num_envs, progress=False)


def collect(count, num_envs):
    with tempfile.TemporaryDirectory() as folder:
        return seconds_each(partial(record, folder, num_envs), count)


def disk(count):
    with tempfile.TemporaryDirectory() as folder:
        return bytes_in(record(folder, 1, count).path) / count


def bare(count, num_envs):
    """Random steps of the environment, which are kept nowhere."""
    env = gym.make(ENV) if num_envs == 1 else gym.make_vec(ENV, num_envs, "vector_entry_point")
    env.reset(seed=0)
    rng = np.random.default_rng(0)

    def one(turns):
        for action in rng.integers(2, size=turns).tolist():
            if any(env.step(action)[2:4]):
                env.reset()

    def many(turns):
        for actions in rng.integers(2, size=(turns, num_envs)):
            env.step(actions)

    return seconds_each(one if num_envs == 1 else many, count // num_envs) / num_envs


def first_update(data, **environment):
    """From starting `offrl train` until its metrics have a row past clock 0."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "offrl", "train", "dqn", "--data", f"{data}.zarr", "--out", f"{folder}/run"]
        command += ["--threads", "1", "--set", "log_every=1"]
        metrics, started = Path(folder, "run", "metrics.csv"), time.perf_counter()
        with subprocess.Popen(command, env=os.environ | environment, stderr=subprocess.PIPE, text=True) as process:
            while not (metrics.exists() and "\n1," in metrics.read_text()):
                if process.poll() is not None:
                    raise RuntimeError(process.stderr.read())
                time.sleep(0.01)
            seconds = time.perf_counter() - started
            process.kill()
    return seconds


def warm_start(data, repeats):
    first_update(data)
    return median(first_update(data) for _ in range(repeats))


def cold_start(data):
    with tempfile.TemporaryDirectory() as cache:
        return first_update(data, NUMBA_CACHE_DIR=cache)


def import_torch():
    command = [sys.executable, "-c", "import os, torch; os._exit(0)"]  # without the time that Python takes to exit
    return seconds_a_call(partial(subprocess.run, command, check=True), 1)


if __name__ == "__main__":
    serve(globals())
