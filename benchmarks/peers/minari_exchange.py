"""Minari's side of exchange.py: it writes datasets if asked to, and saves what its own reader sees in them."""

import json
import os
import sys
import warnings

import minari
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space
from minari.data_collector import EpisodeBuffer

SPACES = {
    "vector": (Box(-1, 1, (2, 3)), Box(-2, 2, (1,))),
    "tuple": (Tuple([Discrete(5), Dict(a=MultiBinary(3), b=Box(0, 1, (2,)))]), MultiDiscrete([2, 3])),
    "jpeg": (Box(0, 255, (32, 40, 3), np.uint8), Discrete(3)),
}


def write(name, kind, data_format, lengths):
    observed, acted = SPACES[kind]
    episodes = []
    for index, length in enumerate(lengths):
        states, actions, last = batch_space(observed, length + 1), batch_space(acted, length), np.arange(length) + 1
        states.seed(index), actions.seed(index)
        flags = {
            "terminations": (last == length) & (index % 2 == 0),
            "truncations": (last == length) & (index % 2 == 1),
        }
        steps = {"actions": actions.sample(), "rewards": np.arange(length) / 7, **flags}
        episodes.append(EpisodeBuffer(observations=states.sample(), infos={}, **steps))
    minari.create_dataset_from_buffers(
        name, episodes, observation_space=observed, action_space=acted, data_format=data_format
    )
    return episodes


def leaves(value):
    if isinstance(value, dict):
        return [leaf for key in sorted(value) for leaf in leaves(value[key])]
    return [leaf for part in value for leaf in leaves(part)] if isinstance(value, tuple) else [np.asarray(value)]


def transitions(episodes):
    columns = {}
    for episode in episodes:
        parts = {"reward": [episode.rewards], "terminated": [episode.terminations], "truncated": [episode.truncations]}
        states = leaves(episode.observations)
        parts |= {"obs": [part[:-1] for part in states], "next_obs": [part[1:] for part in states]}
        for name, arrays in (parts | {"action": leaves(episode.actions)}).items():
            for index, array in enumerate(arrays):
                columns.setdefault(f"{name}_{index}", []).append(array)
    return {name: np.concatenate(arrays) for name, arrays in columns.items()}


def main(root, name, out, written=None):
    warnings.simplefilter("ignore")  # about authors and links that the metadata lacks
    os.environ["MINARI_DATASETS_PATH"] = root
    episodes = write(name, **written) if written else None
    dataset = minari.load_dataset(name)
    # Minari's reader takes each record batch for an episode, so for a longer one only what it was given can serve.
    is_long = written and max(written["lengths"]) > 32_767
    np.savez(out, **transitions(episodes if is_long else dataset.iterate_episodes()))
    env = dataset.recover_environment().spec.id if dataset.env_spec else None
    return {"env": env, "listed": name in minari.list_local_datasets(), "steps": int(dataset.total_steps)}


print(json.dumps(main(**json.loads(sys.argv[1]))))
