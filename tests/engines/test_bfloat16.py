"""`precision=bf16`. A processor without its instructions does the same arithmetic slowly, so these run anywhere."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import offrl
from offrl.engines import bfloat16
from offrl.engines.eager import Eager
from offrl.engines.engine import Job
from offrl.engines.tape.machine import amx, kernels
from offrl.engines.tape.tape import Tape
from offrl.nets.devices import CPU
from offrl.nets.ensembles import output_weights


def rounded(tensor):
    return tensor.bfloat16().double()


def noise(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal((2, *shape), np.float32) for name, shape in shapes.items()}


def on_tape(function, inputs):
    job = Job(lambda given, _: function(**given), [], inputs, most_steps=2)
    return Tape(job, in_bfloat16=True).run(inputs, [None, None])[1]


@pytest.fixture(params=["vectors", "amx"])
def each_kernel(request, monkeypatch):
    if request.param == "vectors":
        monkeypatch.setattr(amx, "is_usable", lambda: False)
    elif not amx.is_usable():
        pytest.skip("needs AMX")


def second(inputs):
    return [torch.tensor(values[1]) for values in inputs.values()]


@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("sizes", [(32, 32, 32), (37, 70, 45), (67, 34, 130), (96, 128, 80)])
def test_a_large_product_is_that_of_the_rounded_factors(sizes, flips, each_kernel):
    rows, depth, cols = sizes
    inputs = noise(a=(3, rows, depth), b=(3, depth, cols), bias=(3, 1, cols))

    def product(a, b, bias):
        a, b = (m.mT.contiguous().mT if flip else m for m, flip in zip((a, b), flips, strict=True))
        return torch.baddbmm(bias, a, b).relu()

    a, b, bias = second(inputs)
    np.testing.assert_allclose(on_tape(product, inputs), (rounded(a) @ rounded(b) + bias).relu(), atol=1e-4)


@pytest.mark.parametrize("sizes", [(64, 20, 64), (64, 64, 4), (64, 65, 64)])
def test_a_narrow_or_odd_product_keeps_every_digit(sizes):
    inputs = noise(a=sizes[:2], b=sizes[1:])
    a, b = second(inputs)
    np.testing.assert_allclose(on_tape(lambda a, b: a @ b, inputs), a.double() @ b.double(), atol=1e-4)


def test_rounding_is_pytorchs_for_halves_and_for_what_is_not_finite(each_kernel):
    bits = np.uint32([0x3F808000, 0x3F818000, 0x3F808001, 0xBF807FFF, 0x7F7FFFFF, 0xFF800000, 0x7FFFFFFF, 0xFF800001])
    a = np.zeros((2, 32, 32), np.float32)
    a[:, :8, 0] = a[:, 8:16, 31] = bits.view(np.float32)
    found = on_tape(lambda a: a @ torch.ones(32, 32), {"a": a})
    np.testing.assert_array_equal(found[:, 0], rounded(torch.tensor(a[1])).sum(1))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_and_its_gradients_are_those_of_the_rounded_factors(layout, stride, each_kernel):
    side = 7 * stride
    inputs = noise(images=(6, 4, side, side), weight=(32, 4, 3, 3), gradient=(6, 32, 7, 7))

    def both_ways(images, weight, gradient):
        factors = [images.contiguous(memory_format=layout).requires_grad_(), weight.detach().requires_grad_()]
        result = F.conv2d(*factors, stride=stride, padding=1)
        return torch.cat([part.flatten() for part in (result, *torch.autograd.grad(result, factors, gradient))])

    expected = both_ways(*map(rounded, second(inputs))).detach()
    np.testing.assert_allclose(on_tape(both_ways, inputs), expected, atol=1e-4)


def test_what_is_not_finite_stays_in_its_own_product_and_row(each_kernel):
    inputs = noise(a=(2, 40, 34), b=(2, 34, 40))
    inputs["a"][:, 0, 3] = inputs["b"][:, 0, :, 5] = np.inf
    expected = np.ones((2, 40, 40), bool)
    expected[0, 3] = expected[0, :, 5] = False
    np.testing.assert_array_equal(np.isfinite(on_tape(lambda a, b: a @ b, inputs)), expected)


def test_distances_keep_every_digit():
    inputs = noise(a=(2, 64, 32), b=(2, 40, 32))
    a, b = second(inputs)
    found = on_tape(lambda a, b: torch.cdist(a + 10, b + 10), inputs)
    np.testing.assert_allclose(found, (a[:, :, None] - b[:, None]).norm(dim=3), atol=1e-3)


@torch.no_grad()
def test_autocast_rounds_a_wide_layer_and_not_the_values_of_many_actions():
    inputs = noise(x=(8, 32))
    network = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 64))
    job = Job(lambda given, _: network(given["x"]), [], inputs, output_weights=output_weights(network))
    found = Eager(bfloat16.with_autocast(job, CPU), CPU).run(inputs, [None, None])[1]
    hidden = rounded(rounded(*second(inputs)) @ rounded(network[0].weight).T)
    np.testing.assert_allclose(found, network[1](hidden.float()), atol=1e-5)


@pytest.fixture
def guesses(tmp_path):
    """A log of one-step episodes, in which the best action is half the observation."""
    obs, action = np.random.default_rng(0).uniform(-1, 1, (2, 2000, 1)).astype(np.float32)
    reward = -np.square(action - obs / 2)[:, 0]
    ends = np.ones(2000, bool)
    return offrl.from_arrays(tmp_path / "log.h5", obs=obs, action=action, reward=reward, terminated=ends, next_obs=obs)


def answers(data, out, **settings):
    options = {"hidden": [32, 32], "batch_size": 64, "updates": 600, "lr": 5e-3, "progress": False} | settings
    return offrl.load_policy(offrl.train("td3", data=data, out=out, **options)).act([[-0.8], [0.0], [0.6]]).ravel()


def test_it_learns(guesses, tmp_path, monkeypatch):
    monkeypatch.setattr(bfloat16, "check_gains", lambda device: None)
    found = answers(guesses, tmp_path / "bf16", precision="bf16")
    np.testing.assert_allclose(found, [-0.4, 0, 0.3], atol=0.15)
    assert not np.array_equal(found, answers(guesses, tmp_path / "fp32"))


def test_a_processor_that_gains_nothing_says_so_and_keeps_float32(guesses, tmp_path, monkeypatch):
    expected = answers(guesses, tmp_path / "fp32")
    monkeypatch.setattr(kernels, "has_fast_bfloat16", lambda: False)
    with pytest.warns(offrl.OffrlWarning, match="bf16 cannot help here, because it needs AMD's Zen 4"):
        np.testing.assert_array_equal(answers(guesses, tmp_path / "bf16", precision="bf16"), expected)


def test_a_network_too_narrow_to_gain_says_so(guesses, tmp_path, monkeypatch):
    monkeypatch.setattr(bfloat16, "check_gains", lambda device: None)
    with pytest.warns(offrl.OffrlWarning, match="no layer has a batch, inputs and outputs of 32 or more"):
        answers(guesses, tmp_path / "run", precision="bf16", hidden=[16, 16], updates=2)
