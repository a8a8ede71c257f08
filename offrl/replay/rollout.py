"""The rollout of an on-policy learner, and the minibatches that it learns from."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offrl.data.schema.spaces import Columns
from offrl.nets.returns import decayed_sums
from offrl.replay.windows import delivered


class Rollout:
    """Holds the steps that an on-policy learner took since it last learned, as the policy saw and chose them.

    A step has a row for each lane, that is, each environment.
    """

    def __init__(self, lanes: int, gamma: float, frame_stack: int, origins: Mapping[str, np.ndarray] = {}) -> None:
        self._origins = origins
        self._gamma = gamma
        self._frame_stack = frame_stack
        self._steps: list[Columns] = []
        self._carried = np.zeros(lanes)  # gamma times the discounted return so far of each lane's open episode

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: Columns, seen: Columns, action: np.ndarray) -> None:
        """Add a stepper's `step`. `seen` is what the policy was shown, with its frames stacked."""
        row = {name: step[name] for name in ("reward", "terminated", "truncated", "valid")}
        row["action"] = action
        for name, part in seen.items():
            row[name] = part
            following = delivered(step[f"next_{name}"], part.dtype, self._origins.get(name))
            if self._frame_stack > 1 and name != "action_mask":
                following = np.concatenate([part[:, 1:], following[:, None]], axis=1)
            row[f"next_{name}"] = following
        self._steps.append(row)

    def cut(self, lanes: np.ndarray) -> None:
        """End the open episodes of these lanes, as truncated."""
        if self._steps:
            self._steps[-1]["truncated"] = self._steps[-1]["truncated"] | lanes
        else:
            self._carried = np.where(lanes, 0.0, self._carried)

    def take(self) -> tuple[Columns, np.ndarray]:
        """Empty the rollout. Return a `Batch`'s fields, step after step, and each row's discounted return so far."""
        steps = self._stacked()  # (steps, lanes, ...)
        self._steps = []
        valid = steps.pop("valid")
        terminated = steps.pop("terminated")
        discount = np.where(valid & ~terminated, self._gamma, 0.0)
        so_far = self._returns_so_far(steps["reward"], decay=np.where(steps["truncated"], 0.0, discount))

        steps["reward"] = steps["reward"].astype(np.float32)
        steps["discount"] = discount.astype(np.float32)
        steps["weight"] = valid.astype(np.float32)
        steps["next_action"] = steps["action"]
        steps["has_next_action"] = np.zeros_like(valid)
        fields = {name: part.reshape(-1, *part.shape[2:]) for name, part in steps.items()}
        fields["index"] = np.arange(valid.size)
        return fields, so_far.ravel()

    def _returns_so_far(self, reward: np.ndarray, decay: np.ndarray) -> np.ndarray:
        """Sum each episode's rewards up to each step. `decay` is the share of a sum that goes on to the next step."""
        decay_before = np.concatenate([np.ones_like(decay[:1]), decay[:-1]])  # what is carried in has decayed already
        so_far = decayed_sums(reward, decay_before, self._carried)
        self._carried = so_far[-1] * decay[-1]
        return so_far

    def _stacked(self) -> Columns:
        if not self._steps:
            return {}
        return {name: np.stack([step[name] for step in self._steps]) for name in self._steps[0]}

    def state(self) -> dict[str, Any]:
        return {"steps": self._stacked(), "carried": self._carried}

    def restore(self, state: dict[str, Any]) -> None:
        self._carried = state["carried"]
        steps = state["steps"]
        self._steps = [dict(zip(steps, parts, strict=True)) for parts in zip(*steps.values(), strict=True)]


def minibatches(fields: Columns, size: int, at_once: int, rng: np.random.Generator) -> Iterator[Columns]:
    """Yield one shuffled pass over the rows that have weight, `at_once` batches at a time. Weight 0 pads the last."""
    rows = rng.permutation(np.flatnonzero(fields["weight"]))
    batches = math.ceil(len(rows) / size)
    padded = np.resize(rows, batches * size)
    for start in range(0, len(padded), size * at_once):
        chosen = padded[start : start + size * at_once]
        block = {name: part.take(chosen, axis=0) for name, part in fields.items()}
        block["weight"][len(rows) - start :] = 0
        yield block
