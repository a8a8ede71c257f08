"""d3rlpy offline, on offrl's rows, with the same network sizes, batch size, updates and standardised observations.

Its other settings are its defaults, but for those in `arguments["changes"]`.
"""

import json
import sys
import time

import d3rlpy
import gymnasium as gym
import numpy as np
import torch
from d3rlpy import algos
from d3rlpy.dataset import Episode, InfiniteBuffer, ReplayBuffer

arguments = json.loads(sys.argv[1])
torch.set_num_threads(1)
d3rlpy.seed(arguments["seed"])
env, rows = gym.make(arguments["env"]), dict(np.load(arguments["rows"]))
is_discrete = isinstance(env.action_space, gym.spaces.Discrete)

# d3rlpy takes the last row of a timed-out episode as its final observation, so those episodes get one more row.
episodes, start = [], 0
for end in np.flatnonzero(rows["terminated"] | rows["truncated"]) + 1:
    obs, action, reward = (rows[name][start:end].reshape(end - start, -1) for name in ("obs", "action", "reward"))
    if not (terminated := bool(rows["terminated"][end - 1])):
        obs = np.concatenate([obs, rows["next_obs"][end - 1 : end]])
        action, reward = np.concatenate([action, action[-1:]]), np.concatenate([reward, 0 * reward[-1:]])
    episodes.append(Episode(obs, action, reward.astype(np.float32), terminated))
    start = end
data = ReplayBuffer(InfiniteBuffer(), episodes=episodes, env=env)
assert data.transition_count == len(rows["reward"])

discrete = {"cql": algos.DiscreteCQLConfig, "bcq": algos.DiscreteBCQConfig, "bc": algos.DiscreteBCConfig}
continuous = {
    "rebrac": algos.ReBRACConfig,
    "td3bc": algos.TD3PlusBCConfig,
    "iql": algos.IQLConfig,
    "bc": algos.BCConfig,
}
config = (discrete if is_discrete else continuous)[arguments["algo"]]
encoder = d3rlpy.models.VectorEncoderFactory(arguments["hidden"])
options = {name: encoder for name in config.__dataclass_fields__ if name.endswith("encoder_factory")}
options["observation_scaler"] = d3rlpy.preprocessing.StandardObservationScaler()
if not is_discrete:
    options["action_scaler"] = d3rlpy.preprocessing.MinMaxActionScaler(env.action_space.low, env.action_space.high)
if arguments.get("as_for_d4rl") and arguments["algo"] == "iql":  # what d3rlpy's own reproduction of that paper adds
    options["reward_scaler"] = d3rlpy.preprocessing.ReturnBasedRewardScaler(multiplier=1000.0)
    schedule = d3rlpy.optimizers.CosineAnnealingLRFactory(T_max=arguments["updates"])
    options["actor_optim_factory"] = d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=schedule)
learner = config(batch_size=arguments["batch_size"], **options, **arguments["changes"]).create(device="cpu:0")

started, updates = time.perf_counter(), arguments["updates"]
learner.fit(data, updates, updates, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
seconds = time.perf_counter() - started

returns = []
for episode_seed in arguments["episode_seeds"]:
    obs, total, ends = env.reset(seed=episode_seed)[0], 0.0, [False]
    while not any(ends):
        obs, reward, *ends, _ = env.step(learner.predict(obs[None])[0])
        total += float(reward)
    returns.append(total)
print(json.dumps({"return": np.mean(returns), "seconds": seconds}))
