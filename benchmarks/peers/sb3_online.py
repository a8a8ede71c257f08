"""Stable-Baselines3 online, with the tuned settings that the rl_zoo3 package publishes."""

import ast
import json
import operator
import sys
import time
from functools import partial
from importlib.metadata import distribution

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
import yaml
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise

arguments = json.loads(sys.argv[1])
algo, env_id, seed = arguments["algo"], arguments["env"], arguments["seed"]
torch.set_num_threads(1)

tuned = yaml.safe_load(distribution("rl_zoo3").locate_file(f"rl_zoo3/hyperparams/{algo}.yml").read_text())[env_id]
assert tuned.pop("n_timesteps") == arguments["steps"]
env = make_vec_env(env_id, tuned.pop("n_envs", 1), seed)
if "policy_kwargs" in tuned:  # written as a call of dict()
    call = ast.parse(tuned["policy_kwargs"], mode="eval").body
    tuned["policy_kwargs"] = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
if "noise_type" in tuned:
    assert tuned.pop("noise_type") == "normal"
    zeros = np.zeros(env.action_space.shape)
    tuned["action_noise"] = NormalActionNoise(zeros, zeros + tuned.pop("noise_std"))
for name, value in tuned.items():
    if isinstance(value, str) and value.startswith("lin_"):
        tuned[name] = partial(operator.mul, float(value.removeprefix("lin_")))  # of the share of training that is left

started = time.perf_counter()
model = getattr(stable_baselines3, algo.upper())(env=env, seed=seed, device="cpu", **tuned).learn(arguments["steps"])
seconds = time.perf_counter() - started

returns, env = [], gym.make(env_id)
for episode_seed in arguments["episode_seeds"]:
    obs, total, ends = env.reset(seed=episode_seed)[0], 0.0, [False]
    while not any(ends):
        obs, reward, *ends, _ = env.step(model.predict(obs, deterministic=True)[0])
        total += float(reward)
    returns.append(total)
print(json.dumps({"return": np.mean(returns), "seconds": seconds}))
