"""Turns the ids of a log's labels into what a network takes, also for a label that is missing or new."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from offrl.data.schema.encoding import NO_LABEL, Field

MOST_ONE_HOT = 256  # labels of a column, unless a run's settings say otherwise
HIDDEN_EVERY = 16  # of so many rows in training, one has an embedded column's label hidden


class OneHotLabel(nn.Module):
    """Encodes one column as a one-hot vector, which has a place for `NO_LABEL` if the column had gaps.

    Any other id gives `stand_in`: that place, or else each label's share of the rows that were observed.
    """

    ids: Tensor
    counts: Tensor
    stand_in: Tensor

    def __init__(self, field: Field) -> None:
        super().__init__()
        self._has_gaps = field.has_gaps
        self._first = NO_LABEL if field.has_gaps else 0
        ids = torch.arange(self._first, len(field.labels or ()))
        even_shares = torch.ones(len(ids)) / len(ids)
        self.register_buffer("ids", ids, persistent=False)
        self.register_buffer("counts", torch.zeros(len(ids), dtype=torch.float64))
        self.register_buffer("stand_in", (ids == NO_LABEL).float() if field.has_gaps else even_shares)

    def forward(self, ids: Tensor) -> Tensor:
        is_known = (ids >= self._first) & (ids < self._first + len(self.ids))
        return torch.where(is_known, (ids == self.ids).float(), self.stand_in)

    def observe(self, ids: np.ndarray) -> None:
        if not self._has_gaps:
            self.counts += torch.as_tensor(np.bincount(ids, minlength=len(self.ids)))
            self.stand_in.copy_(self.counts / self.counts.sum())


class SeenLabel(nn.Module):
    """Turns the ids of one column's `unseen` labels into `NO_LABEL`, as nothing was learned about them."""

    is_seen: Tensor

    def __init__(self, field: Field) -> None:
        super().__init__()
        is_seen = torch.ones(len(field.labels or ()), 1)
        is_seen[list(field.unseen)] = 0
        self.register_buffer("is_seen", is_seen, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        is_listed = (ids >= 0) & (ids < len(self.is_seen))
        is_seen = nn.functional.embedding(torch.where(is_listed, ids, 0), self.is_seen)  # (..., 1, 1)
        return torch.where(is_seen[..., 0] > 0, ids, NO_LABEL)


class Labels(nn.Module):
    """Encodes a log's text columns: as one-hot vectors side by side, but for those with over `most_one_hot` labels.

    If there are such columns, it gives a dict. That has the others' vectors as `one_hot`, and as `rows` each of their
    labels' row in an embedding, which a network has to learn. Row 0 is for no label.
    """

    def __init__(self, fields: Sequence[Field], most_one_hot: float) -> None:
        super().__init__()
        self._fields = list(fields)
        self._sizes = [len(field.labels or ()) for field in fields]
        self._embedded = [column for column, size in enumerate(self._sizes) if size > most_one_hot]
        self.one_hot = nn.ModuleDict(
            {str(column): OneHotLabel(field) for column, field in enumerate(fields) if column not in self._embedded}
        )
        self.seen = nn.ModuleDict(
            {str(column): SeenLabel(field) for column, field in enumerate(fields) if field.unseen}
        )

    @property
    def embeds(self) -> bool:
        """Whether any column goes to an embedding."""
        return bool(self._embedded)

    def forward(self, ids: Tensor) -> Tensor | dict[str, Tensor]:
        return self.encode(self.hide_unseen(ids))

    def hide_unseen(self, ids: Tensor) -> Tensor:
        if not self.seen:
            return ids
        columns = list(ids.long().split(1, dim=-1))
        for name, part in self.seen.items():
            columns[int(name)] = part(columns[int(name)])
        return torch.cat(columns, dim=-1)

    def encode(self, ids: Tensor) -> Tensor | dict[str, Tensor]:
        columns = ids.long().split(1, dim=-1)
        encoded = {}
        if self.one_hot:
            encoded["one_hot"] = torch.cat([part(columns[int(name)]) for name, part in self.one_hot.items()], dim=-1)
        if not self._embedded:
            return encoded["one_hot"]

        rows = []
        first_row = 1
        for column in self._embedded:
            is_known = (columns[column] >= 0) & (columns[column] < self._sizes[column])
            rows.append(torch.where(is_known, columns[column] + first_row, 0))
            first_row += self._sizes[column]
        return encoded | {"rows": torch.cat(rows, dim=-1)}

    def example(self, shape: torch.Size) -> Tensor | dict[str, Tensor]:
        """Encode each column's last label, seen or not, in rows of this `shape`."""
        return self.encode((torch.tensor(self._sizes) - 1).expand(shape))

    def hide_some(self, ids: Tensor) -> Tensor:
        """Hide some labels of each embedded column that has no gaps, so that training meets rows with no label.

        A batch's rows come in a random order, so hiding those at fixed places needs no random numbers.
        """
        hidden = [column for column in self._embedded if not self._fields[column].has_gaps]
        if not hidden:
            return ids
        columns = list(ids.split(1, dim=-1))
        for turn, column in enumerate(hidden):
            place = HIDDEN_EVERY - 1 - turn % (HIDDEN_EVERY - 1)  # never 0, which a batch of one would always hide
            columns[column] = columns[column].clone()
            columns[column][place::HIDDEN_EVERY].fill_(NO_LABEL)
        return torch.cat(columns, dim=-1)

    def observe(self, rows: np.ndarray) -> None:
        for name, part in self.one_hot.items():
            assert isinstance(part, OneHotLabel)
            part.observe(rows[:, int(name)])
