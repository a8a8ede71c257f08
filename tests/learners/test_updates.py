"""Each update against a naive one written from its paper. With SGD, equal weights mean equal gradients."""

import copy

import numpy as np
import pytest
import torch
from torch import distributions, nn
from torch.nn import functional

import offrl
from offrl.learners.bc import BC
from offrl.learners.bcq import BCQ
from offrl.learners.dqn import DQN
from offrl.learners.iql import IQL
from offrl.learners.learner import Task
from offrl.learners.ppo import PPO
from offrl.learners.td3 import TD3

ROWS, LR = 32, 0.1
EACH = range(ROWS)
INPUTS = {"lr_scale": torch.tensor(1.0), "progress": torch.tensor(0.5)}
both_kinds = pytest.mark.parametrize("discrete", [True, False], ids=["discrete", "continuous"])


def make(kind, discrete, **settings):
    """A learner whose weights, and targets apart from them, are all far from where they began."""
    torch.manual_seed(0)
    plain = {"hidden": (8,), "optimizer": "sgd", "lr": LR, "clip_grad_norm": 0, "clip_grad_value": 0}
    learner = kind(Task(torch.zeros(2, 4), 3, discrete, {}), kind.Settings(**plain | settings))
    for weight in learner.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return learner


def random_batch(discrete, rows=ROWS):
    (obs, next_obs), (weight, *chances) = torch.randn(2, rows, 4), torch.rand(4, rows)
    actions, masks = 2 * torch.rand(2, rows, 3) - 1, (None, None)
    if discrete:
        actions = torch.randint(3, (2, rows))
        masks = (torch.rand(2, rows, 3) < 0.5) | functional.one_hot(actions, 3).bool()
    has_next, goes_on, truncated = (chance < 0.7 for chance in chances)
    rest = has_next & goes_on, 0.9 * goes_on, weight + 0.1, torch.arange(rows), truncated & ~has_next
    return offrl.Batch(obs, actions[0], torch.randn(rows), next_obs, actions[1], *rest, *masks)


def descend(loss, *modules, lr=LR):
    weights = [weight for module in modules for weight in module.parameters()]
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.data -= lr * gradient


def average(target, network, tau):
    for old, new in zip(target.parameters(), network.parameters(), strict=True):
        old.data = (1 - tau) * old.data + tau * new.data


def policy_of(learner, batch):
    outputs = learner.actor(batch.obs)
    if learner.task.discrete:
        return distributions.Categorical(logits=outputs.masked_fill(~batch.action_mask, -torch.inf))
    return distributions.Independent(distributions.Normal(outputs.tanh(), learner.distribution.log_std.exp()), 1)


