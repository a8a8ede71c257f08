"""The steps that an on-policy learner took since it last learned."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from offrl.data.schema.spaces import Columns
from offrl.nets.returns import decayed_sums


class Rollout:
    """Steps with a row for each lane, kept as the policy saw and chose them."""

    def __init__(self, lanes: int, gamma: float, frame_stack: int) -> None:
        self._gamma, self._frame_stack = gamma, frame_stack
        self._steps: list[Columns] = []
        self._carried = np.zeros(lanes)  # gamma times the discounted return so far of each lane's open episode

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, step: Columns, seen: Columns, action: np.ndarray) -> None:
        row = {name: step[name] for name in ("reward", "terminated", "truncated", "valid")} | {"action": action}
        for name, part in seen.items():
            row[name], following = part, step[f"next_{name}"].astype(part.dtype, copy=False)
            if self._frame_stack > 1 and name != "action_mask":
                following = np.concatenate([part[:, 1:], following[:, None]], axis=1)
            row[f"next_{name}"] = following
        self._steps.append(row)

    def cut(self, lanes: np.ndarray) -> None:
        """End the open episodes of these lanes, as truncated."""
        if self._steps:
            self._steps[-1]["truncated"] = self._steps[-1]["truncated"] | lanes
        else:
            self._carried = self._carried * ~lanes

    def take(self) -> tuple[Columns, np.ndarray]:
        """Empty the rollout into the fields of a `Batch`, step after step, and each row's discounted return so far."""
        steps, self._steps = self._stacked(), []
        valid, terminated = steps.pop("valid"), steps.pop("terminated")
        decay = self._gamma * (valid & ~terminated & ~steps["truncated"])
        so_far = decayed_sums(steps["reward"], np.concatenate([np.ones_like(decay[:1]), decay[:-1]]), self._carried)
        self._carried = so_far[-1] * decay[-1]
        numbers = {"reward": steps["reward"], "discount": self._gamma * (valid & ~terminated), "weight": valid}
        steps |= {name: part.astype(np.float32) for name, part in numbers.items()}
        steps |= {"next_action": steps["action"], "has_next_action": np.zeros_like(valid)}
        fields = {name: part.reshape(-1, *part.shape[2:]) for name, part in steps.items()}
        return fields | {"index": np.arange(valid.size)}, so_far.ravel()

    def _stacked(self) -> Columns:
        return {name: np.stack([step[name] for step in self._steps]) for name in (self._steps or [{}])[0]}

    def state(self) -> dict[str, Any]:
        return {"steps": self._stacked(), "carried": self._carried}

    def restore(self, state: dict[str, Any]) -> None:
        steps, self._carried = state["steps"], state["carried"]
        self._steps = [dict(zip(steps, parts, strict=True)) for parts in zip(*steps.values(), strict=True)]


def minibatches(fields: Columns, size: int, at_once: int, rng: np.random.Generator) -> Iterator[Columns]:
    """One shuffled pass over the rows that have weight, `at_once` batches at a time. Weight 0 pads the last."""
    rows = rng.permutation(np.flatnonzero(fields["weight"]))
    padded = np.resize(rows, -(-len(rows) // size) * size)
    for start in range(0, len(padded), size * at_once):
        block = {name: part.take(padded[start : start + size * at_once], axis=0) for name, part in fields.items()}
        block["weight"][len(rows) - start :] = 0
        yield block
