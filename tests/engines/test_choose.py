import gc

import numpy as np
import pytest
import torch
from torch import nn

import offrl
from offrl.engines.choose import choose_engine
from offrl.engines.engine import Job
from tests.toys import SMALL, one_step_data, weights_of

CPU, EXAMPLES = torch.device("cpu"), {"x": np.float32([[1, 2], [3, 5]])}


def test_choosing_leaves_the_state_alone_and_the_tape_then_shares_it():
    total = torch.zeros(2)
    job = Job(lambda inputs, sign: total.add_(sign * inputs["x"]) * 1, [total], EXAMPLES, (1, -1), most_steps=2)
    tape, _ = choose_engine("tape", job, CPU)
    assert total.tolist() == [0, 0]
    total += 10
    assert tape.run(EXAMPLES, [1, -1]).tolist() == [[11, 12], [8, 7]]
    assert total.tolist() == [8, 7]
    with pytest.raises(ValueError, match="at most 2 steps"):
        tape.run({"x": np.float32([1, 2])}, [1, 1, 1])


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float64])
def test_the_tape_sees_later_changes_to_state_that_is_not_float32(dtype):
    gate = torch.zeros(2, dtype=dtype)
    tape, _ = choose_engine("tape", Job(lambda inputs, _: inputs["x"] * gate.float(), [gate], EXAMPLES), CPU)
    gate[1] = 1
    assert tape.run({"x": np.float32([[3, 5]])}, [None]).tolist() == [[0, 5]]


def test_the_tape_keeps_its_constants_alive():
    tape, _ = choose_engine(
        "tape", Job(lambda inputs, _: inputs["x"] * torch.tensor([2.0, 3.0]) + 1, [], EXAMPLES), CPU
    )
    gc.collect()
    litter = [torch.full((size,), torch.nan) for size in (1, 2) * 500]
    assert tape.run({"x": np.float32([[1, 1]])}, [None]).tolist() == [[3, 4]]
    assert all(tensor.isnan().all() for tensor in litter)


def test_steps_that_would_write_to_the_wrong_memory_run_eagerly():
    count, weight, stray = torch.zeros(2, dtype=torch.int64), torch.ones(2), torch.zeros(2)
    for step, cause in [
        (lambda inputs, size: inputs["x"].repeat(size), "different shapes"),
        (lambda inputs, _: count.add_(1), "not a float32 parameter or buffer"),
        (lambda inputs, _: stray.add_(1), "not a float32 parameter or buffer"),
        (lambda inputs, _: setattr(weight, "data", weight * 2), "new memory"),
    ]:
        engine, reason = choose_engine("auto", Job(step, [count, weight], EXAMPLES, (1, 500)), CPU)
        assert engine.name == "eager" and cause in reason


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.calls = function, 0

    def forward(self, x):
        self.calls += 1
        return self.function(x, self.calls)


class Drifts(nn.Module):
    """Too slowly for one trial step to show."""

    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        if self.training:
            self.shift = self.shift + 1e-6
        return x + self.shift


def around(*layers):
    return {"network": lambda: nn.Sequential(nn.Linear(3, 4), *(layer() for layer in layers), nn.Linear(4, 3))}


def calling(function):
    return around(lambda: Calls(function))


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        (calling(lambda x, _: x + torch.rand(4, generator=torch.Generator())), "generator of its own"),
        (around(Drifts), "replaces a buffer"),
        (around(lambda: nn.BatchNorm1d(4)), "batch_norm|not a float32"),
        (around(lambda: nn.Unflatten(1, (2, 2)), lambda: nn.Conv1d(2, 2, 1, groups=2), nn.Flatten), "in groups"),
        (calling(lambda x, _: x / x.abs().max().item()), r"reads a tensor's value.*test_choose.py, line \d+"),
        (calling(lambda x, _: x.double().tanh().float()), "float64"),
        (calling(lambda x, calls: x * calls), "differed from eager"),
        (calling(lambda x, _: x * torch.tensor(np.sin(x.detach().numpy()))), "differed from eager"),
        ({"optimizer": torch.optim.AdamW}, "torch.optim"),
    ],
)
def test_what_the_tape_cannot_run_goes_to_eager_with_a_reason(tmp_path, parts, cause):
    options = {"data": one_step_data(tmp_path / "d.h5"), "updates": 3, "checkpoint_every": 0, **SMALL, **parts}
    with pytest.raises(offrl.OffrlError, match=f"because .*({cause}).*--engine eager"):
        offrl.train("cql", out=tmp_path / "run", engine="tape", **options)
    with pytest.warns(offrl.OffrlWarning, match=f"eager engine.*({cause})") as notes:
        run = offrl.train("cql", out=tmp_path / "run", **options)
    assert (run.summary()["engine"], len(notes)) == ("eager", 1)
    if "differed" not in cause:  # the attempt left no trace
        assert weights_of(run) == weights_of(offrl.train("cql", out=tmp_path / "eager", engine="eager", **options))
