"""A digest of the weights and metrics that each learner ends with, in each of its modes, from fixed seeds.

A change that keeps behaviour prints the same lines as the commit before it, on the same machine.
"""

import csv
import json
import signal
import tempfile
import warnings
from contextlib import chdir, suppress
from hashlib import sha256

import gymnasium as gym

import offrl

SMALL = {"hidden": "16,16", "batch_size": 16, "eval_episodes": 1, "eval_every": 100, "progress": False}
ENVS = {"CartPole-v1": ["dqn", "cql", "bcq", "iql", "bc", "ppo"], "Pendulum-v1": ["td3", "td3bc", "iql", "bc", "ppo"]}
SWITCHES = {"cql": "dqn", "bcq": "dqn", "td3bc": "td3", "iql": "ppo"}
OTHER_SETTINGS = [
    {"sampler": "prioritized", "n_step": 3, "frame_stack": 2},
    {"sampler": "blocks", "optimizer": "rmsprop", "engine": "eager"},
    {"holdout": 0.5},
]


def show(name, run):
    weights = (run.path / "checkpoints" / str(run.checkpoints[-1]) / "weights.safetensors").read_bytes()
    with (run.path / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    metrics = [[(key, row[key]) for key in row if "second" not in key and "memory" not in key] for row in rows]
    print(name, sha256(weights).hexdigest()[:16], sha256(repr(metrics).encode()).hexdigest()[:8], run.checkpoints)
    return run


def interrupt(row):
    if row["clock"] >= 130:
        signal.raise_signal(signal.SIGINT)


def train(name, algo, **options):
    return show(name, offrl.train(algo, out=name, **SMALL | options))


def stop_and_resume(name, algo, **options):
    with suppress(KeyboardInterrupt):
        offrl.train(algo, out=name, callback=interrupt, **SMALL | options)
    show(name, offrl.resume(name, progress=False))


def play(name, agent, env):
    action = agent.begin(env.reset(seed=0)[0])
    for _ in range(150):
        obs, reward, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            agent.end(reward, obs, terminated=terminated)
            action = agent.begin(env.reset()[0])
        else:
            action = agent.step(reward, obs)
    show(name, agent.save(name))


def offline_modes(name, algo, data):
    run = train(f"{name}-offline", algo, data=data, updates=200)
    for number, settings in enumerate(OTHER_SETTINGS):
        train(f"{name}-offline-{number}", algo, data=data, updates=60, **settings)
    stop_and_resume(f"{name}-offline-resumed", algo, data=data, updates=200)
    for follower in sorted({algo, SWITCHES.get(algo, algo)}):
        tuned = f"{name}-tuned-{follower}"
        follower = None if follower == algo else follower
        show(tuned, offrl.finetune(run, algo=follower, out=tuned, steps=150, eval_episodes=1, progress=False))
    result = offrl.estimate(run, data, gamma=0.5, refits=3, progress=False) if algo in ("cql", "td3bc") else None
    if result:
        print(f"{name}-estimate", json.dumps([result["estimates"][0]["value"], result["behaviour"]["value"]]))


def online_modes(name, algo, env, data):
    own = {"num_envs": 2, "rollout_steps": 32, "rollout_epochs": 2} if algo == "ppo" else {"warmup": 40}
    run = train(f"{name}-online", algo, env=env, steps=200, preset=False, **own)
    stop_and_resume(f"{name}-online-resumed", algo, env=env, steps=200, preset=False, **own)
    if algo != "ppo":
        train(f"{name}-both", algo, data=data, updates=100, steps=100)
        stop_and_resume(f"{name}-both-resumed", algo, data=data, updates=100, steps=100, sampler="prioritized")
    made = gym.make(env)
    agent = offrl.Agent(algo, made.observation_space, made.action_space, hidden="16,16", batch_size=16, **own)
    play(f"{name}-agent", agent, made)
    play(f"{name}-agent-loaded", offrl.Agent.load(run), made)


def main():
    warnings.simplefilter("ignore", offrl.OffrlWarning)
    for env, algos in ENVS.items():
        data = offrl.collect(env, f"{env}.h5", 1200, progress=False)
        for algo in algos:
            if algo != "ppo":
                offline_modes(f"{algo}-{env}", algo, data)
            if algo != "bc":
                online_modes(f"{algo}-{env}", algo, env, data)
    train("best-by-estimate", "cql", data="CartPole-v1.h5", updates=100, best_by="estimate", gamma=0.5)
    for sampler in ("uniform", "shuffle", "blocks", "prioritized"):
        loader = offrl.Loader("CartPole-v1.h5", 16, n_step=3, sampler=sampler, frame_stack=2)
        batches = [*(loader.sample() for _ in range(100)), *loader.epoch()]
        print(
            "loader", sampler, sha256(b"".join(batch.next_obs.numpy().tobytes() for batch in batches)).hexdigest()[:16]
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        main()
