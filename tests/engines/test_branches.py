"""Whichever order the streams' waits allow, a step must come to the same end."""

import gc
from collections import defaultdict
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from offrl.engines import streams
from offrl.engines.branches import Branches
from offrl.engines.choose import undone
from offrl.models.examples import example_inputs
from offrl.models.updater import Updater
from offrl.nets.optimizer import Optimizer
from tests.gpu_cases import LEARNERS, model_and_settings

CPU = torch.device("cpu")


class Point:
    """A stream or an event, as the set of operations that are sure to come before it."""

    def __init__(self):
        self.follows = frozenset()

    def wait_event(self, other):
        self.follows |= other.follows

    record = wait_stream = wait_event


class Recording(TorchDispatchMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.current = self.trunk = Point()
        self.operations = []
        monkeypatch.setattr(torch.cuda, "Event", Point)
        monkeypatch.setattr(torch.cuda, "stream", self._use)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.current)

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    @contextmanager
    def _use(self, stream):
        self.current = stream
        yield
        self.current = self.trunk

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.operations.append((self.current.follows, lambda: func(*args, **kwargs or {}), result))
            self.current.follows |= {len(self.operations) - 1}
        return result

    @torch.no_grad()
    def replay(self, choose):
        """Run every operation into the memory that it had, choosing among those that wait for nothing more."""
        left = set(range(len(self.operations)))
        while left:
            number = choose(number for number in left if left.isdisjoint(self.operations[number][0]))
            left.remove(number)
            _, call, result = self.operations[number]
            for old, new in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                if old is not None and old is not new:
                    old.copy_(new)

    def longest_chain(self):
        depths = []
        for follows, _, _ in self.operations:
            depths.append(1 + max((depths[number] for number in follows), default=0))
        return max(depths)


def assert_order_does_not_matter(step, state, inputs, monkeypatch):
    recording = Recording(monkeypatch)
    with undone(state), recording, Branches([Point() for _ in range(8)], CPU):
        step()
    assert len(recording.trunk.follows) == len(recording.operations)
    inputs.mul_(0.5)  # so that what the recording left in memory is wrong now
    with undone(state):
        recording.replay(max)
        found = [tensor.clone() for tensor in state]
    step()
    torch.testing.assert_close(found, state, rtol=1e-5, atol=1e-7)
    return recording


@pytest.mark.parametrize("case", LEARNERS)
def test_an_update_ends_alike_when_each_operation_runs_as_early_as_it_may(case, monkeypatch):
    model, settings = model_and_settings(case)
    updater = Updater(model, settings, "eager", 0)
    inputs = {name: torch.as_tensor(values[0]) for name, values in example_inputs(model).items()}
    recording = assert_order_does_not_matter(
        lambda: updater._step(dict(inputs), model.learner.VARIANTS[-1]),
        [*model.tensors(), updater.totals.tensor],
        inputs.get("obs", inputs.get("obs/wide")),
        monkeypatch,
    )
    assert recording.longest_chain() < (0.6 if case == "td3bc" else 1) * len(recording.operations)


def test_batch_norms_statistics_count_as_written_and_large_tensors_get_all_of_adams_step(monkeypatch):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 100), nn.Linear(100, 100), nn.Tanh(), nn.BatchNorm1d(100))
    optimizer = Optimizer(network.parameters(), 0.1, eps=1e-3)
    rows = torch.randn(8, 3)
    copied = torch.zeros(100)

    def step():
        optimizer.minimize((network(rows) * rows[:, :1]).mean())
        copied.copy_(network[3].running_mean)

    state = [*network.parameters(), *network.buffers(), *optimizer.buffers(), copied]
    assert_order_does_not_matter(step, state, rows, monkeypatch)


def test_a_write_waits_for_earlier_readers(monkeypatch):
    values, copied = torch.ones(3), torch.zeros(3)

    def step():
        copied.copy_(values * 2)
        values.add_(1)

    assert_order_does_not_matter(step, [values, copied], values, monkeypatch)


def test_a_stream_is_lent_again_only_when_its_owner_is_gone(monkeypatch):
    monkeypatch.setattr(streams, "_new_stream", lambda device: Point())
    monkeypatch.setattr(streams, "_spare", defaultdict(list))
    owners = [Point() for _ in range(40)]
    lent = [streams.lend_streams(owner, CPU, 2) for owner in owners]
    assert len({stream for pair in lent for stream in pair}) == 80
    del owners[3]
    gc.collect()
    assert streams.lend_streams(owners[0], CPU, 2) == lent[3]
