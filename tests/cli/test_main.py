import json
import re
import resource
import subprocess
import sys

import gymnasium as gym
import h5py
import numpy as np
import pytest

import offrl
from offrl.cli import cli, main
from offrl.data.schema.schema import Schema
from offrl.data.store.writer import Writer
from offrl.errors import notify
from offrl.progress import show_progress
from tests.toys import Walk, one_step_data, snapshot

SMALL = "--set hidden=8 --set eval_episodes=1 --set checkpoint_every=0"


@pytest.fixture
def offrl_says(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds d.h5, and gives its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    one_step_data("d.h5")

    def run(command):
        try:
            main(command.split())
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


def test_the_main_job_prints_one_json_object_a_command(offrl_says):
    for command, expected in [
        ("collect CartPole-v1 c.zarr --steps 200", {"transitions": 200}),
        ("info c.zarr", {"transitions": 200, "reward_sum": 200}),
        (f"train cql --data c.zarr --updates 20 --out a {SMALL}", {"mode": "offline", "engine": "tape", "updates": 20}),
        ("finetune a --out b --steps 30", {"mode": "offline-online", "steps": 30}),
        (
            f"train dqn --env CartPole-v1 --steps 30 --out c --no-preset --set warmup=10 {SMALL}",
            {"mode": "online", "steps": 30},
        ),
        ("evaluate b --episodes 2 --env-arg max_episode_steps=4", {"return_mean": 4, "return_std": 0}),
    ]:
        status, out, err = offrl_says(f"{command} --json")
        assert status == 0, err
        assert json.loads(out).items() >= expected.items()


def test_results_go_to_stdout_and_progress_to_stderr_unless_quiet(offrl_says):
    _, out, err = offrl_says(f"train dqn --data d.h5 --updates 20 --out a {SMALL}")
    assert "dqn, offline, on the tape engine" in out and err.startswith("Preparing dqn") and "20/20" in err
    assert offrl_says(f"train dqn --data d.h5 --updates 20 --out b {SMALL} --quiet")[2] == ""
    assert "[max|double|sarsa]" in offrl_says("settings dqn")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("dqm --data d.h5", 'Did you mean "dqn"?'),
        ("dqn --env CartPol-v1 --steps 2000", 'Did you mean "CartPole-v1"?'),
        ("dqn --data d.h5 --set gama=0.9", 'Did you mean "gamma"?'),
        ("dqn --data d.h5 --set target=dobule", 'Did you mean "double"?'),
        ("dqn --data d.h5 --engine tap", 'Did you mean "tape"?'),
        ("dqn --data d.h5 --set gamma=2", "from 0 to 1"),
        ("dqn --data d.h5 --set gamma", "name=value"),
        ("dqn --data d.h5 --set seed=1", "not a setting"),
        ("dqn --env Pendulum-v1 --steps 2000 --set warmup=1", "dqn needs discrete actions"),
        ("dqn --data d.h5 --env CartPole-v1", "d.h5 does not match CartPole-v1"),
        ("dqn --data gone.h5", "gone.h5"),
        ("dqn --data empty.h5", "no transitions"),
        ("dqn --data page.h5", "page.h5"),
        ("dqn --env CartPole-v1", "--steps is missing"),
        ("dqn --env envs/maze.py:Maze-v0 --steps 5", 'Drop the .py: write "maze"'),
        ("dqn --data d.h5 --lr 0.1", "--set lr="),
        ("dqn --data d.h5 --set learning_rate=0.1", 'Did you mean "lr"?'),
        ("dqn --data d.h5 --engine cuda-graph", "needs a CUDA GPU"),
        ("dqn --env CartPole-v1 --steps 2000 --out .", "you are working in it"),
        ("ppo --data d.h5", "Train bc on the data"),
        ("dqn", "nothing to train on"),
        ("dqn --data d.h5 --updates -1", "at least 0"),
        ("dqn --data d.h5 --updates 5 --epochs 1", "only one"),
        ("dqn --data d.h5 --mode online", "--mode online takes"),
        ("dqn --data d.h5 --steps 5", "Pass --env"),
        ("dqn --data d.h5 --offline-fraction 2", "between 0 and 1"),
        ("dqn --data d.h5 --device gpu", "Unknown device"),
        ("dqn --data d.h5 --config page.h5", "not valid TOML"),
        ("dqn --data d.h5 --out notes", "notes"),
        ("dqn --data d.h5 --out notes --overwrite", "notes"),
        ("dqn --data d.h5 --out . --overwrite", "would destroy"),
        ("dqn --env CartPole-v1 --steps 2000 --set warmup=1 --save-data d.h5", "d.h5"),
        ("dqn --env CartPole-v1 --steps 2000 --set warmup=1 --out x.zarr --save-data x.zarr", "the run folder"),
    ],
)
def test_bad_input_gets_a_short_message_before_anything_is_written(offrl_says, tmp_path, arguments, message):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").write_text("precious")
    (tmp_path / "page.h5").write_text("<html>")
    schema = Schema(Walk.observation_space, Walk.action_space)
    with Writer(tmp_path / "empty.h5", schema, source={}, expected_rows=1) as writer:
        writer.commit()
    before = snapshot(tmp_path)
    status, out, err = offrl_says(f"train --out runs/a {arguments}")
    assert status != 0 and out == "" and message in err
    assert err.startswith("Error: ") and err.count("\n") <= 2 and "OFFRL_TRACEBACK" not in err
    assert snapshot(tmp_path) == before


