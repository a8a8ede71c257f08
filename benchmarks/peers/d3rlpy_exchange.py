"""d3rlpy's side of exchange.py: it loads exports, saves the transitions that it sees, and trains a few steps."""

import json
import sys

import d3rlpy
import h5py
import numpy as np


def load(path, to):
    if to == "d3rlpy":
        with open(path, "rb") as file:
            return d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer())
    with h5py.File(path) as file:
        return d3rlpy.dataset.MDPDataset(
            *(file[name][()] for name in ("observations", "actions", "rewards", "terminals", "timeouts"))
        )


def check(path, to, out):
    buffer = load(path, to)
    pick = buffer.transition_picker
    rows = [pick(episode, index) for episode in buffer.episodes for index in range(episode.transition_count)]
    names = {"obs": "observation", "next_obs": "next_observation", "action": "action", "reward": "reward"}
    columns = {"terminated_0": [row.terminal for row in rows]}
    for name, field in names.items():
        values = [getattr(row, field) for row in rows]
        parts = zip(*values, strict=True) if isinstance(values[0], list | tuple) else [values]
        columns |= {f"{name}_{index}": np.array(part) for index, part in enumerate(parts)}
    np.savez(out, **columns)
    if "obs_1" not in columns:  # tuples need an encoder of the user's own
        is_discrete = buffer.dataset_info.action_space == d3rlpy.ActionSpace.DISCRETE
        learner = (d3rlpy.algos.DQNConfig() if is_discrete else d3rlpy.algos.TD3Config()).create()
        learner.build_with_dataset(buffer)
        assert np.isfinite(list(learner.update(buffer.sample_transition_batch(32)).values())).all()
    return len(rows)


print(json.dumps([check(**job) for job in json.loads(sys.argv[1])["jobs"]]))
