"""The passes change how many instructions there are and their order, and no bit of a result."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import offrl
from offrl.engines.engine import Job
from offrl.engines.tape import pool, tape
from offrl.engines.tape.machine.instruction_set import INNER, OP, Op
from offrl.models.threads import Threads
from tests.toys import drift_data, weights_of


def ensemble(x, w):
    w = w.clone().requires_grad_()
    hidden = torch.baddbmm(w[:, :1], x, w).relu()
    values = (hidden @ w).relu() @ w[..., :1]
    return torch.autograd.grad(values.square().sum(), w)[0]


def normalised_ensemble(x, w):
    w = w.clone().requires_grad_()
    hidden = torch.addcmul(w[:, :1], F.layer_norm(x @ w, [64]), w[:, 1:2]).relu()
    return torch.autograd.grad((F.layer_norm(hidden @ w, [64]).tanh() * x).sum(), w)[0]


def parts_are_not_members(x, w):
    hidden = (x @ w) @ w
    shifted = hidden.flatten()[3:] * hidden.flatten()[:-3]
    return shifted[: 3 * 64 * 64].view(3, 64, 64) @ w + (hidden.view(-1, 3).T * 2).sum()


def members_mix(x, w):
    hidden = x @ w
    return (
        (hidden @ w).sum(1)
        + (hidden[:1].expand_as(hidden) @ w).sum(1)
        + (hidden.view(-1, 3, 64).transpose(0, 1) @ w).sum(1)
    )


def changed_between(x, w):
    hidden = (x @ w) @ w
    w.mul_(2)
    return hidden @ w


def sums_read_twice(x, w):
    sums = x[0] @ w[0]
    return sums.relu() + sums


def gate_made_later(x, w):
    sums = x[0] @ w[0]
    return torch.ops.aten.threshold_backward(sums, x[1] - x[2], 0)


def repeats_across_a_change(x, w):
    before, copy = x[0] * x[1], x.clone()
    twin = x[0] * x[1]
    x[0].add_(1)
    changed = x[0] * x[1]
    twin.mul_(2)
    return before + twin * changed + copy[0] + w.clone()[1:, 3].sum(0) + x[0] * x[1]


FUNCTIONS = [
    repeats_across_a_change,
    ensemble,
    normalised_ensemble,
    parts_are_not_members,
    members_mix,
    changed_between,
    sums_read_twice,
    gate_made_later,
]


def result_and_code(function):
    rng = np.random.default_rng(0)
    inputs = {
        "x": rng.standard_normal((2, 3, 70, 64), np.float32),
        "w": rng.standard_normal((2, 3, 64, 64), np.float32),
    }
    engine = tape.Tape(Job(lambda inputs, _: function(**inputs), [], inputs, most_steps=2))
    return engine.run(inputs, [None, None]), engine._code


@pytest.mark.parametrize("function", FUNCTIONS)
def test_results_keep_their_bits(function, monkeypatch):
    optimized, _ = result_and_code(function)
    monkeypatch.setattr(tape, "optimize", lambda instructions, temporaries: instructions)
    np.testing.assert_array_equal(optimized, result_and_code(function)[0])


def test_an_ensemble_runs_member_by_member_with_relu_inside_its_products():
    _, code = result_and_code(ensemble)
    assert not np.isin(code[:, OP], [Op.RELU, Op.RELU_BACKWARD]).any()
    assert (code[code[:, OP] == Op.MATMUL, INNER] == 1).all()


def test_layer_norms_and_activations_go_member_by_member_too():
    _, code = result_and_code(normalised_ensemble)
    forward = [Op.MATMUL, Op.LAYER_NORM, Op.MUL_ADD, Op.RELU, Op.MATMUL, Op.LAYER_NORM, Op.TANH]
    assert [op for op in code[:, OP] if op in forward][: len(forward)] == forward


def test_a_copy_and_a_repeat_cost_nothing():
    _, code = result_and_code(lambda x, w: x.clone().exp() * x.exp())
    assert code[:, OP].tolist() == [Op.EXP, Op.MUL, Op.COPY]


@pytest.mark.parametrize(("shape", "as_bytes"), [((3, 4, 36, 36), True), ((3, 65, 65), False), ((3, 8, 8), False)])
def test_large_frames_are_read_as_bytes(shape, as_bytes):
    frames = np.random.default_rng(0).integers(256, size=(3, *shape), dtype=np.uint8)
    job = Job(lambda given, _: given["frames"].mT.float() * 2, [], {"frames": frames[:2]}, most_steps=4)
    engine = tape.Tape(job)
    assert (Op.WIDEN in engine._code[:, OP]) == as_bytes
    np.testing.assert_array_equal(engine.run({"frames": frames}, [None] * 3), 2.0 * frames.swapaxes(-1, -2))


@pytest.fixture
def all_shared(monkeypatch):
    """Make three threads share every wave, however small."""
    monkeypatch.setattr(pool, "LEAST_FOR_THREADS", 0)
    monkeypatch.setattr(pool, "LEAST_SHARED", 0)
    return Threads(3)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_waves_keep_the_bits(function, all_shared):
    with Threads(1):
        alone, _ = result_and_code(function)
    with all_shared:
        np.testing.assert_array_equal(result_and_code(function)[0], alone)


def test_two_networks_go_through_their_layers_side_by_side(all_shared):
    with all_shared:
        _, code = result_and_code(lambda x, w: (x[0] @ w[0]).tanh() @ w[0] + (x[1] @ w[1]).exp() @ w[1])
    assert code[:6, OP].tolist() == [Op.MATMUL, Op.MATMUL, Op.TANH, Op.EXP, Op.MATMUL, Op.MATMUL]


def test_a_failed_check_stops_all_threads(all_shared):
    inputs = {"x": np.ones((2, 40, 40), np.float32), "rows": np.zeros((2, 5), np.int64)}
    job = Job(lambda given, _: (given["x"] @ given["x"])[given["rows"]] + given["x"].exp()[:5], [], inputs)
    with all_shared:
        engine = tape.Tape(job)
    with pytest.raises(offrl.OffrlError, match="index"):
        engine.run({"x": inputs["x"][:1], "rows": np.full((1, 5), 40)}, [None])


def test_training_on_two_threads_gives_the_weights_of_one(tmp_path, all_shared, monkeypatch):
    monkeypatch.setattr(pool.Pool, "execute", pool.Pool._shared)
    options = {"data": drift_data(tmp_path / "d.h5", True), "hidden": [96, 96], "updates": 100, "progress": False}
    one, two = (offrl.train("rebrac", out=tmp_path / str(count), threads=count, **options) for count in (1, 2))
    assert weights_of(one) == weights_of(two)
