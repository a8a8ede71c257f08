"""Batches for a PyTorch loop."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils.collate import default_collate_fn_map

from offrl.data.dataset import Dataset, store_of
from offrl.data.open import as_dataset
from offrl.errors import OffrlError, unknown, whole_number
from offrl.files import PathLike
from offrl.nets.batch import Batch, assemble, assemble_many
from offrl.nets.devices import resolve_device
from offrl.nets.uploads import Uploader
from offrl.replay.ring import RingBuffer, table_of
from offrl.replay.samplers import SAMPLERS, Prioritized, Sampling, check_update
from offrl.replay.stream import Needs, Stream
from offrl.replay.table import MOST_FRAMES, map_store
from offrl.seeds import derive_seed


class Loader(IterableDataset[Batch]):
    """Batches of n-step windows from a memory-mapped store or a `RingBuffer`. `iter(loader)` never ends.

    `sampler` is one of:

    - `"shuffle"`: each epoch is a fresh permutation of the rows, served in consecutive slices.
    - `"blocks"`: like `"shuffle"`, but it mixes contiguous blocks within a window. For cold or slow disks.
    - `"sequential"`: rows in the order that they were logged, again and again.
    - `"uniform"`: rows drawn with replacement.
    - `"prioritized"`: rows drawn in proportion to `abs(error) ** alpha`; see `update_priorities`. The
      exponent of the importance weights rises from `beta` to 1 over `beta_batches` batches.

    With `frame_stack=k`, an observation has one more axis: the last k of its episode, oldest first.

    With `sequence_length=T`, each row is a sequence of T steps of one episode, which begins up to `lookback` steps
    before the drawn row and is padded where the episode ends. `returns_to_go=True` fills in `Batch.return_to_go`.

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
        sequence_length: int | None = None,
        lookback: int = 0,
        returns_to_go: bool = False,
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
        self._batch_size = whole_number("batch_size", batch_size)
        self._device = resolve_device(device)
        self._seed = whole_number("seed", seed, 0)
        needs = Needs(
            rows=self._batch_size,
            n_step=whole_number("n_step", n_step),
            gamma=float(gamma),
            frame_stack=int(frame_stack),
            sequence_length=sequence_length,
            lookback=lookback,
            returns_to_go=returns_to_go,
        )
        key = derive_seed(self._seed, "sampler")
        self._sampling = Sampling(sampler, key, float(alpha), float(beta), whole_number("beta_batches", beta_batches))

        self._data = data = data if isinstance(data, RingBuffer) else as_dataset(data)
        self._table = table_of(data) if isinstance(data, RingBuffer) else map_store(store_of(data))
        self._stream = Stream(self._table, needs, self._sampling, device=self._device)
        self._uploader = Uploader(self._device)

        # Reading ahead spreads the cost of a call, but would miss new rows and new priorities.
        is_fixed = not isinstance(data, RingBuffer) and sampler != "prioritized"
        self._batches_ahead = self._stream.batches_at_once() if is_fixed else 1
        self._ready: list[Batch] = []  # the next is last
        self._epochs = 0
        self._worker: Any = None  # of a DataLoader, if this copy runs in one
        self._worker_passes = 0

    def __getstate__(self) -> dict[str, Any]:
        """Pickle it as its arguments and its place in the stream. Users' checkpoints hold this layout."""
        needs = self._stream.needs
        sampling = self._sampling
        positional = (self._data, needs.rows, needs.n_step, needs.gamma, sampling.name, self._device, self._seed)
        keywords = {name: getattr(sampling, name) for name in ("alpha", "beta", "beta_batches")}
        for name in ("frame_stack", "sequence_length", "lookback", "returns_to_go"):
            keywords[name] = getattr(needs, name)
        return {
            "arguments": (positional, keywords),
            "fingerprint": self._data.fingerprint if isinstance(self._data, Dataset) else None,
            "place": (self._stream.sampler.state(), self._epochs, self._ready),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        positional, keywords = state["arguments"]
        data = positional[0]
        if isinstance(data, Dataset) and data.fingerprint != state["fingerprint"]:
            raise OffrlError(f"{data.path} has changed since its loader was made. Make a new loader.")
        Loader.__init__(self, *positional, **keywords)
        sampler, self._epochs, self._ready = state["place"]
        self._stream.sampler.restore(sampler)

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""
        return -(-len(self._table) // self._batch_size)

    def __iter__(self) -> Iterator[Batch]:
        if get_worker_info() is not None:
            self._begin_in_worker()
        while True:
            yield self.sample()

    def sample(self) -> Batch:
        """Draw the sampler's next batch. It is always full: with `"shuffle"` it may span two epochs."""
        if get_worker_info() is not self._worker:
            self._begin_in_worker()
        if not self._ready:
            if len(self._table) == 0:
                raise OffrlError("The buffer is empty. Add a transition before sampling.")
            self._ready = self._draw(self._stream, self._rows_at_once())[::-1]
        return self._ready.pop()

    def epoch(self) -> Iterator[Batch]:
        """Yield each row once: in a fresh random order, unless `"sequential"`. The last batch may be short."""
        if get_worker_info() is not self._worker:
            self._begin_in_worker()
        self._epochs += 1
        purpose: list[str | int] = ["epoch", self._epochs]
        if self._worker is not None:
            purpose.append(self._worker.seed - self._worker.id)
        name = self._sampling.name if self._sampling.name in ("blocks", "sequential") else "shuffle"
        stream = self._stream.resampled(Sampling(name, derive_seed(self._seed, *purpose)))
        rows = len(self._table)
        at_once = self._rows_at_once()
        for start in range(0, rows, at_once):
            yield from self._draw(stream, min(at_once, rows - start))

    def update_priorities(self, index: Any, error: Any) -> None:
        """Set the priorities of a batch's rows, `batch.index`, from their errors, such as TD errors."""
        sampler = self._stream.sampler
        if not isinstance(sampler, Prioritized):
            raise OffrlError('This loader has no priorities. Make it with sampler="prioritized".')
        index = _as_vector(index)
        error = _as_vector(error).astype(np.float64)
        if len(index) != len(error):
            raise OffrlError(
                f"There are {len(index)} indices and {len(error)} errors. Pass one error a row or sequence."
            )
        in_range = finite = False
        if index.dtype.kind in "iu":
            index = index.astype(np.int64)
            in_range, finite = check_update(index, error, len(self._table))
        if not in_range:
            raise OffrlError(f"index must hold whole numbers from 0 to {len(self._table) - 1}.")
        if not finite:
            raise OffrlError("An error is NaN or infinite, so it cannot be a priority. Has training diverged?")
        sampler.update(index, error)

    def _begin_in_worker(self) -> None:
        """Start the stream that all of a DataLoader's workers draw alike.

        It differs from pass to pass: new workers get a new seed from PyTorch, and persistent ones count their passes.
        """
        if isinstance(self._data, RingBuffer):
            raise OffrlError("A DataLoader's workers would not see rows that are added to a buffer. Use num_workers=0.")
        if isinstance(self._stream.sampler, Prioritized):
            raise OffrlError("A DataLoader's workers would not see new priorities. Use num_workers=0.")
        if self._device.type != "cpu":
            raise OffrlError(f'A DataLoader\'s workers cannot use {self._device}. Use device="cpu", or num_workers=0.')
        self._worker = get_worker_info()
        self._worker_passes += 1
        shared_seed = self._worker.seed - self._worker.id
        key = derive_seed(self._seed, "workers", shared_seed, self._worker_passes)
        self._stream = self._stream.resampled(replace(self._sampling, key=key))
        self._ready = []

    def _rows_at_once(self) -> int:
        workers = 1 if self._worker is None else self._worker.num_workers
        return self._batches_ahead * self._batch_size * workers

    def _draw(self, stream: Stream, count: int) -> list[Batch]:
        """Draw the next `count` rows as batches. A DataLoader's workers take the batches in turn."""
        own = None
        if self._worker is not None:
            own = np.arange(count) // self._batch_size % self._worker.num_workers == self._worker.id
        fields = stream.draw(count, only=own)
        rows = len(fields["index"])
        if rows == 0:
            return []
        tensors = self._uploader.send(fields)
        if rows <= self._batch_size:
            return [assemble(self._table.schema, tensors)]
        return assemble_many(self._table.schema, tensors, self._batch_size)


def _as_vector(values: Any) -> np.ndarray:
    return (values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)).ravel()


def _refuse_to_collate(batches: list[Batch], **_: Any) -> NoReturn:
    raise OffrlError("A Loader's batches are already made. Pass batch_size=None to the DataLoader.")


default_collate_fn_map[Batch] = _refuse_to_collate  # PyTorch's documented way to extend `default_collate`
