"""What a policy carries from one step of an episode to the next: its last frames, and its learner's own state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from offrl.data.schema import spaces
from offrl.data.schema.spaces import Columns
from offrl.data.schema.values import as_numbers
from offrl.errors import OffrlError, unknown
from offrl.models.model import STATE, Model
from offrl.replay.windows import delivered_dtype

FRAMES = "frames/"  # begins the names of the frames among a state's entries


class ActingState:
    """Holds that state for several environments, or lanes. Every array has a row for each lane."""

    def __init__(self, model: Model, lanes: int) -> None:
        self._frame_stack = model.settings.frame_stack
        self._initial = model.initial_state
        self.frames: Columns = {}
        """By column of the observation: (lanes, frame_stack, ...), oldest first."""
        self.kept: Columns = {name: np.stack([value] * lanes) for name, value in self._initial.items()}
        """The entries of `Model.initial_state`, as they are now."""

    @staticmethod
    def given(model: Model, lanes: int, entries: Mapping[str, Any]) -> "ActingState":
        """Check and take a user's `entries`. Those that are left out are as an episode begins."""
        if not isinstance(entries, Mapping):
            raise OffrlError("state must be what step last returned, or None. Call step(obs, state, reward).")
        state = ActingState(model, lanes)
        frame_stack = model.settings.frame_stack
        stacked = spaces.leaves(model.schema.observation_space, "obs") if frame_stack > 1 else {}
        for name, value in entries.items():
            column = name.removeprefix(FRAMES)
            if name in state.kept:
                state.kept[name] = for_each_lane(name, value, state.kept[name])
            elif column in stacked:
                leaf = stacked[column]
                blank = np.empty((lanes, frame_stack, *spaces.shape_of(leaf)), delivered_dtype(column, leaf))
                state.frames[column] = for_each_lane(name, value, blank)
            else:
                raise unknown("entry of the state", name, state.kept)
        return state

    def entries(self) -> Columns:
        """Return all of the state, as users hold it."""
        return self.kept | {FRAMES + name: frames for name, frames in self.frames.items()}

    def stack_frames(self, seen: Columns, fresh: np.ndarray) -> Columns:
        """Add a step's observations to the frames, and return `seen` with the stacks in their place.

        `fresh` is true for the lanes whose episode begins. Their first frame fills the stack.
        """
        if self._frame_stack == 1:
            return seen
        for name in seen.keys() - {"action_mask"}:
            newest = seen[name][:, None]
            earlier = self.frames[name][:, 1:] if name in self.frames else newest.repeat(self._frame_stack - 1, axis=1)
            self.frames[name] = np.concatenate([earlier, newest], axis=1)
            self.frames[name][fresh] = newest[fresh]
        return seen | self.frames

    def restart(self, fresh: np.ndarray) -> None:
        """Give the `fresh` lanes the state that an episode begins with."""
        for name, value in self._initial.items():
            self.kept[name][fresh] = value

    def as_inputs(self, last_reward: np.ndarray) -> Columns:
        """Return the learner's state as columns of the model's input."""
        values = self.kept | {"last_reward": last_reward.astype(np.float32)}
        return {STATE + name: value for name, value in values.items()}

    def advance(self, changed: Columns) -> None:
        """End a step, in which the learner `changed` these entries."""
        self.kept = self.kept | changed | {"step": self.kept["step"] + 1}

    def state(self) -> dict[str, Columns]:
        return {"frames": self.frames, "kept": self.kept}

    def restore(self, state: dict[str, Columns]) -> None:
        self.frames = state["frames"]
        self.kept = state.get("kept", self.kept)  # version 1 has only frames


def for_each_lane(name: str, given: Any, like: np.ndarray) -> np.ndarray:
    """Return a new array `like` this one, from a user's value for every lane or a row of one for each."""
    values = as_numbers(name, given)
    if values.shape not in (like.shape, like.shape[1:]):
        raise OffrlError(f'"{name}" has the shape {values.shape}. Pass {like.shape[1:]}, or that for each observation.')
    return np.broadcast_to(values, like.shape).astype(like.dtype)
