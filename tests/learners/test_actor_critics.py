"""The updates of `rebrac`, `sac`, `cql`, `flow` and `fql` against naive ones, which draw the same random numbers."""

import copy
import math

import pytest
import torch
from torch import distributions
from torch.nn import functional

from offrl.learners.continuous_cql import ContinuousCQL
from offrl.learners.flow import Flow, follow_flow
from offrl.learners.fql import FQL
from offrl.learners.iql import IQL
from offrl.learners.rebrac import ReBRAC
from offrl.learners.sac import SAC
from tests.learners.test_updates import INPUTS, ROWS, assert_same, average, descend, make, random_batch


def pair(kind, **settings):
    learner = make(kind, False, **{"average_over": 0} | settings)
    batch = random_batch(False)
    torch.manual_seed(1)
    return learner, copy.deepcopy(learner), batch


def update(learner, batch, variant, inputs=INPUTS):
    torch.manual_seed(1)
    return learner.update(batch, inputs, variant)


def each(critics, obs, action):
    return torch.stack([critic(obs, action)[:, 0] for critic in critics])


def soft_sample(naive, obs):
    """An action and its log-probability, by PyTorch's own distributions."""
    policy = naive.spread(naive.actor, obs)
    normal = distributions.Normal(policy._mean, policy._log_std.exp())
    unsquashed = normal.loc + normal.scale * torch.randn_like(normal.loc)
    slope = distributions.TanhTransform().log_abs_det_jacobian(unsquashed, unsquashed.tanh())
    return unsquashed.tanh(), (normal.log_prob(unsquashed) - slope).sum(1)


def cool(naive, log_prob):
    descend(naive.temperature.logarithm * (-log_prob.detach().mean() + 0.5 * 3), naive.temperature)


def flow_loss(naive, batch):
    noise, time = torch.randn(ROWS, 3), torch.rand(ROWS, 1)
    velocity = naive.velocity(batch.obs, torch.cat([torch.lerp(noise, batch.action, time), time], 1))
    return (batch.weight[:, None] * (velocity - (batch.action - noise)) ** 2).mean()


def test_rebrac_follows_its_paper_and_weighs_its_actors_rows():
    learner, naive, batch = pair(ReBRAC, bc_weight=0.3, critic_penalty=0.2, tau=0.1, target_noise=0.4)
    favour = torch.linspace(0, 2, ROWS)

    noise = (0.4 * torch.randn(ROWS, 3)).clip(-0.5, 0.5)
    next_action = (naive.target_actor(batch.next_obs).tanh() + noise).clip(-1, 1)
    next_value = each(naive.target_critics.network, batch.next_obs, next_action).min(0).values
    next_value -= 0.2 * batch.has_next_action * ((next_action - batch.next_action) ** 2).sum(1)
    errors = batch.reward + batch.discount * next_value - each(naive.critics, batch.obs, batch.action)
    descend(loss := (batch.weight * errors**2).mean(1).sum(), naive.critics)
    action = naive.actor(batch.obs).tanh()
    q = each(naive.critics, batch.obs, action).min(0).values
    losses = 0.3 / 3 * ((action - batch.action) ** 2).sum(1) - q / q.abs().mean().item()
    descend(actor_loss := (favour * losses).mean(), naive.actor)
    average(naive.target_actor, naive.actor, 0.1)
    average(naive.target_critics, naive.critics, 0.1)

    found = update(learner, batch, True, INPUTS | {"episode_weight": favour})
    assert_same(learner, found, naive, loss=loss, actor_loss=actor_loss, td_error=errors[0])


@pytest.mark.parametrize(("critics", "entropy_in_target"), [(2, True), (5, False)])
def test_sac_follows_its_paper_and_rlpd_draws_two_critics(critics, entropy_in_target):
    learner, naive, batch = pair(SAC, critics=critics, entropy_in_target=entropy_in_target, tau=0.1)
    temperature = naive.temperature.logarithm.exp().item()

    next_action, next_log_prob = soft_sample(naive, batch.next_obs)
    next_values = naive.target_critics(batch.next_obs, next_action)
    drawn = torch.rand(critics).argsort()[-2:] if critics > 2 else [0, 1]
    next_value = next_values[drawn].min(0).values - entropy_in_target * temperature * next_log_prob
    errors = (batch.reward + batch.discount * next_value).detach() - naive.critics(batch.obs, batch.action)
    descend(loss := (batch.weight * errors**2).mean(), naive.critics)
    average(naive.target_critics, naive.critics, 0.1)
    action, log_prob = soft_sample(naive, batch.obs)
    actor_loss = (temperature * log_prob - naive.critics(batch.obs, action).mean(0)).mean()
    descend(actor_loss, naive.actor, naive.spread)
    cool(naive, log_prob)

    found = update(learner, batch, True)
    assert_same(learner, found, naive, loss=loss, actor_loss=actor_loss, td_error=errors.mean(0))


