"""The steppers, which step any number of environments so that every step is a true transition.

A stepper works on columns with a row for each *lane*, that is, each environment. A step has the columns of
a store, `next_` columns with the true successor, and `valid`, which is false where a lane did not step.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from offrl.data.schema import spaces
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.envs.ale import AleGames
from offrl.envs.calls import reset_env, step_env
from offrl.envs.casts import CastError, Casts
from offrl.envs.guards import GuardedSyncEnv, OverwriteDetector
from offrl.errors import OffrlError
from offrl.seeds import derive_seed


class Stepper:
    """Steps its lanes together. A caller may keep the arrays that it gives, and must not write in them."""

    state: Columns
    """What each lane observes now."""
    fresh: np.ndarray
    """Whether that is the first observation of an episode."""
    last_step: Columns | None = None
    """The step that led to `state`, in the lanes that are not `fresh`."""

    def __init__(
        self, observation_space: gym.Space, action_space: gym.Space, lanes: int, mask: Any, casts: Casts | None = None
    ) -> None:
        """Set up the lanes. `mask` is one lane's `info["action_mask"]` from the first reset, or None."""
        has_mask = isinstance(action_space, Discrete) and mask is not None and np.shape(mask) == (action_space.n,)
        self.schema = Schema(observation_space, action_space, has_mask)
        self.lanes = lanes
        self.fresh = np.ones(lanes, bool)
        self._casts = casts or Casts(observation_space)

        # These are worked out once, to keep a step cheap.
        self._leaves = self.schema.observed()
        self._types = {name: ((lanes, *spaces.shape_of(leaf)), leaf.dtype) for name, leaf in self._leaves.items()}
        self._next_names = {name: f"next_{name}" for name in self._types}
        is_plain = isinstance(observation_space, Box) and not has_mask
        self._plain_shape = observation_space.shape if is_plain else None
        self._plain_dtype = observation_space.dtype
        self._holds_floats = np.dtype(observation_space.dtype).kind == "f"
        self._all_lanes = np.ones(lanes, bool)
        self._no_lanes = np.zeros(lanes, bool)

    def step(self, actions: Columns) -> Columns:
        """Take an action in each lane, and return the step's columns."""
        raise NotImplementedError

    def restart(self) -> None:
        """Begin new episodes in the lanes where the last step ended one. Call it before using `state`.

        It is apart from `step` so that a finished episode can be saved before a reset has the chance to fail.
        """

    def _blank(self) -> Columns:
        return {name: np.empty(shape, dtype) for name, (shape, dtype) in self._types.items()}

    def _put(self, state: Columns, lanes: Any, obs: Any, info: Any) -> None:
        """Copy observations into one lane of `state`, or a slice of them: an environment may reuse its arrays."""
        try:
            if (  # the usual case
                type(obs) is np.ndarray
                and obs.shape == self._plain_shape
                and (self._holds_floats or obs.dtype is self._plain_dtype)
            ):
                state["obs"][lanes] = obs
                return
            parts = {"obs": obs} if "obs" in state else spaces.flatten(self.schema.observation_space, obs, "obs")
            for name, part in parts.items():
                value = np.asarray(part)
                place = state[name][lanes, ...]
                if value.size != place.size:  # NumPy would repeat it to fit
                    raise ValueError(f'"{name}" has the shape {value.shape}.')
                if value.dtype is not place.dtype:
                    self._casts.check(name, self._leaves[name], value)
                place[...] = value
                self._casts.check_ids(name, place)
            if self.schema.has_mask:
                state["action_mask"][lanes] = self._checked_mask(info["action_mask"]) if "action_mask" in info else 1
        except CastError:
            raise
        except (TypeError, ValueError, OverflowError) as error:
            space = spaces.describe(self.schema.observation_space)
            raise OffrlError(f"The environment gave an observation that is not in {space}: {error}") from error

    def _checked_mask(self, mask: Any) -> np.ndarray:
        values = np.asarray(mask)
        leaf = self._leaves["action_mask"]
        if values.dtype is not leaf.dtype:
            self._casts.check("action_mask", leaf, values)
        return values

    def _transition(self, actions: Columns, successor: Columns, **outcome: np.ndarray) -> Columns:
        """Join the columns of a step from the present state."""
        for name, part in successor.items():
            outcome[self._next_names[name]] = part
        self.last_step = {**self.state, **actions, **outcome}
        return self.last_step


