import numpy as np
import pytest
import torch
from torch import distributions, nn

from offrl.nets.distributions import Categorical, Gaussian
from offrl.nets.exploration import boltzmann
from offrl.nets.networks import legal, mlp
from offrl.nets.parameter_noise import ParameterNoise


@pytest.mark.parametrize(("temperature", "chances"), [(1, [0.25, 0.75, 0]), (0.5, [0.1, 0.9, 0]), (1e-9, [0, 1, 0])])
def test_boltzmann_near_a_thousand_neither_overflows_nor_takes_an_illegal_action(temperature, chances):
    scores = legal(torch.tensor([1000, 1000 + np.log(3), 2000]).float(), torch.tensor([True, True, False]))
    with np.errstate(over="raise", invalid="raise"):
        action, propensity = boltzmann(scores.expand(4000, 3).numpy(), temperature, np.random.default_rng(0))
    assert np.bincount(action, minlength=3) / 4000 == pytest.approx(chances, rel=0.15)
    assert propensity == pytest.approx(np.take(chances, action), rel=1e-3)


def test_a_gaussian_draws_each_dimension_with_its_own_deviation():
    gaussian = Gaussian(2, 1.0)
    gaussian.log_std.data = torch.tensor([0.1, 2.0]).log()
    action, _ = gaussian.sample(np.tile(np.float32([5, -5]), (4000, 1)), np.random.default_rng(0))
    assert [*action.mean(0), *action.std(0)] == pytest.approx([5, -5, 0.1, 2], rel=0.05)


def test_a_row_with_no_legal_action_has_a_finite_entropy_and_gradient():
    logits = torch.zeros(2, 3, requires_grad=True)
    entropy = Categorical().entropy(legal(logits, torch.tensor([[True, True, False], [False] * 3])))
    assert entropy.tolist() == pytest.approx(np.log([2, 3]))
    assert torch.autograd.grad(entropy.sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize("wanted", [1e-5, 0.05, 0.5])
def test_parameter_noise_reaches_its_distance_and_leaves_the_network_alone(wanted):
    torch.manual_seed(0)
    network, obs, rng, distances = mlp([4, 16, 3]), torch.randn(64, 4), np.random.default_rng(0), []
    noise, before = ParameterNoise(network), nn.utils.parameters_to_vector(network.parameters())
    for _ in range(150):
        noise.perturb(network, rng)
        noise.adapt(network, obs, None, wanted)
        plain, noisy = (distributions.Categorical(logits=net(obs).detach()) for net in (network, noise.perturbed))
        distances.append(distributions.kl_divergence(plain, noisy).mean().item())
    assert np.median(distances[50:]) == pytest.approx(wanted, rel=0.3)
    assert torch.equal(before, nn.utils.parameters_to_vector(network.parameters()))


def test_a_deviation_pushed_past_its_bound_can_come_back():
    gaussian = Gaussian(1, 1.0)
    gaussian.log_std.data.fill_(-7.0)
    gaussian.constrain()
    log_prob = gaussian.log_prob(torch.zeros(1, 1), torch.ones(1, 1)).sum()
    assert gaussian.log_std.item() == -5
    assert torch.autograd.grad(log_prob, gaussian.log_std)[0].item() > 0
