"""Stable-Baselines3's side of speed.py."""

import numpy as np
from gymnasium.spaces import Box
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import polyak_update
from timing import seconds_a_call, seconds_each, serve


def make_dqn(hidden, batch_size, gamma, lr, target_interval, **options):
    options |= {"batch_size": batch_size, "gamma": gamma, "target_update_interval": target_interval}
    return DQN("MlpPolicy", "CartPole-v1", lr, policy_kwargs={"net_arch": hidden}, device="cpu", seed=0, **options)


def fill(buffer, rows):
    buffer.observations[:, 0], buffer.next_observations[:, 0] = rows["obs"], rows["next_obs"]
    buffer.actions[:, 0], buffer.rewards[:, 0] = rows["action"].reshape(buffer.buffer_size, -1), rows["reward"]
    buffer.dones[:, 0], buffer.full = rows["terminated"], True


def learning(model, count):
    return seconds_each(lambda steps: model.learn(steps, reset_num_timesteps=False), count)


def dqn(data, count, **settings):
    rows = np.load(f"{data}.npz")
    model = make_dqn(**settings, buffer_size=len(rows["reward"]))
    model.set_logger(Logger(None, []))
    fill(model.replay_buffer, rows)

    def train(updates):
        for done in range(0, updates, model.target_update_interval):
            model.train(min(model.target_update_interval, updates - done), model.batch_size)
            polyak_update(model.q_net.parameters(), model.q_net_target.parameters(), 1.0)

    return seconds_each(train, count)


def online_dqn(count, epsilon, warmup, **settings):
    exploration = {"exploration_initial_eps": epsilon, "exploration_final_eps": epsilon}
    model = make_dqn(**settings, **exploration, learning_starts=warmup, train_freq=1)
    return learning(model.learn(warmup), count)


def ppo(count, rollout_steps):
    return learning(PPO("MlpPolicy", "CartPole-v1", n_steps=rollout_steps, device="cpu", seed=0), count)


def sample(data, count, batch_size):
    rows = dict(np.load(f"{data}.npz"))
    spaces = (Box(-np.inf, np.inf, rows[name].shape[1:]) for name in ("obs", "action"))
    buffer = ReplayBuffer(len(rows["reward"]), *spaces, device="cpu", handle_timeout_termination=False)
    fill(buffer, rows)
    return seconds_a_call(lambda: buffer.sample(batch_size), count)


serve(globals())