class SerialStepper(Stepper):
    """Steps single environments in turn. Each episode has its own seed, so it can be replayed from its actions."""

    def __init__(self, envs: Sequence[gym.Env], seed: int) -> None:
        self._envs = envs
        self._seed = seed
        self.episodes = [0] * len(envs)  # the number of each lane's open episode
        self._ended: list[int] = []  # the lanes that `restart` has to reset

        starts = [self._reset(lane) for lane in range(len(envs))]
        _, first_info = starts[0]
        super().__init__(envs[0].observation_space, envs[0].action_space, len(envs), first_info.get("action_mask"))
        self._is_discrete = isinstance(self.schema.action_space, Discrete)
        self.state = self._blank()
        for lane, (obs, info) in enumerate(starts):
            self._put(self.state, lane, obs, info)

    def _reset(self, lane: int) -> tuple[Any, dict[str, Any]]:
        # 31 bits, because some environments hand the seed to generators that take no more.
        seed = derive_seed(self._seed, lane, self.episodes[lane]) >> 32
        return reset_env(self._envs[lane], seed)

    def _action(self, actions: Columns, lane: int) -> Any:
        if self._is_discrete:
            return int(actions["action"].item(lane))
        parts = {name: part[lane].copy() for name, part in actions.items()}
        return spaces.unflatten(self.schema.action_space, parts, "action")

    def step(self, actions: Columns, valid: np.ndarray | None = None) -> Columns:
        """Step every lane, or only those that are `valid`."""
        successor = self._blank() if valid is None else {name: part.copy() for name, part in self.state.items()}
        reward = np.zeros(self.lanes)
        terminated = truncated = self._no_lanes  # copied only if an episode ends
        ended = []
        for lane, env in enumerate(self._envs):
            if valid is not None and not valid[lane]:
                continue
            obs, gained, has_terminated, is_truncated, info = step_env(env, self._action(actions, lane))
            reward[lane] = gained if isinstance(gained, float) else np.asarray(gained).item()
            self._put(successor, lane, obs, info)
            if has_terminated or is_truncated:
                terminated, truncated = terminated.copy(), truncated.copy()
                terminated[lane], truncated[lane] = has_terminated, is_truncated
                ended.append(lane)

        step = self._transition(
            actions,
            successor,
            reward=reward,
            terminated=terminated,
            truncated=truncated,
            valid=self._all_lanes if valid is None else valid,
        )
        self.state = successor
        self.fresh = terminated | truncated if ended else self._no_lanes
        self._ended = ended
        return step

    def restart(self) -> None:
        if self._ended:  # the last step has these arrays as its `next_` columns
            self.state = {name: part.copy() for name, part in self.state.items()}
        while self._ended:
            lane = self._ended.pop(0)
            self.episodes[lane] += 1
            obs, info = self._reset(lane)
            self._put(self.state, lane, obs, info)

    def jump(self, lane: int, episode: int) -> None:
        """Put a lane at the start of its episode with this number."""
        self.episodes[lane] = episode - 1
        self._ended = [lane]
        self.restart()


