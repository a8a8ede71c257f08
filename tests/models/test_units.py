"""A policy is the same whatever the units of its data, and what comes out is in the user's."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import offrl
from offrl.data.dataset import store_of
from offrl.data.schema.wild import UsualRange
from offrl.models.rewards import RewardRange, scale_for_steps, scaling_for_table
from offrl.replay.table import map_store
from offrl.training.concerns import warn_if_rewards_differ
from tests.toys import Walk, one_state_data

QUICK = {"hidden": "32", "batch_size": 64, "updates": 400, "lr": 0.01, "holdout": 0, "progress": False}
RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (1000, 1))
ACTION = RNG.integers(2, size=1000)
BEST = X[:, 0] > 0


def bandit(path, pay=1.0, obs=X, **changes):
    columns = {"obs": obs, "action": ACTION, "reward": pay * (ACTION == BEST), "terminated": np.ones(1000)}
    return offrl.from_arrays(path, **columns | changes)


def policy_from(algo, data, **options):
    return offrl.load_policy(offrl.train(algo, data=data, out=data.path.with_suffix(".run"), **QUICK | options))


@pytest.mark.parametrize("algo", ["cql", "iql", "bcq"])
def test_the_units_of_rewards_and_features_change_only_those_of_the_values(tmp_path, algo):
    plain = policy_from(algo, bandit(tmp_path / "plain.h5"))
    assert (plain.act(X) == BEST).mean() > 0.95
    for pay, obs in [(2.0**-20, X * 1024), (2.0**20, X / 1024)]:
        other = policy_from(algo, bandit(tmp_path / f"{pay}.h5", pay, obs))
        assert (other.act(obs) == plain.act(X)).mean() > 0.99
        np.testing.assert_allclose(other.q_values(obs) / pay, plain.q_values(X), atol=0.1)


@pytest.mark.parametrize("shift", [0, -400])
def test_values_and_metrics_are_in_the_users_units_and_include_the_shift(tmp_path, shift):
    data = one_state_data(tmp_path / "d.h5", ACTION, 1000.0 + 100 * ACTION)
    options = QUICK | {"updates": 1500, "gamma": 0.5, "reward_shift": shift, "target_interval": 20}
    run = offrl.train("dqn", data=data, out=tmp_path / "run", **options)
    best = (1100 + shift) / (1 - 0.5)
    assert offrl.load_policy(run).q_values([1.0]) == pytest.approx([best - 100, best], abs=2)
    assert run.metrics["q_mean"].iloc[-1] == pytest.approx(best - 50, abs=10)


def test_scaling_centres_values_and_sizes_rewards_by_the_horizon(tmp_path):
    table = map_store(store_of(one_state_data(tmp_path / "d.h5", np.arange(10) % 2, np.tile([2.0, 6.0], 5))))
    long, short = (scaling_for_table(table, gamma, shift=1, is_discrete=True) for gamma in (0.99, 0.9))
    assert (long.centre, long.scale) == pytest.approx((500, 1 / 2))  # rewards are 5, give or take 2
    assert (short.centre, short.scale) == pytest.approx((50, 8 / 2))  # an eighth of the usual horizon
    assert scaling_for_table(table, 0.9, shift=1, is_discrete=False).scale == pytest.approx(1 / 2)


@pytest.mark.parametrize(
    ("rewards", "scale"),
    [
        ([0, 0], 1),
        ([-0.01] * 3, 1),
        ([-1e-6] * 3, 1e6),
        ([-1, 5, 0], 1),
        ([0.001, -0.002], 500),
        ([0, 100, 200, 1e6], 1 / 200),
    ],
)
def test_online_only_an_odd_size_of_reward_is_changed(rewards, scale):
    assert scale_for_steps(np.array(rewards, float)) == pytest.approx(scale)


def test_online_learning_takes_tiny_rewards(train):
    class Tiny(Walk):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, reward * 1e-6, *rest

    run = train(env=Tiny, steps=1200, warmup=100, gamma=0, normalize_obs=True, lr=0.01)
    assert offrl.load_policy(run).q_values([50, 50, 50]) == pytest.approx([0, 1e-6, 2e-6], abs=1e-7)


@pytest.mark.parametrize(
    ("algo", "given", "scale"),
    [
        ("cql", {}, None),
        ("cql", {"cql_alpha": 2}, 1),
        ("cql", {"cql_alpha": 2, "reward_scale": "auto"}, None),
        ("iql", {"beta": 3}, 1),
        ("dqn", {"cql_alpha": 0}, None),
    ],
)
def test_a_setting_in_units_of_reward_keeps_its_raw_meaning(train, data, algo, given, scale):
    assert train(algo=algo, data=data, updates=0, **given).settings["reward_scale"] == scale


def test_one_wild_value_is_named_and_does_not_swamp_its_feature(tmp_path):
    obs = X.copy()
    obs[7] = 1e9
    data = bandit(tmp_path / "d.h5", obs=obs)
    (warning,) = offrl.check(data)["warnings"]
    assert (warning["kind"], warning["rows"]) == ("wild_values", [7])
    assert (policy_from("cql", data).act(X) == BEST).mean() > 0.95


def test_a_sparse_count_has_no_wild_values():
    counts = np.array([0.0] * 97 + [1, 2, 30])[:, None]
    usual = UsualRange.of(counts)
    assert not usual.is_wild(counts).any()
    assert usual.is_wild(np.array([[1e5]])).all()


@pytest.mark.parametrize("bound", [1e6, float(np.finfo(np.float32).max)])
@pytest.mark.parametrize("algo", ["bc", "rebrac"])
def test_huge_bounds_give_way_to_the_logged_actions(tmp_path, algo, bound):
    space = Box(-bound, bound, (1,), np.float32)
    data = bandit(tmp_path / "d.h5", action=X.astype(np.float32), reward=np.ones(1000), action_space=space)
    with pytest.warns(offrl.OffrlWarning, match="far wider than the logged actions"):
        policy = policy_from(algo, data)
    assert np.abs(policy.act(X) - X).mean() < 0.1


def test_one_wild_action_is_named_and_does_not_widen_the_range(tmp_path):
    action = X.astype(np.float32)
    action[7] = 99999
    data = bandit(tmp_path / "d.h5", action=action, reward=X[:, 0], action_space=Box(-1e6, 1e6, (1,)))
    assert [7] in [warning.get("rows") for warning in offrl.check(data)["warnings"]]
    with pytest.warns(offrl.OffrlWarning, match="far wider"):
        assert np.abs(policy_from("bc", data).act(X) - X).mean() < 0.1

    wider = bandit(tmp_path / "wider.h5", action=9 * X.astype(np.float32), action_space=Box(-1e6, 1e6, (1,)))
    with pytest.warns(offrl.OffrlWarning, match="outside the range that the policy was fitted to"):
        offrl.finetune(tmp_path / "d.run", data=wider, updates=1, out=tmp_path / "more", progress=False)


def test_a_scale_from_tiny_first_rewards_is_questioned_when_large_ones_come(train):
    class Growing(Walk):
        steps = 0

        def step(self, action):
            obs, _, *rest = super().step(action)
            self.steps += 1
            return obs, 1e-6 if self.steps < 150 else 1.0, *rest

    with pytest.warns(offrl.OffrlWarning, match="reward_scale=1"):
        train(env=Growing, steps=200, warmup=100)


def test_bounds_on_values_follow_from_how_rows_end():
    rewards = RewardRange.of(np.array([-1.0, -2, 50, 10]), np.array([False, False, True, True]))
    assert rewards.value_bounds(0.9) == pytest.approx((-20, 50))
    assert rewards.value_bounds(1.0, shift=1) == (-np.inf, 51)


def costly_walk(path, baseline=0.0, **changes):
    """Steps that never end, whose best action is 0.5. The logged ones are around 0."""
    action = np.random.default_rng(1).uniform(-1, 1, (1000, 1)).astype(np.float32)
    columns = {"obs": X, "next_obs": X[::-1], "action": action, "reward": baseline - np.square(action[:, 0] - 0.5)}
    ends = {"terminated": np.zeros(1000), "truncated": np.ones(1000)}
    return offrl.from_arrays(path, **columns | ends | changes, action_space=Box(-1, 1, (1,)))


@pytest.mark.parametrize(("algo", "options"), [("td3bc", {}), ("rebrac", {"favor_best": 0})])
def test_a_constant_in_every_reward_does_not_make_a_clone_of_the_policy(tmp_path, algo, options):
    policy = policy_from(algo, costly_walk(tmp_path / "d.h5", 100), gamma=0.5, average_over=0, updates=600, **options)
    # Q is -1.8 (a - 0.5)^2 to the learner, and its size counts as 10. With 0.4 a^2, the loss is least at 0.155.
    assert policy.act(X).mean() == pytest.approx(0.155, abs=0.05)


@pytest.mark.parametrize(("ends", "horizon"), [(False, 100), (True, 1)])
def test_an_offset_counts_up_to_five_spreads_over_the_horizon(tmp_path, ends, horizon):
    reward = np.tile([98.0, 102.0], 500)
    data = costly_walk(tmp_path / "d.h5", reward=reward, terminated=np.full(1000, ends))
    scaling = scaling_for_table(map_store(store_of(data)), 0.99, shift=0, is_discrete=False)
    assert (scaling.centre, scaling.limited_centre) == pytest.approx((100 * horizon, 5 * 2 * horizon))


def test_a_given_bc_weight_is_against_the_whole_size_of_q_as_in_the_paper(tmp_path):
    data = costly_walk(tmp_path / "d.h5", 100)
    assert policy_from("td3bc", data, gamma=0.5, average_over=0, updates=600, bc_weight=0.4).act(X).mean() < 0.05


def test_values_follow_a_change_of_gamma(tmp_path):
    policy_from("rebrac", costly_walk(tmp_path / "d.h5", 100), gamma=0.5)
    run = offrl.finetune(tmp_path / "d.run", updates=100, gamma=0.9, out=tmp_path / "more", progress=False)
    assert offrl.load_policy(run).value([0.0], [0.5]) == pytest.approx(100 / (1 - 0.9), rel=0.01)


def test_training_warns_of_a_wild_reward(tmp_path):
    reward = np.where(np.arange(1000) == 105, -9999, X[:, 0])
    with pytest.warns(offrl.OffrlWarning, match="far from all others in 1 of the rows, as -9999 is"):
        policy_from("iql", costly_walk(tmp_path / "d.h5", reward=reward), updates=1)


@pytest.mark.parametrize(("factor", "warns"), [(0.01, True), (1, False), (100, True)])
def test_dollars_are_told_from_cents_though_a_good_policy_brings_most_costs_near_0(tmp_path, recwarn, factor, warns):
    table = map_store(store_of(costly_walk(tmp_path / "d.h5")))
    warn_if_rewards_differ(table, factor * np.tile([-1.5, -0.8, *[-1e-4] * 18], 10))
    assert any("must mean the same" in str(warning.message) for warning in recwarn) == warns
