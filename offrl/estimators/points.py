"""Turns logged states into vectors of standardised features, so that they can be compared."""

import numpy as np
import torch
from torch import Tensor

from offrl.data.schema import spaces
from offrl.estimators.logged import Logged
from offrl.nets.networks import tensors_of
from offrl.nets.preprocess import Preprocess

MOST_VALUES = 1 << 24  # of the sample
MOST_ROWS = 50_000
FEWEST_ROWS = 400
FARTHEST = 6.0  # standard deviations


class Points:
    """Standardises by a random `sample` of the rows.

    Columns of too many labels for one-hot vectors do not count, as hardly any two rows would agree in them.
    """

    def __init__(self, logged: Logged, rng: np.random.Generator) -> None:
        self._space = logged.schema.observation_space
        self._preprocess = Preprocess(self._space, 1, normalize=True, encoding=logged.schema.encoding)
        self.width = sum(part[0].numel() for part in tensors_of(self._preprocess.example()))
        self.sample = rng.permutation(len(logged))[: min(max(MOST_VALUES // self.width, FEWEST_ROWS), MOST_ROWS)]
        for _, state in logged.states(self.sample):
            for name, observer in self._preprocess.observers():
                observer.observe(state[name])

    @torch.no_grad()
    def __call__(self, state: spaces.Columns) -> Tensor:
        tensors = {name: torch.from_numpy(part) for name, part in state.items()}
        obs = self._preprocess(spaces.unflatten(self._space, tensors, "obs"))
        parts = [part.flatten(1) * part.is_floating_point() for part in tensors_of(obs)]
        return torch.cat(parts, dim=1).float().clamp(-FARTHEST, FARTHEST)
