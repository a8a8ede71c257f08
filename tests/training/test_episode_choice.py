"""Which episodes a run trains on, when a learner or a fine-tuning might change that."""

from dataclasses import dataclass

import offrl
from offrl.learners.bc import BC
from offrl.runs.run import open_folder


def test_fine_tuning_with_another_seed_keeps_to_the_same_episodes(train, data, tmp_path):
    first = train(algo="bc", data=data, updates=1, seed=3, holdout=0.1, holdout_seed=None, data_fraction=0.2)
    second = offrl.finetune(first, out=tmp_path / "more", updates=1, seed=4, progress=False)
    before, after = (open_folder(run).record for run in (first, second))
    assert before.training_episodes(100).sum() == 18
    assert (before.training_episodes(100) == after.training_episodes(100)).all()
    assert (before.held_out(100) == after.held_out(100)).all()


def test_a_learners_own_setting_keeps_a_name_that_offrl_took_later(train, data):
    @dataclass(frozen=True)
    class Own(BC.Settings):
        data_fraction: float = 0.25

    class Best(BC):
        Settings = Own

    for given, expected in [({}, 0.25), ({"data_fraction": 7}, 7)]:
        run = train(str(expected), Best, data=data, updates=1, holdout=0, **given)
        assert run.settings["data_fraction"] == expected
        assert open_folder(run).record.training_episodes(100) is None
