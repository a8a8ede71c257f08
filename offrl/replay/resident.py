"""A store's table in a device's memory, and the windows of `windows.py` gathered there."""

import os
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from offrl.errors import OffrlError
from offrl.nets import devices
from offrl.nets.uploads import Uploader
from offrl.replay.table import Table
from offrl.replay.windows import Windows, delivered_dtype

FREE_SHARE = 0.5  # of a GPU's free memory that a dataset may take; the rest is for batches and activations
Recode = Callable[[np.ndarray], np.ndarray]


class Resident:
    """Not for a ring buffer: it copies the table once, and relies on every episode having ended.

    `recode` changes the actions, row by row, on their way to the device.
    """

    def __init__(self, windows: Windows, device: torch.device, recode: Recode | None = None) -> None:
        table = windows.table
        self._rows, self._device, self._uploader = len(table), device, Uploader(device)
        self._columns = {
            name: _copy(table, name, dtype, device, recode if name in table.schema.actions() else None)
            for name, dtype in _dtypes(table).items()
        }
        self._observed, self._actions = list(table.schema.observed()), list(table.schema.actions())
        self._bounds = torch.as_tensor(np.concatenate([[0], table.ends]).astype(np.int64), device=device)
        longest = min(windows.n_step, int(np.diff(table.ends, prepend=0).max()))
        powers = np.cumprod([1.0, *[windows.gamma] * longest])
        self._factors = powers[:-1].tolist()
        self._discounts = torch.as_tensor(powers.astype(np.float32), device=device)
        self._back = torch.arange(windows.frame_stack - 1, -1, -1, device=device) if windows.frame_stack > 1 else None

    def read(self, index: np.ndarray, weight: np.ndarray) -> dict[str, Tensor]:
        """The fields of a `Batch`, for the rows at these positions."""
        fields = self._uploader.send({"index": index, "weight": weight})
        row, columns = fields["index"], self._columns
        episode = torch.searchsorted(self._bounds, row, right=True) - 1
        start, end = self._bounds[episode], self._bounds[episode + 1]
        after = torch.minimum(row + len(self._factors), end)
        last, goes_on, final = after - 1, after < end, self._rows + episode

        total = torch.zeros(len(row), dtype=torch.float64, device=self._device)
        for k, factor in enumerate(self._factors):  # in the host's order, so that rounding is the same
            step = row + k
            total += torch.where(step < after, factor * columns["reward"][torch.minimum(step, last)], 0.0)
        fields |= {"reward": total.float(), "has_next_action": goes_on, "truncated": columns["truncated"][last]}
        fields["discount"] = self._discounts[after - row].masked_fill(columns["terminated"][last], 0.0)

        states = frames = torch.stack([row, torch.where(goes_on, after, final)])
        if self._back is not None:
            frames = torch.maximum(torch.stack([row, after]).unsqueeze(2) - self._back, start.unsqueeze(1))
            frames = torch.where(frames == end.unsqueeze(1), final.unsqueeze(1), frames)
        acted = torch.stack([row, torch.where(goes_on, after, row)])
        for name in self._observed:
            fields[name], fields[f"next_{name}"] = columns[name][states if name == "action_mask" else frames].unbind()
        for name in self._actions:
            fields[name], fields[f"next_{name}"] = columns[name][acted].unbind()
        return fields


def resident_if_it_fits(windows: Windows, device: torch.device, recode: Recode | None = None) -> Resident | None:
    if not devices.is_cuda(device) or device_bytes(windows.table) > _room(device):
        return None
    try:
        return Resident(windows, device, recode)
    except torch.OutOfMemoryError:
        return None


def device_bytes(table: Table) -> int:
    return 8 * len(table.ends) + sum(
        _length(table, name) * int(np.prod(table.columns[name].shape)) * dtype.itemsize
        for name, dtype in _dtypes(table).items()
    )


def _room(device: torch.device) -> float:
    if not (limit := os.environ.get("OFFRL_GPU_DATA_GB")):
        return FREE_SHARE * torch.cuda.mem_get_info(device)[0]
    try:
        return float(limit) * 1e9
    except ValueError:
        raise OffrlError(f'OFFRL_GPU_DATA_GB is "{limit}". Set it to a number of gigabytes, or unset it.') from None


def _dtypes(table: Table) -> dict[str, np.dtype]:
    leaves = table.schema.observed() | table.schema.actions()
    flags = {"reward": np.dtype(np.float64), "terminated": np.dtype(bool), "truncated": np.dtype(bool)}
    return {name: delivered_dtype(name, leaf) for name, leaf in leaves.items()} | flags


def _length(table: Table, name: str) -> int:
    return len(table) + (len(table.ends) if name in table.schema.observed() else 0)


def _copy(table: Table, name: str, dtype: np.dtype, device: torch.device, recode: Recode | None) -> Tensor:
    """A column and then its final observations, block by block, so that the host never holds it all."""
    whole, done = None, 0
    for part in (name, f"final_{name}") if name in table.schema.observed() else (name,):
        for block in table.columns[part].blocks():
            rows = torch.from_numpy(recode(block.astype(dtype)) if recode else block.astype(dtype))
            if whole is None:
                whole = torch.empty((_length(table, name), *rows.shape[1:]), dtype=rows.dtype, device=device)
            whole[done : done + len(rows)].copy_(rows)
            done += len(rows)
    assert whole is not None and done == len(whole)
    return whole
