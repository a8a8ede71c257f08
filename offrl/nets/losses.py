"""Losses with one value for each row, so that rows can be weighted or left out."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from offrl.errors import OffrlError

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]
LOSSES: dict[str, Loss] = {
    "mse": partial(functional.mse_loss, reduction="none"),
    "huber": partial(functional.huber_loss, reduction="none"),
}


def row_loss(loss: str | Loss) -> Loss:
    """Return a loss with a value for each row, from its name or from the user's function of (prediction, target).

    A function that averages over rows itself is applied to one row at a time.
    """
    if isinstance(loss, str):
        return LOSSES[loss]
    shape = loss(torch.zeros(2), torch.ones(2)).shape
    if shape not in ((), (2,)):
        raise OffrlError(f"loss gives the shape {tuple(shape)} for 2 rows. Return one value a row, or their mean.")
    if shape:
        # Wrapped, or a loss that is an nn.Module would become part of the learner and of its checkpoints.
        return lambda prediction, target: loss(prediction, target)
    return lambda prediction, target: torch.vmap(loss)(prediction.unsqueeze(1), target.unsqueeze(1))
