"""Are off-policy estimates right? Coverage against exact values, ranking against simulation, and a real bandit log.

    python benchmarks/estimates.py [coverage] [ranking] [bandit]

Finished jobs are kept in benchmarks/out/, as for learning.py.
"""

import functools
import tempfile
import tomllib
import warnings

import gymnasium as gym
import mdps
import numpy as np
from harness import ROOT, SAMPLES, print_table, run_tables
from learning_jobs import EPISODE_SEEDS, QUIET, dataset
from scipy.stats import spearmanr

import offrl

warnings.simplefilter("ignore", offrl.OffrlWarning)
REPETITIONS, AT_ONCE = 100, 10
CASES = {  # what makes the MDP and its logging policy, and the episodes in a log
    "small, time limit, ids": (mdps.limited, 2000),
    "small, time limit, vectors": (mdps.limited, 2000),
    "small, random endings, ids": (mdps.ending, 2000),
    "small, random endings, vectors": (mdps.ending, 2000),
    "ICU-Sepsis, uniform logging": (lambda rng: (mdps.icu_sepsis()[0], np.full((716, 25), 1 / 25)), 10_000),
    "ICU-Sepsis, clinicians' logging": (lambda rng: mdps.icu_sepsis(), 10_000),
}
GOOD_COVERAGE = list(CASES)[:-1]
CANDIDATES = {
    "cartpole": ("dqn", "cql"),
    "acrobot": ("dqn", "cql"),
    "lunarlander": ("dqn", "cql"),
    "pendulum": ("iql", "td3bc"),
}
HORIZON = 700  # 0.99 to this power is under 0.001


def repetitions(case, group):
    """One MDP and one policy, then estimates from fresh logs. The policy is learned, or a clone of the best."""
    rng, as_vectors = np.random.default_rng(group), "vectors" in case
    mdp, logging = CASES[case][0](rng)
    with tempfile.TemporaryDirectory() as folder:
        log = functools.partial(mdp.log, f"{folder}/log.h5", episodes=CASES[case][1], rng=rng, as_vectors=as_vectors)
        algo, teacher = ("bc", np.eye(logging.shape[1])[mdp.best_actions()]) if group % 2 else ("cql", logging)
        options = {"updates": 500, "hidden": [32], "lr": 0.02, "gamma": mdp.gamma, "eval_every": 0, "n_step": 1}
        run = offrl.train(algo, data=log(teacher), out=f"{folder}/run", seed=group, **options, **QUIET)
        truth = mdp.value(offrl.load_policy(run).act(mdp.observe(np.arange(len(mdp.starts)), as_vectors)))
        found = [
            offrl.estimate(run, log(logging), checkpoint="last", seed=seed, progress=False) for seed in range(AT_ONCE)
        ]
    exact = {"truth": truth, "gap": mdp.gap()}
    return [result["estimates"][0] | exact for result in found]


