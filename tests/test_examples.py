"""The learners in examples/ use only public names, run on the tape, and do what they are for."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

import offrl
from examples import decision_transformer, recurrent_dqn
from offrl.models.acting.policy import model_of

QUIET = {"engine": "tape", "eval_every": 0, "checkpoint_every": 0, "progress": False}


@pytest.mark.parametrize("example", [decision_transformer, recurrent_dqn])
def test_an_example_uses_only_public_names(example):
    source = Path(example.__file__).read_text()
    assert "from offrl" not in source
    assert {"Learner"} <= set(re.findall(r"\boffrl\.(\w+)", source)) <= set(offrl.__all__)


def test_the_recurrent_dqn_remembers_what_dqn_cannot(tmp_path):
    def corridor():
        return recurrent_dqn.Corridor(4)

    options = {"env": corridor, "steps": 700, "warmup": 200, **QUIET}
    recurrent = offrl.train(recurrent_dqn.RecurrentDQN, out=tmp_path / "recurrent", sequence_length=4, **options)
    plain = offrl.train("dqn", out=tmp_path / "plain", **options)
    assert offrl.evaluate(recurrent, env=corridor, episodes=50)["return_mean"] == 1
    assert offrl.evaluate(plain, env=corridor, episodes=400)["return_mean"] < 0.3


@pytest.fixture(scope="module")
def transformer(tmp_path_factory):
    """Trained on episodes of four steps that keep to one action, which is their reward too."""
    folder = tmp_path_factory.mktemp("transformer")
    rng = np.random.default_rng(0)
    action = rng.uniform(-1, 1, (200, 1)).astype(np.float32).repeat(4, axis=0)
    obs, ended = rng.normal(size=(800, 2)).astype(np.float32), np.arange(800) % 4 == 3
    columns = {"obs": obs, "next_obs": np.roll(obs, -1, axis=0), "action": action, "reward": action[:, 0]}
    data = offrl.from_arrays(folder / "d.h5", terminated=ended, truncated=ended & False, **columns)
    small = {"context": 3, "width": 16, "blocks": 1, "batch_size": 32, "return_scale": 2, "lr": 0.01, "dropout": 0.05}
    run = offrl.train(
        decision_transformer.DecisionTransformer, data=data, out=folder / "r", updates=300, **small, **QUIET
    )
    return offrl.load_policy(run)


@pytest.mark.parametrize("asked", [-2.5, 0.0, 2.5])
def test_the_transformer_gets_the_return_that_it_is_asked_for(transformer, asked):
    state, rewards = transformer.initial_state() | {"return_to_go": asked}, [0.0]
    for _ in range(4):
        action, state = transformer.step([0, 0], state, rewards[-1])
        rewards.append(action.item())
    assert sum(rewards) == pytest.approx(asked, abs=0.4)


def test_the_transformer_acts_on_the_same_context_that_it_trains_on(transformer):
    model, obs = model_of(transformer), torch.tensor([[0.3, -1.0], [2.0, 0.5], [-0.7, 0.1]])
    states, actions = [transformer.initial_state() | {"return_to_go": 1.0}], []
    for row in obs:
        _, state = transformer.step(row.numpy(), states[-1], reward=0.25)
        states.append(state)
        actions.append(state["last_action"])

    last_actions = torch.tensor(np.array([state["last_action"] for state in states[:3]]))
    tokens = model.learner.embed(last_actions, torch.tensor([1, 0.75, 0.5]), model.preprocess(obs), torch.arange(3))
    expected = model.learner.actions(tokens.view(1, 9, -1), model.learner.causal)[0].detach()
    np.testing.assert_allclose(actions, expected, atol=1e-4)
