"""Toy data and environments in which every observation says where it belongs."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space


def counting_rows(lengths, first=0):
    """Arguments for `from_arrays`. obs is 100 x episode + step; even episodes terminate, odd ones are cut off."""
    episode = np.repeat(np.arange(len(lengths)) + first, lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    obs, last = (100 * episode + step).astype(np.float32)[:, None], step == np.repeat(lengths, lengths) - 1
    return {
        "obs": obs,
        "action": (episode + step) % 3,
        "reward": 1 + step / 4 - episode % 3,
        "next_obs": obs + 1,
        "terminated": last & (episode % 2 == 0),
        "truncated": last & (episode % 2 == 1),
    }


def joined(*parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def assert_same(found, expected):
    """The same structure, dtypes, shapes and bytes."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)
        assert found.tobytes() == expected.tobytes()


def rows_of(values, rows):
    if isinstance(values, dict):
        return {key: rows_of(part, rows) for key, part in values.items()}
    return tuple(rows_of(part, rows) for part in values) if isinstance(values, tuple) else values[rows]


def samples_of(space, count, seed=0):
    many = batch_space(space, count)
    many.seed(seed)
    return many.sample()


LEAVES = [
    Box(-np.inf, np.inf, (3,), np.float64),
    Box(np.array([-np.inf, 0.1], np.float32), np.array([0.3, np.inf], np.float32)),
    Box(-1, 1, (), np.float32),
    Box(-1, 1, (2, 1), np.float16),
    Box(0, 255, (3,), np.uint8),
    Box(0, 255, (8, 8, 3), np.uint8),
    Box(-(2**40), 2**40, (2,), np.int64),
    Box(0, 1, (2,), np.bool_),
    Discrete(3),
    Discrete(300, start=-150),
    Discrete(2, start=2**33),
    Discrete(200, dtype=np.uint8),
    MultiDiscrete([2, 5], start=[-1, 3]),
    MultiDiscrete([[2, 3], [4, 5]], dtype=np.int32),
    MultiBinary(3),
    MultiBinary([2, 2]),
]
ODD_KEYS = ["z", "a/b", "", ".", "..", "__x", "zarr.json", "é 速", "%", "%25", "0", "next_obs"]


def random_space(rng, depth=2):
    kind = rng.integers(3) if depth else 0
    if kind == 0:
        return LEAVES[rng.integers(len(LEAVES))]
    children = [random_space(rng, depth - 1) for _ in range(rng.integers(1, 4))]
    return Tuple(children) if kind == 1 else Dict(list(zip(rng.permutation(ODD_KEYS).tolist(), children, strict=False)))


class Counting(gym.Env):
    """Observes (episode length, episode, step, last action), in one array an episode. The reward is the step.

    With `masked`, action `step % 3` is illegal, and at the end all are. `hook(env)` runs in every step.
    """

    observation_space, action_space = Box(-np.inf, np.inf, (4,), np.float32), Discrete(3)

    def __init__(self, length=3, ending="truncated", masked=False, hook=None):
        self.length, self.ending, self.masked, self.hook = length, ending, masked, hook
        self.obs, self.steps = np.array([length, -1, 0, 0], np.float32), 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs, self.t = np.float32([self.length, self.obs[1] + 1, 0, 0]), 0
        return self.obs, self._info()

    def step(self, action):
        assert self.t < self.length, "stepped after the end"
        self.t, self.steps = self.t + 1, self.steps + 1
        self.obs[2:], self.reward = (self.t, np.ravel(action)[0]), float(self.t)
        if self.hook:
            self.hook(self)
        ended = self.t == self.length
        flags = ended and self.ending != "truncated", ended and self.ending != "terminated"
        return self.obs, self.reward, *flags, self._info()

    def _info(self):
        info = {"score": {"only": "at the end"}} if self.t == self.length else {}
        mask = (np.arange(3) != self.t % 3) & (self.t < self.length)
        return info | {"action_mask": mask.astype(np.int8)} if self.masked else info


class Sampling(gym.Env):
    """Emits samples of any space for three steps, and keeps what it saw and showed."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space, self.shown, self.actions = observation_space, action_space, [], []
        observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.actions.append(action)
        self.shown.append(self.observation_space.sample())
        return self.shown[-1], 0, len(self.shown) % 3 == 0, False, {}
