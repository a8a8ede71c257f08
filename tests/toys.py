"""Environments and datasets small enough to work out by hand."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

import offrl

SMALL = {"hidden": "8", "batch_size": 8, "eval_episodes": 2, "progress": False}


class Walk(gym.Env):
    """Five steps of noise around 50, then a time limit. The reward is the action. Masked, action 2 is illegal."""

    observation_space, action_space = Box(-np.inf, np.inf, (3,)), Discrete(3)

    def __init__(self, masked=False, on_step=None):
        self.info = {"action_mask": np.array([1, 1, 0], np.int8)} if masked else {}
        self.on_step = on_step or (lambda action: None)

    def observe(self):
        return self.np_random.normal(50, 10, 3).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), self.info

    def step(self, action):
        self.on_step(action)
        self.time += 1
        return self.observe(), float(action), False, self.time == 5, self.info


def one_step_data(path, *, rows=100, space=Walk.observation_space, **changes):
    """Random one-step episodes that fit `Walk`, half of them terminated. `changes` replace columns."""
    rng = np.random.default_rng(0)
    action, ended = rng.integers(3, size=rows), np.arange(rows) % 2 == 0
    obs, next_obs = rng.normal(50, 10, (2, rows, 3)).astype(np.float32)
    columns = {"obs": obs, "next_obs": next_obs, "action": action, "reward": action * 1.0, "terminated": ended}
    columns |= {"action_space": Walk.action_space} | changes
    return offrl.from_arrays(path, truncated=~columns["terminated"], observation_space=space, **columns)


def one_state_data(path, action, reward, *, limit=5, **more):
    """Episodes that never leave their only state, and are cut off after `limit` steps."""
    obs, cut = np.ones((len(action), 1), np.float32), np.arange(len(action)) % limit == limit - 1
    return offrl.from_arrays(
        path, obs=obs, next_obs=obs, action=action, reward=reward, terminated=cut & False, truncated=cut, **more
    )


def weights_of(run):
    """The bytes of the last checkpoint's weights, targets, normalisers and optimiser state."""
    return (run.path / "checkpoints" / str(run.checkpoints[-1]) / "weights.safetensors").read_bytes()


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


class Drift(gym.Env):
    """A point that actions and noise push about, for 4 to 9 steps. Its state depends on the whole episode."""

    observation_space = Box(-np.inf, np.inf, (2,))

    def __init__(self, continuous=False, on_step=None):
        self.action_space = Box(0, 2, (1,)) if continuous else Discrete(3)
        self.on_step = on_step or (lambda action: None)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = self.np_random.normal(size=2), self.np_random.integers(4, 10)
        return self.place.astype(np.float32), {}

    def step(self, action):
        self.on_step(action)
        self.place, self.left = self.place + (action - 1) + self.np_random.normal(0, 0.1, 2), self.left - 1
        ended, is_right = self.left == 0, self.place[0] > 0
        return self.place.astype(np.float32), -abs(self.place[0]), ended and is_right, ended and not is_right, {}


def drift_data(path, continuous=False):
    return offrl.collect(lambda: Drift(continuous), path, 60, progress=False)


def metrics_of(run):
    """The text of metrics.csv, without the columns that measure time and memory."""
    rows = [line.split(",") for line in (run.path / "metrics.csv").read_text().splitlines()]
    kept = [i for i, name in enumerate(rows[0]) if "second" not in name and "memory" not in name]
    return [[row[i] for i in kept] for row in rows]
