"""Whether the data has actions like a policy's, in states like those where the policy takes them."""

import numpy as np
import torch
from gymnasium.spaces import Discrete

from offrl.data.schema import spaces
from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged
from offrl.nets.networks import tensors_of
from offrl.nets.preprocess import Preprocess

PROBES = 400
MOST_VALUES = 1 << 24  # of the rows that neighbours are sought among
MOST_ROWS = 50_000
MOST_UNSUPPORTED = 0.05
NEAR = 0.1  # of an action's range


def faults(logged: Logged, value: float, is_settled: bool, unsupported: float) -> list[str]:
    """Reasons why an estimate means nothing."""
    (low, high), found = logged.possible, []
    if logged.is_impossible(value):
        found.append(f"The estimate is impossible: the logged rewards allow only values from {low:.4g} to {high:.4g}.")
    elif 0 < high - low < np.inf and value >= high - 0.02 * (high - low) and unsupported > MOST_UNSUPPORTED:
        found.append("The estimate ran up to the highest possible value, on actions that the data lacks.")
    if not is_settled:
        found.append("The estimate did not converge: the fitted value was still moving when training stopped.")
    return found


class Support:
    """Looks at the logged actions in the nearest states to each of some rows."""

    def __init__(self, logged: Logged, rng: np.random.Generator) -> None:
        self._logged, rows = logged, rng.permutation(len(logged))
        if logged.choices and isinstance(logged.schema.observation_space, Discrete):
            self._probes, ids = rows[: 10 * PROBES], self._states(np.arange(len(logged)))["obs"]
            state = np.unique(ids, return_inverse=True)[1]
            tried = np.zeros((state.max() + 1, logged.choices), bool)
            tried[state, logged.action] = True
            self._nearby = tried[state[self._probes]]
        else:
            self._probes, self._nearby = rows[:PROBES], logged.action[self._nearest(rows)]
            if logged.choices:
                self._nearby = (self._nearby[:, :, None] == np.arange(logged.choices)).any(axis=1)
        self._masks = self._states(self._probes).get("action_mask")

    def _states(self, rows: np.ndarray) -> spaces.Columns:
        states = [state for _, state in self._logged.states(rows)]
        return {name: np.concatenate([state[name] for state in states]) for name in states[0]}

    def _nearest(self, rows: np.ndarray) -> np.ndarray:
        """For each of the first rows, its neighbours among some more, by standardised features."""
        logged, space = self._logged, self._logged.schema.observation_space
        preprocess = Preprocess(space, 1, normalize=True)
        width = sum(part[0].numel() for part in tensors_of(preprocess.example()))
        columns = self._states(rows := rows[: min(max(MOST_VALUES // width, PROBES), MOST_ROWS)])
        for name, normalizer in preprocess.normalizers():
            normalizer.observe(columns[name])
        obs = preprocess(
            spaces.unflatten(space, {name: torch.from_numpy(part) for name, part in columns.items()}, "obs")
        )
        points = torch.cat([part.flatten(1) for part in tensors_of(obs)], dim=1)
        # So many that uniform logging would hardly ever miss an action among them.
        count = min(8 * logged.choices if logged.choices else 40 * logged.action[0].size, len(rows))
        return rows[torch.cdist(points[:PROBES], points).topk(count, largest=False).indices.numpy()]

    def lacking(self, decisions: Decisions) -> float:
        """The share of states in which nothing like the policy's action was logged nearby."""
        if choices := self._logged.choices:
            return float((decisions.chances(self._probes, self._masks, choices) * ~self._nearby).sum(axis=1).mean())
        assert decisions.now is not None
        span = np.maximum(np.ptp(self._logged.action, axis=0), 1e-12)
        gaps = ((self._nearby - decisions.now[self._probes, None]) / span).reshape(*self._nearby.shape[:2], -1)
        return float((np.sqrt((gaps**2).mean(axis=2)).min(axis=1) > NEAR * np.sqrt(gaps.shape[2])).mean())
