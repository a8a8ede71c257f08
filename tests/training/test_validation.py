import numpy as np
import pytest

import offrl
from offrl.runs.run import open_folder
from tests.toys import weights_of

SMALL = {"hidden": [8], "batch_size": 16, "progress": False}


@pytest.fixture
def log(tmp_path):
    """60 episodes of 1 to 3 rows. The observation is the episode's number, and action 1 earns 1."""
    episode = np.repeat(np.arange(60), np.arange(60) % 3 + 1)
    action = np.random.default_rng(0).integers(2, size=len(episode))
    rows = {"action": action, "reward": action, "terminated": np.diff(episode, append=-1) != 0}
    return offrl.from_arrays(tmp_path / "log.h5", obs=np.float32(episode[:, None]), **rows)


@pytest.mark.parametrize("sampler", ["shuffle", "uniform", "prioritized"])
def test_held_out_episodes_are_never_trained_on_and_all_others_are(log, tmp_path, monkeypatch, sampler):
    seen, run_updates = set(), offrl.models.updater.Updater.run

    def spy(self, fields, progress):
        seen.update(fields["obs"].ravel().tolist())
        return run_updates(self, fields, progress)

    monkeypatch.setattr("offrl.models.updater.Updater.run", spy)
    run = offrl.train("dqn", data=log, out=tmp_path / "run", updates=120, sampler=sampler, n_step=3, **SMALL)
    aside = open_folder(run).record.held_out(60)
    assert (aside.sum(), seen) == (6, set(np.flatnonzero(~aside).tolist()))
    assert run.metrics[["val_loss", "val_q_mean", "val_action_match"]].iloc[-1].notna().all()


def test_validating_changes_nothing(log, tmp_path):
    runs = [
        offrl.train("iql", data=log, out=tmp_path / str(every), updates=40, holdout=0.2, eval_every=every, **SMALL)
        for every in (0, 4)
    ]
    assert weights_of(runs[0]) == weights_of(runs[1])
    assert "val_loss" not in runs[0].metrics
    assert runs[0].metrics["loss"].dropna().tolist() == runs[1].metrics["loss"].dropna().tolist()


def test_the_best_checkpoint_can_follow_the_estimate(tmp_path):
    action = np.random.default_rng(0).integers(3, size=600)
    data = offrl.from_arrays(tmp_path / "d.h5", obs=[0, 1] * 300, action=action, reward=action, terminated=[0, 1] * 300)
    run = offrl.train(
        "dqn", data=data, out=tmp_path / "run", updates=300, lr=0.02, gamma=0.5, best_by="estimate", **SMALL
    )
    assert (
        run.summary()["best_estimate"] == pytest.approx(run.metrics["val_estimate"].max()) == pytest.approx(3, abs=0.05)
    )
    assert offrl.load_policy(run, "best").act([0, 1]).tolist() == [2, 2]


def test_nothing_is_held_out_where_an_environment_judges(tmp_path):
    data = offrl.collect("CartPole-v1", tmp_path / "d.h5", 2000, progress=False)
    assert (
        offrl.train("bc", data=data, out=tmp_path / "a", updates=1, eval_episodes=1, **SMALL).settings["holdout"] == 0
    )
    with pytest.raises(offrl.OffrlError, match="for offline training"):
        offrl.train("dqn", data=data, out=tmp_path / "b", steps=9, best_by="estimate")
