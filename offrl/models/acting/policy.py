"""A trained policy, as users call it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict, Discrete

from offrl.data.schema import spaces
from offrl.data.schema.values import as_numbers, check_is_bare
from offrl.errors import OffrlError
from offrl.files import PathLike
from offrl.models.acting.given_actions import given_actions
from offrl.models.acting.state import ActingState, for_each_lane
from offrl.models.gaps import Gaps
from offrl.models.loading import load_model
from offrl.models.model import Model
from offrl.runs.run import Run, open_folder


class Policy:
    """A trained policy. It takes raw observations, one or a batch, and answers in the environment's own actions.

    Both are NumPy values. It is not constructed directly: `load_policy` returns one.

    If it was trained on a converted log, it also takes rows with the log's columns (a dict, a Series, a list of dicts
    or a DataFrame), and answers in the log's labels. A cell may be None, NaN or empty. A label that training never
    had, or a gap in a column that had none, gets an answer and an `OffrlWarning`.

    A policy trained with `frame_stack=k` takes the last k observations, oldest first, along one more axis,
    as Gymnasium's `FrameStackObservation` gives them. `step` keeps them for you, and any other state of the policy.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._gaps = Gaps(model.schema)

    @property
    def observation_space(self) -> Space:
        return self._model.schema.observation_space

    @property
    def action_space(self) -> Space:
        return self._model.schema.action_space

    def act(self, obs: Any, action_mask: Any = None) -> Any:
        """Return the greedy action. With `action_mask`, the best of the actions that are true there."""
        self._model.check_keeps_no_state("Policy.act")
        seen, is_single = self._seen(obs, self._model.settings.frame_stack, action_mask)
        return users_actions(self._model, self._model.greedy(seen), is_single)

    def initial_state(self) -> dict[str, np.ndarray]:
        """Return the state that an episode begins with, for `step`. Change an entry to begin with another."""
        return {name: value.copy() for name, value in self._model.initial_state.items()}

    @torch.no_grad()
    def step(
        self, obs: Any, state: Mapping[str, Any] | None = None, reward: Any = None, action_mask: Any = None
    ) -> tuple[Any, dict[str, np.ndarray]]:
        """Act within an episode, with any policy. Return the greedy action, and the state to pass to the next call.

        `obs` is the newest observation, never a stack, and `reward` that of the step before. Leave out both `state` and
        `reward` at an episode's start. For a batch, each entry of the state has a row for each observation.
        """
        model = self._model
        seen, is_single = self._seen(obs, 1, action_mask)
        rows = len(next(iter(seen.values())))
        acting_state = ActingState.given(model, rows, {} if state is None else state)
        fresh = acting_state.kept["step"] == 0
        seen = acting_state.stack_frames(seen, fresh)

        if model.keeps_state:
            last_reward = np.zeros(rows) if model.chunk > 1 else _last_rewards(reward, fresh)
            with model.drawing():
                scores, changed = model.step(_tensors(seen | acting_state.as_inputs(last_reward)))
            chosen = model.actions.greedy(scores.numpy())
            taken = {"last_action": model.actions.to_learner(model.actions.to_env(chosen))}  # within its bounds
            acting_state.advance({name: value.numpy().copy() for name, value in changed.items()} | taken)
        else:
            chosen = model.greedy(seen)
            acting_state.advance({})
        after = {name: value[0] if is_single else value for name, value in acting_state.entries().items()}
        return users_actions(model, chosen, is_single), after

    @torch.no_grad()
    def q_values(self, obs: Any) -> np.ndarray:
        """Estimate the return of each discrete action. Those of several parts are in order, the last part fastest."""
        model = self._model
        if model.actions.kind == "factored":
            raise OffrlError("These actions have too many combinations to list. Use value(obs, action).")
        seen, is_single = self._seen(obs, model.settings.frame_stack)
        values = model.q_values(_tensors(seen))
        if values is None:
            raise OffrlError(f"This {model.algorithm.name} policy has no value for each action. Use act().")
        self._check_has_own_critic()
        return values.numpy()[0] if is_single else values.numpy()

    @torch.no_grad()
    def value(self, obs: Any, action: Any) -> Any:
        """Estimate the return of taking `action`, by the learner's critic. Twin critics give the lower of their values.

        `action` is as `act` returns it. Either it or `obs` may be a batch, or both.
        """
        model = self._model
        if model.chunk > 1:
            raise OffrlError(f"This policy's critic values chunks of {model.chunk} actions, and never a single one.")
        seen, is_one_obs = self._seen(obs, model.settings.frame_stack)
        actions, is_one_action = given_actions(model.schema, model.actions, action)
        obs_rows = len(next(iter(seen.values())))
        if is_one_action:
            actions = actions.repeat(obs_rows, axis=0)
        elif is_one_obs:
            seen = {name: part.repeat(len(actions), axis=0) for name, part in seen.items()}
        elif len(actions) != obs_rows:
            raise OffrlError(f"obs has {obs_rows} rows and action has {len(actions)}. Pass one action, or one a row.")

        with model.drawing():
            values = model.value_of_action(_tensors(seen), torch.from_numpy(actions))
        if values is None:
            raise OffrlError(f"This {model.algorithm.name} policy has no critic that values an action. Use act().")
        self._check_has_own_critic()
        if values.numel() != len(actions):
            raise OffrlError(f"value_of_action gives the shape {tuple(values.shape)}. It must give one value a row.")
        by_row = values.numpy().reshape(len(actions))
        return by_row[0] if is_one_obs and is_one_action else by_row

    def _check_has_own_critic(self) -> None:
        if self._model.untrained:
            raise OffrlError("These values come from your own critic. Pass it to load_policy, as critic=...")

    def _seen(self, obs: Any, frame_stack: int, action_mask: Any = None) -> tuple[spaces.Columns, bool]:
        """Check `obs`, of so many frames, and make the model's input of it. Also say whether it was a single one."""
        schema = self._model.schema
        check_is_bare(schema.observation_space, obs)
        if schema.encoding and _is_rows(obs, schema.observation_space):
            state, is_single = self._seen_in_rows(obs, frame_stack)
        else:
            state, is_single = self._seen_in_arrays(obs, frame_stack)
            self._gaps.warn_of_new(state)
        if action_mask is not None:
            any_column = next(iter(state.values()))
            state["action_mask"] = self._mask(action_mask, rows=len(any_column))
        return state, is_single

    def _seen_in_arrays(self, obs: Any, frame_stack: int) -> tuple[spaces.Columns, bool]:
        """Do as `_seen` does, for values of the observation space."""
        schema = self._model.schema
        leaves = schema.observed()
        state = {}
        batch_sizes = set()  # None stands for a single observation
        for name, given in spaces.flatten(schema.observation_space, obs, "obs").items():
            values = as_numbers(name, _with_marker(given, self._gaps.marker(name)))
            frame_shape = spaces.shape_of(leaves[name])
            shape = (frame_stack, *frame_shape) if frame_stack > 1 else frame_shape
            if shape not in (values.shape, values.shape[1:]):
                raise OffrlError(f'"{name}" has the shape {values.shape}. Pass {shape}, or a batch of that shape.')
            batch_sizes.add(None if values.shape == shape else len(values))

            frames = values.reshape(-1, *frame_shape)
            row_numbers = np.arange(len(frames)) // frame_stack
            frames = self._gaps.checked({name: frames}, row_numbers)[name]
            state[name] = frames.reshape(-1, *shape).copy()  # the caller's array may be read-only, or reversed

        if len(batch_sizes) > 1:
            raise OffrlError("The parts of obs have different numbers of rows.")
        return self._model.state_of(state), batch_sizes == {None}

    def _seen_in_rows(self, rows: Any, frame_stack: int) -> tuple[spaces.Columns, bool]:
        """Do as `_seen` does, for rows with a log's columns."""
        from offrl.data.tables.raw_rows import encode_rows

        columns, is_single = encode_rows(self._model.schema, rows)
        obs = spaces.unflatten(self.observation_space, columns, "obs")
        state, is_one_stack = self._seen_in_arrays(obs, frame_stack)
        if "action_mask" in columns:
            mask = columns["action_mask"]
            if is_one_stack:  # the rows are the frames of one observation, and the newest has its mask
                mask = mask[-1:]
            state["action_mask"] = mask
        return state, is_single or is_one_stack

    def _mask(self, given: Any, rows: int) -> np.ndarray:
        mask = as_numbers("action_mask", given)
        size = self._model.actions.size
        if not isinstance(self.action_space, Discrete) or mask.shape not in ((size,), (rows, size)):
            raise OffrlError(
                f"action_mask has the shape {mask.shape}. It needs an entry for each action of a Discrete space."
            )
        return np.broadcast_to(mask, (rows, size)) != 0


