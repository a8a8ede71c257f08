"""Capturing a whole step as a CUDA graph, so that the host launches it with one call."""

import gc
import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor

from offrl.data.schema.spaces import Columns
from offrl.engines.capturable import Capturable
from offrl.engines.engine import Job, UnsupportedError
from offrl.engines.streams import lend_stream
from offrl.nets.devices import lent_generator
from offrl.nets.uploads import Uploader, torch_dtype

ALIGNMENT = 256  # bytes, as cuBLAS and cuDNN prefer


class CudaGraph:
    """A graph for each variant, which works on the job's state where it lies.

    The inputs of a call are the rows of one static block. A graph takes the row at a cursor and moves the cursor on,
    so nothing is copied or launched between replays. Building one runs the step, which changes the state.
    """

    name = "cuda-graph"

    def __init__(self, job: Job, device: torch.device) -> None:
        self._job = job
        self._device = device
        self._uploader = Uploader(device)
        self._dtypes = {name: torch_dtype(values.dtype) for name, values in job.examples.items()}
        self._offsets = {}  # of each input in a row of the block, in bytes
        width = 0
        for name, values in job.examples.items():
            self._offsets[name] = width
            width += math.ceil(values[:1].nbytes / ALIGNMENT) * ALIGNMENT
        self._block = torch.zeros(job.most_steps, width, dtype=torch.uint8, device=device)
        self._inputs = self._unpack(self._block)
        self._cursor = torch.zeros(1, dtype=torch.int64, device=device)
        self._results: Tensor | None = None
        self._result_shapes: set[torch.Size | None] = set()
        self._load({name: values[:1] for name, values in job.examples.items()}, 1)

        addresses = [tensor.data_ptr() for tensor in job.state]
        try:
            self._graphs = self._capture_all()
        except (OSError, RuntimeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UnsupportedError(f"capturing it failed ({cause})") from error
        if addresses != [tensor.data_ptr() for tensor in job.state]:
            raise UnsupportedError("it gives a parameter or buffer new memory, as assigning to .data does")

    def run(self, inputs: Columns, variants: Sequence[Hashable], seed: int = 0) -> np.ndarray | None:
        """Run a step for each variant given. The host waits for the steps only if they have a result."""
        steps = len(variants)
        if steps > self._job.most_steps:  # the cursor would leave the block
            raise ValueError(f"This engine runs at most {self._job.most_steps} steps a call, not {steps}.")
        with torch.cuda.device(self._device), lent_generator(self._device) as generator:
            self._load(inputs, steps)
            for step, variant in enumerate(variants):
                generator.manual_seed(seed + step)  # a replay takes its seed from the generator
                self._graphs[variant].replay()
        return None if self._results is None else self._results[:steps].cpu().numpy()

    def _unpack(self, rows: Tensor) -> dict[str, Tensor]:
        """Return each input as a view of the bytes in `rows` of the block."""
        views = {}
        for name, values in self._job.examples.items():
            part = rows.narrow(-1, self._offsets[name], values[:1].nbytes).view(self._dtypes[name])
            views[name] = part.view((*rows.shape[:-1], *values.shape[1:]))
        return views

    def _load(self, inputs: Columns, steps: int) -> None:
        for name, values in self._uploader.send({name: inputs[name] for name in self._inputs}).items():
            self._inputs[name][:steps].copy_(values)
        self._cursor.zero_()

    def _step(self, variant: Hashable) -> None:
        result = self._job.step(self._unpack(self._block.index_select(0, self._cursor)[0]), variant)
        self._result_shapes.add(None if result is None else result.shape)
        if len(self._result_shapes) > 1:
            raise UnsupportedError("its variants give results of different shapes")
        if result is not None:
            if self._results is None:  # in the warm-up, so it is in no graph's own memory
                self._results = result.new_zeros((self._job.most_steps, *result.shape))
            self._results.index_copy_(0, self._cursor, result.detach().unsqueeze(0))
        self._cursor.add_(1)

    def _capture_all(self) -> dict[Hashable, torch.cuda.CUDAGraph]:
        # Autograd remembers the stream of an earlier step whose tensors are alive, and freeing a graph during
        # another's capture would spoil it.
        gc.collect()
        graphs = {variant: torch.cuda.CUDAGraph() for variant in self._job.variants}
        stream = lend_stream(self, self._device)
        with torch.cuda.device(self._device), _working_on(stream, self._device):
            for variant in graphs:
                self._warm_up(variant)
            for variant, graph in graphs.items():
                self._cursor.zero_()
                with _capturing(graph, stream):
                    self._step(variant)
        return graphs

    def _warm_up(self, variant: Hashable) -> None:
        """Run some steps before the capture.

        The first step makes the libraries' handles and workspaces. The others look for what cannot be captured.
        """
        for context in (nullcontext(), Capturable(self._device), no_synchronizing()):
            self._cursor.zero_()
            with context:
                self._step(variant)


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    """Capture into `graph`. If the step fails, raise its error, and not the one that ending the capture then gives."""
    first_error = None
    try:
        # Other threads, such as a DataLoader's, may go on using CUDA.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            try:
                yield
            except Exception as error:
                first_error = error
    finally:
        if first_error:
            raise first_error


@contextmanager
def _working_on(stream: torch.cuda.Stream, device: torch.device) -> Iterator[None]:
    """Work on another stream. Unlike `torch.cuda.graph`, this brings the caller's back after a failed capture."""
    current = torch.cuda.current_stream(device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


@contextmanager
def no_synchronizing() -> Iterator[None]:
    """Make an operation that has the host wait for the GPU raise RuntimeError, within this context."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
