"""Learners solve tasks in every kind of action space, and actions come back in that space wherever a policy acts."""

import json

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import offrl
from offrl.data.schema import spaces
from offrl.errors import OffrlError
from tests.toys import SMALL, weights_of

# Each space, with the best action for either observation.
JOINT = Dict(gear=Discrete(3, start=1), on=MultiBinary(2)), [{"gear": 3, "on": [0, 1]}, {"gear": 1, "on": [1, 1]}]
HUGE = MultiDiscrete([10] * 12, np.int32, start=[-5] * 12), [np.arange(12) % 10 - 5, 4 - np.arange(12) % 10]
WHOLE = Box(-2, 2, (2,), np.int16), [[-2, 1], [0, 2]]
FLOATS = Tuple([Box(0, 4, (1,)), Box(-9, -5, (1,), np.float64)]), [([1], [-6]), ([3], [-8])]
MIXED = (
    Dict(dose=Box(0, 4, (1,)), site=MultiDiscrete([3, 2])),
    [{"dose": [1], "site": [2, 0]}, {"dose": [3], "site": [0, 1]}],
)
SIGNS = np.float32([[-1], [1]])


def flat(space, action):
    return np.concatenate([np.ravel(part) for part in spaces.flatten(space, action, "action").values()]).astype(float)


