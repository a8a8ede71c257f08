"""A learner that asks for sequences and returns-to-go, trained from end to end."""

import pytest
import torch
from torch import nn

import offrl
from tests.toys import SMALL, Drift, drift_data, weights_of
from tests.training.test_resume import crash, stopped


class Forecaster(offrl.Learner):
    """Predicts each step's return-to-go, from all that a sequence says of the step."""

    LOOKBACK = 2

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.ask_for(sequence_length=5, lookback=self.LOOKBACK, returns_to_go=True)
        self.layer = nn.Linear(5, 1)
        self.optimizer = self.make_optimizer(self.layer.parameters(), 0.01)

    def forward(self, obs, mask):
        return (obs @ self.layer.weight[:, :2].T).tanh()

    def explore(self, scores, mask, progress, rng):
        return scores, None

    def update(self, batch, inputs, variant):
        features = [batch.obs, batch.last_action, batch.last_reward[..., None], batch.step[..., None].float()]
        errors = self.layer(torch.cat(features, dim=2))[..., 0] - batch.return_to_go  # (B, T)
        loss = (batch.weight * errors.square()).mean()
        self.optimizer.minimize(loss)
        return {"loss": loss, "td_error": errors}


def test_it_trains_on_the_tape_as_in_eager_and_resumes_exactly_offline_and_online(tmp_path):
    options = SMALL | {"data": drift_data(tmp_path / "d.h5", continuous=True), "eval_episodes": 1}
    options |= {"updates": 20, "steps": 40, "warmup": 5, "buffer_size": 12, "offline_fraction": 0.25}
    options |= {"updates_per_step": 1, "train_every": 2, "sampler": "prioritized", "checkpoint_every": 10}

    def train(name, engine):
        return offrl.train(Forecaster, out=tmp_path / name, env=Drift(True), engine=engine, **options)

    whole = train("whole", "tape")
    for at in (10, 50):
        with stopped(crash, at + 2):
            train(f"stopped at {at}", "tape")
        resumed = offrl.resume(tmp_path / f"stopped at {at}", env=Drift(True), algo=Forecaster, progress=False)
        assert weights_of(resumed) == weights_of(whole)

    obs = [[0.5, -0.25], [0.0, 1.0]]
    on_tape, in_eager = (offrl.load_policy(run, algo=Forecaster).act(obs) for run in (whole, train("eager", "eager")))
    assert on_tape == pytest.approx(in_eager, abs=1e-4)


def test_it_is_validated_on_held_out_episodes(tmp_path):
    data = drift_data(tmp_path / "d.h5", continuous=True)
    logged = []
    options = SMALL | {"updates": 2, "holdout": 0.3, "env": None, "callback": logged.append}
    offrl.train(Forecaster, data=data, out=tmp_path / "run", **options)
    assert logged[-1]["val_loss"] > 0


def test_a_bad_request_is_refused_before_a_run_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr(Forecaster, "LOOKBACK", 5)
    with pytest.raises(offrl.OffrlError, match="less than sequence_length"):
        offrl.train(Forecaster, env=Drift(True), out=tmp_path / "run", steps=10, warmup=2, **SMALL)
    assert not (tmp_path / "run").exists()
