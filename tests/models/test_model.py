"""Which weights a model takes from a checkpoint, and what it says about the others."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import offrl
from tests.toys import SMALL, Drift, drift_data, weights_of


def critic(width):
    return nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 3))


def stop(row):
    if row["clock"] >= 10:
        raise KeyboardInterrupt


def test_resuming_refuses_another_critic(tmp_path):
    data = drift_data(tmp_path / "data.h5")
    with pytest.raises(KeyboardInterrupt):
        offrl.train("iql", data=data, updates=20, out=tmp_path / "run", critic=critic(4), callback=stop, **SMALL)
    with pytest.raises(offrl.OffrlError, match="do not fit this network at .learner.critics"):
        offrl.resume(tmp_path / "run", critic=critic(5))


def test_acting_needs_no_critic_but_its_values_do(tmp_path):
    data, obs = drift_data(tmp_path / "data.h5"), np.eye(2)
    run = offrl.train("iql", data=data, updates=5, out=tmp_path / "run", critic=critic(4), **SMALL)
    whole, without = offrl.load_policy(run), offrl.load_policy(run.path)
    assert list(without.act(obs)) == list(whole.act(obs))
    assert np.array_equal(offrl.load_policy(run.path, critic=critic(4)).q_values(obs), whole.q_values(obs))
    with pytest.raises(offrl.OffrlError, match="your own critic"):
        without.q_values(obs)


def test_after_bc_the_actor_waits_for_its_new_critics(tmp_path):
    source = offrl.train("bc", data=drift_data(tmp_path / "data.h5", True), updates=5, out=tmp_path / "bc", **SMALL)
    with pytest.warns(offrl.OffrlWarning, match="no weights for the critics"):
        run = offrl.finetune(source, algo="td3", env=Drift(True), steps=50, out=tmp_path / "td3", progress=False)
    before, after = (safetensors.torch.load(weights_of(each)) for each in (source, run))
    assert run.summary()["updates"] == 46
    actor = [name for name in before if name.startswith("learner.actor.")]
    assert actor and all(torch.equal(before[name], after[name]) for name in actor)


def test_a_learner_with_an_optimiser_that_checkpoints_would_miss_is_refused(tmp_path):
    class Plain(offrl.Learner):
        def __init__(self, task, settings):
            super().__init__(task, settings)
            self.actor = self.make_network("actor", 3)
            self.optimizer = torch.optim.Adam(self.actor.parameters())

    with pytest.raises(offrl.OffrlError, match="make_optimizer"):
        offrl.train(Plain, data=drift_data(tmp_path / "data.h5"), out=tmp_path / "run", **SMALL)
