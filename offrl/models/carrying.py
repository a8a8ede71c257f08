"""Carrying weights over to a learner that has other copies of its networks than the one which saved them."""

import re
from collections.abc import Mapping, Set

import torch
from torch import Tensor

SETTLED = 1e6  # moves, after which an average is as slow as it gets
_COPY = re.compile(r"^learner\.(target|averaged)_(\w+)\.network\.")


def with_copies(weights: Mapping[str, Tensor], wanted: Set[str]) -> dict[str, Tensor]:
    """Return `weights`, with each `wanted` tensor of a `target_x` or `averaged_x` that they lack taken from `x`.

    An `averaged_x` that is not wanted takes the place of `x`, because it is what the policy acted with.
    """
    filled = dict(weights)
    for name in weights.keys() - wanted:
        if name.startswith("learner.averaged_"):
            filled[_original(name)] = weights[name]
    for name in wanted - weights.keys():
        if _original(name) in filled:
            filled[name] = filled[_original(name)]
        elif name.startswith("learner.averaged_") and name.endswith(".moves_made"):
            filled[name] = torch.tensor(SETTLED)
    return filled


def _original(name: str) -> str:
    return _COPY.sub(r"learner.\2.", name)