class Aim(gym.Env):
    """Shows a sign. The reward falls with the action's mean distance from the best one for that sign."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, task, length=1, fails_at=None):
        self.action_space, self.best = task
        self.length, self.fails_at, self.steps = length, fails_at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.time = self.np_random.integers(2), 0
        return SIGNS[self.side], {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.time, self.steps = self.time + 1, self.steps + 1
        if self.steps == self.fails_at:
            raise RuntimeError("the power fails")
        distance = np.abs(flat(self.action_space, action) - flat(self.action_space, self.best[self.side])).mean()
        return SIGNS[self.side], -distance, self.time == self.length, False, {}


def collect(task, path, steps, epsilon=1.0):
    _, best = task

    def expert(obs):
        return best[int(obs[0] > 0)]

    return offrl.collect(lambda: Aim(task), path, steps, policy=expert, epsilon=epsilon, progress=False)


def assert_solves(run, task):
    space, best = task
    policy = offrl.load_policy(run)
    for obs, wanted in zip(SIGNS, best, strict=True):
        assert space.contains(policy.act(obs))
        np.testing.assert_allclose(flat(space, policy.act(obs)), flat(space, wanted), atol=0.45)


@pytest.mark.parametrize(
    ("algo", "task", "epsilon", "settings"),
    [
        ("dqn", JOINT, 1, {}),
        ("cql", HUGE, 0.7, {}),
        ("bcq", HUGE, 0.7, {}),
        ("iql", HUGE, 0.9, {"tau": 0.1}),
        ("td3", WHOLE, 1, {"actor_lr": 1e-3}),
        ("td3", FLOATS, 1, {"actor_lr": 1e-3}),
        ("iql", MIXED, 1, {"tau": 0.1}),
        ("bc", MIXED, 0, {}),
    ],
)
def test_a_learner_solves_it_offline_on_the_tape(algo, task, epsilon, settings, tmp_path):
    data = collect(task, tmp_path / "d.h5", 600, epsilon)
    settings = SMALL | {"hidden": "32", "batch_size": 32, "lr": 0.01, "engine": "tape"} | settings
    assert_solves(offrl.train(algo, data=data, out=tmp_path / "run", updates=800, **settings), task)


def test_dqn_finds_one_action_among_a_trillion_online(train):
    run = train(algo="dqn", env=Aim(HUGE), steps=2000, warmup=100, hidden="32", batch_size=64, lr=0.02, epsilon_end=0.3)
    assert_solves(run, HUGE)


def test_ppo_solves_mixed_actions(tmp_path):
    settings = SMALL | {"num_envs": 1, "rollout_steps": 100, "batch_size": 50, "lr": 0.01}
    run = offrl.train("ppo", env=Aim(MIXED), out=tmp_path / "run", steps=1500, **settings)
    assert_solves(run, MIXED)


@pytest.mark.parametrize(("algo", "task"), [("iql", MIXED), ("dqn", HUGE)])
def test_a_run_resumes_exactly_in_mid_episode_and_saves_its_actions(algo, task, train, tmp_path):
    options = {"algo": algo, "steps": 12, "warmup": 2, "eval_every": 0, "checkpoint_every": 3}
    with pytest.raises(Exception, match="the power fails"):
        train("stopped", env=Aim(task, 5, fails_at=4), save_data=tmp_path / "stopped.h5", **options)
    resumed = offrl.resume(tmp_path / "stopped", env=Aim(task, 5), progress=False)
    whole = train("whole", env=Aim(task, 5), save_data=tmp_path / "whole.h5", **options)
    assert weights_of(resumed) == weights_of(whole)
    assert (
        offrl.open_dataset(tmp_path / "stopped.h5")
        .to_pandas()
        .equals(offrl.open_dataset(tmp_path / "whole.h5").to_pandas())
    )


def test_an_agent_acts_in_the_space_and_takes_no_masks():
    env = Aim(JOINT, length=9)
    agent = offrl.Agent("dqn", env.observation_space, env.action_space, warmup=2, batch_size=4)
    action = agent.begin(env.reset(seed=0)[0])
    for step in range(6):
        agent.exploring = step < 4
        obs, reward, *_ = env.step(action)
        action = agent.step(reward, obs)
    assert env.action_space.contains(action)
    with pytest.raises(OffrlError, match="needs a Discrete action space"):
        offrl.Agent("dqn", env.observation_space, env.action_space, masks=True)


@pytest.fixture(scope="module")
def mixed_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    data = collect(MIXED, folder / "d.h5", 600)
    settings = SMALL | {"hidden": "32", "batch_size": 32, "lr": 0.01, "tau": 0.1}
    return offrl.train("iql", data=data, out=folder / "run", updates=800, **settings)


def test_the_value_of_an_action_is_its_reward(mixed_run):
    policy = offrl.load_policy(mixed_run)
    actions = {"dose": [[2], [3]], "site": [[2, 0], [0, 1]]}
    assert policy.value(SIGNS[0], actions) == pytest.approx([-1 / 3, -5 / 3], abs=0.1)
    assert policy.value(SIGNS[::-1], actions) == pytest.approx([-4 / 3, -5 / 3], abs=0.1)
    assert policy.value(SIGNS, {"dose": [2], "site": [2, 0]}) == pytest.approx([-1 / 3, -4 / 3], abs=0.1)
    assert np.ndim(policy.value(SIGNS[0], policy.act(SIGNS[0]))) == 0


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ({"dose": [1]}, "no part 'site'"),
        ({"dose": [1], "site": [3, 0]}, "is 3, and must be in MultiDiscrete"),
        ({"dose": [np.nan], "site": [0, 0]}, "finite"),
        ({"dose": 1, "site": [0, 0]}, r"Pass \(1,\)"),
        ({"dose": [[1]], "site": [0, 0]}, "different numbers of rows"),
        ({"dose": [[1]] * 3, "site": [[0, 0]] * 3}, "obs has 2 rows and action has 3"),
    ],
)
def test_a_wrong_action_has_no_value(mixed_run, action, message):
    with pytest.raises(OffrlError, match=message):
        offrl.load_policy(mixed_run).value(SIGNS, action)


def test_mixed_actions_are_exported_predicted_and_collected(mixed_run, tmp_path):
    acted = offrl.load_policy(mixed_run).act(SIGNS)
    offrl.export(mixed_run, tmp_path / "p.onnx")
    site, dose = onnxruntime.InferenceSession(tmp_path / "p.onnx").run(["action.site", "action.dose"], {"obs": SIGNS})
    assert site.tolist() == [[2, 0], [0, 1]]
    assert dose == pytest.approx(acted["dose"], abs=1e-4)

    table = offrl.predict(mixed_run, pd.DataFrame({"obs_0": [-1, 1]}))
    assert table[["action.site_0", "action.site_1"]].to_numpy().tolist() == [[2, 0], [0, 1]]
    data = offrl.collect(lambda: Aim(MIXED), tmp_path / "d.h5", 200, policy=mixed_run, epsilon=0.5, progress=False)
    assert 0.35 < np.isin(data.transitions()["action"]["dose"].round(4), acted["dose"].round(4)).mean() < 0.65


def test_what_cannot_take_a_space_says_what_can(mixed_run, train):
    with pytest.raises(OffrlError, match="No estimator takes"):
        offrl.estimate(mixed_run, data=mixed_run.path.parent / "d.h5")
    with pytest.raises(OffrlError, match=r"these are mixed.*Use one of: iql, bc, ppo\."):
        train(algo="dqn", env=Aim(MIXED), steps=20, warmup=2)


def test_fine_tuning_keeps_the_view_of_an_integer_box(tmp_path):
    data = collect(WHOLE, tmp_path / "d.h5", 50)
    run = offrl.train("iql", data=data, out=tmp_path / "run", updates=1, **SMALL)
    with pytest.raises(OffrlError, match=r"td3 cannot act with the networks of iql\. Use one of: iql, ppo\."):
        offrl.finetune(run, algo="td3", env=Aim(WHOLE), out=tmp_path / "tuned", steps=10)


def test_validation_measures_ids_and_amounts_apart(tmp_path):
    data = collect(MIXED, tmp_path / "d.h5", 100, epsilon=0)
    run = offrl.train("bc", data=data, out=tmp_path / "run", updates=300, holdout=0.3, lr=0.02, **SMALL)
    last = pd.read_csv(run.path / "metrics.csv").iloc[-1]
    assert last["val_action_match"] == 1
    assert last["val_action_error"] < 0.05


def test_a_log_of_several_parts_is_answered_valued_and_estimated_in_its_labels(tmp_path):
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"x": rng.choice([-1.0, 1], 400), "size": rng.choice([10, 20, 50], 400)})
    log["colour"] = rng.choice(["red", "blue"], 400)
    log["reward"] = log["x"] * log["size"] / 50 + (log["colour"] == "red")
    log.assign(episode=range(400), terminated=True).to_csv(tmp_path / "log.csv", index=False)
    data = offrl.convert(tmp_path / "log.csv", tmp_path / "d.h5", action=["size", "colour"], actions="multi-discrete")
    run = offrl.train("dqn", data=data, out=tmp_path / "run", updates=1000, **SMALL | {"hidden": "32", "lr": 0.01})

    policy = offrl.load_policy(run)
    assert policy.act([{"x": -1}, {"x": 1}]).tolist() == [[10, "red"], [50, "red"]]
    assert policy.value({"x": 1}, [[20, "blue"], [50, "red"]]) == pytest.approx([0.4, 2], abs=0.02)
    with pytest.raises(OffrlError, match='Unknown action "rad". Did you mean "red"'):
        policy.value({"x": 1}, [20, "rad"])
    row = offrl.predict(run, pd.DataFrame({"x": [1]})).iloc[0]
    assert (row["action_size"], row["action_colour"]) == (50, "red")
    assert row["q_20_blue"] == pytest.approx(0.4, abs=0.02)
    estimate = offrl.estimate(
        [run, "random"], data=data, refits=3, fqe={"hidden": "16", "batch_size": 16}, progress=False
    )
    assert estimate["estimates"][0]["value"] == pytest.approx(np.where(log["x"] > 0, 2, 0.8).mean(), abs=0.15)
    assert estimate["estimates"][-1]["value"] == pytest.approx(log["reward"].mean(), abs=0.15)


class Counter(offrl.Learner):
    """Moves each part of its last action on by one level."""

    ACTIONS = ("factored",)

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.actor = self.make_network("actor", 1)
        self.keep_state()

    def forward_with_state(self, obs, mask, state):
        return (state["last_action"][:, :, None] + 1 == torch.arange(self.task.levels[0])).flatten(1).float(), {}

    def update(self, batch, inputs, variant):
        return {}


def test_a_users_learner_takes_factored_actions_if_it_says_so(tmp_path):
    options = SMALL | {"data": collect(HUGE, tmp_path / "d.h5", 10), "updates": 1, "engine": "eager"}
    with pytest.raises(OffrlError, match="too many combinations"):
        offrl.train(Dice, out=tmp_path / "dice", **options)
    run = offrl.train(Counter, out=tmp_path / "run", **options)
    policy = offrl.load_policy(run)
    action, state = policy.step(SIGNS[0], policy.step(SIGNS[0])[1], reward=0)
    assert (action.tolist(), state["last_action"].tolist()) == ([-3] * 12, [2] * 12)

    offrl.export(run, tmp_path / "p.pt2")
    inputs = torch.zeros(1, 1), torch.tensor([2]), torch.full((1, 12), 2), torch.zeros(1)
    action, _, last_action = torch.export.load(tmp_path / "p.pt2").module()(*inputs)
    assert (action.tolist(), last_action.tolist()) == ([[-2] * 12], [[3] * 12])


class Dice(offrl.Learner):
    """Adds noise of two kinds to its observation."""

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.actor = self.make_network("actor", 1)

    def forward(self, obs, mask):
        return 0.1 * obs + 0.2 * torch.randn_like(obs) + 0.3 * torch.rand(obs.shape[0], 2)

    def update(self, batch, inputs, variant):
        return {}


class Coins(Dice):
    def forward(self, obs, mask):
        return torch.bernoulli(obs.sigmoid()).expand(-1, 2)


def test_an_export_takes_a_policys_random_numbers_as_inputs(tmp_path):
    data = collect(FLOATS, tmp_path / "d.h5", 10)
    run = offrl.train(Dice, data=data, out=tmp_path / "dice", updates=1, engine="eager", **SMALL)
    offrl.export(run, tmp_path / "p")
    session = onnxruntime.InferenceSession(tmp_path / "p" / "policy.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["offrl"])["draws"] == {
        "draw.0": "normal",
        "draw.1": "uniform",
    }
    inputs = {"obs": np.float32([[1]]), "draw.0": np.float32([[-2]]), "draw.1": np.float32([[1, 0]])}
    assert np.ravel(session.run(None, inputs)) == pytest.approx([2, -7.6])

    run = offrl.train(Coins, data=data, out=tmp_path / "coins", updates=1, engine="eager", **SMALL)
    with pytest.raises(OffrlError, match="with bernoulli, which cannot be exported"):
        offrl.export(run, tmp_path / "coins.pt2")
