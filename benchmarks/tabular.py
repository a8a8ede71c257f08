"""Offline Q-values against the exact ones, on small random MDPs with terminations and a time limit."""

import tempfile

import numpy as np
from harness import conclude, print_table

import offrl

STATES, ACTIONS, GAMMA, TIME_LIMIT, ROWS = 6, 3, 0.9, 8, 200_000


def random_mdp(rng):
    """Chances of each successor (the last is the end), rewards, and a logging policy that is far from optimal."""
    moves = rng.dirichlet([0.5] * STATES + [0.15], (STATES, ACTIONS))
    return moves, rng.uniform(0, 1, (STATES, ACTIONS)), 0.7 * rng.dirichlet(np.ones(ACTIONS), STATES) + 0.3 / ACTIONS


def exact_q(moves, rewards, policy=None):
    """By value iteration: of `policy`, or of the optimal one. A time limit is no part of the task."""
    q = np.zeros((STATES, ACTIONS))
    for _ in range(1000):
        q = rewards + GAMMA * moves[..., :STATES] @ (q.max(axis=1) if policy is None else (policy * q).sum(axis=1))
    return q


def simulate(moves, rewards, policy, rng):
    rows, state, age = [], rng.integers(STATES), 0
    for _ in range(ROWS):
        action = rng.choice(ACTIONS, p=policy[state])
        successor, age = rng.choice(STATES + 1, p=moves[state, action]), age + 1
        ends = successor == STATES, age == TIME_LIMIT
        rows.append((state, action, rewards[state, action], min(successor, STATES - 1), *ends))
        state, age = (rng.integers(STATES), 0) if any(ends) else (successor, age)
    names = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
    return {name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=True)}


def measure(seed):
    rng = np.random.default_rng(seed)
    moves, rewards, policy = random_mdp(rng)
    exact = {"max": exact_q(moves, rewards), "sarsa": exact_q(moves, rewards, policy)}
    with tempfile.TemporaryDirectory() as folder:
        data = offrl.from_arrays(f"{folder}/data.h5", **simulate(moves, rewards, policy, rng))
        errors = []
        for target, truth in exact.items():
            options = {"gamma": GAMMA, "target": target, "seed": seed, "progress": False}
            run = offrl.train("dqn", data=data, out=f"{folder}/{target}", **options)
            errors.append(np.abs(offrl.load_policy(run).q_values(np.arange(STATES)) / truth - 1).max())
        return data.episodes["truncated"].mean(), np.abs(exact["sarsa"] / exact["max"] - 1).max(), *errors


if __name__ == "__main__":
    results = [measure(seed) for seed in range(5)]
    header = ["MDP", "Episodes cut off", "Gap between the two truths", "Worst error, `max`", "Worst error, `sarsa`"]
    print_table(header, [[seed, *(f"{value:.1%}" for value in result)] for seed, result in enumerate(results)])
    conclude({"every Q-value within 3%": max(max(result[2:]) for result in results) < 0.03})
