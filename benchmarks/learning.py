"""Does every learner learn? The online, offline, fine-tuning and larger tables, with peers beside them.

    pip install -e ".[benchmarks]"
    python benchmarks/learning.py [online] [offline] [finetune] [large] [--workers N]

Each finished run is kept in benchmarks/out/, so a stopped benchmark goes on where it was. Delete that to start afresh.
"""

import math
import tomllib
from statistics import mean, median

import learning_jobs as jobs
from harness import ROOT, peer_python, print_table, run_tables

SEEDS, PEER_SEEDS = range(5), range(3)
ONLINE = [  # algorithm, environment, steps, target, whether the peer runs too
    ("dqn", "CartPole-v1", 50_000, 475, True),
    ("dqn", "Acrobot-v1", 100_000, -90, False),
    ("dqn", "LunarLander-v3", 300_000, 200, False),
    ("td3", "Pendulum-v1", 20_000, -170, True),
    ("ppo", "CartPole-v1", 100_000, 475, True),
    ("ppo", "Pendulum-v1", 200_000, -200, False),
    ("ppo", "LunarLander-v3", 1_000_000, 200, False),
]
OFFLINE = {"acrobot": ("cql", "bcq", "bc", "iql"), "pendulum": ("rebrac", "td3bc", "iql", "bc")}


def listed(values, digits=0):
    return ", ".join(f"{value:,.{digits}f}" for value in values)


def online(submit):
    peer_python("sb3")
    runs = [
        (
            [submit(jobs.online, *case, seed) for seed in SEEDS],
            [submit(jobs.online_peer, *case, seed) for seed in PEER_SEEDS if has_peer],
        )
        for *case, _, has_peer in ONLINE
    ]
    yield
    rows, targets = [], {}
    for (algo, env, steps, target, _), groups in zip(ONLINE, runs, strict=True):
        returns = [[run.result()["return"] for run in group] for group in groups]
        cells = [f"**{median(values):.0f}** ({listed(values)})" if values else "" for values in returns]
        rows.append([f"`{algo}`", env, f"{steps:,}", target, *cells])
        targets[f"{algo} reaches {target} on {env}"] = median(returns[0]) >= target
    print_table(["Learner", "Environment", "Steps", "Target", "offrl: median (seeds)", "Stable-Baselines3"], rows)
    yield targets


def offline(submit):
    peer_python("d3rlpy")
    references = tomllib.loads((ROOT / "datasets" / "references.toml").read_text())
    runs = {}
    for task, algos in OFFLINE.items():
        for name in (f"{task}-medium", f"{task}-medium-replay"):
            jobs.dataset(name)
            for algo in algos:
                peer_seeds = [] if (task, algo) == ("acrobot", "iql") else PEER_SEEDS  # d3rlpy has no discrete IQL
                ours = [submit(jobs.offline, algo, name, seed) for seed in SEEDS]
                runs[task, name, algo] = ours, [submit(jobs.offline_peer, algo, name, seed) for seed in peer_seeds]
    yield
    rows, targets = [], {}
    for (task, name, algo), groups in runs.items():
        low, high = references[task]["random"], references[task]["expert"]
        returns = [[run.result()["return"] for run in group] for group in groups]
        returns.append([jobs.dataset(name).episodes["return"].mean()])
        ours, peer, (data,) = ([100 * (value - low) / (high - low) for value in group] for group in returns)
        cells = [f"**{mean(scores):.1f}** ({listed(scores)})" if scores else "" for scores in (ours, peer)]
        rows.append([name, f"{data:.0f}", f"`{algo}`", *cells])
        targets |= {f"{algo} on {name} is within 5 points of d3rlpy": mean(ours) >= mean(peer) - 5} if peer else {}
    print_table(["Dataset", "Its score", "Learner", "offrl: mean (seeds)", "d3rlpy"], rows)
    yield targets


def finetune(submit):
    jobs.dataset("lunarlander-medium")
    runs = {start: [submit(jobs.steps_to_reach, 200, start, seed) for seed in SEEDS] for start in ("scratch", "medium")}
    yield
    rows, middle = [], {}
    for start, group in runs.items():
        steps = [math.inf if run.result()["steps"] is None else run.result()["steps"] for run in group]
        middle[start] = median(steps)
        first = listed(run.result()["first_return"] for run in group)
        rows.append([start, first, f"**{middle[start]:,.0f}** ({'; '.join(f'{count:,}' for count in steps)})"])
    print_table(["Start", "First evaluations", "Steps to 200: median (seeds)"], rows)
    yield {"fine-tuning needs at most half the steps": middle["medium"] <= middle["scratch"] / 2 < math.inf}


def large(submit):
    runs = {"Hopper-v5": submit(jobs.hopper), "MinAtar Breakout": submit(jobs.breakout)}
    yield
    hopper, breakout = scores = [{name: r["return"] for name, r in run.result().items()} for run in runs.values()]
    rows = [
        [env, name, f"{value:,.1f}"] for env, found in zip(runs, scores, strict=True) for name, value in found.items()
    ]
    print_table(["Environment", "Policy", "Return"], rows)
    targets = {f"{algo} beats the data on Hopper": hopper[algo] > hopper["data"] for algo in ("td3bc", "iql")}
    yield targets | {"5x the random score on Breakout": breakout["dqn"] >= 5 * breakout["random"]}


if __name__ == "__main__":
    run_tables(__doc__, [online, offline, finetune, large])