def test_nan_written_into_a_store_by_other_software_is_refused(offrl_says, tmp_path):
    with h5py.File("d.h5", "r+") as file:
        file["reward"][7] = np.nan
    status, _, err = offrl_says("train dqn --data d.h5 --out run")
    assert status == 1 and "reward" in err and "d.h5" in err
    assert not (tmp_path / "run").exists()


def test_ctrl_c_says_what_was_kept(offrl_says, monkeypatch):
    def interrupted(**arguments):
        raise KeyboardInterrupt("run keeps checkpoint 5.")

    monkeypatch.setattr(offrl, "train", interrupted, raising=False)
    status, _, err = offrl_says("train dqn --out run")
    assert (status, err.strip()) == (130, "Stopped. run keeps checkpoint 5.")


@pytest.mark.parametrize("command", cli.commands)
def test_help_has_an_example(offrl_says, command):
    assert f"Example: offrl {command}" in offrl_says(f"{command} --help")[1]


def test_help_and_info_do_not_import_torch(offrl_says):
    code = "import sys; from offrl.cli import main; main(['--help']); main(['info', 'd.h5']); print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "transitions" in words and "offrl.cli" in words and "torch" not in words


def test_set_overrides_the_config_which_overrides_the_announced_preset(offrl_says, tmp_path, monkeypatch):
    preset = {"gamma": 0.1, "lr": 0.1, "tau": 0.1}
    monkeypatch.setattr("offrl.training.train.find_preset", lambda algorithm, env: preset)
    (tmp_path / "c.toml").write_text("gamma = 0.2\nlr = 0.2\nwarmup = 1\neval_every = 0")
    command = f"train dqn --env CartPole-v1 --steps 3 --engine eager --config c.toml --set lr=0.3 {SMALL}"
    assert "preset for CartPole-v1 (--no-preset turns it off): tau=0.1\n" in offrl_says(f"{command} --out a")[2]
    assert "preset" not in offrl_says(f"{command} --out b --no-preset")[2]
    used = [[offrl.open_run(run).settings[name] for name in preset] for run in "ab"]
    assert used == [[0.2, 0.3, 0.1], [0.2, 0.3, 1]]
    assert json.loads(offrl_says("resume a --json")[1])["finished"]


