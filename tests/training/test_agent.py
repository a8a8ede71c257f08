import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import offrl
from tests.toys import Walk, one_step_data, weights_of

OBS, ONE = Box(-1, 1, (1,)), np.ones(1, np.float32)
ACTIONS = {"dqn": Discrete(3), "td3": Box(10, 20, (1,)), "ppo": Discrete(3)}


def make(algo="dqn", space=OBS, **options):
    feed = {"num_envs": 2, "rollout_steps": 8, "rollout_epochs": 2} if algo == "ppo" else {"warmup": 16}
    usual = {"hidden": "16", "batch_size": 16, "lr": 0.01, "engine": "eager"} | feed
    return offrl.Agent(algo, space, ACTIONS[algo], **usual | options)


def play(agent, episodes, reward=float, length=1, terminated=True, **mask):
    """Episodes that never leave one state. Returns the actions."""
    taken = []
    for _ in range(episodes):
        taken.append(agent.begin(ONE, **mask))
        for _ in range(length - 1):
            taken.append(agent.step(reward(taken[-1]), ONE, **mask))
        agent.end(reward(taken[-1]), ONE, terminated=terminated, **mask)
    return taken


@pytest.mark.parametrize(("algo", "best"), [("dqn", 2), ("ppo", 2), ("td3", 17)])
def test_it_learns_a_bandit_and_is_the_same_after_saving(tmp_path, algo, best):
    agent = make(algo, engine="auto", **{"exploration_noise": 0.4, "actor_lr": 0.003} if algo == "td3" else {})
    taken = play(agent, 500, lambda action: -abs(np.asarray(action).item() - best))
    assert all(ACTIONS[algo].contains(action) for action in taken)
    run = agent.save(tmp_path / "run")
    loaded = offrl.Agent.load(run, engine="eager")
    agent.exploring = loaded.exploring = False
    assert agent.begin(ONE) == pytest.approx(best, abs=0.9)
    assert loaded.begin(ONE) == offrl.load_policy(run).act(ONE) == pytest.approx(agent.begin(ONE))


@pytest.mark.parametrize(("terminated", "value"), [(True, 1), (False, 2)])
def test_only_a_termination_ends_the_sum_of_rewards(tmp_path, terminated, value):
    agent = make(gamma=0.5, target_interval=10, epsilon_end=1, updates_per_step=0)
    play(agent, 30, lambda action: 1, terminated=terminated)
    agent.learn(200)
    assert offrl.load_policy(agent.save(tmp_path / "run")).q_values(ONE) == pytest.approx([value] * 3, abs=0.05)


def test_an_abandoned_episode_does_not_run_into_the_next(tmp_path):
    """Q is fixed at 0, so the loss is the squared 2-step reward: 1, where a window across episodes would give 4."""
    network = nn.Linear(1, 3)
    network.load_state_dict({"weight": torch.zeros(3, 1), "bias": torch.zeros(3)})
    agent = make(network=network, lr=0, gamma=1, n_step=2)
    for _ in range(5):
        agent.begin(ONE)
        agent.step(1, ONE)
    assert agent.learn(3)["loss"] == 1


def test_a_dataset_s_transitions_can_be_added_and_learned_from(tmp_path):
    data = one_step_data(tmp_path / "d.h5", propensity=np.full(100, 1 / 3))
    agent = make(space=Walk.observation_space, gamma=0, normalize_obs=True, epsilon_start=0, epsilon_end=0)
    agent.add(**data.transitions(0, 0))
    agent.add(**data.transitions())
    agent.learn(200)
    assert agent.learn(1)["loss"] < 0.02
    assert {agent.begin([50, 50, 50]) for _ in range(20)} == {2}  # the warm-up is over


@pytest.mark.parametrize("algo", ACTIONS)
def test_the_switches_stop_learning_and_exploring(tmp_path, algo):
    agent, reward = make(algo), lambda action: 1.0
    play(agent, 7, reward, length=5)
    before = weights_of(agent.save(tmp_path / "run"))
    agent.learning = False
    assert len(np.unique(play(agent, 8, reward, length=5))) > 1
    agent.exploring = False
    assert len(np.unique(play(agent, 4, reward, length=5))) == 1
    assert weights_of(agent.save(tmp_path / "run")) == before
    agent.learning = agent.exploring = True
    play(agent, 4, reward, length=5)
    run = agent.save(tmp_path / "run")
    assert weights_of(run) != before and run.checkpoints == [35, 36, 55]


