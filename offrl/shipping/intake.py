"""The front of a raw export: `RowEncoder` and `Ranges.unfamiliar_features`, on tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from offrl.data.schema.encoding import NO_LABEL
from offrl.data.tables.raw_rows import encoding_of, mask_fields
from offrl.models.ranges import Ranges
from offrl.shipping.graph import Graph

NEW_LABEL = NO_LABEL - 1


class Intake(nn.Module):
    """Turns a table's columns into a graph's observed inputs, and says which rows are unfamiliar.

    It takes a tensor for each of `fields`: float64 numbers, or for text its ids, `NO_LABEL` and `NEW_LABEL`.
    """

    def __init__(self, graph: Graph, ranges: Ranges | None) -> None:
        super().__init__()
        schema = graph.model.schema
        self._space = schema.observation_space
        self._encoding = encoding_of(schema)
        self._masks = mask_fields(schema)
        self._dtypes = {name: torch.from_numpy(np.zeros(0, graph.dtypes[name])).dtype for name in schema.observed()}
        self.far = None if ranges is None else _Far(ranges)
        self.fields = list({field.name: field for field in (*self._masks, *self._encoding.features)}.values())
        self.outputs = [*self._dtypes, "unfamiliar"]
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        rows = inputs[0].shape[0]
        columns = {field.name: part.reshape(rows, -1) for field, part in zip(self.fields, inputs, strict=True)}
        amounts = [field for field in self._encoding.features if field.size]
        texts = self._encoding.texts

        def side_by_side(fields: Any) -> Any:
            return torch.cat([columns[field.name] for field in fields], dim=1) if fields else torch.zeros(rows, 0)

        state: dict[str, Any] = self._encoding.observations(
            self._space, side_by_side(amounts), side_by_side(texts).clamp(min=NO_LABEL)
        )
        signs = [columns[field.name].isnan() for field in amounts if not field.has_gaps]
        signs += [columns[field.name] < (NO_LABEL if field.has_gaps else 0) for field in texts]
        if self.far:
            signs.append(self.far(state))
        is_unfamiliar = torch.cat([torch.zeros(rows, 1, dtype=torch.bool), *signs], dim=1).any(dim=1)

        if self._masks:
            mask = side_by_side(self._masks) != 0
            state["action_mask"] = mask | ~mask.any(dim=1, keepdim=True)
        return *(state[name].to(dtype) for name, dtype in self._dtypes.items()), is_unfamiliar


class _Far(nn.Module):
    """Gives a column for each way in which a row can be far from the training data. A NaN is never far."""

    low: Tensor
    high: Tensor
    mean: Tensor
    joint: Tensor
    precision: Tensor
    most_square: Tensor

    def __init__(self, ranges: Ranges) -> None:
        super().__init__()
        self._leaves = ranges.leaves
        self.seen = nn.ModuleList(_Unseen(place, ids) for place, ids in ranges.seen.items())
        self.register_buffer("low", torch.tensor(ranges.low - ranges.margin))
        self.register_buffer("high", torch.tensor(ranges.high + ranges.margin))
        self.register_buffer("mean", torch.tensor(ranges.mean))
        self.register_buffer("joint", torch.tensor(ranges.joint, dtype=torch.int64))
        self.register_buffer("precision", torch.tensor(ranges.precision))
        self.register_buffer("most_square", torch.tensor(ranges.most_distance**2, dtype=torch.float64))

    def forward(self, state: dict[str, Tensor]) -> Tensor:
        values = torch.cat([state[name].reshape(state[name].shape[0], -1).double() for name in self._leaves], dim=1)
        signs = [values < self.low, values > self.high, *(unseen(values) for unseen in self.seen)]
        if len(self.joint):
            centred = (values - self.mean).index_select(1, self.joint)
            signs.append((centred @ self.precision * centred).sum(dim=1, keepdim=True) > self.most_square)
        return torch.cat(signs, dim=1)


class _Unseen(nn.Module):
    """Says whether the feature at `place` has another id than these."""

    is_unseen: Tensor

    def __init__(self, place: int, ids: list[int]) -> None:
        super().__init__()
        self._place = place
        self._span = (min(ids) - 1, max(ids) + 1)
        self.register_buffer("is_unseen", torch.tensor(~np.isin(np.arange(min(ids) - 1, max(ids) + 2), ids)))

    def forward(self, values: Tensor) -> Tensor:
        return self.is_unseen[values[:, self._place].long().clamp(*self._span) - self._span[0]][:, None]
