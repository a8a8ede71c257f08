"""Calls an environment's `reset` and `step`, and explains an answer that is not in Gymnasium's form."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from offrl.errors import OffrlError

OLD_RESET = "reset(seed=None, options=None) must take a seed and return (obs, info)."
OLD_STEP = "step() must return (obs, reward, terminated, truncated, info), not four values."


def _old_gym(remedy: str) -> OffrlError:
    return OffrlError(f"The environment follows the old Gym interface. In Gymnasium, {remedy}")


def reset_env(env: gym.Env | VectorEnv, seed: int) -> tuple[Any, dict[str, Any]]:
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if "reset() got an unexpected keyword argument" in str(error):
            raise _old_gym(OLD_RESET) from error
        raise
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if is_pair and isinstance(env, VectorEnv) and isinstance(result[1], list | tuple):
        raise OffrlError(
            "The vector environment gives its infos as a list, as Gymnasium's DictInfoToList wrapper does. "
            "offrl needs one dict of arrays: pass the environment without that wrapper."
        )
    if not (is_pair and isinstance(result[1], Mapping)):
        raise _old_gym(OLD_RESET)
    return result


def step_env(env: gym.Env | VectorEnv, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
    try:
        obs, reward, terminated, truncated, info = env.step(action)
    except ValueError as error:
        if "(expected 5, got 4)" in str(error):  # a wrapper may have been the first to unpack it
            raise _old_gym(OLD_STEP) from error
        raise
    return obs, reward, terminated, truncated, info
