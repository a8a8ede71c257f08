"""Whether the data has actions like a policy's, in states like those where the policy takes them."""

import numpy as np
import torch

from offrl.data import spaces
from offrl.nets.networks import tensors_of
from offrl.nets.preprocess import Preprocess
from offrl.training.values.decisions import Decisions
from offrl.training.values.logged import Logged

PROBES = 400
MOST_VALUES = 1 << 24  # of the rows that neighbours are sought among
MOST_ROWS = 50_000
NEAR = 0.1  # of an action's range


class Support:
    """Looks at the logged actions in the nearest states to each of some rows."""

    def __init__(self, logged: Logged, rng: np.random.Generator) -> None:
        space, self._logged = logged.schema.observation_space, logged
        preprocess = Preprocess(space, 1, normalize=True)
        width = sum(part[0].numel() for part in tensors_of(preprocess.example()))
        rows = rng.permutation(len(logged))[: min(max(MOST_VALUES // width, PROBES), MOST_ROWS)]
        states = [state for _, state in logged.states(rows)]
        columns = {name: np.concatenate([state[name] for state in states]) for name in states[0]}
        for name, normalizer in preprocess.normalizers():
            normalizer.observe(columns[name])
        obs = preprocess(
            spaces.unflatten(space, {name: torch.from_numpy(part) for name, part in columns.items()}, "obs")
        )
        points = torch.cat([part.flatten(1) for part in tensors_of(obs)], dim=1)
        # So many that uniform logging would miss an action among them less than once in a hundred times.
        count = min(5 * logged.choices if logged.choices else 40 * logged.action[0].size, len(rows))
        nearest = torch.cdist(points[:PROBES], points).topk(count, largest=False).indices.numpy()
        self._probes, self._nearby = rows[:PROBES], logged.action[rows[nearest]]
        self._masks = columns["action_mask"][:PROBES] if "action_mask" in columns else None

    def lacking(self, decisions: Decisions) -> float:
        """The share of states in which nothing like the policy's action was logged nearby."""
        if choices := self._logged.choices:
            was_tried = (self._nearby[:, :, None] == np.arange(choices)).any(axis=1)
            return float((decisions.chances(self._probes, self._masks, choices) * ~was_tried).sum(axis=1).mean())
        assert decisions.now is not None
        span = np.maximum(np.ptp(self._logged.action, axis=0), 1e-12)
        gaps = ((self._nearby - decisions.now[self._probes, None]) / span).reshape(*self._nearby.shape[:2], -1)
        return float((np.sqrt((gaps**2).mean(axis=2)).min(axis=1) > NEAR * np.sqrt(gaps.shape[2])).mean())
