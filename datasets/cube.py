"""Make OGBench's cube-single-play by its recipe (Park et al., 2025), with the rewards of its default single task.

python cube.py built/cube-single-play.zarr
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
from ogbench.manipspace.oracles.plan.cube_plan import CubePlanOracle
from ogbench.relabel_utils import relabel_dataset

import offrl

TASK = "cube-single-singletask-v0"
STEPS = 1000  # of an episode


def play(env: gym.Env, seed: int) -> Iterator[dict[str, np.ndarray]]:
    """Yield the rows of an episode, in which a noisy planner moves the cube to one random place after another."""
    planner = CubePlanOracle(env=env, noise=0.1, noise_smoothing=0.5)
    np.random.seed(seed)  # the planner draws from this
    obs, info = env.reset(seed=seed)
    planner.reset(obs, info)
    for _ in range(STEPS):
        action = np.clip(planner.select_action(obs, info), -1, 1)
        next_obs, _, _, _, info = env.step(action)
        yield {"obs": obs, "action": action, "next_obs": next_obs, "qpos": info["prev_qpos"]}
        if planner.done:
            planner.reset(*env.unwrapped.set_new_target(p_stack=0))
        obs = next_obs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--episodes", type=int, default=1000)
    options = parser.parse_args()

    env = gym.make("cube-single-v0", terminate_at_goal=False, mode="data_collection", max_episode_steps=STEPS + 1)
    rows = [row for seed in range(options.episodes) for row in play(env, seed)]
    columns = {name: np.float32([row[name] for row in rows]) for name in rows[0]}
    task = gym.make(TASK)
    relabel_dataset(TASK, task, columns)

    # The task is over once the cube is at its goal. Play goes on, so what follows is another episode.
    offrl.from_arrays(
        options.out,
        **{name: columns[name] for name in ("obs", "action", "next_obs")},
        reward=columns["rewards"],
        terminated=columns["masks"] == 0,
        truncated=np.arange(len(rows)) % STEPS == STEPS - 1,
        observation_space=task.observation_space,
        action_space=task.action_space,
        overwrite=True,
    )


if __name__ == "__main__":
    main()