class VectorStepper(Stepper):
    """Steps a Gymnasium vector environment, in any of its autoreset modes."""

    def __init__(self, env: VectorEnv, seed: int) -> None:
        self._mode = _autoreset_mode(env)
        casts = Casts(env.single_observation_space)
        is_sync = isinstance(env.unwrapped, SyncVectorEnv)
        if is_sync and (self._mode == AutoresetMode.SAME_STEP or casts.has_narrow_parts):
            env = GuardedSyncEnv(env, casts)
        self._env = env
        if getattr(env.unwrapped, "batch_size", env.num_envs) in range(1, env.num_envs):
            raise OffrlError(
                "The vector environment steps only some of its environments at a time. Leave out batch_size."
            )

        obs, info = reset_env(
            env, seed >> 33
        )  # small, as a single environment's is, with room to add each lane's number
        mask = info["action_mask"][0] if "action_mask" in info else None
        super().__init__(env.single_observation_space, env.single_action_space, env.num_envs, mask, casts)
        if self._plain_shape is not None:
            self._plain_shape = (self.lanes, *self._plain_shape)
        self.state = self._read(obs, info)
        self._ended = self._no_lanes
        self._overwrites = None if is_sync else OverwriteDetector(self.state)
        self._games = AleGames.of(info)

    def _read(self, obs: Any, info: dict[str, Any]) -> Columns:
        state = self._blank()
        self._put(state, slice(None), obs, {})
        if self.schema.has_mask:
            state["action_mask"] = self._masks(info)
        return state

    def _masks(self, info: dict[str, Any]) -> np.ndarray:
        """Return each lane's action mask. A lane that gave none may take any action."""
        shape, dtype = self._types["action_mask"]
        masks = np.ones(shape, dtype)
        if "action_mask" in info:
            given = info["action_mask"]
            is_batched = isinstance(given, np.ndarray) and given.dtype == dtype
            for lane in np.flatnonzero(info.get("_action_mask", self._all_lanes)):
                masks[lane] = given[lane] if is_batched else self._checked_mask(given[lane])
        return masks

    def step(self, actions: Columns) -> Columns:
        copies = {name: part.copy() for name, part in actions.items()}
        given = spaces.unflatten(self.schema.action_space, copies, "action")
        obs, reward, terminated, truncated, info = step_env(self._env, given)
        state = successor = self._read(obs, info)

        were_reset = self._games.were_reset(info) if self._games else None

        valid = self._all_lanes
        if self._mode == AutoresetMode.NEXT_STEP:  # a lane spends the step after an ending on its reset
            valid = ~self._ended if were_reset is None else ~were_reset
        terminated, truncated = np.logical_and(terminated, valid), np.logical_and(truncated, valid)
        ended = terminated | truncated
        have_finals = ended if were_reset is None else were_reset
        if self._mode == AutoresetMode.SAME_STEP and have_finals.any():
            successor = self._finals(state, np.flatnonzero(have_finals), info)
        elif self._mode == AutoresetMode.NEXT_STEP and self.schema.has_mask:
            # The policy is asked for the reset step's action too, and a final mask may allow none.
            state = state | {"action_mask": state["action_mask"] | ended[:, None]}

        step = self._transition(
            actions, successor, reward=np.array(reward, float), terminated=terminated, truncated=truncated, valid=valid
        )
        self.state = state
        self._ended = ended
        self.fresh = ~valid if self._mode == AutoresetMode.NEXT_STEP else ended
        if self._games:  # if the game goes on, the next episode begins where this one ends
            self.fresh = self.fresh | terminated
        return step

    def _finals(self, state: Columns, lanes: np.ndarray, info: dict[str, Any]) -> Columns:
        """Return `state` with the final observations of the `lanes` that have just been reset."""
        if "final_obs" not in info:
            raise OffrlError('The vector environment resets in the same step, but gives no info["final_obs"].')
        successor = {name: part.copy() for name, part in state.items()}
        finals = info["final_obs"]
        if isinstance(finals, dict | tuple):  # a native environment may batch them as it does observations
            finals = list(iterate(self._env.observation_space, finals))
        masks = self._masks(info.get("final_info", {})) if self.schema.has_mask else self._all_lanes
        for lane in lanes:
            self._put(successor, lane, finals[lane], {"action_mask": masks[lane]})
        if self._overwrites:
            self._overwrites.check(lanes, self.state, successor, state)
        return successor

    def restart(self) -> None:
        if self._mode == AutoresetMode.DISABLED and self._ended.any():
            ended = self._ended
            self._ended = self._no_lanes
            obs, info = self._env.reset(options={"reset_mask": ended.copy()})
            after = self._read(obs, info)
            for name, part in after.items():
                if name != "action_mask" and not np.array_equal(part[~ended], self.state[name][~ended]):
                    raise OffrlError("The vector environment ignores reset_mask. Use another autoreset mode.")
                part[~ended] = self.state[name][~ended]
            self.state = after


def limit_to_budget(step: Columns, budget: int) -> int:
    """Mark the lanes beyond the first `budget` transitions of a step as not valid, and count the others."""
    if budget < len(step["valid"]):
        step["valid"] = step["valid"] & (step["valid"].cumsum() <= budget)
    return step["valid"].tobytes().count(1)  # for a few lanes, faster than NumPy's sum


def _autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """Find how `env` resets its lanes. The attribute comes first, as instances may share one `metadata` dict."""
    layer: Any = env
    while not hasattr(layer, "autoreset_mode") and hasattr(layer, "env"):
        layer = layer.env
    mode = getattr(layer, "autoreset_mode", None) or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(mode)
