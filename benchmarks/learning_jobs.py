"""The single runs behind learning.py. Each returns plain values, so that its result can be kept."""

import os
import subprocess
import sys
import tempfile
import time

import gymnasium as gym
import numpy as np
from harness import ROOT, SAMPLES, run_peer

import offrl

# Every policy, a peer's too, is scored on these episodes. Training draws its seeds from hashes, and peers count from 0.
EPISODE_SEEDS = list(range(10**9, 10**9 + 30))
QUIET = {"progress": False, "threads": 1}
OFFLINE = {"hidden": [128, 128], "batch_size": 128, "updates": 6000}


def score(run, make_env, seeds=EPISODE_SEEDS, checkpoint="last"):
    policy, env, returns = offrl.load_policy(run, checkpoint=checkpoint), make_env(), []
    for seed in seeds:
        obs, total, ends = env.reset(seed=seed)[0], 0.0, [False]
        while not any(ends):
            obs, reward, *ends, _ = env.step(policy.act(obs))
            total += float(reward)
        returns.append(total)
    return float(np.mean(returns))


def train_and_score(algo, make_env, **options):
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        run = offrl.train(algo, out=f"{folder}/run", eval_every=0, **QUIET, **options)
        return {"seconds": time.perf_counter() - started, "return": score(run, make_env)}


def dataset(name):
    """Built from its recipe on first use."""
    policies = os.environ.get("POLICIES", SAMPLES / "public" / "locomotion_policies")
    variables = [f"OFFRL={sys.executable} -m offrl", f"PYTHON={sys.executable}", f"POLICIES={policies}"]
    subprocess.run(["make", "-s", "-C", ROOT / "datasets", name, *variables], check=True)
    return offrl.open_dataset(ROOT / "datasets" / "built" / f"{name}.zarr")


def online(algo, env, steps, seed):
    return train_and_score(algo, lambda: gym.make(env), env=env, steps=steps, seed=seed)


def online_peer(algo, env, steps, seed):
    return run_peer("sb3", "sb3_online.py", algo=algo, env=env, steps=steps, seed=seed, episode_seeds=EPISODE_SEEDS)


def offline(algo, name, seed):
    data = dataset(name)
    return train_and_score(algo, lambda: gym.make(offrl.info(data)["env"]), data=data, seed=seed, **OFFLINE)


def offline_peer(algo, name, seed):
    data = dataset(name)
    # d3rlpy's Q-learning defaults are for Atari's millions of updates: its target would move once in this budget.
    changes = {"learning_rate": 1e-3, "target_update_interval": 100} if algo in ("cql", "bcq") else {}
    task = {"algo": algo, "env": offrl.info(data)["env"], "seed": seed, "episode_seeds": EPISODE_SEEDS}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/rows.npz", **data.transitions())
        return run_peer("d3rlpy", "d3rlpy_offline.py", rows=f"{folder}/rows.npz", changes=changes, **task, **OFFLINE)


def steps_to_reach(goal, start, seed):
    """Environment steps until an evaluation on LunarLander first averages `goal`; None if 300,000 are not enough."""
    options = {"steps": 300_000, "eval_every": 2500, "eval_episodes": 20, "stop_return": goal, "seed": seed, **QUIET}
    with tempfile.TemporaryDirectory() as folder:
        if start == "scratch":
            run = offrl.train("dqn", env="LunarLander-v3", out=f"{folder}/run", **options)
        else:
            data = dataset("lunarlander-medium")
            run = offrl.train("cql", data=data, out=f"{folder}/offline", eval_every=0, seed=seed, **QUIET)
            run = offrl.finetune(run, algo="dqn", out=f"{folder}/run", **options)
        result, first = run.summary(), run.metrics["eval_return"][0]
        return {"steps": result["steps"] if result["eval_return"] >= goal else None, "first_return": first}


def hopper():
    with tempfile.TemporaryDirectory() as folder:
        store, make_env = f"{folder}/replay.h5", lambda: gym.make("Hopper-v5")
        results = {"td3": train_and_score("td3", make_env, env="Hopper-v5", steps=200_000, save_data=store)}
        as_published = OFFLINE | {"updates": 50_000, "layer_norm": False, "n_step": 1, "tau": 0.005}
        for algo in ("td3bc", "iql"):
            results[algo] = train_and_score(algo, make_env, data=store, **as_published)
        return results | {"data": {"return": offrl.info(store)["return_mean"]}}


def make_breakout():
    from minatar.gym import BaseEnv

    return gym.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 10_000)


def breakout():
    settings = {"hidden": [128], "batch_size": 32, "updates_per_step": 0.25, "n_step": 3, "warmup": 5000}
    with tempfile.TemporaryDirectory() as folder:
        random = offrl.collect(make_breakout, f"{folder}/random.zarr", 20_000, progress=False)
        trained = train_and_score("dqn", make_breakout, env=make_breakout, steps=200_000, **settings)
        return {"random": {"return": offrl.info(random)["return_mean"]}, "dqn": trained}
