"""What the tests on a real GPU share with those on meta tensors and on a scripted device."""

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import offrl
from offrl.data.dataset import store_of
from offrl.data.schema.schema import Schema
from offrl.learners.fqe import FQE
from offrl.learners.registry import find_algorithm
from offrl.models.model import Model
from offrl.models.settings import resolve
from offrl.replay.resident import Resident
from offrl.replay.table import map_store
from offrl.replay.windows import Windows
from tests.counting import assert_same, counting_rows, samples_of

VECTOR = Box(-1, 1, (3,))
MIXED = Dict(image=Box(0, 255, (8, 8, 3), np.uint8), ids=MultiDiscrete([2, 3]), wide=Box(-1, 1, (), np.float64))
DISCRETE, CONTINUOUS = Schema(VECTOR, Discrete(3), True), Schema(VECTOR, Box(0, 2, (2,)))
LEARNERS = {
    "dqn": ("dqn", DISCRETE, {"target": "max", "optimizer": "rmsprop", "sampler": "prioritized", "loss": "huber"}),
    "dqn-images": ("dqn", Schema(MIXED, Discrete(3)), {"frame_stack": 2, "exploration": "parameter_noise"}),
    "cql": ("cql", DISCRETE, {"target": "sarsa", "dueling": True, "tau": 0.1, "clip_grad_value": 1}),
    "bcq": ("bcq", DISCRETE, {}),
    "td3": ("td3", CONTINUOUS, {"optimizer": "sgd"}),
    "td3bc": ("td3bc", CONTINUOUS, {"critic_penalty": 0.1}),
    "rebrac": ("rebrac", CONTINUOUS, {"favor_best": 0}),
    "sac": ("sac", CONTINUOUS, {"critics": 3, "anchor_weight": 0.1}),
    "cql-continuous": ("cql", CONTINUOUS, {"cql_samples": 1}),
    "fql": ("fql", CONTINUOUS, {"flow_steps": 2}),
    "flow": ("flow", CONTINUOUS, {"flow_steps": 2}),
    "iql-discrete": ("iql", DISCRETE, {}),
    "iql": ("iql", CONTINUOUS, {}),
    "bc-discrete": ("bc", DISCRETE, {}),
    "bc": ("bc", CONTINUOUS, {}),
    "ppo-discrete": ("ppo", DISCRETE, {"shared_features": True, "entropy_weight": 0.1}),
    "ppo": ("ppo", CONTINUOUS, {"clip_critic": 0.2}),
    "fqe-discrete": (FQE, DISCRETE, {}),
    "fqe": (FQE, CONTINUOUS, {}),
}


def model_and_settings(case, **changed):
    algo, schema, given = LEARNERS[case]
    algorithm = find_algorithm(algo).for_actions(schema.action_space)
    settings = resolve(algorithm, {"hidden": "8", "batch_size": 8} | given | changed)
    return Model(algorithm, schema, settings.learner, {}, 0), settings


def awkward_data(path):
    """Episodes of one row at both ends, every kind of ending, masks, images, and actions that do not start at 0."""
    rows = counting_rows([1, 1, 2, 40, 1, 3, 7, 2, 1, 1])
    count, ended = len(rows["reward"]), rows["terminated"] | rows["truncated"]
    states, place = samples_of(MIXED, count + ended.sum()), np.arange(count) + ended.cumsum() - ended
    rows["truncated"][0] = True  # as well as terminated
    rows |= {"action_mask": rows["obs"] % 3 != range(3), "next_action_mask": rows["next_obs"] % 3 != range(3)}
    rows |= {"action": rows["action"] - 1, "reward": np.random.default_rng(0).normal(size=count)}
    for name, shift in [("obs", 0), ("next_obs", 1)]:
        rows[name] = {key: part[place + shift] for key, part in states.items()}
    return offrl.from_arrays(path, **rows, observation_space=MIXED, action_space=Discrete(3, start=-1))


def assert_resident_equals_windows(data, device):
    table = map_store(store_of(data))
    index = np.random.default_rng(0).permutation(len(table)).repeat(2)
    weight = np.linspace(0, 1, len(index), dtype=np.float32)
    for window in [(1, 0.99, 1), (3, 0.9, 4), (2, 0.0, 2), (100, 0.97, 32)]:
        found = Resident(Windows(table, *window), torch.device(device)).read(index, weight)
        expected = Windows(table, *window).read(index) | {"weight": weight}
        assert_same({name: part.numpy(force=True) for name, part in found.items()}, expected)
