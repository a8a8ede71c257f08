"""A store's table in a device's memory, and the windows of `windows.py` gathered there."""

import math
import os
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from offrl.data.schema.spaces import Columns
from offrl.errors import OffrlError
from offrl.nets import devices
from offrl.nets.uploads import Uploader
from offrl.replay.table import Table
from offrl.replay.windows import Windows, delivered, delivered_dtype

FREE_SHARE = 0.5  # of a GPU's free memory that a dataset may take; the rest is for batches and activations
Recode = Callable[[Columns], np.ndarray]


class Resident:
    """Holds a copy of a table on a device, and gathers batches from it there.

    It is not for a ring buffer: it copies the table once, and relies on every episode having ended. In the copy,
    each episode's final observation follows all the rows. `recode` turns the action columns into the one column
    `action`, row by row, on their way to the device.
    """

    def __init__(self, windows: Windows, device: torch.device, recode: Recode | None = None) -> None:
        table = windows.table
        self._rows = len(table)
        self._device = device
        self._uploader = Uploader(device)
        self._observed = list(table.schema.observed())
        self._actions = list(table.schema.actions())
        self._columns: dict[str, Tensor] = {}
        dtypes = _dtypes(table)
        if recode:
            action_dtypes = {name: dtypes.pop(name) for name in self._actions}
            self._columns["action"] = _copy(_recoded_blocks(table, action_dtypes, recode), len(table), device)
            self._actions = ["action"]
        for name, dtype in dtypes.items():
            self._columns[name] = _copy(_blocks(windows, name, dtype), _length(table, name), device)
        self._scaling = windows.scaling
        self._columns["reward"] += self._scaling.shift
        self._episode_edges = torch.as_tensor(np.concatenate([[0], table.ends]).astype(np.int64), device=device)

        longest_episode = int(np.diff(table.ends, prepend=0).max())
        longest_window = min(windows.n_step, longest_episode)
        powers = np.cumprod([1.0] + [windows.gamma] * longest_window)
        self._reward_factors = powers[:-1].tolist()
        self._discounts = torch.as_tensor(powers, device=device)  # by a window's length

        self._frame_ages: Tensor | None = None  # how many steps back each stacked frame lies, oldest first
        if windows.frame_stack > 1:
            self._frame_ages = torch.arange(windows.frame_stack - 1, -1, -1, device=device)

    def read(self, index: np.ndarray, weight: np.ndarray) -> dict[str, Tensor]:
        """Gather the fields of a `Batch`, for the rows at these positions."""
        fields = self._uploader.send({"index": index, "weight": weight})
        columns = self._columns

        # A window runs from `row` to `last`, within an episode that runs from `start` to before `end`.
        row = fields["index"]
        episode = torch.searchsorted(self._episode_edges, row, right=True) - 1
        start = self._episode_edges[episode]
        end = self._episode_edges[episode + 1]
        after = torch.minimum(row + len(self._reward_factors), end)
        last = after - 1
        goes_on = after < end
        final = self._rows + episode  # where the episode's final observation lies

        total = torch.zeros(len(row), dtype=torch.float64, device=self._device)
        for k, factor in enumerate(self._reward_factors):  # in the host's order, so that rounding is the same
            step = row + k
            total += torch.where(step < after, factor * columns["reward"][torch.minimum(step, last)], 0.0)
        discount = self._discounts[after - row].masked_fill(columns["terminated"][last], 0.0)
        fields["reward"] = self._scaling.to_learner(total, discount).float()
        fields["has_next_action"] = goes_on
        fields["truncated"] = columns["truncated"][last]
        fields["discount"] = discount.float()

        # Each of these is (2, B): the rows of a field, and those of its `next_` field.
        state_rows = torch.stack([row, torch.where(goes_on, after, final)])
        action_rows = torch.stack([row, torch.where(goes_on, after, row)])
        frame_rows = state_rows
        if self._frame_ages is not None:
            frame_rows = torch.stack([row, after]).unsqueeze(2) - self._frame_ages  # (2, B, frames)
            frame_rows = torch.maximum(frame_rows, start.unsqueeze(1))
            frame_rows = torch.where(frame_rows == end.unsqueeze(1), final.unsqueeze(1), frame_rows)

        for name in self._observed:
            rows = state_rows if name == "action_mask" else frame_rows
            fields[name], fields[f"next_{name}"] = columns[name][rows].unbind()
        for name in self._actions:
            fields[name], fields[f"next_{name}"] = columns[name][action_rows].unbind()
        return fields


