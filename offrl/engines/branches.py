"""Spreading a step's operations over several CUDA streams, so that its graph runs independent ones side by side.

The kernels of a small update each fill a fraction of a GPU, and in a single line they spend most of their time
waiting for one another. Twin critics, a target and its network, or a layer's two gradients need not.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ADAM_PIECES = 24  # with the small tensors beside them, about as many as one launch takes
LEAST_ADAM_PIECE = 4096  # values


@dataclass(eq=False)
class _Operation:
    """An operation that has been given to a stream."""

    number: int
    lineage: int  # a bit for itself, and for each operation that is sure to end before it starts
    ended: torch.cuda.Event

    def precedes(self, lineage: int) -> bool:
        return bool(lineage >> self.number & 1)


@dataclass
class _Memory:
    """A storage, with the operation that last wrote it and those that have read it since."""

    storage: torch.UntypedStorage  # is held, or the allocator would reuse it while another stream still reads it
    writer: _Operation | None = None
    readers: list[_Operation] = field(default_factory=list)


class Branches(TorchDispatchMode):
    """A context in which an operation runs on one of `streams`, and waits only for those whose memory it shares.

    All of them follow the work that the current stream had when the context began, and precede what it gets afterwards.
    """

    def __init__(self, streams: Sequence[torch.cuda.Stream], device: torch.device) -> None:
        super().__init__()
        self._streams = streams
        self._trunk = torch.cuda.current_stream(device)
        self._last: list[_Operation] = []  # on each stream that is in use
        self._memories: dict[int, _Memory] = {}
        self._count = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for operation in self._last:
            self._trunk.wait_event(operation.ended)
        self._memories.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        read = self._memories_of((args, kwargs))
        written = self._memories_of(list(_written(func, args, kwargs)))
        awaited = [memory.writer for memory in read if memory.writer]
        awaited += [reader for memory in written for reader in memory.readers]

        place, lineage = self._place_after(awaited)
        stream = self._streams[place]
        if func.overloadpacket is torch.ops.aten._fused_adam_:
            args = _adam_in_pieces(args)
        with torch.cuda.stream(stream):
            result = func(*args, **kwargs)

        operation = _Operation(self._count, lineage | 1 << self._count, torch.cuda.Event())
        operation.ended.record(stream)
        self._count += 1
        self._last[place : place + 1] = [operation]
        for memory in read:
            memory.readers.append(operation)
        for memory in written + self._memories_of(result):
            memory.writer = operation
            memory.readers = []
        return result

    def _memories_of(self, values: Any) -> list[_Memory]:
        storages = [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, Tensor)]
        return [self._memories.setdefault(each.data_ptr(), _Memory(each)) for each in storages if each.nbytes()]

    def _place_after(self, awaited: list[_Operation]) -> tuple[int, int]:
        """Choose a stream, and make it wait for `awaited`. Return its place, and all that it then follows."""
        place = self._choose_place(awaited)
        stream = self._streams[place]
        if place < len(self._last):
            lineage = self._last[place].lineage
        else:
            lineage = 0
            stream.wait_stream(self._trunk)
        for operation in sorted(awaited, key=lambda each: -each.number):
            if not operation.precedes(lineage):
                stream.wait_event(operation.ended)
                lineage |= operation.lineage
        return place, lineage

    def _choose_place(self, awaited: list[_Operation]) -> int:
        """Prefer a stream whose work must be waited for anyway, then an unused one, then the longest idle."""
        needed = 0
        for operation in awaited:
            needed |= operation.lineage
        by_age = sorted(range(len(self._last)), key=lambda place: self._last[place].number)
        free = [place for place in by_age if self._last[place].precedes(needed)]
        if free:
            return free[-1]
        return len(self._last) if len(self._last) < len(self._streams) else by_age[0]


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    """Yield the arguments that an operation changes."""
    for position, parameter in enumerate(func._schema.arguments):
        is_declared = parameter.alias_info is not None and parameter.alias_info.is_write
        if is_declared or parameter.name in ("running_mean", "running_var"):  # batch norm does not declare these
            yield args[position] if position < len(args) else kwargs.get(parameter.name)


def _adam_in_pieces(args: Sequence[Any]) -> Sequence[Any]:
    """Cut up the tensors of a fused Adam step, which gives each 65,536 values to a single multiprocessor."""
    *lists, largest_squares, steps = args  # the lists are the weights, their gradients and the two moments
    weights = lists[0]
    if largest_squares or not all(weight.is_contiguous() for weight in weights):
        return args
    total = sum(weight.numel() for weight in weights)
    size = LEAST_ADAM_PIECE * (total // (ADAM_PIECES * LEAST_ADAM_PIECE) + 1)
    cut = [[tensor.detach().view(-1).split(size) for tensor in tensors] for tensors in lists]
    step_of_each = [step for step, pieces in zip(steps, cut[0], strict=True) for _ in pieces]
    return *([piece for pieces in tensors for piece in pieces] for tensors in cut), [], step_of_each
