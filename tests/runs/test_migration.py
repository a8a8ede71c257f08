import json

import offrl
from offrl.runs import migration
from offrl.runs.migration import AddedSetting


def test_a_record_from_before_a_setting_gets_the_earlier_behaviour_and_not_the_default(train, data, monkeypatch):
    path = train(data=data, updates=1, engine="eager", tau=0.5).path / "run.json"
    content = json.loads(path.read_text())
    del content["ranks"], content["settings"]["lr"]
    path.write_text(json.dumps(content))
    added = [AddedSetting("lr", 0.25), AddedSetting("tau", 0.1, ("dqn",)), AddedSetting("beta", 1.0, ("iql",))]
    monkeypatch.setattr(migration, "ADDED_SETTINGS", added)
    assert offrl.open_run(path.parent).settings == content["settings"] | {"lr": 0.25}
