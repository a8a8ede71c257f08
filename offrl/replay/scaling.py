"""The change of units between rewards as they were logged and as a learner sees them."""

import math
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

Values = TypeVar("Values", float, np.ndarray, Tensor)


@dataclass
class RewardScaling:
    """Each reward gets `shift` added. Of a value V of those rewards, a learner then learns `(V - centre) * scale`.

    For that, a window's reward loses `centre * (1 - discount)`: shaping by a constant potential (Ng et al., 1999),
    which ranks policies as before, however their episodes end. Streams read the fields anew for every batch.
    """

    shift: float = 0.0
    scale: float = 1.0
    centre: float = 0.0
    offset_limit: float = math.inf
    """The most of `centre` that counts towards the size of values."""

    def to_learner(self, values: Values, discount: Values) -> Values:
        """Convert sums of shifted rewards, each of which a value follows with this `discount`."""
        return (values - self.centre * (1 - discount)) * self.scale

    @property
    def limited_centre(self) -> float:
        return min(max(self.centre, -self.offset_limit), self.offset_limit)

    def to_user(self, values: Values) -> Values:
        """Convert a learner's values to the rewards' own units."""
        return values / self.scale + self.centre
