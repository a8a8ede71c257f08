"""A feature with a large offset is learned, and reaches the model in the same way by every path."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import offrl
from offrl.data.open import open_store
from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged
from offrl.models.acting.policy import model_of
from offrl.replay.resident import Resident
from offrl.replay.rollout import Rollout
from offrl.replay.table import map_store
from offrl.replay.windows import Windows

START = 1.7e9  # float32 steps by 128 here
SECONDS = np.random.default_rng(0).uniform(0, 60, 400)
OBS = np.column_stack([START + SECONDS, np.full(400, 0.1)])
IS_LATE = (SECONDS > 30).astype(int)


class Clock(gym.Env):
    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.second = self.np_random.choice([10, 50])
        return np.array([START + self.second, 0.1]), {}

    def step(self, action):
        return np.array([START, 0.1]), float(action == (self.second > 30)), True, False, {}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("origins") / "data.h5"
    return offrl.from_arrays(path, obs=OBS, action=IS_LATE, reward=np.ones(400), terminated=np.ones(400))


@pytest.fixture(scope="module")
def run(data):
    settings = {"hidden": (16,), "lr": 0.02, "batch_size": 32, "eval_every": 0, "progress": False}
    return offrl.train("bc", data=data, out=data.path.with_name("run"), updates=200, **settings)


def test_a_threshold_that_float32_cannot_see_is_learned_and_served(run, data, tmp_path):
    policy = offrl.load_policy(run)
    acted = policy.act(OBS)
    assert (acted == IS_LATE).mean() > 0.95
    assert list(offrl.predict(run, pd.DataFrame(OBS, columns=["obs_0", "obs_1"]))["action"]) == list(acted)

    logged = Logged(map_store(open_store(data)), 0.9)
    assert list(Decisions.of_model(model_of(policy), logged).action) == list(acted)

    assert offrl.export(run, tmp_path / "policy.pt2")["inputs"][0]["dtype"] == "float64"
    assert torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(OBS))[0].tolist() == list(acted)


def test_it_holds_in_an_environment_and_after_fine_tuning(run, tmp_path):
    brief = {"steps": 8, "num_envs": 1, "rollout_epochs": 1, "lr": 1e-5, "engine": "eager", "eval_every": 0}
    tuned = offrl.finetune(run, env=Clock, out=tmp_path / "tuned", progress=False, **brief)
    assert offrl.evaluate(tuned, env=Clock, episodes=10)["return_mean"] == 1


def test_every_kind_of_batch_subtracts_the_origin_before_rounding(data):
    origins = {"obs": np.array([START, 0])}
    expected = np.float32([[SECONDS[3], 0.1]])
    windows = Windows(map_store(open_store(data)), 1, 0.9, origins=origins)
    index = np.array([3])
    for fields in (windows.read(index), Resident(windows, torch.device("cpu")).read(index, np.ones(1, np.float32))):
        np.testing.assert_allclose(np.asarray(fields["obs"]), expected, atol=1e-5, strict=True)

    rollout = Rollout(1, 0.9, 1, origins)
    step = {name: np.ones(1, bool) for name in ("terminated", "truncated", "valid")}
    rollout.add(step | {"reward": np.ones(1), "next_obs": OBS[index]}, {"obs": expected}, np.zeros(1))
    np.testing.assert_allclose(rollout.take()[0]["next_obs"], expected, atol=1e-5, strict=True)
