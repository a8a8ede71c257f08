"""Scoring a policy by playing episodes."""

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit

from offrl.envs.steppers import SerialStepper
from offrl.errors import notify
from offrl.models.actor import Actor
from offrl.seeds import derive_seed

LONGEST_WITHOUT_LIMIT = 10_000  # steps of an episode, where the environment declares no time limit


def play(actor: Actor, env: gym.Env, episodes: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Play greedy episodes, and give their returns and lengths. The same seed gives the same starts and draws."""
    has_limit = env.spec is not None and env.spec.max_episode_steps is not None
    if not has_limit:
        env = TimeLimit(env, LONGEST_WITHOUT_LIMIT)
    stepper = SerialStepper([env], seed)
    actor.seed = derive_seed(seed, "draws")

    returns = np.zeros(episodes)
    lengths = np.zeros(episodes, np.int64)
    for episode in range(episodes):
        stepper.restart()
        has_ended = False
        while not has_ended:
            outcome = stepper.step(actor.greedy(stepper.state, stepper.fresh, stepper.last_step))
            returns[episode] += outcome["reward"][0]
            lengths[episode] += 1
            has_ended = stepper.fresh[0]

    if not has_limit and lengths.max() == LONGEST_WITHOUT_LIMIT:
        notify(
            f"An evaluation episode was cut at {LONGEST_WITHOUT_LIMIT:,} steps. Set max_episode_steps to change that."
        )
    return returns, lengths
