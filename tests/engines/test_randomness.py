"""Random numbers follow the seed alone: not the engine, the grouping of steps, evaluations or a stop."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import offrl
from offrl.engines.choose import choose_engine
from offrl.engines.engine import Job
from tests.scripted_cuda import ScriptedCuda
from tests.toys import Drift, drift_data, weights_of

CPU = torch.device("cpu")
X = {"x": np.random.default_rng(0).random((2, 5, 7), np.float32)}
DRAWS = {
    "randn_like": torch.randn_like,
    "transposed": lambda x: torch.randn_like(x.T) + torch.rand_like(x.T),
    "factories": lambda x: torch.rand(7) + torch.randn(5, 1) + torch.normal(1.0, 2.0, (5, 7)),
    "integers": lambda x: torch.randint(-3, 1000, (7,)) + torch.randint_like(x, 4) + torch.randperm(7),
    "in place": lambda x: x.clone().uniform_(-2, 2) + torch.zeros(5, 14)[:, ::2].exponential_(),
    "unused": lambda x: [torch.rand(3), torch.rand(3)][1],
    "dropout": lambda x: F.dropout(x, 0.3) + F.dropout1d(x),
    "bernoulli": lambda x: x.bernoulli() + torch.bernoulli(x, 0.2),
    "normal": lambda x: torch.normal(x, x[0]) + torch.normal(x, 2.0) + torch.normal(1.0, x),
    "multinomial": lambda x: x.multinomial(1),
    "gumbel": F.gumbel_softmax,
}


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.parametrize("engine", ["eager", "tape"])
def test_each_step_draws_what_pytorch_does_from_its_seed(engine, name):
    job = Job(lambda inputs, _: DRAWS[name](inputs["x"]).float(), [], X, most_steps=2)
    expected = []
    for step, x in enumerate(X["x"]):
        torch.manual_seed(40 + step)
        expected.append(DRAWS[name](torch.tensor(x)).float())

    callers = torch.get_rng_state()
    found = choose_engine(engine, job, CPU)[0].run(X, [None] * 2, seed=40)
    np.testing.assert_allclose(found, torch.stack(expected), rtol=1e-5, atol=1e-6)
    assert torch.equal(torch.get_rng_state(), callers)


def test_a_graph_draws_what_eager_does(monkeypatch):
    job = Job(lambda inputs, _: torch.randn_like(inputs["x"]), [], X, most_steps=2)
    expected = choose_engine("eager", job, CPU)[0].run(X, [None] * 2, seed=40)
    ScriptedCuda(monkeypatch)
    assert (choose_engine("cuda-graph", job, CPU)[0].run(X, [None] * 2, seed=40) == expected).all()


def test_integers_that_float32_would_round_are_left_to_eager():
    job = Job(lambda inputs, _: (torch.randint(2**30, (9,)) == 5).float(), [], X)
    assert "integers above 16,777,216" in choose_engine("auto", job, CPU)[1]


class Noisy(offrl.Learner):
    """Draws in its update, in acting and in exploring."""

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.actor = self.make_network("actor", 2, dropout=0.2)
        self.optimizer = self.make_optimizer(self.actor.parameters(), settings.lr)

    def forward(self, obs, mask):
        return offrl.TanhGaussian(self.actor(obs)).sample()[0]

    def explore(self, scores, mask, progress, rng):
        return scores + 0.1 * torch.randn(1).item(), None

    def update(self, batch, inputs, variant):
        loss = (self(batch.obs, None) - batch.action).square().mean()
        self.optimizer.minimize(loss)
        return {"loss": loss}


@pytest.fixture
def noisy(train, tmp_path):
    data = drift_data(tmp_path / "d.h5", continuous=True)
    usual = {"data": data, "updates": 20, "steps": 30, "engine": "tape", "eval_every": 0}
    return lambda name, env=lambda: Drift(True), **options: train(name, Noisy, env=env, **(usual | options))


def test_weights_follow_the_seed_and_not_how_often_it_evaluates_or_logs(noisy):
    plain = weights_of(noisy("plain"))
    assert weights_of(noisy("busy", eval_every=3, log_every=7)) == plain
    assert weights_of(noisy("other", seed=1)) != plain


def test_a_stopped_run_resumes_exactly(noisy, tmp_path):
    steps = []

    def stop_once(action):
        steps.append(action)
        if len(steps) == 17:
            raise RuntimeError("the power fails")

    with pytest.raises(Exception, match="the power fails"):
        noisy("stopped", env=Drift(True, stop_once), checkpoint_every=5)
    resumed = offrl.resume(tmp_path / "stopped", env=Drift(True), algo=Noisy, progress=False)
    assert weights_of(resumed) == weights_of(noisy("whole"))


def test_a_policy_draws_afresh_at_each_step_and_alike_each_time_it_is_loaded(noisy, tmp_path):
    run = noisy("run")
    callers = torch.get_rng_state()
    first, second = ([policy.act([0, 0]).item() for _ in range(3)] for policy in map(offrl.load_policy, [run, run]))
    assert first == second and len(set(first)) == 3
    assert offrl.evaluate(run, env=Drift(True), episodes=2) == offrl.evaluate(run, env=Drift(True), episodes=2)
    assert torch.equal(torch.get_rng_state(), callers)


def test_an_agent_explores_by_its_seed():
    def actions(seed):
        agent = offrl.Agent(Noisy, Drift.observation_space, Drift(True).action_space, seed=seed, warmup=0, hidden=(4,))
        return [agent.begin([0, 0]).item() for _ in range(3)]

    assert actions(0) == actions(0) != actions(1)