@pytest.mark.parametrize("calibrate", [False, True])
def test_continuous_cql_follows_its_paper_and_cal_ql_lifts_the_policys_values(calibrate):
    learner, naive, batch = pair(ContinuousCQL, cql_alpha=0.7, cql_samples=2, calibrate=calibrate, tau=0.1)
    floor = torch.linspace(-2, 2, ROWS) if calibrate else torch.full((ROWS,), -math.inf)
    batch.return_to_go = floor if calibrate else None

    with torch.no_grad():
        next_values = each(naive.target_critics.network, batch.next_obs, soft_sample(naive, batch.next_obs)[0])
        uniform = [2 * torch.rand(ROWS, 3) - 1 for _ in range(2)]
        drawn = [soft_sample(naive, obs) for obs in (batch.obs, batch.obs, batch.next_obs, batch.next_obs)]
    ratios = [each(naive.critics, batch.obs, action).exp() / 0.5**3 for action in uniform]
    ratios += [each(naive.critics, batch.obs, action).max(floor).exp() / log_prob.exp() for action, log_prob in drawn]
    values = each(naive.critics, batch.obs, batch.action)
    errors = batch.reward + batch.discount * next_values.min(0).values - values
    loss = (batch.weight * (errors**2 + 0.7 * ((sum(ratios) / 6).log() - values))).mean()
    descend(loss, naive.critics)
    average(naive.target_critics, naive.critics, 0.1)
    action, log_prob = soft_sample(naive, batch.obs)
    temperature = naive.temperature.logarithm.exp().item()
    actor_loss = (temperature * log_prob - each(naive.critics, batch.obs, action).min(0).values).mean()
    descend(actor_loss, naive.actor, naive.spread)
    cool(naive, log_prob)

    assert_same(learner, update(learner, batch, None), naive, loss=loss, actor_loss=actor_loss)


def test_flow_regresses_on_the_straight_line_from_noise_to_the_action():
    learner, naive, batch = pair(Flow)
    descend(loss := flow_loss(naive, batch), naive.velocity)
    assert_same(learner, update(learner, batch, None), naive, loss=loss)


def test_following_a_flow_takes_eulers_steps():
    class Growth:
        """The velocity is the point plus the time."""

        encoder = staticmethod(lambda obs: obs)
        from_features = staticmethod(lambda features, inputs: inputs[:, :1] + inputs[:, 1:])

    # 1 -> 1 + (1 + 0) / 2 = 1.5 -> 1.5 + (1.5 + 0.5) / 2 = 2.5
    assert follow_flow(Growth, None, torch.ones(1, 1), steps=2).item() == 2.5


def test_fql_follows_its_paper():
    learner, naive, batch = pair(FQL, bc_weight=0.7, flow_steps=3, tau=0.1)

    with torch.no_grad():
        next_action = naive.one_step(batch.next_obs, torch.randn(ROWS, 3)).clip(-1, 1)
        next_value = each(naive.target_critics.network, batch.next_obs, next_action).mean(0)
    errors = batch.reward + batch.discount * next_value - each(naive.critics, batch.obs, batch.action)
    descend(loss := (batch.weight * errors**2).mean(), naive.critics)
    average(naive.target_critics, naive.critics, 0.1)
    descend(cloning := flow_loss(naive, batch), naive.velocity)
    point = noise = torch.randn(ROWS, 3)
    for time in (0, 1 / 3, 2 / 3):
        point = point + naive.velocity(batch.obs, functional.pad(point, (0, 1), value=time)).detach() / 3
    action = naive.one_step(batch.obs, noise)
    q = each(naive.critics, batch.obs, action.clip(-1, 1)).mean(0)
    actor_loss = 0.7 * functional.mse_loss(action, point.clip(-1, 1)) - q.mean() / q.abs().mean().item()
    descend(actor_loss, naive.one_step)

    assert_same(learner, update(learner, batch, None), naive, loss=loss, flow_loss=cloning, actor_loss=actor_loss)


@pytest.mark.parametrize("unit", [0.01, 1e3])
@pytest.mark.parametrize(("rewards", "spread"), [([9.0, 9.0], 5), ([0.0, 20.0], 10)])
def test_iqls_automatic_beta_goes_by_the_larger_spread(unit, rewards, spread):
    learner, batch = make(IQL, False, beta=None, relative_beta=2), random_batch(False, 2)
    batch.reward = unit * torch.tensor(rewards)
    weights = learner.preference(unit * torch.tensor([1.0, -7.0]), batch)  # their root mean square is 5
    assert weights.tolist() == pytest.approx([math.exp(2 / spread), math.exp(-14 / spread)], rel=1e-3)
