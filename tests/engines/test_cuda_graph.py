"""The engine's logic, on scripted graphs and streams. tests/cuda has the tests that need a GPU."""

import numpy as np
import pytest
import torch
from torch import nn

import offrl
from offrl.engines import choose
from offrl.engines.choose import choose_device, choose_engine
from offrl.engines.engine import Job
from offrl.engines.streams import lend_stream
from offrl.replay.resident import Resident
from tests.gpu_cases import awkward_data
from tests.scripted_cuda import ScriptedCuda
from tests.toys import SMALL, Drift, Walk, drift_data, metrics_of, one_step_data, weights_of

CPU, EXAMPLES = torch.device("cpu"), {"x": np.float32([[1, 2], [3, 5]]), "on": np.array([True, True])}


@pytest.fixture
def cuda(monkeypatch):
    return ScriptedCuda(monkeypatch)


def test_building_leaves_the_state_alone_and_each_replay_takes_its_own_inputs(cuda):
    total = torch.zeros(2)
    job = Job(lambda inputs, sign: total.add_(sign * inputs["x"] * inputs["on"]), [total], EXAMPLES, (1, -1), 3)
    engine, reason = choose_engine("auto", job, CPU)
    assert (engine.name, reason, total.tolist(), cuda.current) == ("cuda-graph", None, [0, 0], cuda.main)
    total += 10
    inputs = {"x": torch.tensor([[1.0, 2], [3, 5], [7, 7]]), "on": np.array([True, True, False])}
    assert engine.run(inputs, [1, -1, 1]).tolist() == [[11, 12], [8, 7], [8, 7]]
    assert engine.run({name: part[1:] for name, part in EXAMPLES.items()}, [-1]).tolist() == [[5, 2]]
    assert [graph.replays for graph in cuda.graphs] == [3, 3]  # each had a trial
    with pytest.raises(ValueError, match="at most 3 steps"):
        engine.run(inputs, [1] * 4)


def test_what_a_graph_cannot_hold_goes_to_eager_with_a_reason(cuda):
    weight, calls = torch.ones(2), iter(range(1, 100))
    for step, cause in [
        (lambda inputs, _: weight.add_(inputs["x"].max().item()), "reads a tensor's value"),
        (lambda inputs, _: inputs["x"] * torch.tensor([2.0, 3.0]), "from Python values"),
        (lambda inputs, size: inputs["x"].repeat(size), "different shapes"),
        (lambda inputs, _: weight.add_(next(calls)), "differed from eager"),
        (lambda inputs, _: setattr(weight, "data", weight * 2), "new memory"),
        (lambda inputs, _: weight.add_(1), r"capturing it failed \(CUDA error\)"),
    ]:
        cuda.capture_error = "CUDA error\nand advice" if "failed" in cause else None
        job = Job(step, [weight], EXAMPLES, (1, 2))
        with pytest.raises(offrl.OffrlError, match=f"cuda-graph engine cannot .*{cause}.*--engine eager"):
            choose_engine("cuda-graph", job, CPU)
        engine, reason = choose_engine("auto", job, CPU)
        assert (engine.name, bool(reason), weight.tolist(), cuda.current) == ("eager", True, [1, 1], cuda.main)


def test_a_failed_capture_reports_its_first_cause(cuda):
    def step(inputs, _):
        if cuda.is_capturing:
            raise RuntimeError("the first cause")

    cuda.capture_error = "capture was invalidated"
    assert choose_engine("auto", Job(step, [], EXAMPLES), CPU)[1] == "capturing it failed (the first cause)"


@pytest.mark.parametrize("case", ["td3bc", "streamed", "images", "masks", "ppo"])
def test_a_run_on_graphs_equals_an_eager_one_bit_for_bit(case, tmp_path, monkeypatch):
    path, offline = tmp_path / "d.h5", {"updates": 5, "n_step": 2, "log_every": 3}
    algo, options = {
        "td3bc": lambda: ("td3bc", {"data": drift_data(path, True), "holdout": 0.3, **offline}),
        "streamed": lambda: ("bc", {"data": drift_data(path), **offline}),
        "images": lambda: ("bc", {"data": awkward_data(path), "frame_stack": 2, "sampler": "prioritized", **offline}),
        "masks": lambda: ("dqn", {"data": one_step_data(path), "env": lambda: Walk(True), "steps": 6, **offline}),
        "ppo": lambda: ("ppo", {"env": Drift, "steps": 12, "num_envs": 2, "rollout_steps": 6, "rollout_epochs": 1}),
    }[case]()
    options |= SMALL | {"checkpoint_every": 0, "eval_every": 100, "eval_episodes": 1}
    expected = offrl.train(algo, out=tmp_path / "eager", engine="eager", **options)

    cuda, reads, read = ScriptedCuda(monkeypatch), [], Resident.read
    monkeypatch.setattr(Resident, "read", lambda *arguments: reads.append(1) or read(*arguments))
    monkeypatch.setenv("OFFRL_GPU_DATA_GB", "0" if case == "streamed" else "")
    found = offrl.train(algo, out=tmp_path / "graph", **options)
    assert found.summary()["engine"] == "cuda-graph" and max(graph.replays for graph in cuda.graphs) > 2
    assert bool(reads) == (case not in ("streamed", "ppo"))
    assert (weights_of(found), metrics_of(found)) == (weights_of(expected), metrics_of(expected))


def test_auto_takes_a_gpu_only_for_large_or_convolutional_updates(monkeypatch):
    layer = nn.Linear(999, 100)  # 100,000 weights
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("auto", "auto", layer, 5000) == CPU
    monkeypatch.setattr(choose.devices, "resolve_device", lambda name: "gpu" if name == "auto" else name)
    assert [choose_device("auto", "auto", layer, rows) for rows in (49, 50)] == ["cpu", "gpu"]
    assert choose_device("auto", "auto", nn.Conv2d(1, 1, 1), 1) == "gpu"
    assert choose_device("auto", "cuda-graph", layer, 1) == "gpu"
    assert choose_device("auto", "tape", layer, 5000) == choose_device("cpu", "auto", layer, 5000) == "cpu"


def test_a_run_records_the_device_that_auto_chose(tmp_path):
    data = one_step_data(tmp_path / "d.h5")
    run = offrl.train("bc", data=data, out=tmp_path / "run", updates=1, device="auto", engine="eager", **SMALL)
    assert '"device": "cpu"' in (run.path / "run.json").read_text()


def test_a_stream_is_lent_again_only_when_its_owner_is_gone(cuda):
    first, second, third = (nn.Identity() for _ in range(3))
    stream = lend_stream(first, CPU)
    assert lend_stream(second, CPU) is not stream
    del first
    assert lend_stream(third, CPU) is stream
