"""Every learner, through `offrl.train`."""

import gymnasium as gym
import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from torch import nn

import offrl
from offrl.learners.bcq import BCQ
from offrl.learners.dqn import DQN
from tests.toys import SMALL, one_state_data, weights_of

VECTOR, CHOICE, BOUNDED = Box(-1, 1, (3,)), Discrete(3), Box(np.float32([0, 300]), np.float32([100, 500]))
QUIET = SMALL | {"preset": False, "eval_every": 0, "checkpoint_every": 0, "log_every": 10_000, "threads": 1}
ROLLOUTS = {"num_envs": 2, "rollout_steps": 7, "rollout_epochs": 1}


class Noise(gym.Env):
    """Five random observations and then an ending. Masked, action 2 is illegal, and at the end all of them are."""

    def __init__(self, observations=VECTOR, actions=CHOICE, masked=False, taken=None):
        self.observation_space, self.action_space, self.masked = observations, actions, masked
        self.taken = [] if taken is None else taken

    def info(self):
        return {"action_mask": np.int8([1, 1, 0]) * (self.time < 5)} if self.masked else {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        self.observation_space.seed(seed)
        return self.observation_space.sample(), self.info()

    def step(self, action):
        self.taken.append(action)
        self.time += 1
        return self.observation_space.sample(), np.sin(np.sum(action)), self.time == 5, False, self.info()


def train(algo, out, env=Noise, **options):
    """A few updates: online for PPO or with `steps`, and otherwise on `data`, which by default comes from `env`."""
    if algo == "ppo":
        options = {"env": env, "steps": 28} | ROLLOUTS | options
    elif "steps" in options:
        options["env"] = env
    else:
        data = options.get("data") or offrl.collect(env, out.with_suffix(".h5"), 23, progress=False)
        options = {"data": data, "updates": 4} | options
    return offrl.train(algo, out=out, **QUIET | {"engine": "eager"} | options)


def constant(*values, inputs=3):
    layer = nn.Linear(inputs, len(values))
    layer.load_state_dict({"weight": torch.zeros(len(values), inputs), "bias": torch.tensor(values)})
    return layer


def weights(run):
    return safetensors.torch.load(weights_of(run))


# The tape against eager

MASKED, CONTINUOUS = {"masked": True}, {"actions": BOUNDED}
PRIORITIZED = {"sampler": "prioritized", "n_step": 2}
MIXED = Dict(a=Discrete(3), b=Tuple([MultiDiscrete([2, 3]), VECTOR]))


@pytest.mark.parametrize(
    ("algo", "world", "options"),
    [
        ("td3", CONTINUOUS, {"loss": "huber", **PRIORITIZED}),
        ("td3bc", CONTINUOUS, {"layer_norm": True, "critic_penalty": 0.3, "clip_grad_norm": 0.1}),
        ("iql", CONTINUOUS, {"layer_norm": True, "max_weight": 1.2}),
        ("iql", MASKED, PRIORITIZED),
        ("rebrac", CONTINUOUS, PRIORITIZED),
        ("sac", CONTINUOUS, {"critics": 3, "anchor_weight": 0.5}),
        ("cql", CONTINUOUS, {"calibrate": True, "cql_samples": 2}),
        ("fql", CONTINUOUS, {"chunk": 2, "flow_steps": 2}),
        ("flow", CONTINUOUS, {"flow_steps": 2, "average_over": 3}),
        ("bc", CONTINUOUS | {"observations": MIXED}, {"frame_stack": 2}),
        ("bc", MASKED, PRIORITIZED),
        ("bcq", MASKED, {"threshold": 0.8, "target_interval": 2, **PRIORITIZED}),
        ("dqn", MASKED, {"exploration": "parameter_noise", "layer_norm": True, "steps": 16, "warmup": 8}),
        ("ppo", MASKED, {"entropy_weight": 0.1, "shared_features": True, "clip_end_factor": 0.1}),
        ("ppo", CONTINUOUS, {"entropy_weight": 0.1, "clip_critic": 0.01, "layer_norm": True}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_auto_picks_the_tape_and_it_agrees_with_eager(tmp_path, algo, world, options):
    tape, eager = (
        train(algo, tmp_path / engine, lambda: Noise(**world), engine=engine, lr=0.01, **options)
        for engine in ("auto", "eager")
    )
    assert tape.summary()["engine"] == "tape"
    torch.testing.assert_close(weights(tape), weights(eager), rtol=1e-3, atol=2e-5)
    logged = tape.metrics.filter(regex="loss|q_mean|entropy|ratio|kl|clip|norm|noise").columns
    assert "loss" in logged
    np.testing.assert_allclose(tape.metrics[logged], eager.metrics[logged], rtol=1e-3, atol=1e-5)


# Values worked by hand


def test_td3_does_not_learn_a_time_limit_as_an_ending(tmp_path):
    actions = np.linspace(-1, 1, 50, dtype=np.float32)[:, None]
    data = one_state_data(tmp_path / "d.h5", actions, np.ones(50), action_space=Box(-1, 1, (1,)))
    settled = {"updates": 3000, "gamma": 0.9, "lr": 0.02, "lr_end_factor": 0, "tau": 0.1, "log_every": 100}
    run = train("td3", tmp_path / "run", data=data, engine="tape", **settled)
    assert run.metrics["q_mean"].iloc[-1] == pytest.approx(10, rel=0.02)


@pytest.mark.parametrize("algo", ["bc", "td3bc", "iql"])
def test_an_expert_is_imitated_in_its_own_units(tmp_path, algo):
    data = one_state_data(tmp_path / "d.h5", np.float32([[70, 450]] * 10), np.ones(10), action_space=BOUNDED)
    options = {"bc_weight": 20} if algo == "td3bc" else {}
    lr = 0.01 if algo == "iql" else 0.03  # with no true advantage, its weights swing from batch to batch
    run = train(algo, tmp_path / "run", data=data, updates=300, lr=lr, lr_end_factor=0, **options)
    assert offrl.load_policy(run).act([1.0]) == pytest.approx([70, 450], abs=3)


@pytest.mark.parametrize(
    ("algo", "options"), [("td3", {"exploration_noise": 0.1, "updates_per_step": 0}), ("ppo", {"initial_std": 0.1})]
)
def test_noise_is_scaled_to_the_bounds_and_absent_from_evaluation(tmp_path, algo, options):
    taken, actor = [], constant(*torch.tensor([0.4, 0.5]).atanh().tolist())
    options = options | ({"warmup": 0} if algo == "td3" else {"rollout_steps": 150})
    run = train(
        algo, tmp_path / "run", lambda: Noise(actions=BOUNDED, taken=taken), actor=actor, lr=0, steps=300, **options
    )
    assert np.mean(taken, axis=0) == pytest.approx([70, 450], abs=2)
    assert np.std(taken, axis=0) == pytest.approx([5, 10], rel=0.15)
    offrl.evaluate(run, env=lambda: Noise(actions=BOUNDED, taken=taken), episodes=1)
    np.testing.assert_allclose(taken[300:], [[70, 450]] * 5, rtol=1e-5)


@pytest.mark.parametrize("kind", [DQN, BCQ])
def test_tau_alone_means_averaging_at_every_update(kind):
    assert kind.implied({"tau": 0.01}) == {"target_interval": 1}


@pytest.mark.parametrize("world", [MASKED, CONTINUOUS], ids=["masked", "continuous"])
def test_ppo_sees_in_its_updates_what_it_saw_when_it_acted(tmp_path, world):
    """With no learning, a ratio other than 1 would mean other frames, masks or normalisers."""
    options = {"lr": 0, "frame_stack": 3, "normalize_obs": True, "init": lambda layer: None, "steps": 41}
    last = train("ppo", tmp_path / "run", lambda: Noise(**world), **options).metrics.iloc[-1]
    assert last[["ratio", "kl", "clip_fraction"]].tolist() == pytest.approx([1, 0, 0], abs=1e-5)
    assert (last[["value_loss", "entropy", "actor_grad_norm", "critic_grad_norm"]] > 0).all()


# Masks

EXPLORERS = [
    *(("dqn", {"exploration": way, "warmup": 10}) for way in ("epsilon", "boltzmann", "parameter_noise")),
    ("bcq", {"epsilon": 0.5, "threshold": 0, "warmup": 10}),
    ("iql", {"warmup": 10}),
    ("ppo", {}),
]


@pytest.mark.parametrize(("algo", "options"), [*EXPLORERS, ("bc", {})])
def test_an_illegal_action_is_never_taken_however_good_it_looks(tmp_path, algo, options):
    names = {"dqn": ["network"], "bcq": ["network", "actor"]}.get(algo, ["actor"])
    options = options | dict.fromkeys(names, constant(0.0, 0.0, 1000.0)) | ({} if algo == "bc" else {"steps": 30})
    taken = []
    run = train(algo, tmp_path / "run", lambda: Noise(masked=True, taken=taken), **options)
    offrl.evaluate(run, env=lambda: Noise(masked=True, taken=taken), episodes=1)
    policy = offrl.load_policy(run)
    assert set(taken) == {0, 1}
    assert policy.act([0, 0, 0]) == 2 != policy.act([0, 0, 0], action_mask=[1, 1, 0])
    assert run.metrics["loss"].max() < 100  # no target held the 1000


@pytest.mark.parametrize(("algo", "options"), EXPLORERS[2:])
def test_a_taxi_never_makes_an_illegal_move(tmp_path, algo, options):
    taxi = max(name for name in gym.registry if name.startswith("Taxi-"))
    train(algo, tmp_path / "run", taxi, steps=30, save_data=tmp_path / "d.h5", **options)
    rows, rules = offrl.open_dataset(tmp_path / "d.h5").transitions(0, 30), gym.make(taxi).unwrapped
    assert all(rules.action_mask(obs)[action] for obs, action in zip(rows["obs"], rows["action"], strict=True))


# Spaces

OBSERVATIONS = {
    "discrete": (Discrete(4, start=2), 1),
    "multi-discrete": (MultiDiscrete([[2, 3], [4, 2]]), 2),
    "nested": (Dict(mixed=MIXED, scalar=Box(0, 1, ()), image=Box(0, 255, (8, 8), np.uint8)), 2),
    "tuple": (Tuple([Discrete(2), Box(0, 1, (), np.float64), Box(0, 255, (2, 8, 9), np.uint8)]), 1),
    "image": (Box(0, 255, (8, 9, 3), np.uint8), 2),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
@pytest.mark.parametrize("algo", ["dqn", "bcq", "td3", "iql", "bc", "ppo"])
def test_every_learner_takes_every_kind_of_observation(tmp_path, algo, name):
    (space, frames), actions = OBSERVATIONS[name], BOUNDED if algo in ("td3", "iql") else CHOICE
    online = {"steps": 12, "warmup": 10} if algo in ("dqn", "td3") else {}
    run = train(algo, tmp_path / "run", lambda: Noise(space, actions), frame_stack=frames, normalize_obs=True, **online)
    env = gym.wrappers.FrameStackObservation(Noise(space), frames) if frames > 1 else Noise(space)
    assert offrl.load_policy(run).act(env.reset(seed=0)[0]) in actions
    assert np.isfinite(run.metrics["loss"]).all()


@pytest.mark.parametrize("channels_first", [False, True])
def test_the_cnn_learns_which_colour_a_dot_had_a_frame_ago(tmp_path, channels_first):
    rng, rows = np.random.default_rng(0), 400
    colour, images = rng.integers(2, size=rows), np.zeros((rows, 8, 9, 2), np.uint8)
    images[range(rows), *rng.integers(2, 6, (2, rows)), colour] = 255
    images = images.transpose(0, 3, 1, 2) if channels_first else images
    ended = np.arange(300) == 299
    columns = {"action": np.r_[colour[0], colour[:299]], "reward": np.zeros(300), "terminated": ended}
    data = offrl.from_arrays(tmp_path / "d.h5", obs=images[:300], next_obs=images[1:301], truncated=ended, **columns)
    run = train("bc", tmp_path / "run", data=data, frame_stack=2, updates=60, lr=0.01, batch_size=32, hidden="16")
    unseen = np.stack([images[300:-1], images[301:]], axis=1)
    assert (offrl.load_policy(run).act(unseen) == colour[300:-1]).mean() > 0.95


@pytest.mark.parametrize(
    ("algo", "actions", "message"),
    [
        ("dqn", BOUNDED, "dqn needs discrete actions.*Use one of: cql, td3, td3bc, rebrac, sac, fql, iql"),
        ("td3", CHOICE, "td3 needs continuous actions.*Use one of: dqn, cql, bcq, iql, bc, ppo"),
        ("td3", Box(-np.inf, np.inf, (1,)), "with bounds.*Use one of: iql, bc, flow, ppo"),
        ("td3", MultiDiscrete([2, 2]), "td3 needs continuous actions.*Use one of: dqn"),
    ],
)
def test_a_learner_that_cannot_take_the_actions_names_those_that_can(tmp_path, algo, actions, message):
    with pytest.raises(offrl.OffrlError, match=message):
        train(algo, tmp_path / "run", lambda: Noise(actions=actions), steps=10)


# The user's own parts


class Joint(nn.Linear):
    def forward(self, obs, action):
        return super().forward(torch.cat([obs, action], dim=1)).squeeze(1)


@pytest.mark.parametrize(
    ("algo", "critic"), [("td3", Joint(5, 1)), ("iql", lambda: Joint(5, 1)), ("ppo", nn.Linear(3, 1))]
)
def test_own_actor_and_critic_are_trained_as_copies_and_reloaded(tmp_path, algo, critic):
    parts = {"actor": constant(0.0, 0.0), "critic": critic}
    run = train(algo, tmp_path / "run", lambda: Noise(actions=BOUNDED), normalize_obs=False, **parts)
    found = weights(run)
    acting = found["learner.averaged_actor.network.bias" if algo == "iql" else "learner.actor.bias"]
    expected = [50, 400] + [50, 100] * acting.tanh().numpy() * np.ones(2)
    assert offrl.load_policy(run.path, **parts).act([0, 0, 0]) == pytest.approx(expected)
    assert found["learner.actor.bias"].all() and not parts["actor"].bias.any()
    if algo != "ppo":
        assert (found["learner.critics.0.weight"] - found["learner.critics.1.weight"]).abs().max() > 0.05
    with pytest.raises(offrl.OffrlError, match="actor"):
        offrl.load_policy(run.path)


@pytest.mark.parametrize("algo", ["dqn", "bcq", "td3", "iql", "bc", "ppo"])
def test_own_encoder_and_init_reach_every_network(tmp_path, algo):
    def init(layer):
        for weight in layer.parameters(recurse=False):
            weight.fill_(0.25)

    actions = BOUNDED if algo == "td3" else CHOICE
    run = train(algo, tmp_path / "run", lambda: Noise(actions=actions), encoder=nn.Linear(3, 7), init=init, lr=0)
    matrices = [tensor for name, tensor in weights(run).items() if name.endswith(".weight") and tensor.dim() == 2]
    assert matrices and all((matrix == 0.25).all() for matrix in matrices)
    assert sum(matrix.shape == (7, 3) for matrix in matrices) == len(matrices) / 3


@pytest.mark.parametrize(
    ("algo", "parts", "message"),
    [
        ("bc", {"actor": nn.Linear(3, 5)}, r"actor gives the shape \(2, 5\).*must give \(2, 2\)"),
        ("td3", {"critic": nn.Linear(3, 1)}, "critic cannot take"),
        ("iql", {"encoder": nn.LSTM(3, 4)}, "encoder returns a tuple"),
        ("ppo", {"actor": nn.Linear(3, 2), "shared_features": True}, "Pass an encoder instead"),
    ],
)
def test_a_part_that_does_not_fit_is_named(tmp_path, algo, parts, message):
    with pytest.raises(offrl.OffrlError, match=message):
        train(algo, tmp_path / "run", lambda: Noise(actions=BOUNDED), **parts)


class Regress(offrl.Learner):
    """The least that a learner can be: it predicts each action's reward."""

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.q = self.make_network("q", task.action_size)
        self.optimizer = self.make_optimizer(self.q.parameters(), settings.lr)

    def forward(self, obs, mask):
        return self.as_policy(self.q(obs), mask)

    def update(self, batch, inputs, variant):
        loss = (self.q(batch.obs).gather(1, batch.action[:, None])[:, 0] - batch.reward).square().mean()
        self.optimizer.minimize(loss)
        return {"loss": loss}


def test_own_learner_runs_on_the_tape_and_is_reloaded(tmp_path):
    action = np.arange(30) % 3
    data = one_state_data(tmp_path / "d.h5", action, 1.0 * (action == 1))
    run = train(Regress, tmp_path / "run", data=data, updates=300, lr=0.02, engine="auto")
    assert run.summary()["engine"] == "tape"
    assert offrl.load_policy(run.path, algo=Regress).act([1.0]) == 1
    with pytest.raises(offrl.OffrlError, match="algo="):
        offrl.load_policy(run.path)