def assert_same(learner, found, naive, **expected):
    torch.testing.assert_close({name: found[name] for name in expected}, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(dict(learner.named_parameters()), dict(naive.named_parameters()))


def test_sarsa_drops_cut_rows_and_weighs_a_termination_at_the_limit_a_tenth():
    learner, batch = make(DQN, True, target="sarsa", loss="mse", cql_alpha=0.7), random_batch(True)
    naive = copy.deepcopy(learner)
    q = naive.q(batch.obs)
    error = batch.reward + batch.discount * naive.target_q(batch.next_obs)[EACH, batch.next_action]
    error = error - q[EACH, batch.action]
    rows = zip(batch.has_next_action, batch.discount, batch.truncated, strict=True)
    counts = torch.tensor([1 if has else 0 if discount else 0.1 if cut else 1 for has, discount, cut in rows])
    penalty = functional.cross_entropy(q.masked_fill(~batch.action_mask, -torch.inf), batch.action, reduction="none")
    loss = (batch.weight * (counts * error**2 + 0.7 * penalty)).mean()
    descend(loss, naive.q)
    assert len(counts.unique()) == 3
    assert_same(learner, learner.update(batch, INPUTS, False), naive, loss=loss, td_error=counts * error)


@pytest.mark.parametrize(("bc_weight", "penalty"), [(0, 0), (1 / 2.5, 0), (1 / 2.5, 0.3)], ids=["td3", "bc", "rebrac"])
def test_td3_follows_its_paper(bc_weight, penalty):
    settings = {"tau": 0.1, "target_noise": 0.4, "target_noise_clip": 0.5, "actor_lr": 0.03, "loss": "mse"}
    learner = make(TD3, False, bc_weight=bc_weight, critic_penalty=penalty, **settings)
    naive, batch, noise = copy.deepcopy(learner), random_batch(False), torch.randn(ROWS, 3)

    next_action = (naive.target_actor(batch.next_obs).tanh() + (0.4 * noise).clip(-0.5, 0.5)).clip(-1, 1)
    next_value = torch.cat([q(batch.next_obs, next_action) for q in naive.target_critics.network], 1).min(1).values
    next_value -= penalty * batch.has_next_action * ((next_action - batch.next_action) ** 2).sum(1)
    errors = [batch.reward + batch.discount * next_value - q(batch.obs, batch.action)[:, 0] for q in naive.critics]
    loss = sum((batch.weight * error**2).mean() for error in errors)
    descend(loss, naive.critics)
    action = naive.actor(batch.obs).tanh()
    q = naive.critics[0](batch.obs, action)
    actor_loss = -q.mean()
    if bc_weight:  # the paper's loss, over its alpha of 2.5
        actor_loss = (-2.5 / q.abs().mean().item() * q.mean() + functional.mse_loss(action, batch.action)) / 2.5
    descend(actor_loss, naive.actor, lr=0.03)
    average(naive.target_actor, naive.actor, 0.1)
    average(naive.target_critics, naive.critics, 0.1)

    found = learner.update(batch, INPUTS | {"noise": noise}, "actor")
    assert_same(learner, found, naive, loss=loss, actor_loss=actor_loss, td_error=errors[0])


@pytest.mark.parametrize(("delay", "moves"), [(1, [1, 2, 3, 4, 5, 6]), (2, [2, 4, 6]), (3, [3, 6])])
def test_td3_moves_its_actor_and_targets_on_every_dth_update(delay, moves):
    learner, batch = make(TD3, False, target_interval=delay), random_batch(False)
    moved = {"critics": [], "actor": [], "target_actor": [], "target_critics": []}
    for update in range(1, 7):
        before = copy.deepcopy(learner)
        learner.update(batch, INPUTS | {"noise": torch.randn(ROWS, 3)}, learner.variant(update))
        for name, updates in moved.items():
            if not torch.equal(*(next(getattr(one, name).parameters()) for one in (before, learner))):
                updates.append(update)
    assert list(moved.values()) == [[1, 2, 3, 4, 5, 6], moves, moves, moves]


@both_kinds
def test_iql_follows_its_paper(discrete):
    learner = make(IQL, discrete, expectile=0.8, beta=2, max_weight=1.5, tau=0.1, actor_lr=0.03, loss="mse")
    naive, batch = copy.deepcopy(learner), random_batch(discrete)

    def logged(critics):
        return [q(batch.obs)[EACH, batch.action] if discrete else q(batch.obs, batch.action)[:, 0] for q in critics]

    gap = torch.min(*logged(naive.target_critics.network)) - naive.value(batch.obs)[:, 0]
    value_loss = (batch.weight * (0.8 - (gap < 0).float()).abs() * gap**2).mean()
    target = batch.reward + batch.discount * naive.value(batch.next_obs)[:, 0].detach()
    errors = [target - q for q in logged(naive.critics)]
    loss = sum((batch.weight * error**2).mean() for error in errors)
    preference = (2 * gap.detach()).exp().clip(max=1.5)
    actor_loss = -(batch.weight * preference * policy_of(naive, batch).log_prob(batch.action)).mean()
    descend(value_loss, naive.value)
    descend(loss, naive.critics)
    descend(actor_loss, naive.actor, naive.distribution, lr=0.03)
    average(naive.target_critics, naive.critics, 0.1)

    found = learner.update(batch, INPUTS, None)
    assert_same(learner, found, naive, loss=loss, value_loss=value_loss, actor_loss=actor_loss, td_error=errors[0])


@both_kinds
def test_bc_minimises_cross_entropy_or_squared_error(discrete):
    learner, batch = make(BC, discrete), random_batch(discrete)
    naive = copy.deepcopy(learner)
    if discrete:
        losses = -policy_of(naive, batch).log_prob(batch.action)
    else:
        losses = ((naive.actor(batch.obs).tanh() - batch.action) ** 2).mean(1)
    descend(loss := (batch.weight * losses).mean(), naive.actor)
    assert_same(learner, learner.update(batch, INPUTS, None), naive, loss=loss)


@pytest.mark.parametrize("threshold", [0, 0.6, 1])
def test_bcq_follows_its_paper(threshold):
    learner, batch = make(BCQ, True, threshold=threshold, logit_penalty=0.1, tau=0.1, loss="huber"), random_batch(True)
    naive = copy.deepcopy(learner)
    chance = naive.actor(batch.next_obs).softmax(1) * batch.next_action_mask
    allowed = batch.next_action_mask & (chance / chance.max(1, keepdim=True).values >= threshold)
    choice = naive.q(batch.next_obs).masked_fill(~allowed, -torch.inf).argmax(1)
    target = batch.reward + batch.discount * naive.target_q(batch.next_obs)[EACH, choice]
    value = naive.q(batch.obs)[EACH, batch.action]
    loss = (batch.weight * functional.smooth_l1_loss(value, target, reduction="none")).mean()
    imitation = -(batch.weight * policy_of(naive, batch).log_prob(batch.action)).mean()
    actor_loss = imitation + 0.1 * (naive.actor(batch.obs) ** 2).mean()
    descend(loss, naive.q)
    descend(actor_loss, naive.actor)
    average(naive.target_q, naive.q, 0.1)
    found = learner.update(batch, INPUTS, True)
    assert_same(learner, found, naive, loss=loss, actor_loss=actor_loss, td_error=target - value)


@both_kinds
@pytest.mark.parametrize(("shared", "clip_critic"), [(False, 0), (True, 0.2)])
def test_ppo_follows_its_paper_and_logs_what_it_did(discrete, shared, clip_critic):
    settings = {
        "clip_ratio": 0.4,
        "clip_end_factor": 0,
        "value_weight": 0.7,
        "entropy_weight": 0.1,
        "clip_grad_norm": 0.05,
    }
    learner = make(PPO, discrete, shared_features=shared, clip_critic=clip_critic, activation="tanh", **settings)
    naive, batch = copy.deepcopy(learner), random_batch(discrete)
    batch.weight, real = (torch.arange(ROWS) < 25).float(), slice(25)  # the rest is padding
    policy, (shift, old_value, advantage, returns) = policy_of(naive, batch), torch.randn(4, ROWS)
    old_log_prob = policy.log_prob(batch.action).detach() + 0.3 * shift

    ratio = (policy.log_prob(batch.action) - old_log_prob).exp()
    actor_loss = torch.max(-advantage * ratio, -advantage * ratio.clip(0.8, 1.2))[real].mean()  # halfway from 0.4 to 0
    value = naive.critic(naive.actor[1][0](batch.obs).tanh() if shared else batch.obs)[:, 0]
    near = value.clip(old_value - 0.2, old_value + 0.2) if clip_critic else value
    value_loss = torch.max((value - returns) ** 2, (near - returns) ** 2)[real].mean()
    entropy = policy.entropy()[real].mean()
    (loss := actor_loss + 0.7 * value_loss - 0.1 * entropy).backward()
    groups = {"actor": [*naive.actor.parameters(), *naive.distribution.parameters()]}
    groups["critic"] = list(naive.critic.parameters())
    logged = {f"{name}_grad_norm": torch.cat([w.grad.ravel() for w in group]).norm() for name, group in groups.items()}
    logged |= {"ratio": ratio[real].mean(), "kl": (ratio - 1 - ratio.log())[real].mean(), "entropy": entropy}
    logged |= {"clip_fraction": ((ratio < 0.8) | (ratio > 1.2))[real].float().mean()}
    nn.utils.clip_grad_norm_(naive.parameters(), 0.05)
    torch.optim.SGD(naive.parameters(), LR).step()

    rollout = {"log_prob": old_log_prob, "value": old_value, "advantage": advantage, "return": returns}
    found = learner.update(batch, INPUTS | rollout, None)
    assert_same(learner, found, naive, loss=loss, actor_loss=actor_loss, value_loss=value_loss, **logged)


@both_kinds
@pytest.mark.parametrize("normalize_reward", [False, True])
def test_advantages_equal_a_naive_sum_in_each_lane(discrete, normalize_reward):
    learner, lanes = make(PPO, discrete, gae_lambda=0.8, normalize_reward=normalize_reward), 4
    batch, so_far = random_batch(discrete), np.arange(ROWS, dtype=float)
    real = np.arange(ROWS) % 7 != 6
    batch.weight = torch.tensor(real).float()
    batch.discount *= batch.weight
    scale = 1 / so_far[real].std() if normalize_reward else 1
    value, next_value = (learner.critic(obs)[:, 0].detach() for obs in (batch.obs, batch.next_obs))
    errors, advantage = (scale * batch.reward + batch.discount * next_value - value).numpy(), np.zeros(ROWS)
    for row in EACH:
        for ahead, later in enumerate(range(row, ROWS, lanes)):
            advantage[row] += real[later] * (0.9 * 0.8) ** ahead * errors[later]
            if batch.truncated[later] or batch.discount[later] == 0:
                break

    found = {name: part[real] for name, part in learner.assess(batch, lanes, so_far).items()}
    advantage, value = advantage[real], value.numpy()[real]
    assert found["return"] == pytest.approx(value + advantage, abs=1e-5)
    assert found["advantage"] == pytest.approx((advantage - advantage.mean()) / advantage.std(), abs=1e-5)
    log_prob = policy_of(learner, batch).log_prob(batch.action).detach().numpy()
    assert found["log_prob"] == pytest.approx(log_prob[real], abs=1e-5)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    ("kind", "discrete"),
    [(DQN, True), (BCQ, True), (TD3, False), *((kind, bool(i)) for kind in (IQL, BC, PPO) for i in (0, 1))],
)
def test_a_batch_of_only_terminal_rows_with_no_legal_successor_stays_finite(kind, discrete, rows):
    learner, batch = make(kind, discrete), random_batch(discrete, rows)
    batch.discount, inputs = torch.zeros(rows), INPUTS | {"noise": torch.randn(rows, 3)}
    batch.next_action_mask = torch.zeros(rows, 3, dtype=torch.bool) if discrete else None
    if kind is PPO:
        inputs |= {name: torch.tensor(part).float() for name, part in learner.assess(batch, 1, np.ones(rows)).items()}
    found = learner.update(batch, inputs, kind.VARIANTS[-1])
    assert all(value.shape == ((rows,) if name == "td_error" else ()) for name, value in found.items())
    assert all(tensor.isfinite().all() for tensor in [*found.values(), *learner.parameters()])
