"""Checks whether the data has actions like a policy's, in states like those where the policy takes them."""

import numpy as np
import torch
from gymnasium.spaces import Discrete

from offrl.data.schema import spaces
from offrl.errors import Caution
from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged
from offrl.estimators.points import Points

PROBES = 400  # rows whose neighbours are looked at
TABULAR_PROBES = 4000  # more, as state ids need no search
# So many neighbours that uniform logging would hardly ever miss an action among them.
NEIGHBOURS_PER_ACTION = 8
NEIGHBOURS_PER_ACTION_DIMENSION = 40
MOST_UNSUPPORTED = 0.05  # of the states
NEAR_ACTION = 0.1  # of an action's range
NEAR_HIGHEST = 0.02  # of the range of possible values


def faults(logged: Logged, value: float, is_settled: bool, unsupported: float) -> list[Caution]:
    """Return the reasons why an estimate means nothing."""
    low, high = logged.value_bounds
    is_near_highest = 0 < high - low < np.inf and value >= high - NEAR_HIGHEST * (high - low)
    found = []
    remedy = "Try a policy that keeps nearer to the data."
    if logged.is_impossible(value):
        message = f"The estimate is impossible: the logged rewards allow only values from {low:.4g} to {high:.4g}."
        found.append(Caution(code="impossible_estimate", message=message, remedy=remedy))
    elif is_near_highest and unsupported > MOST_UNSUPPORTED:
        message = "The estimate ran up to the highest possible value, on actions that the data lacks."
        found.append(Caution(code="impossible_estimate", message=message, remedy=remedy))
    if not is_settled:
        message = "The estimate did not converge: the fitted value was still moving when training stopped."
        found.append(Caution(code="not_converged", message=message, remedy="Try a lower --gamma or --horizon."))
    return found


class Support:
    """Knows which actions were logged in the states nearest to some random rows, the probes."""

    def __init__(self, logged: Logged, points: Points) -> None:
        self._logged = logged
        # For discrete actions, `_nearby` says which were tried: (probes, action_count).
        # For continuous ones, it holds them: (probes, neighbours, dimensions).
        if logged.action_count and isinstance(logged.schema.observation_space, Discrete):
            self._probes = points.sample[:TABULAR_PROBES]
            self._nearby = _tried_in_same_state(logged, self._probes)
        else:
            self._probes = points.sample[:PROBES]
            self._nearby = logged.action[_neighbours(logged, points)]
            if logged.action_count:
                tried = np.zeros((len(self._probes), logged.action_count), bool)
                np.put_along_axis(tried, self._nearby, True, axis=1)
                self._nearby = tried
        self._masks = _read_states(logged, self._probes).get("action_mask")

    def unsupported_share(self, decisions: Decisions) -> float:
        """Return the share of states in which nothing like the policy's action was logged nearby."""
        if decisions.is_logger:
            return 0.0
        if self._logged.action_count:
            probabilities = decisions.probabilities(self._probes, self._masks, self._logged.action_count)
            return float(np.where(self._nearby, 0, probabilities).sum(axis=1).mean())

        assert decisions.action is not None
        span = np.maximum(np.ptp(self._logged.action, axis=0), 1e-12)
        gaps = (self._nearby - decisions.action[self._probes, None]) / span
        least_distance = np.sqrt((gaps**2).mean(axis=2)).min(axis=1)
        return float((least_distance > NEAR_ACTION * np.sqrt(gaps.shape[2])).mean())


def _read_states(logged: Logged, rows: np.ndarray) -> spaces.Columns:
    states = [state for _, state in logged.states(rows)]
    return {name: np.concatenate([state[name] for state in states]) for name in states[0]}


def _tried_in_same_state(logged: Logged, probes: np.ndarray) -> np.ndarray:
    """Say, for each probe and each action, whether any row with the probe's state id has that action."""
    ids = _read_states(logged, np.arange(len(logged)))["obs"]
    probed = np.unique(ids[probes])
    is_probed = np.isin(ids, probed)
    tried = np.zeros((len(probed), logged.codec.size), bool)
    tried[np.searchsorted(probed, ids[is_probed]), logged.action[is_probed]] = True
    return tried[np.searchsorted(probed, ids[probes])]


def _neighbours(logged: Logged, points: Points) -> np.ndarray:
    """Find the nearest rows of the sample to each of its first `PROBES`."""
    vectors = points(_read_states(logged, points.sample))
    if logged.action_count:
        count = NEIGHBOURS_PER_ACTION * logged.action_count
    else:
        count = NEIGHBOURS_PER_ACTION_DIMENSION * logged.action[0].size
    nearest = torch.cdist(vectors[:PROBES], vectors).topk(min(count, len(vectors)), largest=False)
    return points.sample[nearest.indices.numpy()]
