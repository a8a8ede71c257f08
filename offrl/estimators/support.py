"""Checks whether the data has actions like a policy's, in states like those where the policy takes them."""

import numpy as np
import torch
from gymnasium.spaces import Discrete

from offrl.data.schema import spaces
from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged
from offrl.nets.networks import tensors_of
from offrl.nets.preprocess import Preprocess

PROBES = 400  # rows whose neighbours are looked at
TABULAR_PROBES = 4000  # more, as state ids need no search
MOST_VALUES = 1 << 24  # of the rows that neighbours are sought among
MOST_ROWS = 50_000
# So many neighbours that uniform logging would hardly ever miss an action among them.
NEIGHBOURS_PER_ACTION = 8
NEIGHBOURS_PER_ACTION_DIMENSION = 40
MOST_UNSUPPORTED = 0.05  # of the states
NEAR_ACTION = 0.1  # of an action's range
NEAR_HIGHEST = 0.02  # of the range of possible values


def faults(logged: Logged, value: float, is_settled: bool, unsupported: float) -> list[str]:
    """Return the reasons why an estimate means nothing."""
    low, high = logged.value_bounds
    is_near_highest = 0 < high - low < np.inf and value >= high - NEAR_HIGHEST * (high - low)
    found = []
    if logged.is_impossible(value):
        found.append(f"The estimate is impossible: the logged rewards allow only values from {low:.4g} to {high:.4g}.")
    elif is_near_highest and unsupported > MOST_UNSUPPORTED:
        found.append("The estimate ran up to the highest possible value, on actions that the data lacks.")
    if not is_settled:
        found.append("The estimate did not converge: the fitted value was still moving when training stopped.")
    return found


class Support:
    """Knows which actions were logged in the states nearest to some random rows, the probes."""

    def __init__(self, logged: Logged, rng: np.random.Generator) -> None:
        self._logged = logged
        shuffled = rng.permutation(len(logged))
        # For discrete actions, `_nearby` says which were tried: (probes, action_count).
        # For continuous ones, it holds them: (probes, neighbours, dimensions).
        if logged.action_count and isinstance(logged.schema.observation_space, Discrete):
            self._probes = shuffled[:TABULAR_PROBES]
            self._nearby = _tried_in_same_state(logged, self._probes)
        else:
            self._probes = shuffled[:PROBES]
            self._nearby = logged.action[_neighbours(logged, shuffled)]
            if logged.action_count:
                self._nearby = (self._nearby[:, :, None] == np.arange(logged.action_count)).any(axis=1)
        self._masks = _read_states(logged, self._probes).get("action_mask")

    def unsupported_share(self, decisions: Decisions) -> float:
        """Return the share of states in which nothing like the policy's action was logged nearby."""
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
    assert logged.action_count
    ids = _read_states(logged, np.arange(len(logged)))["obs"]
    distinct, state = np.unique(ids, return_inverse=True)
    tried = np.zeros((len(distinct), logged.action_count), bool)
    tried[state, logged.action] = True
    return tried[state[probes]]


def _neighbours(logged: Logged, shuffled: np.ndarray) -> np.ndarray:
    """Find the nearest rows to each of the first `PROBES`, among as many as fit, by standardised features.

    Columns of too many labels for one-hot vectors do not count, as hardly any two rows would agree in them.
    """
    space = logged.schema.observation_space
    preprocess = Preprocess(space, 1, normalize=True, encoding=logged.schema.encoding)
    width = sum(part[0].numel() for part in tensors_of(preprocess.example()))
    rows = shuffled[: min(max(MOST_VALUES // width, PROBES), MOST_ROWS)]

    columns = _read_states(logged, rows)
    for name, normalizer in preprocess.normalizers():
        normalizer.observe(columns[name])
    tensors = {name: torch.from_numpy(part) for name, part in columns.items()}
    obs = preprocess(spaces.unflatten(space, tensors, "obs"))
    points = torch.cat([part.flatten(1) * part.is_floating_point() for part in tensors_of(obs)], dim=1).float()

    if logged.action_count:
        count = NEIGHBOURS_PER_ACTION * logged.action_count
    else:
        count = NEIGHBOURS_PER_ACTION_DIMENSION * logged.action[0].size
    nearest = torch.cdist(points[:PROBES], points).topk(min(count, len(rows)), largest=False)
    return rows[nearest.indices.numpy()]
