"""A trained policy, as users call it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.spaces import Dict

from offrl.data.schema import spaces
from offrl.data.schema.values import as_numbers, check_is_bare
from offrl.errors import OffrlError
from offrl.files import PathLike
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
    as Gymnasium's `FrameStackObservation` gives them.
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

    @torch.no_grad()
    def act(self, obs: Any, action_mask: Any = None) -> Any:
        """Return the greedy action. With `action_mask`, the best of the actions that are true there."""
        state, is_single = self._state(obs)
        if action_mask is not None:
            any_column = next(iter(state.values()))
            state["action_mask"] = self._mask(action_mask, rows=len(any_column))

        codec = self._model.actions
        scores = self._model(state).numpy()
        actions = codec.to_env(codec.greedy(scores))
        encoding = self._model.schema.encoding
        if encoding:
            actions = encoding.logged_actions(actions)
        return actions[0] if is_single else actions

    @torch.no_grad()
    def q_values(self, obs: Any) -> np.ndarray:
        """Estimate the return of each discrete action."""
        state, is_single = self._state(obs)
        values = self._model.learner.q_values(self._model.observe(state))
        if values is None:
            raise OffrlError(f"This {self._model.algorithm.name} policy has no value for each action. Use act().")
        if self._model.untrained:
            raise OffrlError("These values come from your own critic. Pass it to load_policy, as critic=...")
        return values.numpy()[0] if is_single else values.numpy()

    def _state(self, obs: Any) -> tuple[dict[str, torch.Tensor], bool]:
        """Check `obs` and make the model's input of it. Also say whether it was a single observation."""
        schema = self._model.schema
        check_is_bare(schema.observation_space, obs)
        if schema.encoding and _is_rows(obs, schema.observation_space):
            state, is_single = self._state_of_rows(obs)
        else:
            state, is_single = self._state_of_arrays(obs)
            self._gaps.warn_of_new(state)
        return {name: torch.from_numpy(part) for name, part in state.items()}, is_single

    def _state_of_arrays(self, obs: Any) -> tuple[spaces.Columns, bool]:
        """Do as `_state` does, for values of the observation space."""
        schema = self._model.schema
        frame_stack = self._model.settings.frame_stack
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

    def _state_of_rows(self, rows: Any) -> tuple[spaces.Columns, bool]:
        """Do as `_state` does, for rows with a log's columns."""
        from offrl.data.tables.raw_rows import encode_rows

        columns, is_single = encode_rows(self._model.schema, rows)
        state, is_one_stack = self._state_of_arrays(spaces.unflatten(self.observation_space, columns, "obs"))
        if "action_mask" in columns:
            mask = columns["action_mask"]
            if is_one_stack:  # the rows are the frames of one observation, and the newest has its mask
                mask = mask[-1:]
            state["action_mask"] = mask
        return state, is_single or is_one_stack

    def _mask(self, given: Any, rows: int) -> torch.Tensor:
        mask = as_numbers("action_mask", given)
        size = self._model.actions.size
        if not self._model.learner.task.discrete or mask.shape not in ((size,), (rows, size)):
            raise OffrlError(f"action_mask has the shape {mask.shape}. It needs an entry for each discrete action.")
        return torch.from_numpy(np.broadcast_to(mask, (rows, size)) != 0)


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
