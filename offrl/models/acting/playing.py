"""Scoring a policy by playing episodes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit

from offrl.envs.calls import step_env
from offrl.envs.steppers import SerialStepper
from offrl.errors import notify
from offrl.models.acting.actor import Actor
from offrl.seeds import derive_seed

LONGEST_WITHOUT_LIMIT = 10_000  # steps of an episode, where the environment declares no time limit


class Episodes(NamedTuple):
    """How the episodes of an evaluation went."""

    returns: np.ndarray
    lengths: np.ndarray
    success_rate: float | None
    """None if no step's `info` told of success or failure."""


class SuccessWatcher(gym.Wrapper):
    """Notes whether the open episode is a success: by `is_success` at its latest step, or by `success` at any."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.was_told = False
        self.is_success = False
        self._ever_succeeded = False

    def reset(self, **arguments: Any) -> Any:
        self._ever_succeeded = False
        return self.env.reset(**arguments)

    def step(self, action: Any) -> Any:
        *outcome, info = step_env(self.env, action)
        at_this_step = _flag(info, "is_success")
        at_any_step = _flag(info, "success")
        self.was_told |= at_this_step is not None or at_any_step is not None
        self._ever_succeeded |= bool(at_any_step)
        self.is_success = self._ever_succeeded if at_this_step is None else at_this_step
        return *outcome, info


def _flag(info: Any, key: str) -> bool | None:
    """Read an entry of `info` as true or false. Return None if it is missing, or is not a single number."""
    value = info.get(key) if isinstance(info, Mapping) else None
    if not isinstance(value, int | float | np.generic | np.ndarray):
        return None
    value = np.asarray(value)
    return bool(value.item() > 0) if value.size == 1 and value.dtype.kind in "biuf" else None


def play(actor: Actor, env: gym.Env, episodes: int, seed: int) -> Episodes:
    """Play greedy episodes. The same seed gives the same starts and draws."""
    has_limit = env.spec is not None and env.spec.max_episode_steps is not None
    if not has_limit:
        env = TimeLimit(env, LONGEST_WITHOUT_LIMIT)
    watcher = SuccessWatcher(env)
    stepper = SerialStepper([watcher], seed)
    actor.seed = derive_seed(seed, "draws")

    returns = np.zeros(episodes)
    lengths = np.zeros(episodes, np.int64)
    successes = 0
    for episode in range(episodes):
        stepper.restart()
        has_ended = False
        while not has_ended:
            outcome = stepper.step(actor.greedy(stepper.state, stepper.fresh, stepper.last_step))
            returns[episode] += outcome["reward"][0]
            lengths[episode] += 1
            has_ended = stepper.fresh[0]
        successes += watcher.is_success

    if not has_limit and lengths.max() == LONGEST_WITHOUT_LIMIT:
        notify(
            f"An evaluation episode was cut at {LONGEST_WITHOUT_LIMIT:,} steps. Set max_episode_steps to change that."
        )
    return Episodes(returns, lengths, successes / episodes if watcher.was_told else None)