@pytest.mark.parametrize("algo", ["dqn", "cql", "bcq", "td3", "td3bc", "iql", "bc", "ppo"])
def test_settings_lists_defaults_and_meanings(offrl_says, algo):
    meaning = "No effect on bc" if algo == "bc" else "Discount factor"
    assert re.search(rf"^gamma +0.99 +{meaning}", offrl_says(f"settings {algo}")[1], re.MULTILINE)
    assert json.loads(offrl_says(f"settings {algo} --json")[1])["gamma"]["default"] == 0.99


def test_an_error_in_the_user_s_code_names_its_file_and_line(offrl_says, tmp_path, monkeypatch):
    (tmp_path / "faulty.py").write_text("def act(obs):\n    return {}[7]\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert re.search(
        r"KeyError: 7 .*faulty.py, line 2", offrl_says("collect CartPole-v1 c.h5 --steps 5 --policy faulty:act")[2]
    )
    assert "Drop the .py" in offrl_says("collect CartPole-v1 c.h5 --steps 5 --policy faulty.py:act")[2]


@pytest.mark.filterwarnings("ignore:.*WARN")
@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"step": lambda self, action: (self.observe(), 0, False, {})}, "not four values"),
        ({"reset": lambda self, seed=None, options=None: self.observe()}, "return (obs, info)"),
        ({"reset": lambda self: self.observe()}, "must take a seed"),
    ],
)
def test_an_old_gym_environment_is_told_what_changed(offrl_says, monkeypatch, method, message):
    for name, function in method.items():
        function.__qualname__ = name
    spec = gym.envs.registration.EnvSpec("Old-v0", type("Old", (Walk,), method), max_episode_steps=9)
    monkeypatch.setitem(gym.registry, "Old-v0", spec)
    err = offrl_says("collect Old-v0 c.h5 --steps 5")[2]
    assert "old Gym interface" in err and message in err


def test_the_progress_bar_loses_nothing_at_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    status = "loss=1.234e-05 train_return=-1234 eval_return=-123.4"
    with show_progress("td3bc offline", 1_000_000, True) as report:
        report(999_999, status)
    shown = capsys.readouterr().err
    assert all(word in shown for word in ["td3bc offline", "999999/1000000", *status.split()])


def test_control_codes_from_a_file_are_spelled_out_in_results_notes_and_errors(offrl_says, tmp_path):
    (tmp_path / "l.csv").write_text("\x1b]0;x\x07,action,reward\n1.5,\x9b31mred\u202e,1\n2.5,b,0\n")
    status, out, err = offrl_says("convert l.csv o.h5 --one-step")
    assert status == 0 and r"\x1b]0;x\x07" in out and r"\x9b31mred\u202e" in out
    assert (out + err).replace("\n", "").isprintable()
    with pytest.raises(offrl.OffrlError, match=r"\\x1b\]0;x\\x07"):
        offrl.load_policy(offrl.train("bc", data="o.h5", out="run", updates=1, engine="eager")).act({"y": 1})
    with pytest.warns(offrl.OffrlWarning, match=r"^a\\rb$"):
        notify("a\rb")


@pytest.mark.parametrize(
    "command",
    [
        "convert l.csv out/p.h5 --episode-end terminated",
        "train bc --data d.h5 --updates 1 --engine eager --out out",
    ],
)
def test_a_full_disk_is_named_with_its_place(offrl_says, tmp_path, command):
    rows = "".join(f"{i * 7 % 100},{i},{i}.5,{i % 2},1\n" for i in range(2000))
    (tmp_path / "l.csv").write_text(f"episode,step,obs,action,reward\n{rows}")
    assert offrl_says(command.replace("out/", "").replace("--out out", "--out warm"))[0] == 0  # fills the caches
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        status, _, err = offrl_says(f"{command} --quiet")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and re.search(r"Error: Cannot write (to )?\S*out\S*: .*File too large.*Make room", err)
