"""Feeding an offline phase from a copy of its dataset on the GPU."""

from typing import Any, cast

import numpy as np
import torch

from offrl.data.schema.spaces import Columns
from offrl.models.model import Model
from offrl.models.settings import ReplaySettings
from offrl.replay.resident import Resident, resident_if_it_fits
from offrl.replay.stream import Source
from offrl.replay.table import Table


class ResidentSource(Source):
    """It draws the same rows as a `Source`. Its fields are tensors, which an updater passes on as they are."""

    def __init__(self, resident: Resident, *usual: Any) -> None:
        super().__init__(*usual)
        self._resident = resident

    def read(self, index: np.ndarray, weight: np.ndarray) -> Columns:
        fields, model = self._resident.read(index, weight), self._model
        if model.schema.has_mask and "action_mask" not in fields:  # the environment has masks, and the data none
            every_action = torch.ones(len(index), model.actions.size, dtype=torch.bool, device=model.device)
            fields["action_mask"] = fields["next_action_mask"] = every_action
        return cast(Columns, fields)


def offline_source(table: Table, model: Model, replay: ReplaySettings, *rest: Any) -> Source:
    """Takes the arguments of `Source`."""
    window = replay.n_step, model.settings.gamma, model.settings.frame_stack
    resident = resident_if_it_fits(table, *window, model.device, model.actions.to_learner)
    return ResidentSource(resident, table, model, replay, *rest) if resident else Source(table, model, replay, *rest)
