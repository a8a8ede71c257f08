import copy
import itertools

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space
from torch import nn
from torch.nn import functional

import offrl
from offrl.engines.choose import choose_engine
from offrl.engines.engine import Job
from offrl.learners.dqn import DQN, DQNSettings
from offrl.learners.learner import Progress, Task
from tests.toys import SMALL, Walk, one_state_data, one_step_data, weights_of

PLAIN = {
    "lr_end_factor": 1,
    "normalize_obs": False,
    "dueling": False,
    "cql_alpha": 0,
    "clip_grad_norm": 0,
    "clip_grad_value": 0,
}
PLAIN |= {"n_step": 1, "loss": "mse", "optimizer": "adam", "tau": 1, "log_every": 10_000, "checkpoint_every": 0}


def train(out, data, **options):
    return offrl.train("dqn", out=out, data=data, **(SMALL | PLAIN | options))


def constant(*values):
    layer = nn.Linear(1, len(values))
    layer.load_state_dict({"weight": torch.zeros(len(values), 1), "bias": torch.tensor(values)})
    return layer


# Values worked by hand


@pytest.mark.parametrize(
    ("target", "mask", "next_value"),
    [("max", None, 30), ("double", None, 10), ("sarsa", None, 20), ("max", [1, 1, 0], 20), ("double", [0, 1, 1], 30)],
)
def test_the_target_network_values_the_action_that_the_rule_chooses(target, mask, next_value):
    obs, one = torch.zeros(1, 1), torch.ones(1)
    task = Task(torch.zeros(2, 1), 3, True, {"network": constant(10.0, 20.0, 30.0)})
    learner = DQN(task, DQNSettings(target=target, dueling=False))
    learner.q.load_state_dict(constant(3.0, 1.0, 2.0).state_dict())
    mask = mask and torch.tensor([mask]).bool()
    batch = offrl.Batch(
        obs, one.long(), one, obs, one.long(), one.bool(), one / 2, one, one.long(), one < 0, mask, mask
    )
    assert learner.td_target(batch).tolist() == [1 + next_value / 2]


def test_epsilon_falls_linearly_and_then_stays():
    learner = DQN(
        Task(torch.zeros(2, 1), 2, True, {}), DQNSettings(epsilon_start=1, epsilon_end=0.2, epsilon_steps=100)
    )
    assert [learner.exploration(Progress(step, 900))["epsilon"] for step in (0, 50, 500)] == pytest.approx(
        [1, 0.6, 0.2]
    )


SETTLED = {"updates": 4000, "gamma": 0.9, "lr": 0.02, "lr_end_factor": 0, "target_interval": 20, "batch_size": 64}


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("target", ["max", "double", "sarsa"])
def test_a_time_limit_is_not_learned_as_an_ending(tmp_path, target, n_step):
    data = one_state_data(tmp_path / "d.h5", np.arange(50) % 2, np.ones(50))
    run = train(tmp_path / "run", data, target=target, n_step=n_step, **SETTLED)
    assert offrl.load_policy(run).q_values([1.0]) == pytest.approx([10, 10], rel=0.01)


@pytest.mark.parametrize(("target", "values"), [("sarsa", [9 / 1.9, 10 / 1.9]), ("max", [9, 10])])
def test_sarsa_values_the_logged_policy_and_drops_cut_rows(tmp_path, target, values):
    """The log alternates. Counting a cut row, with its made-up next action, would change Q."""
    action = np.arange(50) % 2
    run = train(tmp_path / "run", one_state_data(tmp_path / "d.h5", action, action * 1.0), target=target, **SETTLED)
    assert offrl.load_policy(run).q_values([1.0]) == pytest.approx(values, rel=0.01)


def test_the_conservative_penalty_sinks_an_action_that_was_never_logged(tmp_path):
    data = one_state_data(tmp_path / "d.h5", np.zeros(50, int), np.zeros(50), action_space=Discrete(2))
    options = {"network": constant(0.0, 1.0), "gamma": 0, "lr": 0.05, "updates": 100}
    runs = [train(tmp_path / f"run{alpha}", data, cql_alpha=alpha, **options) for alpha in (0, 1)]
    assert [offrl.load_policy(run).act([1.0]) for run in runs] == [1, 0]


