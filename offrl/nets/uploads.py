"""Sending arrays to a GPU while it works on the ones before."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offrl.nets import devices


class _Slot:
    """One set of pinned buffers, and the events that say when it may be used again."""

    def __init__(self) -> None:
        self.pinned: dict[str, Tensor] = {}
        self.copied = torch.cuda.Event()
        self.released = torch.cuda.Event()  # follows the work on what this slot last sent


class Uploader:
    """Sends to a GPU through two sets of pinned buffers in turn, on its own stream. Other devices get a plain copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_cpu = device.type == "cpu"
        self._stream = torch.cuda.Stream(device) if devices.is_cuda(device) else None
        self._slots = [_Slot(), _Slot()] if self._stream is not None else []

    def send(self, fields: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return tensors of the same types, for use on the current stream, which last as long as they are kept.

        `fields` are arrays or, for a GPU, also tensors that are there already.
        """
        if self._stream is None:
            tensors = {name: torch.from_numpy(values) for name, values in fields.items()}
            return tensors if self._is_cpu else {name: tensor.to(self._device) for name, tensor in tensors.items()}
        if all(isinstance(values, Tensor) for values in fields.values()):
            return dict(fields)
        self._slots.reverse()
        slot, previous = self._slots
        current = torch.cuda.current_stream(self._device)
        slot.copied.synchronize()  # only the copy before last, which may still be reading these buffers
        staged = {
            name: self._stage(slot, name, values) for name, values in fields.items() if isinstance(values, np.ndarray)
        }
        # A copy overlaps the work on the previous one and no earlier work, or copies would pile up on the device.
        previous.released.record(current)
        self._stream.wait_event(slot.released)
        with torch.cuda.stream(self._stream):
            sent = {
                name: torch.empty(part.shape, dtype=part.dtype, device=self._device).copy_(part, non_blocking=True)
                for name, part in staged.items()
            }
        slot.copied.record(self._stream)
        current.wait_event(slot.copied)
        for tensor in sent.values():
            tensor.record_stream(current)  # or the allocator would hand it to the next copy while it is being read
        return {name: values if isinstance(values, Tensor) else sent[name] for name, values in fields.items()}

    def _stage(self, slot: _Slot, name: str, values: np.ndarray) -> Tensor:
        """Copy `values` into the pinned buffer for `name`, which grows if it must."""
        dtype = torch_dtype(values.dtype)
        buffer = slot.pinned.get(name)
        if buffer is None or buffer.dtype != dtype or len(buffer) < values.size:
            buffer = slot.pinned[name] = torch.empty(values.size, dtype=dtype, pin_memory=self._device.type == "cuda")
        part = buffer[: values.size].view(values.shape)
        np.copyto(part.numpy(), values)
        return part


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
