"""A policy with state does the same wherever it acts, and that is what a loop written by hand does."""

import json

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import offrl
from offrl.errors import OffrlError
from offrl.learners.bc import BC
from offrl.models.acting.policy import model_of
from tests.toys import SMALL, Drift, Walk, drift_data, weights_of


class Tally(offrl.Learner):
    """Acts by a fixed rule that needs every part of its state. What it learns is the mean action, and unused."""

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.mean = nn.Parameter(torch.zeros(1))
        self.optimizer = self.make_optimizer([self.mean], 0.1)
        self.keep_state(total=torch.tensor([1.0, -1.0]), offset=0.25)

    def forward_with_state(self, obs, mask, state):
        total = 0.5 * state["total"] + obs + state["last_reward"][:, None]
        rule = 0.1 * total.sum(dim=1) + 0.05 * state["step"] + state["offset"]
        return (rule[:, None] - 0.5 * state["last_action"]).tanh(), {"total": total}

    def explore(self, scores, mask, progress, rng):
        return scores, None

    def update(self, batch, inputs, variant):
        self.optimizer.minimize((batch.action - self.mean).square().mean())
        return {}


def by_hand(obs, action, reward, ended, offset=0.25):
    """The rule's action at each step of a log, given the actions that were taken. Drift's lie in 0..2."""
    expected = []
    for row in range(len(obs)):
        if row == 0 or ended[row - 1]:
            total, step, last_action, last_reward = np.array([1.0, -1.0]), 0, 0.0, 0.0
        total = 0.5 * total + obs[row] + last_reward
        expected.append(1 + np.tanh(0.1 * total.sum() + 0.05 * step + offset - 0.5 * last_action))
        step, last_action, last_reward = step + 1, action[row] - 1, reward[row]
    return np.array(expected)


class Logging(gym.Wrapper):
    def __init__(self):
        super().__init__(Drift(continuous=True))
        self.rows = []

    def reset(self, **options):
        self.obs, info = self.env.reset(**options)
        return self.obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.rows.append((self.obs, action[0], reward, terminated or truncated))
        self.obs = obs
        return obs, reward, terminated, truncated, info

    def assert_follows_the_rule(self, first=0, **options):
        obs, action, reward, ended = map(np.array, zip(*self.rows, strict=True))
        assert ended[first:].sum() >= 2
        np.testing.assert_allclose(action[first:], by_hand(obs, action, reward, ended, **options)[first:], atol=1e-5)


def play(env, act, episodes=3):
    """`act` takes an observation and the last reward, which is None at an episode's start."""
    for episode in range(episodes):
        obs, reward, ended = env.reset(seed=episode)[0], None, False
        while not ended:
            obs, reward, terminated, truncated, _ = env.step(act(obs, reward))
            ended = terminated or truncated


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tally")
    data = drift_data(folder / "d.h5", continuous=True)
    return offrl.train(Tally, data=data, out=folder / "run", updates=2, holdout=0.3, **SMALL)


def test_policy_step_carries_the_state_from_a_start_that_may_be_changed(run):
    policy, env, state = offrl.load_policy(run), Logging(), None

    def act(obs, reward):
        nonlocal state
        if reward is None:
            state = policy.initial_state() | {"offset": -0.5}
        action, state = policy.step(obs, state, reward or 0)
        return action

    play(env, act)
    env.assert_follows_the_rule(offset=-0.5)


def test_a_batch_steps_as_its_rows_do(run):
    policy, obs = offrl.load_policy(run), np.random.default_rng(0).normal(size=(2, 3, 2))
    together, _ = policy.step(obs[1], policy.step(obs[0])[1], reward=[1, 2, 3])
    for row in range(3):
        alone, _ = policy.step(obs[1, row], policy.step(obs[0, row])[1], reward=row + 1)
        assert alone == pytest.approx(together[row])


def test_evaluating_resets_the_state(run):
    env = Logging()
    offrl.evaluate(run, env=env, episodes=3)
    env.assert_follows_the_rule()


def test_collecting_tells_each_lane_the_action_that_was_really_taken(run, tmp_path):
    data = offrl.collect(
        lambda: Drift(True), tmp_path / "d.h5", 200, policy=offrl.load_policy(run), epsilon=0.3, num_envs=3
    )
    log = data.transitions()
    action = log["action"][:, 0]
    expected = by_hand(log["obs"], action, log["reward"], log["terminated"] | log["truncated"])
    assert 0.6 < np.isclose(action, expected, atol=1e-5).mean() < 0.8


@pytest.mark.parametrize("engine", ["tape", "eager"])
def test_online_training_carries_the_state_through_its_warm_up(train, engine):
    env = Logging()
    train(algo=Tally, env=env, steps=40, warmup=2, eval_every=0, engine=engine)
    env.assert_follows_the_rule(first=2)


def test_an_agent_carries_the_state_whether_it_explores_or_not():
    env = Logging()
    agent = offrl.Agent(Tally, env.observation_space, env.action_space, warmup=0, batch_size=4)

    def act(obs, reward):
        agent.exploring = not agent.exploring
        return agent.begin(obs) if reward is None else agent.step(reward, obs)

    play(env, act)
    env.assert_follows_the_rule()


def test_a_run_resumes_exactly_in_mid_episode(train, tmp_path):
    options = {"algo": Tally, "steps": 40, "warmup": 2, "eval_every": 0, "checkpoint_every": 1}
    steps = []

    def stop_once(action):
        steps.append(action)
        if len(steps) == 3:
            raise RuntimeError("the power fails")

    with pytest.raises(Exception, match="the power fails"):
        train("stopped", env=Drift(True, stop_once), **options)
    resumed = offrl.resume(tmp_path / "stopped", env=Drift(True), algo=Tally, progress=False)
    assert weights_of(resumed) == weights_of(train("whole", env=Drift(True), **options))


