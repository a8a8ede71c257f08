"""The single runs behind locomotion.py. Each returns normalised scores, as plain values that can be kept."""

import tempfile
import tomllib
from unittest import mock

import gymnasium as gym
import numpy as np
from harness import OUT, ROOT, run_peer
from learning_jobs import EPISODE_SEEDS, QUIET, dataset, score

import offrl

UPDATES = 50_000
STEPS = 50_000
PLAYED_EVERY = 10_000
NETWORKS = {"hidden": [256, 256], "batch_size": 256}


def normalised(name, value):
    """Put a return on D4RL's scale, where a random policy has 0 and an expert 100."""
    ends = tomllib.loads((ROOT / "datasets" / "references.toml").read_text())[name.partition("-")[0]]
    return float(100 * (value - ends["random"]) / (ends["expert"] - ends["random"]))


def env_of(name):
    return offrl.info(dataset(name))["env"]


def trained(algo, name, seed, updates):
    """Return an offline run with default settings. Its folder is kept, so a stopped run goes on."""
    out = OUT / "runs" / f"{algo}-{name}-{seed}-{updates}"
    if out.exists():
        return offrl.resume(out, progress=False)
    schedule = {"updates": updates, "eval_every": 0, "checkpoint_every": PLAYED_EVERY}
    return offrl.train(algo, data=dataset(name), out=out, seed=seed, **schedule, **NETWORKS, **QUIET)


def locomotion(algo, name, seed, updates):
    """Score each checkpoint, and list the codes of the run's warnings."""
    run = trained(algo, name, seed, updates)
    clocks = range(PLAYED_EVERY, updates + 1, PLAYED_EVERY)
    returns = [score(run, lambda: gym.make(env_of(name)), checkpoint=clock) for clock in clocks]
    warnings = [warning["code"] for warning in run.summary()["warnings"]]
    return {"scores": [normalised(name, value) for value in returns], "warnings": warnings}


def in_bfloat16(algo, name, seed):
    """Score a run with `precision=bf16`. A processor that cannot gain by it is made to do the same arithmetic."""
    options = {"data": dataset(name), "updates": UPDATES, "eval_every": 0, "seed": seed, "precision": "bf16"}
    with tempfile.TemporaryDirectory() as folder, mock.patch("offrl.engines.bfloat16.check_gains"):
        run = offrl.train(algo, out=f"{folder}/run", **options, **NETWORKS, **QUIET)
        return normalised(name, score(run, lambda: gym.make(env_of(name))))


def locomotion_peer(algo, name, seed):
    task = {"algo": algo, "env": env_of(name), "seed": seed, "episode_seeds": EPISODE_SEEDS}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/rows.npz", **dataset(name).transitions())
        options = {"rows": f"{folder}/rows.npz", "changes": {}, "as_for_d4rl": True, "updates": UPDATES}
        result = run_peer("d3rlpy", "d3rlpy_offline.py", **options, **task, **NETWORKS)
    return {"scores": [normalised(name, result["return"])]}


def evaluations(name, run):
    return [normalised(name, value) for value in run.metrics["eval_return"].dropna()]


def tuned(source, algo, name, seed):
    """Score an offline run as it goes on online."""
    start = trained(source, name, seed, UPDATES)
    with tempfile.TemporaryDirectory() as folder:
        return evaluations(name, offrl.finetune(start, algo=algo, steps=STEPS, out=f"{folder}/run", **QUIET))


def sac(name, has_data, seed):
    """Score `sac` as it learns online from nothing, with a dataset beside its own steps or without."""
    options = {"env": env_of(name), "data": dataset(name) if has_data else None, "steps": STEPS, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        return evaluations(name, offrl.train("sac", out=f"{folder}/run", **options, **NETWORKS, **QUIET))
