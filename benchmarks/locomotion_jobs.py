"""The single runs behind locomotion.py. Each returns plain values, so that its result can be kept."""

import tempfile

import numpy as np
from harness import run_peer
from learning_jobs import EPISODE_SEEDS, dataset

import offrl

UPDATES = 50_000
NETWORKS = {"hidden": [256, 256], "batch_size": 256}


def locomotion_peer(algo, name, seed):
    data = dataset(name)
    task = {"algo": algo, "env": offrl.info(data)["env"], "seed": seed, "episode_seeds": EPISODE_SEEDS[:10]}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/rows.npz", **data.transitions())
        options = {"rows": f"{folder}/rows.npz", "changes": {}, "as_for_d4rl": True, "updates": UPDATES}
        return run_peer("d3rlpy", "d3rlpy_offline.py", **options, **task, **NETWORKS)
