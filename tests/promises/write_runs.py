"""Write the runs that pin a release's format: `python write_runs.py FOLDER`, with that release installed.

Beside the runs, answers.json holds what the release itself did with them, for later versions to match.
"""

import json
import shutil
import signal
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd

import offrl

TINY = {"hidden": "4", "batch_size": 8, "log_every": 10, "checkpoint_every": 0, "eval_every": 0}
QUIET = {"engine": "eager", "progress": False}
ROLLOUTS = {"num_envs": 2, "rollout_steps": 8, "rollout_epochs": 1}
SWEEP = {"grid": {"lr": [0.01, 0.1]}, "seeds": 1, "workers": 1, "updates": 40, **TINY, **QUIET} | {
    "eval_every": 20,
    "eval_episodes": 1,
}
LOG_ROWS = [{"Città": "Zürich", "load": 0.2}, {"Città": "Oslo", "load": 0.9}, {"Città": "São Paulo", "load": 0.5}]


def answer(run):
    """What a run's last policy does on fixed observations, and the last loss that it logged."""
    policy = offrl.load_policy(run)
    if isinstance(policy.observation_space, gym.spaces.Dict):
        obs = LOG_ROWS
    else:
        obs = np.sin(np.arange(6 * policy.observation_space.shape[0])).reshape(6, -1)
    found = {"actions": policy.act(obs).ravel().tolist()}
    if "loss" in run.metrics:
        found["loss"] = float(run.metrics["loss"].dropna().iloc[-1])
    with suppress(offrl.OffrlError):
        found["q_values"] = policy.q_values(obs).ravel().tolist()
    return found


def write_log():
    rng = np.random.default_rng(0)
    cities, offers = rng.choice(["Oslo", "São Paulo", "Zürich"], 60), rng.choice(["call", "none", "10% off"], 60)
    columns = {"customer": np.arange(60) // 5, "Città": cities, "load": rng.random(60).round(2), "offer": offers}
    table = pd.DataFrame(columns | {"profit": (cities == "Oslo") * (offers == "call") * 2.5})
    roles = {"episode": "customer", "action": "offer", "reward": "profit", "episode_end": "terminated"}
    offrl.convert(table, "offers.h5", obs=["Città", "load"], progress=False, **roles)


def write_finished():
    for data, algos in [("cartpole", "dqn cql bcq iql bc"), ("pendulum", "td3 td3bc iql bc"), ("offers", "cql")]:
        for algo in algos.split():
            offrl.train(algo, data=f"{data}.h5", out=f"finished/{algo}-{data}", updates=20, lr=0.02, **TINY, **QUIET)
    for name, env in [("cartpole", "CartPole-v1"), ("pendulum", "Pendulum-v1")]:
        offrl.train("ppo", env=env, out=f"finished/ppo-{name}", steps=32, preset=False, **ROLLOUTS, **TINY, **QUIET)
    env = gym.make("CartPole-v1")
    agent = offrl.Agent("dqn", env.observation_space, env.action_space, hidden="4", batch_size=8, engine="eager")
    agent.add(**offrl.open_dataset("cartpole.h5").transitions())
    agent.learn(10)
    agent.save("finished/agent-cartpole")


def stop(start, *arguments, **options):
    def interrupt(row):
        if row["clock"] >= 20:
            signal.raise_signal(signal.SIGINT)

    with suppress(KeyboardInterrupt):
        start(*arguments, callback=interrupt, **TINY | QUIET | options)


def write_stopped():
    online = {"steps": 48, "preset": False}
    stop(offrl.train, "iql", data="pendulum.h5", out="stopped/offline", updates=40)
    stop(offrl.train, "cql", data="offers.h5", out="stopped/held-out", updates=40, holdout=0.25, eval_every=10)
    stop(offrl.train, "dqn", env="CartPole-v1", out="stopped/online", warmup=8, **online)
    stop(offrl.train, "ppo", env="Pendulum-v1", out="stopped/on-policy", **ROLLOUTS, **online)
    stop(offrl.train, "td3bc", data="pendulum.h5", out="stopped/offline-online", updates=10, steps=30)
    stop(offrl.finetune, "finished/td3bc-pendulum", algo="td3", out="stopped/fine-tuning", steps=40)


def write_sweep():
    """One of its two runs is finished, and the other stopped."""
    sweep = offrl.sweep("cql", data="cartpole.h5", out="sweep", **SWEEP)
    last = sweep.runs[-1]
    shutil.rmtree(last["path"])
    shared = {name: SWEEP[name] for name in ("updates", "eval_every", "eval_episodes")}
    stop(offrl.train, "cql", data="cartpole.h5", out=last["path"], **shared, **last["settings"])
    return [run["score"] for run in sweep.runs]


def main():
    offrl.collect("CartPole-v1", "cartpole.h5", 60, compress=True, progress=False)
    offrl.collect("Pendulum-v1", "pendulum.h5", 60, compress=True, progress=False)
    write_log()
    write_finished()
    write_stopped()
    answers = {"sweep": write_sweep()}
    for path in sorted(Path("finished").iterdir()):
        answers[str(path)] = answer(offrl.open_run(path))
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(".", Path(scratch) / "copy")
        for path in sorted(Path("stopped").iterdir()):
            answers[str(path)] = answer(offrl.resume(copy / path, progress=False))
    Path("answers.json").write_text(json.dumps(answers, indent=1) + "\n")


if __name__ == "__main__":
    with chdir(sys.argv[1]):
        main()