@pytest.mark.parametrize("engine", ["tape", "eager"])
@pytest.mark.parametrize("batch_size", [1, 8])
def test_terminal_rows_with_no_legal_successor_teach_their_reward(tmp_path, engine, batch_size):
    obs, legal = np.ones((4, 1), np.float32), np.ones((4, 2), bool)
    columns = {"action": [0] * 4, "reward": [3.0] * 4, "terminated": [True] * 4}
    data = offrl.from_arrays(
        tmp_path / "d.h5", obs=obs, next_obs=obs, action_mask=legal, next_action_mask=~legal, **columns
    )
    run = train(tmp_path / "run", data, network=constant(1.0, 9.0), updates=1, batch_size=batch_size, engine=engine)
    assert run.metrics["loss"].tolist() == [(3 - 1) ** 2]


def test_an_illegal_action_is_never_taken_however_good_it_looks(tmp_path):
    taken, network = [], nn.Linear(3, 3)
    network.bias.data[2] = 1000
    options = {"network": network, "steps": 100, "warmup": 30, "epsilon_end": 0.5, "lr": 0}
    run = train(tmp_path / "run", None, env=lambda: Walk(True, taken.append), **options)
    policy = offrl.load_policy(run)
    assert set(taken) == {0, 1}
    assert policy.act([1, 1, 1]) == 2 != policy.act([1, 1, 1], action_mask=[1, 1, 0])


@pytest.mark.parametrize("engine", ["tape", "eager"])
@pytest.mark.parametrize(("tau", "interval"), [(1, 3), (0.1, 1)])
def test_training_equals_a_naive_double_dqn(tmp_path, engine, tau, interval):
    torch.manual_seed(0)
    q = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))
    obs, next_obs = torch.randn(2, 16, 3)
    data = one_step_data(tmp_path / "d.h5", rows=16, obs=obs.numpy(), next_obs=next_obs.numpy())
    options = {"target": "double", "loss": "huber", "gamma": 0.9, "lr": 0.01, "clip_grad_norm": 0.1, "batch_size": 16}
    run = train(
        tmp_path / "run", data, network=q, epochs=10, tau=tau, target_interval=interval, engine=engine, **options
    )

    rows = {name: torch.tensor(column) for name, column in data.transitions(0, 16).items()}
    target_q, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=0.01)
    for update in range(1, 11):
        next_value = target_q(next_obs)[range(16), q(next_obs).argmax(1)].detach()
        target = rows["reward"].float() + 0.9 * ~rows["terminated"] * next_value
        optimizer.zero_grad()
        functional.smooth_l1_loss(q(obs)[range(16), rows["action"]], target).backward()
        nn.utils.clip_grad_norm_(q.parameters(), 0.1)
        optimizer.step()
        if update % interval == 0:
            for old, new in zip(target_q.parameters(), q.parameters(), strict=True):
                old.data = (1 - tau) * old.data + tau * new.data
    np.testing.assert_allclose(offrl.load_policy(run).q_values(obs.numpy()), q(obs).detach(), atol=1e-5)


# The tape against eager


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng = np.random.default_rng(0)
    obs, ended = rng.standard_normal((61, 3), np.float32), np.arange(60) % 10
    columns = {"action": rng.integers(3, size=60), "reward": rng.normal(0, 2, 60), "truncated": ended == 4}
    path = tmp_path_factory.mktemp("dqn") / "d.h5"
    return offrl.from_arrays(path, obs=obs[:-1], next_obs=obs[1:], terminated=ended == 9, **columns)


def assert_engines_agree(folder, data, **options):
    """In weights, targets and Adam's moments, which are running means of the gradients, and in the metrics."""
    options = {"updates": 5, "lr": 0.01, "lr_end_factor": 0.5, "target_interval": 2, "eval_every": 0} | options
    tape, eager = (train(folder / engine, data, engine=engine, **options) for engine in ("tape", "eager"))
    found, expected = (safetensors.torch.load(weights_of(run)) for run in (tape, eager))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(*(run.metrics[["loss", "q_mean"]] for run in (tape, eager)), rtol=1e-4, atol=1e-6)


