"""A run says when its policy should not be trusted, and otherwise says nothing."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import offrl
from tests.toys import Walk, one_step_data

QUICK = {"hidden": "32", "batch_size": 32, "updates": 1500, "holdout": 0, "progress": False}


@pytest.fixture
def narrow(tmp_path):
    """Actions near 0, of which the larger pay more. Nothing shows what those near 1 bring."""
    rng = np.random.default_rng(0)
    obs, action = rng.normal(size=(1001, 2)), rng.normal(0, 0.05, (1000, 1)).astype(np.float32)
    ends = {"terminated": np.zeros(1000), "truncated": np.arange(1000) % 50 == 49}
    columns = {"obs": obs[:-1], "next_obs": obs[1:], "action": action, "reward": 1 + action[:, 0]}
    return offrl.from_arrays(tmp_path / "d.h5", **columns, **ends, action_space=Box(-1, 1, (1,)))


def test_an_unrestrained_learner_is_told_while_it_trains_and_in_its_summary(narrow, tmp_path):
    with pytest.warns(offrl.OffrlWarning) as told:
        run = offrl.train("td3", data=narrow, out=tmp_path / "run", tau=0.1, gamma=0.9, lr=0.003, **QUICK)
    warnings = run.summary()["warnings"]
    assert [warning["code"] for warning in warnings] == ["impossible_values", "policy_left_data"]
    assert all("Train rebrac" in warning["remedy"] for warning in warnings)
    assert sum("Train rebrac" in str(warning.message) for warning in told) == 2


@pytest.mark.parametrize("algo", ["rebrac", "bc"])
def test_a_restrained_one_is_not(narrow, tmp_path, algo):
    assert offrl.train(algo, data=narrow, out=tmp_path / "run", **QUICK).summary()["warnings"] == []


@pytest.mark.parametrize("factor", [1, 100, 0.01])
def test_fine_tuning_warns_if_the_environment_pays_in_other_units(train, tmp_path, recwarn, factor):
    action = np.arange(100) % 3
    source = train(data=one_step_data(tmp_path / "d.h5", action=action, reward=factor * action), updates=0)
    offrl.finetune(source, env=Walk, steps=1200, out=tmp_path / "tuned", epsilon_start=1, epsilon_end=1, progress=False)
    assert any("they must mean the same" in str(warning.message) for warning in recwarn) == (factor != 1)
