"""The parts that learners share, against PyTorch's own."""

from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load
from torch import distributions, nn

import offrl
from offrl.learners.building import Task
from offrl.nets.networks import mlp
from offrl.nets.optimizer import Optimizer
from tests.toys import weights_of


def learner(discrete=False, parts=None, **settings):
    task = Task(example_obs=torch.zeros(2, 3), action_size=2, discrete=discrete, parts=parts or {})
    return offrl.Learner(task, offrl.LearnerSettings(hidden=(5, 4), **settings))


@pytest.mark.parametrize("discrete", [False, True])
def test_each_member_of_an_ensemble_is_an_ordinary_network(discrete):
    torch.manual_seed(0)
    ensemble = learner(discrete, layer_norm=True, activation="gelu").make_ensemble(3)
    for weight in ensemble.parameters():
        nn.init.normal_(weight)
    obs, action = torch.randn(6, 3), torch.randn(6, 2)
    found = ensemble(obs) if discrete else ensemble(obs, action)

    assert found.shape == ((3, 6, 2) if discrete else (3, 6))
    for member in range(3):
        alone = mlp([3, 5, 4, 2] if discrete else [5, 5, 4, 1], "gelu", layer_norm=True)
        for own, batched in zip(alone.parameters(), ensemble.parameters(), strict=True):
            own.data = batched[member].T.reshape(own.shape)
        expected = alone(obs) if discrete else alone(torch.cat([obs, action], dim=1)).squeeze(1)
        torch.testing.assert_close(found[member], expected)


def test_an_ensemble_of_the_users_critic_has_members_that_differ():
    values = learner(parts={"critic": nn.Bilinear(3, 2, 1)}).make_ensemble(3)(torch.ones(1, 3), torch.ones(1, 2))
    assert values.shape == (3, 1) and len(values.unique()) == 3


def test_a_tanh_gaussian_has_the_density_of_a_transformed_normal():
    torch.manual_seed(0)
    outputs = torch.randn(2000, 4, dtype=torch.float64) / 2
    mean, std = outputs[:, :2], (-5 + 7 * outputs[:, 2:].sigmoid()).exp()
    expected = distributions.TransformedDistribution(distributions.Normal(mean, std), distributions.TanhTransform())
    policy = offrl.TanhGaussian(outputs)
    action, log_prob = policy.sample()

    is_inside = (action.abs() < 0.9999).all(dim=1)
    torch.testing.assert_close(log_prob[is_inside], expected.log_prob(action).sum(dim=1)[is_inside])
    torch.testing.assert_close(policy.log_prob(action)[is_inside], log_prob[is_inside])
    assert ((action.atanh() - mean) / std)[is_inside].std() == pytest.approx(1, abs=0.05)
    assert policy.mode().equal(mean.tanh()) and policy.log_prob(torch.ones(2)).isfinite().all()


def test_usual_slips_with_the_parts_are_named():
    with pytest.raises(offrl.OffrlError, match="two outputs for each dimension"):
        offrl.TanhGaussian(torch.zeros(5, 3))
    for network in (learner().make_network("actor", 1), learner(discrete=True).make_ensemble(2)):
        with pytest.raises(offrl.OffrlError, match="got sequences"):
            network(torch.zeros(5, 4, 3))


def test_weight_decay_makes_adam_adamw():
    ours, theirs = (nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
    optimizer, adamw = Optimizer([ours], 0.1, weight_decay=0.3), torch.optim.AdamW([theirs], 0.05, weight_decay=0.3)
    for _ in range(5):
        optimizer.minimize(ours.sin().sum(), torch.tensor(0.5))
        adamw.zero_grad()
        theirs.sin().sum().backward()
        adamw.step()
    torch.testing.assert_close(ours, theirs)


def test_built_in_learners_take_dropout_and_decay_on_the_tape_under_the_same_names(train, data):
    choices = [{}, {"dropout": 0.5}, {"weight_decay": 1.0}]
    runs = [train(str(i), data=data, updates=3, engine="tape", activation="gelu", **c) for i, c in enumerate(choices)]
    assert len(set(map(weights_of, runs))) == 3
    assert load(weights_of(runs[0])).keys() == load(weights_of(runs[1])).keys()


def test_a_users_own_setting_called_dropout_is_left_to_them():
    @dataclass(frozen=True)
    class Own(offrl.LearnerSettings):
        dropout: float = 0.5

    network = offrl.Learner(learner().task, Own()).make_network("actor", 1)
    assert not any(isinstance(layer, nn.Dropout) for layer in network.modules())
