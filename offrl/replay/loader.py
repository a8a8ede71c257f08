"""Batches for a PyTorch loop."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from offrl.data.dataset import Dataset, store_of
from offrl.data.opening import as_dataset
from offrl.data.spaces import Columns
from offrl.errors import OffrlError, unknown, whole_number
from offrl.files import PathLike
from offrl.nets.batch import Batch, assemble
from offrl.nets.devices import resolve_device
from offrl.nets.uploads import Uploader
from offrl.replay.resident import resident_if_it_fits
from offrl.replay.ring import RingBuffer, table_of
from offrl.replay.samplers import Prioritized, Shuffle, make_sampler
from offrl.replay.table import MOST_FRAMES, map_store
from offrl.replay.windows import Windows
from offrl.seeds import derive_seed

SAMPLERS = ("uniform", "shuffle", "prioritized")


class Loader:
    """Batches of n-step windows from a memory-mapped store or a `RingBuffer`. `iter(loader)` never ends.

    `sampler` is one of:

    - `"shuffle"`: each epoch is a fresh permutation of the rows, served in consecutive slices.
    - `"uniform"`: rows drawn with replacement.
    - `"prioritized"`: rows drawn in proportion to `abs(error) ** alpha`; see `update_priorities`. The
      exponent of the importance weights rises from `beta` to 1 over `beta_batches` batches.

    With `frame_stack=k`, an observation has one more axis: the last k of its episode, oldest first.
    """

    def __init__(
        self,
        data: Dataset | RingBuffer | PathLike,
        batch_size: int = 256,
        n_step: int = 1,
        gamma: float = 0.99,
        sampler: str = "shuffle",
        device: str | torch.device = "cpu",
        seed: int = 0,
        *,
        frame_stack: int = 1,
        alpha: float = 0.6,
        beta: float = 0.4,
        beta_batches: int = 100_000,
    ) -> None:
        if sampler not in SAMPLERS:
            raise unknown("sampler", sampler, SAMPLERS)
        for name, value in [("gamma", gamma), ("alpha", alpha), ("beta", beta)]:
            if not 0 <= value <= 1:
                raise OffrlError(f"{name} must be between 0 and 1, not {value}.")
        if whole_number("frame_stack", frame_stack) > MOST_FRAMES:
            raise OffrlError(f"frame_stack must be at most {MOST_FRAMES}, not {frame_stack}.")
        self._batch_size, self._device = whole_number("batch_size", batch_size), resolve_device(device)
        self._seed, self._epochs = whole_number("seed", seed, 0), 0
        self._table = table = table_of(data) if isinstance(data, RingBuffer) else map_store(store_of(as_dataset(data)))
        self._windows = Windows(table, whole_number("n_step", n_step), float(gamma), int(frame_stack))
        window, self._uploader = (int(n_step), float(gamma), int(frame_stack)), Uploader(self._device)
        self._resident = None if isinstance(data, RingBuffer) else resident_if_it_fits(table, *window, self._device)
        key, beta_batches = derive_seed(self._seed, "sampler"), whole_number("beta_batches", beta_batches)
        self._sampler = make_sampler(sampler, table, key, float(alpha), float(beta), beta_batches)
        # Reading ahead spreads the cost of a call, but would miss new rows and new priorities.
        is_fixed = not isinstance(data, RingBuffer) and sampler != "prioritized"
        self._ahead = self._windows.batches_at_once(self._batch_size) if is_fixed else 1
        self._ready: Iterator[Batch] = iter(())

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return -(-len(self._table) // self._batch_size)

    def __iter__(self) -> Iterator[Batch]:
        while True:
            yield self.sample()

    def sample(self) -> Batch:
        """The sampler's next batch. It is always full: with `"shuffle"` it may span two epochs."""
        if (batch := next(self._ready, None)) is None:
            if len(self._table) == 0:
                raise OffrlError("The buffer is empty. Add a transition before sampling.")
            self._ready = self._batches(*self._sampler.draw(self._ahead * self._batch_size))
            batch = next(self._ready)
        return batch

    def epoch(self) -> Iterator[Batch]:
        """Each row once, in a fresh random order, whatever the sampler. The last batch may be short."""
        self._epochs += 1
        shuffle = Shuffle(self._table, derive_seed(self._seed, "epoch", self._epochs))
        rows, at_once = len(self._table), self._ahead * self._batch_size
        for start in range(0, rows, at_once):
            yield from self._batches(*shuffle.draw(min(at_once, rows - start)))

    def update_priorities(self, index: Any, error: Any) -> None:
        """Set the priorities of a batch's rows, `batch.index`, from their errors, such as TD errors."""
        if not isinstance(self._sampler, Prioritized):
            raise OffrlError('This loader has no priorities. Make it with sampler="prioritized".')
        index, error = _as_vector(index), _as_vector(error)
        if len(index) != len(error):
            raise OffrlError(f"There are {len(index)} indices and {len(error)} errors. Pass one error a row.")
        if index.dtype.kind not in "iu" or ((index < 0) | (index >= len(self._table))).any():
            raise OffrlError(f"index must hold whole numbers from 0 to {len(self._table) - 1}.")
        if not np.isfinite(error).all():
            raise OffrlError("An error is NaN or infinite, so it cannot be a priority. Has training diverged?")
        self._sampler.update(index.astype(np.int64), error)

    def _batches(self, index: np.ndarray, weight: np.ndarray) -> Iterator[Batch]:
        if self._resident:
            tensors = self._resident.read(index, weight)
        else:
            fields: Columns = self._windows.read(index) | {"weight": weight}
            is_cpu = self._device.type == "cpu"
            tensors = {k: torch.from_numpy(v) for k, v in fields.items()} if is_cpu else self._uploader.send(fields)
        if len(index) <= self._batch_size:
            return iter([assemble(self._table.schema, tensors)])
        parts = zip(*(tensor.split(self._batch_size) for tensor in tensors.values()), strict=True)
        return (assemble(self._table.schema, dict(zip(tensors, part, strict=True))) for part in parts)


def _as_vector(values: Any) -> np.ndarray:
    return np.ravel(values.numpy(force=True) if isinstance(values, torch.Tensor) else values)
