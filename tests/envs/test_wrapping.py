import json
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Text

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.cli import main
from offrl.data.dataset import store_of
from offrl.data.schema.schema import EnvRecord

HERE = "tests.envs.test_wrapping"
MAZE = f"{HERE}:WrappedMaze-v0"
DOUBLE = f"{HERE}:double"
ADD_ONE = f"{HERE}:add_one"
KEYS = ["view", "facing"]
SMALL = {"hidden": [8], "eval_episodes": 1, "engine": "eager", "progress": False}


class Maze(gym.Env):
    """Has a mission in words, as MiniGrid does. An episode is three steps, each worth 1."""

    observation_space = Dict(view=Box(0, 9, (2,), np.uint8), facing=Discrete(4), mission=Text(9))
    action_space = Discrete(2)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        return self._observe(), 1.0, self.t == 3, False, {}

    def render(self):
        return np.full((8, 8, 3), self.t, np.uint8)

    def _observe(self):
        return {"view": np.uint8([self.t, 7]), "facing": self.t, "mission": "go"}


def double(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


def add_one(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward + 1)


for name in ("WrappedMaze-v0", "OtherMaze-v0"):
    gym.register(name, Maze)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a store and a run, made with keys and two wrappers: a step is worth 2 * 1 + 1."""
    folder = tmp_path_factory.mktemp("wrapped")
    wrapping = ["--wrapper", DOUBLE, "--wrapper", ADD_ONE, "--obs-keys", "view,facing"]
    main(["collect", MAZE, str(folder / "d.h5"), "--steps", "12", "--num-envs", "2", "--quiet", *wrapping])
    offrl.train("dqn", data=folder / "d.h5", out=folder / "run", updates=2, wrappers=[DOUBLE, ADD_ONE], **SMALL)
    return folder


def test_wrappers_apply_in_order_and_are_recorded_with_the_keys(folder):
    data = offrl.open_dataset(folder / "d.h5")
    rows = data.transitions()
    assert rows["reward"].tolist() == [3] * 12
    assert rows["obs"].keys() == set(KEYS)
    assert rows["obs"]["facing"].tolist() == [0, 1, 2] * 4
    header = store_of(data).header
    assert header.env == EnvRecord("WrappedMaze-v0", {}, HERE, (DOUBLE, ADD_ONE), ("facing", "view"))
    assert header.to_json()["format_version"] == 2
    assert json.loads((folder / "run/run.json").read_text())["format_version"] == 2
    assert offrl.open_run(folder / "run").summary()["eval_return"] == 9


def test_a_plain_environment_is_recorded_as_version_1_does(tmp_path):
    content = store_of(offrl.collect("CartPole-v1", tmp_path / "d.h5", 3, progress=False)).header.to_json()
    assert (content["format_version"], content["env"]) == (1, {"id": "CartPole-v1", "args": {}, "module": None})


def test_keys_apply_by_themselves_and_wrappers_as_named(folder, tmp_path):
    def score(**arguments):
        return offrl.evaluate(folder / "run", episodes=1, **arguments)["return_mean"]

    assert score(wrappers=[DOUBLE, ADD_ONE], video=tmp_path / "v.gif") == 9
    assert score(wrappers="none") == score(wrappers=[], env="OtherMaze-v0") == score(env=Maze) == 3
    with pytest.warns(OffrlWarning, match="other wrappers"):
        assert score(wrappers=[ADD_ONE, DOUBLE]) == 12


def test_recorded_wrappers_must_be_named_again(folder, tmp_path):
    remedy = f"Pass --wrapper {DOUBLE} --wrapper {ADD_ONE}\\."
    for env in (None, MAZE, "OtherMaze-v0"):
        with pytest.raises(OffrlError, match=remedy):
            offrl.evaluate(folder / "run", env=env)
    with pytest.raises(OffrlError, match=remedy):
        offrl.finetune(folder / "run", out=tmp_path / "tuned", steps=3)
    with pytest.raises(OffrlError, match=remedy):
        offrl.sweep("bc", out=tmp_path / "sweep", data=folder / "d.h5", env=MAZE)
    with pytest.warns(OffrlWarning, match=f"without evaluation.*{remedy}"):
        offrl.train("bc", data=folder / "d.h5", out=tmp_path / "run", updates=1, **SMALL)


def test_a_wrapper_that_only_a_record_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "named_in_a_run.py").write_text("def same(env):\n    return env\n")
    monkeypatch.syspath_prepend(tmp_path)
    data = offrl.collect("CartPole-v1", tmp_path / "d.h5", 5, wrappers="named_in_a_run:same", progress=False)
    del sys.modules["named_in_a_run"]
    with pytest.warns(OffrlWarning, match="without evaluation"):
        run = offrl.train("bc", data=data, out=tmp_path / "run", updates=1, **SMALL)
    with pytest.raises(OffrlError, match="Pass --wrapper named_in_a_run:same"):
        offrl.evaluate(run)
    assert "named_in_a_run" not in sys.modules


def test_a_stopped_run_resumes_only_with_its_own_wrappers(folder, tmp_path):
    def stop(row):
        if row["steps"] == 6:
            raise KeyboardInterrupt

    wrappers = [DOUBLE, ADD_ONE]
    out = tmp_path / "run"
    options = {"wrappers": wrappers, "save_data": tmp_path / "d.h5", "log_every": 3, "batch_size": 4}
    with pytest.raises(KeyboardInterrupt):
        offrl.finetune(folder / "run", out=out, steps=9, callback=stop, **options, **SMALL)
    for other in (None, [], [DOUBLE]):
        with pytest.raises(OffrlError, match=f"Pass --wrapper {DOUBLE} --wrapper {ADD_ONE}"):
            offrl.resume(out, wrappers=other, progress=False)
    offrl.resume(out, wrappers=wrappers, progress=False)
    assert offrl.open_dataset(tmp_path / "d.h5").transitions()["reward"].tolist() == [3] * 9


def test_workers_wrap_their_environments(tmp_path):
    data = offrl.collect(MAZE, tmp_path / "d.h5", 6, workers=2, wrappers=DOUBLE, obs_keys="view", progress=False)
    assert data.transitions()["reward"].tolist() == [2] * 6
    assert store_of(data).header.env.obs_keys == ("view",)


def test_a_wrapper_is_not_lost_to_a_native_vector_environment(tmp_path):
    data = offrl.collect("CartPole-v1", tmp_path / "d.h5", 6, num_envs=2, wrappers=DOUBLE, progress=False)
    assert data.transitions()["reward"].tolist() == [2] * 6


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        (MAZE, {}, '"mission" in a Text space.*--obs-keys view,facing'),
        (MAZE, {"obs_keys": "veiw"}, 'Did you mean "view"'),
        ("CartPole-v1", {"obs_keys": "view"}, "picks parts of a Dict"),
        (MAZE, {"wrappers": "double"}, "Write module:Name"),
        (MAZE, {"wrappers": f"{HERE}:triple"}, 'no wrapper "triple"'),
        (MAZE, {"wrappers": "gymnasium.wrappers:TimeLimit"}, "max_episode_steps.*name a function of yours"),
        (MAZE, {"wrappers": "builtins:id"}, "returned int"),
        (MAZE, {"wrappers": [double]}, "takes names"),
        (gym.make_vec("CartPole-v1", 2), {"wrappers": DOUBLE}, "single environment"),
    ],
)
def test_a_refusal_names_the_remedy(env, arguments, message, tmp_path):
    with pytest.raises(OffrlError, match=message):
        offrl.collect(env, tmp_path / "d.h5", 3, **arguments)


def test_rows_with_other_wrappers_are_not_appended(tmp_path):
    offrl.collect("CartPole-v1", tmp_path / "d.h5", 3, wrappers=DOUBLE, progress=False)
    with pytest.raises(OffrlError, match=f"other wrappers: {DOUBLE}, not none"):
        offrl.collect("CartPole-v1", tmp_path / "d.h5", 3, append=True, progress=False)


def test_minari_is_not_told_of_the_bare_environment_and_convert_can_name_the_wrapped_one(folder, tmp_path):
    with pytest.warns(OffrlWarning, match="with wrappers"):
        offrl.convert(folder / "d.h5", tmp_path / "maze-v0", to="minari", progress=False)
    assert "env_spec" not in json.loads((tmp_path / "maze-v0/data/metadata.json").read_text())
    wrapping = ["--wrapper", DOUBLE, "--wrapper", ADD_ONE, "--obs-keys", "view,facing"]
    main(["convert", str(tmp_path / "maze-v0"), str(tmp_path / "d.h5"), "--env", MAZE, "--quiet", *wrapping])
    found, expected = (store_of(offrl.open_dataset(path / "d.h5")).header.env for path in (tmp_path, folder))
    assert found == expected
