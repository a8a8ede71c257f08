import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch import nn

from offrl.nets.actions import Codec
from offrl.nets.distributions import Gaussian
from offrl.nets.exploration import epsilon_greedy
from offrl.nets.losses import row_loss
from offrl.nets.networks import Dueling, Encoder
from offrl.nets.preprocess import Normalizer, Preprocess


@pytest.mark.parametrize("rows", [1, 4000])
@pytest.mark.parametrize(
    ("epsilon", "mask", "chances"),
    [
        (1, None, [0.25] * 4),
        (0.4, None, [0.1, 0.7, 0.1, 0.1]),
        (0, None, [0, 1, 0, 0]),
        (1, [0, 1, 0, 1], [0, 0.5] * 2),
    ],
)
def test_epsilon_greedy_draws_each_row_with_the_chance_it_reports(rows, epsilon, mask, chances):
    rng, mask = np.random.default_rng(0), mask and np.tile(mask, (rows, 1))
    draws = [epsilon_greedy(np.ones(rows, int), 4, mask, epsilon, rng) for _ in range(4000 // rows)]
    action, propensity = map(np.concatenate, zip(*draws, strict=True))
    assert np.bincount(action, minlength=4) / 4000 == pytest.approx(chances, rel=0.15)
    assert propensity == pytest.approx(np.take(chances, action))


def test_dueling_centres_the_advantages_on_the_value():
    assert Dueling()(torch.tensor([[10.0, 1, 2, 6]])).tolist() == [[8, 9, 13]]


@pytest.mark.parametrize("loss", ["huber", nn.SmoothL1Loss(), nn.HuberLoss(reduction="none")])
def test_any_loss_gives_a_value_for_each_row(loss):
    assert row_loss(loss)(torch.tensor([0.5, 3.0]), torch.zeros(2)).tolist() == [0.125, 2.5]


def test_a_normalizer_fed_in_parts_standardises_the_whole():
    rows = np.random.default_rng(0).normal([1000, 0, 7], [1, 1e-3, 0], (100, 3)).astype(np.float32)
    normalizer = Normalizer((3,))
    for part in np.split(rows, [1, 30]):
        normalizer.observe(part)
    np.testing.assert_allclose(normalizer.mean, rows.mean(0, dtype=float), rtol=1e-6)
    np.testing.assert_allclose(normalizer.scale, [*1 / rows.std(0, dtype=float)[:2], 1], rtol=1e-6)


def test_ids_become_one_hot_and_images_channels_first():
    space = Dict(a=Discrete(3, start=-1), b=MultiDiscrete([2, 3]), image=Box(0, 255, (16, 20, 3), np.uint8))
    preprocess, image = Preprocess(space, 1, True), torch.tensor([0, 51, 255], dtype=torch.uint8).expand(1, 16, 20, 3)
    seen = preprocess({"a": torch.tensor([-1]), "b": torch.tensor([[1, 2]]), "image": image})
    assert (seen["a"].tolist(), seen["b"].tolist()) == ([[1, 0, 0]], [[0, 1, 0, 0, 1]])
    torch.testing.assert_close(seen["image"], torch.tensor([0, 0.2, 1]).view(3, 1, 1).expand(1, 3, 16, 20))
    assert Encoder(preprocess.example())(seen).shape == (1, 3 + 5 + 32 * 5 * 7)


def test_actions_are_scaled_by_their_own_bounds_and_shifted_by_their_start():
    continuous = Codec(Box(np.float32([0, 300]), np.float32([100, 500])))
    assert continuous.to_learner({"action": np.array([[70, 450]])})[0] == pytest.approx([0.4, 0.5])
    assert continuous.to_env(np.array([[0.4, 3.0]]))["action"].tolist() == [[70, 500]]
    discrete = Codec(Discrete(3, start=5))
    assert (discrete.to_learner({"action": np.array([6])}), discrete.to_env(np.array([2]))) == (1, {"action": 7})


@pytest.mark.parametrize("frames", [1, 2])
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        *((shape, (2, 0, 1)) for shape in [(9, 12, 3), (12, 9, 1), (10, 10, 10), (8, 8, 12)]),
        *((shape, (0, 1, 2)) for shape in [(3, 9, 12), (1, 12, 9), (12, 8, 8)]),
    ],
)
def test_channels_are_found_at_either_end_and_frames_add_more(shape, order, frames):
    stack = np.random.default_rng(0).integers(256, size=(frames, *shape), dtype=np.uint8)
    seen = Preprocess(Box(0, 255, shape, np.uint8), frames, True)(torch.tensor(stack[None] if frames > 1 else stack))
    np.testing.assert_allclose(seen[0], np.concatenate([frame.transpose(order) for frame in stack]) / 255, rtol=1e-6)


@pytest.mark.parametrize(("log_std", "gradient"), [(-5.0, 1), (0.3, 1), (2.0, 1), (2.5, 0)])
def test_a_deviation_at_its_bound_still_gets_a_gradient(log_std, gradient):
    gaussian = Gaussian(1, 1.0)
    gaussian.log_std.detach().fill_(log_std)
    gaussian.entropy(torch.zeros(1, 1)).sum().backward()
    assert gaussian.log_std.grad.item() == gradient
