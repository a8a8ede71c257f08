"""A user's learner is named on the command line, and named again to load its runs."""

import json
import signal
import sys
from pathlib import Path

import pandas as pd
import pytest

import offrl
from offrl.cli import main
from offrl.learners.registry import find_algorithm
from offrl.models.loading import algorithm_of
from offrl.runs.run import open_folder
from tests.toys import weights_of

LEARNERS = """
from dataclasses import dataclass

import offrl
from offrl.learners.learner import LearnerSettings
from offrl.settings import setting


@dataclass(frozen=True)
class Settings(LearnerSettings):
    bonus: float = setting(0.0, "Added to every reward.")


class Regress(offrl.Learner):
    Settings = Settings
    ACTIONS = ("discrete",)

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.q = self.make_network("q", task.action_size)
        self.optimizer = self.make_optimizer(self.q.parameters(), settings.lr)

    def forward(self, obs, mask):
        return self.as_policy(self.q(obs), mask)

    def update(self, batch, inputs, variant):
        taken = self.q(batch.obs).gather(1, batch.action[:, None])[:, 0]
        loss = (taken - batch.reward - self.settings.bonus).square().mean()
        self.optimizer.minimize(loss)
        return {"loss": loss}


class Variant(Regress):
    pass
"""
NAME = "lab.regress:Regress"
SMALL = "--updates 4 --engine eager --set hidden=4 --set eval_episodes=1 --set eval_every=4 --set checkpoint_every=0"
TRAINING = {"data": "d.h5", "updates": 4, "engine": "eager", "hidden": "4", "eval_episodes": 1, "progress": False}


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch):
    """Works in a folder that holds lab/regress.py and CartPole data."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lab").mkdir()
    Path("lab/regress.py").write_text(LEARNERS)
    offrl.collect("CartPole-v1", "d.h5", 100, progress=False)
    yield
    forget_modules()


def forget_modules():
    for name in ("lab", "lab.regress", "regress", "copied"):
        sys.modules.pop(name, None)


def test_every_command_that_loads_the_run_asks_for_the_class_and_works_with_it(capsys):
    main(f"settings {NAME}".split())
    assert "Added to every reward" in capsys.readouterr().out
    main(f"train {NAME} --data d.h5 --out run {SMALL} --set bonus=1".split())
    assert offrl.open_run("run").settings["bonus"] == 1
    pd.DataFrame([[0.0] * 4], columns=[f"obs_{index}" for index in range(4)]).to_csv("rows.csv", index=False)
    commands = [
        "evaluate run --episodes 1",
        "predict run rows.csv actions.csv",
        "collect CartPole-v1 more.h5 --steps 5 --policy run",
        "finetune run --out tuned --updates 1 --engine eager",
        "resume run",
    ]
    forget_modules()
    for command in [*commands, "export run policy.pt2", "estimate run --data d.h5"]:
        with pytest.raises(SystemExit):
            main(command.split())
        assert f"Pass --algo {NAME}" in capsys.readouterr().err, command
    assert "lab.regress" not in sys.modules

    for command in commands:
        main([*command.split(), "--algo", NAME])
    assert pd.read_csv("actions.csv")["action"][0] == offrl.load_policy("run", algo=NAME).act([0.0] * 4)
    assert (len(offrl.open_dataset("more.h5")), offrl.open_run("tuned").summary()["algo"]) == (5, "Regress")


def test_a_file_s_path_names_the_same_learner_as_its_module():
    by_module = offrl.train(NAME, out="a", **TRAINING)
    by_path = offrl.train("lab/regress.py:Regress", out="b", **TRAINING)
    assert weights_of(by_module) == weights_of(by_path)


def test_another_class_is_refused_and_a_namesake_from_elsewhere_is_told():
    run = offrl.train(NAME, out="run", **TRAINING).path
    with pytest.raises(offrl.OffrlError, match="trained with Regress, not Variant"):
        offrl.load_policy(run, algo="lab.regress:Variant")
    with pytest.raises(offrl.OffrlError, match=f"trained with bc, not {NAME}"):
        offrl.load_policy(offrl.train("bc", out="bc", **TRAINING), algo=NAME)
    renamed = type("Renamed", (offrl.Learner,), dict(vars(find_algorithm(NAME).learner)))
    with pytest.warns(offrl.OffrlWarning, match="Taking Renamed to be the same"):
        assert algorithm_of(open_folder(run), {"algo": renamed}).learner is renamed
    Path("copied.py").write_text(LEARNERS)
    with pytest.warns(offrl.OffrlWarning, match="Taking copied:Regress to be the same"):
        offrl.load_policy(run, algo="copied:Regress")


def test_a_record_cannot_get_a_module_imported():
    run = offrl.train("bc", out="run", **TRAINING).path
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"algo": NAME}))
    with pytest.raises(offrl.OffrlError, match="Unknown algorithm"):
        offrl.load_policy(run)
    assert "lab.regress" not in sys.modules


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lab.regress:Settings", "no subclass of offrl.Learner"),
        ("nowhere:Regress", 'Cannot import "nowhere"'),
        ("nowhere.py:Regress", "no such file"),
        ("lab/json.py:Regress", "the name of another module"),
    ],
)
def test_a_name_that_leads_to_no_learner_is_refused(name, message):
    Path("lab/json.py").write_text(LEARNERS)
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.list_settings(name)


def test_a_stopped_run_says_how_to_resume_with_its_class():
    def stop(row):
        if row["clock"] == 2:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt, match=f"offrl resume run --algo {NAME}"):
        offrl.train(NAME, out="run", callback=stop, **TRAINING)
    main(f"resume run --algo {NAME}".split())
    assert weights_of(offrl.open_run("run")) == weights_of(offrl.train(NAME, out="twin", **TRAINING))


def test_a_sweep_ranges_over_learners_datasets_and_fractions(capsys):
    offrl.collect("CartPole-v1", "e.h5", 100, seed=1, progress=False)
    grid = "--grid data=d.h5,e.h5 --grid data_fraction=0.5 --grid bonus=0,1"
    options = f"--out grid {SMALL} {grid} --set holdout=0.3 --seeds 1 --workers 1"
    main(f"sweep bc {NAME} {options} --json".split())
    result = json.loads(capsys.readouterr().out)
    assert [row["data"] for row in result["table"]] == ["d.h5"] * 3 + ["e.h5"] * 3
    assert {(row["algo"], row["bonus"]) for row in result["table"]} == {("bc", None), (NAME, 0), (NAME, 1)}
    assert all(row["scored"] == len(list(Path("grid").glob(row["runs"]))) == 1 for row in result["table"])

    last = result["runs"][-1]
    assert last["settings"] == {"algo": NAME, "data": "e.h5", "data_fraction": 0.5, "bonus": 1}
    main(
        f"train {NAME} --data e.h5 --out alone {SMALL} --set data_fraction=0.5 --set bonus=1 --set holdout=0.3".split()
    )
    assert weights_of(offrl.open_run("alone")) == weights_of(offrl.open_run(last["path"]))
