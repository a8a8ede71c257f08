import json
from dataclasses import dataclass

import offrl
from offrl.learners import dqn
from offrl.runs import migration


def test_a_record_from_before_a_setting_gets_the_earlier_behaviour_and_not_the_default(train, data, monkeypatch):
    run = train(data=data, updates=1, engine="eager", activation="tanh")
    values = offrl.load_policy(run).q_values([50, 50, 50]).tolist()
    content = json.loads((run.path / "run.json").read_text())
    del content["ranks"], content["settings"]["activation"]
    (run.path / "run.json").write_text(json.dumps(content))
    assert offrl.load_policy(run.path).q_values([50, 50, 50]).tolist() != values

    monkeypatch.setattr(migration, "ADDED_SETTINGS", {"LearnerSettings": {"activation": "tanh", "hidden": (3,)}})
    assert offrl.load_policy(run.path).q_values([50, 50, 50]).tolist() == values


def test_a_subclass_has_the_added_settings_and_a_users_copy_does_not(monkeypatch):
    @dataclass(frozen=True)
    class Subclass(dqn.DQNSettings):
        pass

    @dataclass(frozen=True)
    class DQNSettings(offrl.LearnerSettings):
        pass

    monkeypatch.setattr(migration, "ADDED_SETTINGS", {"DQNSettings": {"tau": 0.5}})
    assert [migration.earlier_settings([group]) for group in (Subclass, DQNSettings)] == [{"tau": 0.5}, {}]
