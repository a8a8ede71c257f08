"""Stand-ins for CUDA's graphs, streams and events, with the CPU as the device.

A graph replays the operations that it saw, on the tensors that it saw, and runs none of the step's Python.
An asynchronous copy reads its source only when something waits for it.
"""

from collections import defaultdict
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from offrl.engines import streams
from offrl.nets import devices


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.replays = [], 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.operations.append((func, (args, kwargs or {}), result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays, latest = self.replays + 1, {}
        for func, operands, result in self.operations:
            args, kwargs = tree_map(lambda value: latest.get(id(value), value), operands)
            pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
            latest.update({id(old): new for old, new in pairs if old is not None})


class Event:
    def __init__(self):
        self.stream, self.position = None, 0

    def record(self, stream):
        self.stream, self.position = stream, len(stream.copies)

    def synchronize(self):
        if self.stream:
            self.stream.finish(self.position)


class Stream:
    def __init__(self, is_behind=False):
        self.copies, self.done, self.is_behind = [], 0, is_behind

    def finish(self, position):
        for target, source in self.copies[self.done : position]:
            target.copy_(source)
        self.done = max(self.done, position)

    def wait_event(self, event):
        if not self.is_behind:  # a stream that is behind has not reached the wait yet
            event.synchronize()

    def wait_stream(self, other):
        other.finish(len(other.copies))


class ScriptedCuda:
    def __init__(self, monkeypatch):
        self.current = self.main = Stream()
        self.is_capturing = False
        self.graphs, self.kept_for, self.capture_error, copy = [], [], None, torch.Tensor.copy_

        def copy_later(target, source, non_blocking=False):
            if not non_blocking:
                return copy(target, source)
            self.current.copies.append((target.zero_(), source))
            return target

        for name, value in {
            "CUDAGraph": Graph,
            "Event": Event,
            "Stream": lambda device: Stream(),
            "graph": self._capture,
            "stream": self._use,
            "current_stream": lambda device: self.current,
            "device": nullcontext,
            "mem_get_info": lambda device: (10**9, 10**9),
            "get_sync_debug_mode": lambda: 0,
            "set_sync_debug_mode": lambda mode: None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(torch.Tensor, "copy_", copy_later)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: self.kept_for.append(stream))
        monkeypatch.setattr(streams, "_new_stream", lambda device: Stream())
        monkeypatch.setattr(streams, "_spare", defaultdict(list))
        monkeypatch.setattr(devices, "is_cuda", lambda device: True)
        monkeypatch.setattr("gc.collect", lambda: 0)  # slow, and only real graphs need it

    @contextmanager
    def _use(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def _capture(self, graph, stream, capture_error_mode):
        assert stream is self.current is not self.main, "warm-up and capture belong on one side stream"
        self.graphs.append(graph)
        self.is_capturing = True
        try:
            with graph:
                yield
        finally:
            self.is_capturing = False
            if self.capture_error:
                raise RuntimeError(self.capture_error)
