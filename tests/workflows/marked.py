"""An environment for workers to import. Its observations tell episodes apart, and files make it misbehave."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from offrl.envs import recorder

ENV, LENGTH = "tests.workflows.marked:Marked-v0", 5


class Marked(gym.Env):
    """obs is (a random mark of the episode, t). At its `at`-th step, one process acts on the file `trap` in `folder`.

    It renames the file to `sprung`. A trap says `kill`, `raise` or `wait`.
    """

    observation_space = gym.spaces.Box(0, LENGTH, (2,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, folder=None, at=0, node=None, pause=0, rewards=None):
        self._rewards = rewards or {}
        self._folder, self._at, self._node, self._pause, self._steps = folder and Path(folder), at, node, pause, 0
        if folder:
            recorder.SECONDS_BETWEEN_COMMITS = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._obs = np.array([self.np_random.random(), 0.0])
        return self._obs, {}

    def step(self, action):
        self._steps += 1
        if self._steps == self._at and self._node in (None, os.environ.get("NODE")):
            self._spring()
        time.sleep(self._pause)
        self._obs = np.array([self._obs[0], self._obs[1] + 1])
        if (is_over := self._obs[1] == LENGTH) and self._folder:
            with (self._folder / "finished").open("a") as file:
                file.write(f"{self._obs[0]}\n")
        return self._obs, float(self._rewards.get((0, action), action)), bool(is_over), False, {}

    def _spring(self):
        try:
            what = (self._folder / "trap").rename(self._folder / "sprung").read_text()
        except FileNotFoundError:
            return
        if what == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if what == "raise":
            raise RuntimeError("the simulator broke")
        time.sleep(600)


gym.register("Marked-v0", Marked)


def second(obs):
    return 1, 1.0


def marks_of(data):
    """One for each episode, which must be whole and in order."""
    rows = data.transitions(0, len(data))
    assert (rows["next_obs"] == rows["obs"] + [0, 1]).all()
    assert rows["obs"][:, 1].tolist() == [t for length in data.episodes["length"] for t in range(length)]
    return rows["obs"][rows["obs"][:, 1] == 0, 0].tolist()


def finished_marks(folder):
    """As the environments saw it."""
    return list(map(float, (folder / "finished").read_text().split())) if (folder / "finished").exists() else []


OWN_GENERATOR = np.random.default_rng(0)


def by_own_generator(obs):
    return OWN_GENERATOR.integers(4), 0.25


def by_numpy(obs):
    return np.random.randint(4), 0.25
