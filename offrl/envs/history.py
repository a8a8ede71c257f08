"""The open episodes of a stepper, remembered so that they can be replayed.

An environment's state cannot be saved: Box2D and MuJoCo keep theirs outside Python. Its seed and actions can.
"""

from typing import Any

import numpy as np

from offrl.data.schema.spaces import Columns
from offrl.envs.steppers import SerialStepper, Stepper


class History:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper, lanes = stepper, range(stepper.lanes)
        self._returns = [0.0 for _ in lanes]
        self._actions: list[list[Any]] = [[] for _ in lanes]
        self._propensities: list[list[float]] = [[] for _ in lanes]

    def add(self, step: Columns) -> list[float]:
        """Note a step. Returns the returns of the episodes that it ends."""
        finished, actions, propensity = [], step["action"].tolist(), step.get("propensity")
        for lane, action in enumerate(actions):
            if not step["valid"].item(lane):
                continue
            self._returns[lane] += step["reward"].item(lane)
            if step["terminated"].item(lane) or step["truncated"].item(lane):
                finished.append(self._returns[lane])
                self._forget(lane)
            else:
                self._actions[lane].append(action)
                self._propensities[lane].append(np.nan if propensity is None else propensity.item(lane))
        return finished

    def _forget(self, lane: int) -> None:
        self._returns[lane], self._actions[lane], self._propensities[lane] = 0.0, [], []

    def state(self) -> dict[str, Any]:
        stepper = self._stepper
        return {
            "episodes": stepper.episodes if isinstance(stepper, SerialStepper) else None,
            "observed": stepper.state,
            "returns": self._returns,
            "actions": [np.array(actions, stepper.schema.action_space.dtype) for actions in self._actions],
            "propensities": [np.array(propensities) for propensities in self._propensities],
        }

    def restore(self, state: dict[str, Any]) -> tuple[list[Columns], np.ndarray]:
        """Bring each lane back to where it was. Returns the steps that took, and which lanes had to start afresh."""
        stepper, steps = self._stepper, []
        lost = np.ones(stepper.lanes, bool)
        if not isinstance(stepper, SerialStepper) or state["episodes"] is None:  # its episodes share one seed
            return [], lost
        for lane, episode in enumerate(state["episodes"]):
            stepper.jump(lane, episode)
            replayed = self._replay(stepper, lane, state["actions"][lane], state["propensities"][lane])
            same = [np.array_equal(part[lane], state["observed"][name][lane]) for name, part in stepper.state.items()]
            is_open = len(self._actions[lane]) == len(state["actions"][lane])
            lost[lane] = not (is_open and all(same) and self._returns[lane] == state["returns"][lane])
            if lost[lane]:
                stepper.jump(lane, episode + 1)
                self._forget(lane)
            else:
                steps += replayed
        stepper.fresh = np.array([not actions for actions in self._actions])
        return steps, lost

    def _replay(
        self, stepper: SerialStepper, lane: int, actions: np.ndarray, propensities: np.ndarray
    ) -> list[Columns]:
        steps, only = [], np.arange(stepper.lanes) == lane
        for action, propensity in zip(actions, propensities, strict=True):
            step = stepper.step({"action": np.stack([action] * stepper.lanes)}, only)
            steps.append(step | {"propensity": np.full(stepper.lanes, propensity)})
            if self.add(steps[-1]):
                break
        return steps