CHOICES = [
    [{"target": target} for target in ("max", "double", "sarsa")],
    [{}, {"dueling": True}],
    [{}, {"cql_alpha": 0.7}],
    [{}, {"tau": 0.1, "target_interval": 1}],
    [{}, {"loss": "huber"}],
    [{}, {"clip_grad_value": 0.02}, {"clip_grad_norm": 0.1}],
]
PRODUCT = [{name: value for part in parts for name, value in part.items()} for parts in itertools.product(*CHOICES)]


def label(options):
    return ",".join(f"{name}={'own' if callable(value) else value}" for name, value in options.items())


@pytest.mark.parametrize("options", PRODUCT, ids=label)
def test_the_tape_agrees_with_eager_in_every_combination(options):
    rng, shape = np.random.default_rng(0), (5, 8)  # updates, rows
    batches = {name: rng.standard_normal((*shape, 3), np.float32) for name in ("obs", "next_obs")}
    batches |= {name: rng.integers(3, size=shape) for name in ("action", "next_action", "index")}
    batches |= {name: rng.random(shape, np.float32) for name in ("discount", "weight")}
    batches |= {"reward": 2 * rng.standard_normal(shape, np.float32), "has_next_action": rng.random(shape) < 0.8}
    batches |= {"truncated": rng.random(shape) < 0.3}
    settings = {"hidden": (8,), "lr": 0.01, "dueling": False, "loss": "mse", "tau": 1, "clip_grad_norm": 0} | options

    def outcome(engine):
        torch.manual_seed(0)
        learner = DQN(Task(torch.zeros(2, 3), 3, True, {}), DQNSettings(**settings))

        def step(fields, variant):
            return learner.update(offrl.Batch(**fields), {"lr_scale": torch.tensor(0.5)}, variant)["td_error"]

        variants = [bool("tau" in options or update % 2) for update in range(5)]
        examples = {name: values[:2] for name, values in batches.items()}
        job = Job(step, [*learner.parameters(), *learner.buffers()], examples, sorted(set(variants)), most_steps=5)
        errors = choose_engine(engine, job, torch.device("cpu"))[0].run(batches, variants)
        return {"td_error": torch.tensor(errors), **learner.state_dict()}

    torch.testing.assert_close(outcome("tape"), outcome("eager"), rtol=1e-3, atol=1e-6)


def own_network():
    middle = [nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8), nn.ELU(inplace=True)]
    return nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.GELU(), *middle, nn.LeakyReLU(), nn.Linear(8, 3))


@pytest.mark.parametrize(
    "options",
    [
        {"target": "max", "tau": 0.1, "clip_grad_norm": 0.1},
        {"normalize_obs": True, "activation": "tanh", "hidden": "8,8"},
        {"sampler": "prioritized", "target": "sarsa", "n_step": 3},
        {"optimizer": "sgd"},
        {"optimizer": "rmsprop"},
        {"frame_stack": 2, "batch_size": 1},
        {"network": own_network},
        {"encoder": lambda: nn.Linear(3, 5), "dueling": True},
        {"loss": nn.SmoothL1Loss()},
        {"loss": nn.HuberLoss(delta=0.3)},
        {"loss": lambda value, target: (value - target).abs() ** 1.5},
        {"loss": lambda value, target: (value - target).square().log1p().mean()},
    ],
    ids=label,
)
def test_the_tape_agrees_with_eager_in_a_whole_run(tmp_path, data, options):
    assert_engines_agree(tmp_path, data, **options)


@pytest.mark.parametrize(
    "space",
    [Discrete(5, start=-2), Dict(a=Box(0, 1, (2, 2), np.float64), b=MultiDiscrete([2, 3]), c=MultiBinary(2))],
    ids=["discrete", "dict"],
)
def test_the_tape_agrees_with_eager_on_structured_observations_and_masks(tmp_path, space):
    many, rng = batch_space(space, 100), np.random.default_rng(0)
    many.seed(0)
    masks = {name: rng.random((100, 3)) < 0.6 for name in ("action_mask", "next_action_mask")}
    masks["action_mask"][range(100), action := rng.integers(3, size=100)] = True
    data = one_step_data(
        tmp_path / "d.h5", space=space, obs=many.sample(), next_obs=many.sample(), action=action, **masks
    )
    assert_engines_agree(tmp_path, data, cql_alpha=1, normalize_obs=True)
