"""Guards against what a vector environment does to observations before a stepper sees them.

Gymnasium's cast each one to the space's dtype. In `SAME_STEP` mode they also reset an environment without copying its
final observation, so that the reset may overwrite it.
"""

import copy
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

from offrl.data.schema.spaces import Columns
from offrl.envs.casts import Casts
from offrl.errors import notify


class GuardedSyncEnv(VectorWrapper):
    """Checks and copies the observations of a `SyncVectorEnv`'s own environments, whatever wraps it.

    They are wrapped only during a call, so the caller's vector environment stays as it was given.
    """

    def __init__(self, env: VectorEnv, casts: Casts) -> None:
        super().__init__(env)
        assert isinstance(env.unwrapped, SyncVectorEnv)
        self._sync = env.unwrapped
        self._guarded: list[gym.Env] = [_GuardedEnv(single, casts) for single in self._sync.envs]

    def reset(self, **options: Any) -> Any:
        return self._call(self.env.reset, **options)

    def step(self, actions: Any) -> Any:
        return self._call(self.env.step, actions)

    def _call(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        given = self._sync.envs
        self._sync.envs = self._guarded
        try:
            return method(*args, **options)
        finally:
            self._sync.envs = given


class _GuardedEnv(gym.Wrapper):
    def __init__(self, env: gym.Env, casts: Casts) -> None:
        super().__init__(env)
        self._check = casts.check_observation

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        self._check(obs)
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self._check(obs)
        if terminated or truncated:
            obs = copy.deepcopy(obs)
        return obs, reward, terminated, truncated, info


class OverwriteDetector:
    """Warns once if final observations look overwritten by a reset, where environments are out of reach.

    The sign is an array that changed in an episode's last step, to exactly the value that the next episode begins
    with. An array that differs from that at any ending is not reused, and is watched no longer.
    """

    def __init__(self, state: Columns) -> None:
        self._watched = [name for name, part in state.items() if part.ndim > 1 and name != "action_mask"]

    def check(self, lanes: np.ndarray, last: Columns, final: Columns, first: Columns) -> None:
        """Compare, in the `lanes` that were reset, the last two observations with the next episode's `first`."""
        self._watched = [name for name in self._watched if np.array_equal(final[name][lanes], first[name][lanes])]
        for name in self._watched:
            if not np.array_equal(final[name][lanes], last[name][lanes]):
                notify(
                    f'An episode\'s final "{name}" equals the first of the next episode. If the environment reuses its '
                    "array, the reset has overwritten it, and final observations are wrong. Return a copy from step(), "
                    "or use autoreset_mode=AutoresetMode.NEXT_STEP."
                )
                self._watched = []
                return