def test_an_export_is_served_from_its_description_alone(run, tmp_path):
    offrl.export(run, tmp_path / "policy")
    session = onnxruntime.InferenceSession(tmp_path / "policy" / "policy.onnx")
    description = json.loads(session.get_modelmeta().custom_metadata_map["offrl"])
    dtypes = {entry["name"]: entry["dtype"] for entry in description["inputs"]}
    env, state = Logging(), {}

    def act(obs, reward):
        if reward is None:
            state.update({name: [value] for name, value in description["initial_state"].items()})
        given = state | {"obs": [obs], "state.last_reward": [reward or 0]}
        results = session.run(None, {name: np.array(value, dtypes[name]) for name, value in given.items()})
        outputs = dict(zip([entry["name"] for entry in description["outputs"]], results, strict=True))
        state.update({name: outputs[f"next_{name}"] for name in state})
        return outputs["action"][0]

    play(env, act)
    env.assert_follows_the_rule()


def test_what_takes_rows_alone_says_that_it_cannot(run, tmp_path):
    data = offrl.open_dataset(run.path.parent / "d.h5")
    for refused in (
        lambda: offrl.load_policy(run).act([0, 0]),
        lambda: offrl.predict(run, data.to_pandas()),
        lambda: offrl.estimate(run, data=data),
        lambda: offrl.train(Tally, data=data, out=tmp_path / "r", updates=2, holdout=0.3, best_by="estimate", **SMALL),
    ):
        with pytest.raises(OffrlError, match="keeps state between steps"):
            refused()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"totl": 0}, "Did you mean"),
        ({"total": [1, 2, 3]}, r'"total" has the shape \(3,\)'),
        (1.0, "last returned"),
    ],
)
def test_a_wrong_state_is_refused(run, state, message):
    with pytest.raises(OffrlError, match=message):
        offrl.load_policy(run).step([0, 0], state)


@pytest.mark.parametrize(
    ("changed", "message"), [({"step": torch.zeros(1)}, "did not name"), ({"total": torch.zeros(2)}, "in the shape")]
)
def test_a_learner_that_returns_a_wrong_state_is_told(train, changed, message):
    class Wrong(Tally):
        def forward_with_state(self, obs, mask, state):
            return obs[:, :1], changed

    with pytest.raises(OffrlError, match=message):
        train(algo=Wrong, env=Drift(True), steps=5)


@pytest.mark.parametrize("reward", [None, np.nan])
def test_a_later_step_needs_its_reward(run, reward):
    policy = offrl.load_policy(run)
    with pytest.raises(OffrlError, match="needs the last reward"):
        policy.step([0, 0], policy.step([0, 0])[1], reward)


def test_a_parameter_is_refused_as_an_initial_state(run):
    with pytest.raises(OffrlError, match="whatever is learned"):
        model_of(offrl.load_policy(run)).learner.keep_state(memory=nn.Parameter(torch.zeros(2)))


def test_a_learner_that_was_trained_in_eager_is_played_in_eager(train, data):
    class Counting(BC):
        calls = 0

        def forward(self, obs, mask):
            Counting.calls += 1
            return super().forward(obs, mask)

    run = train(algo=Counting, data=data, updates=1, engine="eager")
    offrl.evaluate(run, env=Walk, episodes=20)
    assert Counting.calls >= 100


def test_more_scores_than_actions_are_refused(train, data):
    class Wide(BC):
        def forward(self, obs, mask):
            return nn.functional.pad(super().forward(obs, mask), (0, 1))

    with pytest.raises(OffrlError, match=r"must give \(rows, 3\)"):
        offrl.load_policy(train(algo=Wide, data=data, updates=0, engine="eager")).act([0, 0, 0])


def test_step_stacks_frames_as_act_takes_them(train, tmp_path):
    run = train(algo="bc", data=drift_data(tmp_path / "d.h5", continuous=True), updates=2, frame_stack=3)
    policy, obs, state = offrl.load_policy(run), np.random.default_rng(0).normal(size=(4, 2)), None
    for step, frames in enumerate([[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]):
        action, state = policy.step(obs[step], state)
        assert action == pytest.approx(policy.act(obs[frames]))


def test_a_learner_may_use_the_usual_names_for_its_own_parts(train, data):
    class Named(offrl.Learner):
        def __init__(self, task, settings):
            super().__init__(task, settings)
            self.act, self.step, self.state = nn.ReLU(), nn.Linear(3, 3), nn.Identity()

        def forward(self, obs, mask):
            return self.state(self.act(self.step(obs)))

        def update(self, batch, inputs, variant):
            return {}

    assert offrl.load_policy(train(algo=Named, data=data, updates=1)).act([1, 2, 3]) in (0, 1, 2)


def test_a_policy_that_reads_its_step_in_python_acts_in_eager_and_says_so(train):
    class Alternating(Tally):
        def forward_with_state(self, obs, mask, state):
            return obs[:, :1] * 0 + state["step"].tolist()[0] % 2, {}

    env = Logging()
    with pytest.warns(offrl.OffrlWarning, match="Acting with the eager engine"):
        train(algo=Alternating, env=env, steps=4, warmup=0, eval_every=0)
    assert [action for _, action, _, _ in env.rows] == [1, 2, 1, 2]
