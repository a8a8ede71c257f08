"""The history of a stepper's open episodes, which lets a run resume by replaying them.

An environment's state cannot be saved: Box2D and MuJoCo keep theirs outside Python. Its seed and actions can.
"""

from typing import Any

import numpy as np

from offrl.data.schema.spaces import Columns
from offrl.envs.steppers import SerialStepper, Stepper


class History:
    """Remembers the actions, propensities and return so far of each lane's open episode."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._returns = [0.0] * stepper.lanes
        self._leaves = stepper.schema.actions()
        self._actions: list[list[list[Any]]] = [[] for _ in range(stepper.lanes)]  # by lane, step and column
        self._propensities: list[list[float]] = [[] for _ in range(stepper.lanes)]

    def add(self, step: Columns) -> list[float]:
        """Note a step, and give back the returns of the episodes that it ends."""
        finished = []
        propensity = step.get("propensity")
        for lane in range(self._stepper.lanes):
            if not step["valid"].item(lane):
                continue
            self._returns[lane] += step["reward"].item(lane)
            if step["terminated"].item(lane) or step["truncated"].item(lane):
                finished.append(self._returns[lane])
                self._forget(lane)
            else:
                self._actions[lane].append([step[name][lane].tolist() for name in self._leaves])
                self._propensities[lane].append(np.nan if propensity is None else propensity.item(lane))
        return finished

    def _forget(self, lane: int) -> None:
        self._returns[lane] = 0.0
        self._actions[lane] = []
        self._propensities[lane] = []

    def state(self) -> dict[str, Any]:
        stepper = self._stepper
        return {
            "episodes": stepper.episodes if isinstance(stepper, SerialStepper) else None,
            "observed": stepper.state,
            "returns": self._returns,
            "actions": [self._saved(actions) for actions in self._actions],
            "propensities": [np.array(propensities) for propensities in self._propensities],
        }

    def _saved(self, actions: list[list[Any]]) -> np.ndarray | Columns:
        """Return one lane's actions as an array, or for a Dict or Tuple space as columns."""
        columns = {
            name: np.array([action[place] for action in actions], leaf.dtype)
            for place, (name, leaf) in enumerate(self._leaves.items())
        }
        return columns.get("action", columns)

    def restore(self, state: dict[str, Any]) -> tuple[list[Columns], np.ndarray]:
        """Bring each lane back to where it was. Return the steps that took, and which lanes had to start afresh."""
        stepper = self._stepper
        lost = np.ones(stepper.lanes, bool)
        if not isinstance(stepper, SerialStepper) or state["episodes"] is None:
            return [], lost  # a vector environment's episodes share one seed

        steps = []
        for lane, episode in enumerate(state["episodes"]):
            stepper.jump(lane, episode)
            replayed = self._replay(stepper, lane, state["actions"][lane], state["propensities"][lane])
            if self._is_as_saved(lane, state):
                lost[lane] = False
                steps += replayed
            else:
                stepper.jump(lane, episode + 1)
                self._forget(lane)
        stepper.fresh = np.array([not actions for actions in self._actions])
        return steps, lost

    def _replay(
        self, stepper: SerialStepper, lane: int, actions: np.ndarray | Columns, propensities: np.ndarray
    ) -> list[Columns]:
        """Take the actions in one lane alone, until they run out or its episode ends."""
        only_this_lane = np.arange(stepper.lanes) == lane
        steps = []
        columns = actions if isinstance(actions, dict) else {"action": actions}
        for row, propensity in enumerate(propensities):
            action = {name: np.stack([part[row]] * stepper.lanes) for name, part in columns.items()}
            step = stepper.step(action, only_this_lane)
            step["propensity"] = np.full(stepper.lanes, propensity)
            steps.append(step)
            finished = self.add(step)
            if finished:
                break
        return steps

    def _is_as_saved(self, lane: int, state: dict[str, Any]) -> bool:
        """Tell whether a replay led to the saved state. It may not, if the environment does not follow its seed."""
        is_open = len(self._actions[lane]) == len(state["propensities"][lane])
        observed = self._stepper.state
        sees_the_same = all(np.array_equal(observed[name][lane], state["observed"][name][lane]) for name in observed)
        return is_open and sees_the_same and self._returns[lane] == state["returns"][lane]