def users_actions(model: Model, chosen: np.ndarray, is_single: bool = False) -> Any:
    """Turn a learner's actions into a batch of values of the action space, or of the log. Or give the first alone."""
    columns = model.actions.to_env(chosen)
    if model.schema.encoding and "action" in columns:
        columns = {"action": model.schema.encoding.logged_actions(columns["action"])}
    parts = {name: part[0] if is_single else part for name, part in columns.items()}
    return spaces.unflatten(model.schema.action_space, parts, "action")


def _last_rewards(reward: Any, fresh: np.ndarray) -> np.ndarray:
    """Check a user's reward, and return one for each lane. It is 0 for the `fresh` ones."""
    given = for_each_lane("reward", np.nan if reward is None else reward, np.zeros(len(fresh)))
    rewards = np.where(fresh, 0, given)
    if not np.isfinite(rewards).all():
        raise OffrlError("After an episode's first step, this policy needs the last reward. Pass a finite reward=.")
    return rewards


def _tensors(columns: spaces.Columns) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(part) for name, part in columns.items()}


def _with_marker(given: Any, marker: float | None) -> Any:
    """Put the `marker` of a gap, if there is one, in place of each None in nested lists."""
    if marker is not None and isinstance(given, list | tuple):
        return [_with_marker(item, marker) for item in given]
    return marker if given is None else given


def _is_rows(obs: Any, space: Space) -> bool:
    """Say whether `obs` is in a log's terms, and not in those of the space."""
    if isinstance(obs, Mapping):
        return not (isinstance(space, Dict) and obs.keys() == space.keys())
    if hasattr(obs, "iloc"):  # a DataFrame or a Series, told without importing pandas
        return True
    return isinstance(obs, list) and len(obs) > 0 and isinstance(obs[0], Mapping)


def model_of(policy: Policy) -> Model:
    """Unwrap a public `Policy`."""
    return policy._model


def load_policy(run: Run | PathLike, checkpoint: str | int = "last", **parts: Any) -> Policy:
    """Load the policy of a run at `"last"`, `"best"` or a checkpoint's number. It needs no dataset or environment.

    Code is never saved. If the run used your own modules, pass them again, as in `network=MyNetwork()`.
    """
    return Policy(load_model(open_folder(run), checkpoint, parts))