@pytest.mark.parametrize("algo", ["dqn", "ppo"])
def test_a_masked_action_is_never_taken(algo):
    agent = make(algo, masks=True)
    assert set(play(agent, 12, length=4, action_mask=[1, 1, 0])) == {0, 1}
    agent.exploring = False
    assert [agent.begin(ONE, mask) for mask in np.eye(3)] == [0, 1, 2]


def test_frames_are_stacked_within_an_episode_only():
    """The network takes action 1 when the older of two frames is positive."""
    network = nn.Sequential(nn.Flatten(), nn.Linear(2, 3, bias=False))
    network[1].load_state_dict({"weight": torch.tensor([[-1.0, 0], [1, 0], [0, 0]])})
    agent = make(network=network, frame_stack=2)
    agent.exploring = False
    assert [agent.begin(ONE), agent.step(0, -ONE), agent.step(0, ONE), agent.begin(-ONE)] == [1, 1, 0, 0]


def test_it_goes_on_from_an_offline_run_without_a_warm_up(train, data, tmp_path):
    source = train("source", "cql", data=data, updates=200, gamma=0, lr=0.02, engine="eager")
    agent = offrl.Agent.load(source, algo="dqn", epsilon_start=0, epsilon_end=0, anchor_weight=0, engine="eager")
    assert {agent.begin([50, 50, 50]) for _ in range(20)} == {2}
    with pytest.raises(offrl.OffrlError, match="exists"):
        agent.save(source.path)
    saved = (safetensors.torch.load(weights_of(run)) for run in (source, agent.save(tmp_path / "run")))
    torch.testing.assert_close(*saved, rtol=0, atol=0)


def test_misuse_gets_a_message_and_leaves_the_agent_usable(tmp_path):
    agent, rows = make(), {"obs": [ONE], "next_obs": [ONE], "action": [0], "reward": [1], "terminated": [True]}
    for call, message in [
        (lambda: agent.step(0, ONE), "Call begin"),
        (lambda: agent.end(0, ONE, terminated=True), "Call begin"),
        (lambda: agent.learn(1), "buffer is empty"),
        (lambda: agent.begin([1, 2]), "obs"),
        (lambda: agent.begin(ONE, [1, 1, 1]), "masks=True"),
        (lambda: (agent.begin(ONE), agent.step(np.nan, ONE)), "reward"),
        (lambda: agent.add(**rows | {"action": [7]}), "action"),
        (lambda: agent.add(**rows | {"reward": [1, 2]}), "differ in length"),
        (lambda: make("ppo").add(**rows), "no add"),
        (lambda: make("td3", masks=True), "Discrete"),
        (lambda: offrl.Agent("bc", OBS, Discrete(2)), "data only"),
        (lambda: offrl.resume(agent.save(tmp_path / "run")), "Agent.load"),
    ]:
        with pytest.raises(offrl.OffrlError, match=message):
            call()
    assert agent.step(0, ONE) in range(3)


def test_parameter_noise_follows_what_is_learned_within_one_long_episode():
    agent = make(exploration="parameter_noise", noise_distance=1e-3, gamma=0, engine="auto")
    first = int(agent.begin(ONE))
    best = (first + 1) % 3
    obs, action = np.ones((30, 1)), np.arange(30) % 3
    agent.add(obs=obs, action=action, reward=action == best, next_obs=obs, terminated=np.ones(30, bool))
    taken = [first]
    for _ in range(600):
        taken.append(agent.step(float(taken[-1] == best), ONE))
    assert taken[-50:] == [best] * 50


def test_saving_goes_on_in_the_agent_s_own_folder_and_in_no_other(tmp_path, train, data):
    agent = make()
    play(agent, 20)
    agent.save(tmp_path / "agent")
    agent.learn(1)
    agent.save(tmp_path / "agent")
    restarted = offrl.Agent.load(tmp_path / "agent", engine="eager")
    play(restarted, 5)
    run = restarted.save(tmp_path / "agent")
    assert run.checkpoints == list(run.metrics["clock"]) == [20, 21, 26]

    offrl.train("bc", data=data, updates=1, out=run.path, overwrite=True, hidden="4", progress=False)
    with pytest.raises(offrl.OffrlError, match="exists"):
        restarted.save(run.path)


def test_a_loaded_agent_saves_the_ranges_of_the_data_that_it_began_from(train, data, tmp_path):
    run = train(data=data, updates=1, engine="eager")
    saved = offrl.Agent.load(run, engine="eager").save(tmp_path / "saved")
    ranges = "checkpoints/features.json"
    assert (saved.path / ranges).read_bytes() == (run.path / ranges).read_bytes()
