"""Stable-Baselines3's DQN updates a second, from a full replay buffer, with its sampling and logging."""

import json
import sys
import time

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import polyak_update

arguments = json.loads(sys.argv[1])
torch.set_num_threads(1)
rows = np.load(arguments["rows"])
count, interval = len(rows["reward"]), arguments["target_interval"]
network = {"net_arch": arguments["hidden"]}
model = DQN(
    "MlpPolicy", "CartPole-v1", 1e-3, count, gamma=arguments["gamma"], policy_kwargs=network, device="cpu", seed=0
)
model.set_logger(Logger(None, []))
buffer = model.replay_buffer
buffer.observations[:, 0], buffer.next_observations[:, 0] = rows["obs"], rows["next_obs"]
buffer.actions[:, 0, 0], buffer.rewards[:, 0] = rows["action"], rows["reward"]
buffer.dones[:, 0], buffer.full = rows["terminated"], True


def train(updates):
    for _ in range(updates // interval):
        model.train(gradient_steps=interval, batch_size=arguments["batch_size"])
        polyak_update(model.q_net.parameters(), model.q_net_target.parameters(), 1.0)


train(2 * interval)
started = time.perf_counter()
train(arguments["updates"])
print(json.dumps(arguments["updates"] / (time.perf_counter() - started)))