def coverage(submit):
    jobs = {case: [submit(repetitions, case, group) for group in range(REPETITIONS // AT_ONCE)] for case in CASES}
    yield
    rows, targets = [], {}
    for case, groups in jobs.items():
        found = [entry for group in groups for entry in group.result()]
        held = np.mean([entry["low"] <= entry["truth"] <= entry["high"] for entry in found])
        widths = np.array([entry["high"] - entry["low"] for entry in found])
        shares = widths / [entry["gap"] for entry in found]
        warned = np.mean([any("does not support" in text for text in entry["warnings"]) for entry in found])
        rows.append(
            [
                case,
                f"{CASES[case][1]:,}",
                f"{held:.0%}",
                f"{widths.mean():.3f}",
                f"{shares.mean():.1%} (at most {shares.max():.1%})",
                f"{warned:.0%}",
            ]
        )
        targets |= {f"{case}: holds the truth 90% of the time": held >= 0.9} if case in GOOD_COVERAGE else {}
        targets |= {f"{case}: under a tenth of the gap": shares.mean() < 0.1} if "small" in case else {}
    print_table(["Logs", "Episodes", "Holds the truth", "Width", "Of the best-to-worst gap", "Warned of support"], rows)
    yield targets


def simulate(policy, env_id):
    """The discounted value with the time limit lifted, as estimates define it; and the usual return."""
    limit = gym.spec(env_id).max_episode_steps
    envs = [gym.make(env_id, max_episode_steps=max(limit, HORIZON)) for _ in EPISODE_SEEDS]
    going = {env: env.reset(seed=seed)[0] for env, seed in zip(envs, EPISODE_SEEDS, strict=True)}
    value = score = step = 0
    while going:
        steps = {
            env: env.step(action) for env, action in zip(going, policy.act(np.stack([*going.values()])), strict=True)
        }
        reward = sum(float(result[1]) for result in steps.values()) / len(envs)
        value, score, step = value + 0.99**step * reward, score + reward * (step < limit), step + 1
        going = {env: result[0] for env, result in steps.items() if not any(result[2:4])}
    return {"truth": value, "return": score}


def checkpoints(task, algo):
    data = dataset(f"{task}-medium-replay")
    options = {"updates": 6000, "checkpoint_every": 1000, "eval_every": 0, "hidden": [64, 64], "batch_size": 128}
    with tempfile.TemporaryDirectory() as folder:
        run = offrl.train(algo, data=data, out=f"{folder}/run", **options, **QUIET)
        found = offrl.estimate(run, data, progress=False)["estimates"]
        return [
            entry | simulate(offrl.load_policy(run, entry["checkpoint"]), offrl.info(data)["env"]) for entry in found
        ]


def ranking(submit):
    for task in CANDIDATES:
        dataset(f"{task}-medium-replay")
    jobs = {task: [submit(checkpoints, task, algo) for algo in algos] for task, algos in CANDIDATES.items()}
    references = tomllib.loads((ROOT / "datasets" / "references.toml").read_text())
    yield
    rows, passed = [], 0
    for task, groups in jobs.items():
        found, scale = [entry for group in groups for entry in group.result()], references[task]
        found.sort(key=lambda entry: (not entry["usable"], -(entry["value"] or 0)))
        correlation = spearmanr(range(len(found), 0, -1), [entry["truth"] for entry in found])[0]

        def score(entry, scale=scale):
            return 100 * (entry["return"] - scale["random"]) / (scale["expert"] - scale["random"])

        best, lasts = (
            max(map(score, found)),
            [max(group.result(), key=lambda entry: entry["checkpoint"]) for group in groups],
        )
        behind = ", ".join(
            f"{best - score(last):.0f} (`{algo}`)" for last, algo in zip(lasts, CANDIDATES[task], strict=True)
        )
        rows.append(
            [
                task,
                len(found),
                f"{min(map(score, found)):.0f} to {best:.0f}",
                f"{correlation:.2f}",
                f"{best - score(found[0]):.0f}",
                behind,
            ]
        )
        passed += correlation >= 0.7 and best - score(found[0]) <= 10
    print_table(
        ["Data", "Checkpoints", "Their scores", "Rank correlation", "Chosen: points behind", "Last: points behind"],
        rows,
    )
    yield {"correlation of 0.7 and a choice within 10 points, on three of four": passed >= 3}


def open_bandit(name):
    with tempfile.TemporaryDirectory() as folder:
        options = {"action": "item_id", "reward": "click", "one_step": True, "progress": False}
        data = offrl.convert(SAMPLES / "public" / "open_bandit" / f"{name}_men.csv", f"{folder}/log.h5", **options)
        return offrl.estimate("random", data, progress=False)


def bandit(submit):
    jobs = [submit(open_bandit, name) for name in ("bts", "random")]
    yield
    (guess,), own = jobs[0].result()["estimates"], jobs[1].result()["behaviour"]
    names = {
        f"Estimated from the Thompson-sampling log ({guess['estimator']})": guess,
        "Observed in the random log": own,
    }
    print_table(
        ["Uniform policy", "Clicks", "Interval"],
        [[name, f"{e['value']:.4f}", f"{e['low']:.4f} to {e['high']:.4f}"] for name, e in names.items()],
    )
    overlaps = guess["low"] <= own["high"] and own["low"] <= guess["high"]
    yield {"the intervals overlap": overlaps, "it says that the evidence is thin": "thin" in str(guess["warnings"])}


if __name__ == "__main__":
    run_tables(__doc__, [coverage, ranking, bandit])
