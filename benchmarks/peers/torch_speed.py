"""A tight DQN loop in plain PyTorch, for speed.py: rows in tensors, fused Adam and no logging."""

import copy
import itertools

import numpy as np
import torch
from timing import seconds_a_call, serve
from torch import nn


def dqn(data, count, hidden, batch_size, gamma, lr, target_interval):
    rows = {name: torch.from_numpy(column) for name, column in np.load(f"{data}.npz").items()}
    obs, next_obs, action = rows["obs"], rows["next_obs"], rows["action"].long()[:, None]
    reward, discount = rows["reward"].float(), gamma * (1 - rows["terminated"].float())
    layers = [part for sizes in itertools.pairwise([obs.shape[1], *hidden]) for part in (nn.Linear(*sizes), nn.ReLU())]
    network = nn.Sequential(*layers, nn.Linear(hidden[-1], int(action.max()) + 1))
    target_network, weights, updates = copy.deepcopy(network), list(network.parameters()), itertools.count(1)
    optimizer = torch.optim.Adam(weights, lr, fused=True)

    def update():
        index = torch.randint(len(obs), (batch_size,))
        with torch.no_grad():
            target = reward[index] + discount[index] * target_network(next_obs[index]).amax(1)
        loss = nn.functional.smooth_l1_loss(network(obs[index]).gather(1, action[index]).squeeze(1), target)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 10, foreach=True)
        optimizer.step()
        if next(updates) % target_interval == 0:
            target_network.load_state_dict(network.state_dict())

    return seconds_a_call(update, count)


serve(globals())
