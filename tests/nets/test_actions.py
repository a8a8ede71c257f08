"""The codec and the reading of scores, against values worked by hand."""

import math

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from torch import distributions

from offrl.data.schema import spaces
from offrl.learners.learner import EVERY_KIND_OF_ACTION
from offrl.nets.actions import Codec, find_codec
from offrl.nets.choices import Choices
from offrl.nets.distributions import Categorical, Mixed
from offrl.nets.exploration import epsilon_greedy
from offrl.shipping.head import Head

DISCRETE, CONTINUOUS = ("discrete", "factored"), ("continuous",)
VIEWS = [
    (Discrete(1000, start=-3), DISCRETE, "discrete", 1000),
    (MultiDiscrete([[2, 3], [4, 2]], np.int8, start=[[1, -1], [0, 5]]), DISCRETE, "discrete", 48),
    (MultiBinary(8), DISCRETE, "discrete", 256),
    (MultiBinary([3, 3]), DISCRETE, "factored", 18),
    (Tuple([Discrete(20, start=1), Dict(a=MultiDiscrete([5, 5, 2]))]), DISCRETE, "factored", 32),
    (Box(-2, 2, (2,), np.int32), EVERY_KIND_OF_ACTION, "discrete", 25),
    (Box(-2, 2, (2,), np.int32), CONTINUOUS, "continuous", 2),
    (Box(0, 255, (1,), np.uint8), EVERY_KIND_OF_ACTION, "continuous", 1),
    (Box(0, 255, (1,), np.uint8), DISCRETE, "discrete", 256),
    (Box(0, 1, (3,), bool), DISCRETE, "discrete", 8),
    (Box(0, 10**5, (), np.int64), CONTINUOUS, "continuous", 1),
    (Box(-np.inf, np.inf, (2,), np.int64), EVERY_KIND_OF_ACTION, "unbounded", 2),
    (Dict(a=Box(0, 1, (2, 2)), b=Box(-5, 9, (), np.float64)), CONTINUOUS, "continuous", 5),
    (Dict(a=Box(0, 1, (2,)), b=Discrete(3, start=4), c=Box(0, 99, (1,), int)), EVERY_KIND_OF_ACTION, "mixed", 6),
]


@pytest.mark.parametrize(("space", "kinds", "kind", "size"), VIEWS)
def test_actions_come_back_as_they_were(space, kinds, kind, size):
    codec = find_codec(space, kinds)
    assert (codec.kind, codec.size) == (kind, size)
    space.seed(0)
    samples = [spaces.flatten(space, space.sample(), "action") for _ in range(20)]
    columns = {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}
    for name, values in codec.to_env(codec.to_learner(columns)).items():
        np.testing.assert_allclose(values * 1.0, columns[name] * 1.0, atol=1e-6)
        assert values.dtype == columns[name].dtype


@pytest.mark.parametrize(("space", "kinds"), [view[:2] for view in VIEWS])
def test_any_scores_give_an_action_in_the_space_and_the_same_in_an_export(space, kinds):
    codec = find_codec(space, kinds)
    scores = np.random.default_rng(0).standard_normal((9, codec.size), np.float32)
    columns = codec.to_env(codec.greedy(scores))
    for row in range(9):
        action = spaces.unflatten(space, {name: part[row, ...] for name, part in columns.items()}, "action")
        assert space.contains(action)

    exported, taken = Head(codec)(torch.tensor(scores))
    for name, values in zip(codec.parts, exported, strict=True):
        np.testing.assert_allclose(values, columns[name] * 1.0, atol=1e-5)
    np.testing.assert_allclose(taken, codec.to_learner(columns), atol=1e-5)


def test_codes_worked_by_hand():
    joint = Codec(MultiDiscrete([2, 3], start=[1, 10]))
    assert joint.to_learner({"action": np.array([[1, 10], [1, 12], [2, 11]])}).tolist() == [0, 2, 4]
    rounded = Codec(Box(1, 4, (1,), int), rounds=True)  # each number has a quarter of -1..1
    assert rounded.to_learner({"action": np.array([[1], [3]])}).tolist() == [[-0.75], [0.25]]
    assert rounded.to_env(np.array([[-3], [-0.51], [-0.49], [1]]))["action"].tolist() == [[1], [1], [2], [4]]
    mixed = Codec(Tuple([Box(0, 10, (1,)), Discrete(3, start=5)]))
    assert mixed.to_learner({"action/0": np.array([[7.5]]), "action/1": np.array([7])}).tolist() == [[2, 0.5]]
    metrics = mixed.agreement(np.array([[2, 0.5], [0, 0]]), np.array([[2, 0], [2, 0]]))
    assert metrics == {"action_match": 0.5, "action_error": 0.25}


def test_a_very_wide_box_is_never_discrete():
    assert find_codec(Box(0, 10**9, (1,), int), DISCRETE) is None


def test_factored_scores_are_read_part_by_part():
    choices = Choices((2, 2, 3))
    scores = torch.tensor([[1.0, 2, 4, 3, 5, 9, 7], [0, -1, 0, 1, 3, 0, 0]])
    action = torch.tensor([[0, 1, 2], [1, 1, 0]])
    assert choices.best(scores).tolist() == [[1, 0, 1], [0, 1, 0]]
    assert choices.value(scores, action).tolist() == pytest.approx([11 / 3, 1])
    assert choices.below_best(scores)[0].tolist() == [-1, 0, 0, -1, -4, 0, -2]
    assert choices.one_hot(action).tolist() == [[1, 0, 0, 1, 0, 0, 1], [0, 1, 0, 1, 1, 0, 0]]
    soft = [math.log(sum(map(math.exp, group))) for group in ([1, 2], [4, 3], [5, 9, 7])]
    assert choices.logsumexp(scores)[0].item() == pytest.approx(sum(soft) / 3)


def test_distributions_are_products_of_torchs_own():
    scores = torch.randn(4, 7, generator=torch.Generator().manual_seed(0))
    ids = torch.tensor([[0, 2], [1, 0], [1, 1], [0, 0]])
    amounts = scores[:, :2]
    first, second = (distributions.Categorical(logits=group) for group in scores[:, :5].split([2, 3], dim=1))
    normal = distributions.Normal(scores[:, 5:], 0.5)
    log_prob = first.log_prob(ids[:, 0]) + second.log_prob(ids[:, 1])
    torch.testing.assert_close(Categorical((2, 3)).log_prob(scores[:, :5], ids), log_prob)

    mixed = Mixed((2, 3), 2, std=0.5)
    action = torch.cat([ids, amounts], dim=1)
    torch.testing.assert_close(mixed.log_prob(scores, action), log_prob + normal.log_prob(amounts).sum(dim=1))
    torch.testing.assert_close(mixed.entropy(scores), first.entropy() + second.entropy() + normal.entropy().sum(dim=1))


def test_a_drawn_actions_probability_is_how_often_it_comes():
    rng = np.random.default_rng(0)
    scores = np.tile([0, 1, 5, 0, 0], (4000, 1))
    action, probability = Choices((2, 3)).draw(
        lambda q: epsilon_greedy(q.argmax(1), q.shape[1], None, 0.6, rng), scores
    )
    is_greedy = (action == [1, 0]).all(axis=1)
    assert probability[is_greedy] == pytest.approx(0.7 * 0.6)
    assert is_greedy.mean() == pytest.approx(0.7 * 0.6, abs=0.03)
    assert np.isnan(Codec(MultiBinary(2000)).random(1, None, rng)[1])  # not 0, which no store takes