def resident_if_it_fits(windows: Windows, device: torch.device, recode: Recode | None = None) -> Resident | None:
    """Copy a table to `device`, if that is a GPU with room for it."""
    if not devices.is_cuda(device) or device_bytes(windows.table) > _room(device):
        return None
    try:
        return Resident(windows, device, recode)
    except torch.OutOfMemoryError:
        return None


def device_bytes(table: Table) -> int:
    """Count the bytes that a table would take on a device."""
    total = len(table.ends) * np.dtype(np.int64).itemsize
    for name, dtype in _dtypes(table).items():
        total += _length(table, name) * math.prod(table.columns[name].shape) * dtype.itemsize
    return total


def _room(device: torch.device) -> float:
    """Return how many bytes a dataset may take on a GPU."""
    limit = os.environ.get("OFFRL_GPU_DATA_GB")
    if not limit:
        free, _ = torch.cuda.mem_get_info(device)
        return FREE_SHARE * free
    try:
        return float(limit) * 1e9
    except ValueError:
        raise OffrlError(f'OFFRL_GPU_DATA_GB is "{limit}". Set it to a number of gigabytes, or unset it.') from None


def _dtypes(table: Table) -> dict[str, np.dtype]:
    """Name the columns that go to the device, with the dtype that each has there."""
    leaves = table.schema.observed() | table.schema.actions()
    outcomes = {"reward": np.dtype(np.float64), "terminated": np.dtype(bool), "truncated": np.dtype(bool)}
    return {name: delivered_dtype(name, leaf) for name, leaf in leaves.items()} | outcomes


def _length(table: Table, name: str) -> int:
    """Count a column's rows on the device, where final observations join it."""
    if name in table.schema.observed():
        return len(table) + len(table.ends)
    return len(table)


def _blocks(windows: Windows, name: str, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yield a column's rows and then its final observations, in blocks, as they are delivered."""
    table = windows.table
    sources = [table.columns[name]]
    if name in table.schema.observed():
        sources.append(table.columns[f"final_{name}"])
    for source in sources:
        for block in source.blocks():
            yield delivered(block, dtype, windows.origins.get(name))


def _recoded_blocks(table: Table, dtypes: dict[str, np.dtype], recode: Recode) -> Iterator[np.ndarray]:
    """Yield what `recode` makes of the columns that have these `dtypes`, in blocks."""
    size = min(table.columns[name].block_rows() for name in dtypes)
    for blocks in zip(*(table.columns[name].blocks(size) for name in dtypes), strict=True):
        yield recode({name: delivered(block, dtypes[name], None) for name, block in zip(dtypes, blocks, strict=True)})


def _copy(blocks: Iterator[np.ndarray], length: int, device: torch.device) -> Tensor:
    """Copy `length` rows to a device block by block, so that the host never holds them all."""
    whole = None  # its shape and dtype are known only from a block
    done = 0
    for block in blocks:
        rows = torch.from_numpy(block.copy())  # PyTorch takes no read-only map
        if whole is None:
            whole = torch.empty((length, *rows.shape[1:]), dtype=rows.dtype, device=device)
        whole[done : done + len(rows)].copy_(rows)
        done += len(rows)
    assert whole is not None and done == len(whole)
    return whole
