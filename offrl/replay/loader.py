"""Batches for a PyTorch loop."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from offrl.data.dataset import Dataset, store_of
from offrl.data.open import as_dataset
from offrl.data.schema.spaces import Columns
from offrl.errors import OffrlError, unknown, whole_number
from offrl.files import PathLike
from offrl.nets.batch import Batch, assemble
from offrl.nets.devices import resolve_device
from offrl.nets.uploads import Uploader
from offrl.replay.prefetching import Prefetcher
from offrl.replay.resident import resident_if_it_fits
from offrl.replay.ring import RingBuffer, table_of
from offrl.replay.samplers import Prioritized, Sampler, check_update, make_sampler
from offrl.replay.table import MOST_FRAMES, map_store
from offrl.replay.windows import Windows
from offrl.seeds import derive_seed

SAMPLERS = ("uniform", "shuffle", "blocks", "prioritized")


class Loader(IterableDataset[Batch]):
    """Batches of n-step windows from a memory-mapped store or a `RingBuffer`. `iter(loader)` never ends.

    `sampler` is one of:

    - `"shuffle"`: each epoch is a fresh permutation of the rows, served in consecutive slices.
    - `"blocks"`: like `"shuffle"`, but it mixes contiguous blocks within a window. For cold or slow disks.
    - `"uniform"`: rows drawn with replacement.
    - `"prioritized"`: rows drawn in proportion to `abs(error) ** alpha`; see `update_priorities`. The
      exponent of the importance weights rises from `beta` to 1 over `beta_batches` batches.

    With `frame_stack=k`, an observation has one more axis: the last k of its episode, oldest first.

    Under `torch.utils.data.DataLoader(loader, batch_size=None, num_workers=k)`, the workers share out one stream.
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
        data = data if isinstance(data, RingBuffer) else as_dataset(data)
        self._table = table = table_of(data) if isinstance(data, RingBuffer) else map_store(store_of(data))
        window = whole_number("n_step", n_step), float(gamma), int(frame_stack)
        self._windows, self._uploader = Windows(table, *window), Uploader(self._device)
        self._resident = None if isinstance(data, RingBuffer) else resident_if_it_fits(table, *window, self._device)
        self._data, self._sampler_name = data, sampler
        self._priorities = float(alpha), float(beta), whole_number("beta_batches", beta_batches)
        self._worker: Any = None  # of a DataLoader, if this copy runs in one
        self._passes = 0
        self._begin("sampler")
        # Reading ahead spreads the cost of a call, but would miss new rows and new priorities.
        is_fixed = not isinstance(data, RingBuffer) and sampler != "prioritized"
        self._ahead = self._windows.batches_at_once(self._batch_size) if is_fixed else 1

    def _begin(self, *purpose: str | int) -> None:
        self._sampler, self._prefetcher = self._stream(self._sampler_name, *purpose)
        self._ready: list[Batch] = []  # the next is last

    def _stream(self, name: str, *purpose: str | int) -> tuple[Sampler, Prefetcher]:
        sampler = make_sampler(name, self._table, derive_seed(self._seed, *purpose), *self._priorities)
        return sampler, Prefetcher(self._table, sampler, self._windows.n_step, self._windows.frame_stack)

    def __getstate__(self) -> dict[str, Any]:
        """A store travels as its path, and is mapped again."""
        windows = self._windows
        usual = (
            self._data,
            self._batch_size,
            windows.n_step,
            windows.gamma,
            self._sampler_name,
            self._device,
            self._seed,
        )
        rest = dict(zip(("alpha", "beta", "beta_batches"), self._priorities, strict=True))
        return {
            "arguments": (usual, rest | {"frame_stack": windows.frame_stack}),
            "fingerprint": self._data.fingerprint if isinstance(self._data, Dataset) else None,
            "place": (self._sampler.state(), self._epochs, self._ready),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        usual, rest = state["arguments"]
        if isinstance(data := usual[0], Dataset) and data.fingerprint != state["fingerprint"]:
            raise OffrlError(f"{data.path} has changed since its loader was made. Make a new loader.")
        Loader.__init__(self, *usual, **rest)
        sampler, self._epochs, self._ready = state["place"]
        self._sampler.restore(sampler)

    def __len__(self) -> int:
        """The number of batches in an epoch."""
        return -(-len(self._table) // self._batch_size)

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:
            self._begin_in_worker()
        while True:
            yield self.sample()

    def sample(self) -> Batch:
        """The sampler's next batch. It is always full: with `"shuffle"` it may span two epochs."""
        if get_worker_info() is not self._worker:
            self._begin_in_worker()
        if not self._ready:
            if len(self._table) == 0:
                raise OffrlError("The buffer is empty. Add a transition before sampling.")
            self._ready = self._draw(self._sampler, self._prefetcher, self._rows_at_once())[::-1]
        return self._ready.pop()

    def epoch(self) -> Iterator[Batch]:
        """Each row once, in a fresh random order, whatever the sampler. The last batch may be short."""
        if get_worker_info() is not self._worker:
            self._begin_in_worker()
        self._epochs += 1
        shared = () if self._worker is None else (self._worker.seed - self._worker.id,)
        stream = self._stream("blocks" if self._sampler_name == "blocks" else "shuffle", "epoch", self._epochs, *shared)
        rows, at_once = len(self._table), self._rows_at_once()
        for start in range(0, rows, at_once):
            yield from self._draw(*stream, min(at_once, rows - start))

    def update_priorities(self, index: Any, error: Any) -> None:
        """Set the priorities of a batch's rows, `batch.index`, from their errors, such as TD errors."""
        if not isinstance(self._sampler, Prioritized):
            raise OffrlError('This loader has no priorities. Make it with sampler="prioritized".')
        index, error = _as_vector(index), _as_vector(error).astype(np.float64)
        if len(index) != len(error):
            raise OffrlError(f"There are {len(index)} indices and {len(error)} errors. Pass one error a row.")
        in_range = finite = False
        if index.dtype.kind in "iu":
            in_range, finite = check_update(index := index.astype(np.int64), error, len(self._table))
        if not in_range:
            raise OffrlError(f"index must hold whole numbers from 0 to {len(self._table) - 1}.")
        if not finite:
            raise OffrlError("An error is NaN or infinite, so it cannot be a priority. Has training diverged?")
        self._sampler.update(index, error)

    def _begin_in_worker(self) -> None:
        """All workers draw the same stream. New ones get a new seed from PyTorch, and persistent ones count passes."""
        if isinstance(self._data, RingBuffer):
            raise OffrlError("A DataLoader's workers would not see rows that are added to a buffer. Use num_workers=0.")
        if isinstance(self._sampler, Prioritized):
            raise OffrlError("A DataLoader's workers would not see new priorities. Use num_workers=0.")
        if self._device.type != "cpu":
            raise OffrlError(f'A DataLoader\'s workers cannot use {self._device}. Use device="cpu", or num_workers=0.')
        self._worker, self._passes = get_worker_info(), self._passes + 1
        self._begin("workers", self._worker.seed - self._worker.id, self._passes)

    def _rows_at_once(self) -> int:
        return self._ahead * self._batch_size * (1 if self._worker is None else self._worker.num_workers)

    def _draw(self, sampler: Sampler, prefetcher: Prefetcher, count: int) -> list[Batch]:
        prefetcher.expect(count)
        index, weight = sampler.draw(count)
        if self._worker is not None:
            own = np.arange(count) // self._batch_size % self._worker.num_workers == self._worker.id
            index, weight = index[own], weight[own]
        return self._batches(index, weight) if len(index) else []

    def _batches(self, index: np.ndarray, weight: np.ndarray) -> list[Batch]:
        if self._resident:
            tensors = self._resident.read(index, weight)
        else:
            fields: Columns = self._windows.read(index) | {"weight": weight}
            is_cpu = self._device.type == "cpu"
            tensors = {k: torch.from_numpy(v) for k, v in fields.items()} if is_cpu else self._uploader.send(fields)
        schema, size = self._table.schema, self._batch_size
        if len(index) <= size:
            return [assemble(schema, tensors)]
        # The parts do not overlap, so autograd need not track them as views, which is slower.
        parts = {name: tensor.unsafe_split(size) for name, tensor in tensors.items()}
        if "obs" in parts and "action" in parts:  # nothing is nested
            return list(map(Batch, *(parts[name] for name in Batch.__match_args__ if name in parts)))
        return [assemble(schema, dict(zip(parts, part, strict=True))) for part in zip(*parts.values(), strict=True)]


def _as_vector(values: Any) -> np.ndarray:
    return (values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)).ravel()
