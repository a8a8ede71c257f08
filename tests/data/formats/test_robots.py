"""robomimic's and OGBench's files, the options of robot datasets, and files of no known layout."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from PIL import Image

import offrl
from offrl import OffrlError

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")
DONES = {1: [0, 1, 0, 1, 1], 2: [0, 1, 0], 10: [0, 1]}


@pytest.fixture
def demos():
    """robomimic's layout. `hand` is 100 x the demo's number + the step, and `goal` is minus that."""
    arrays = {"mask/train": np.array([b"demo_1"])}
    for number, dones in DONES.items():
        states = 100.0 * number + np.arange(len(dones) + 1)[:, None]
        demo = {"actions": np.ones((len(dones), 2)), "rewards": np.array(dones) * 2.0, "dones": dones}
        demo |= {"obs/hand": states[:-1], "next_obs/hand": states[1:], "states": states[:-1] / 2}
        demo |= {"obs/goal": -states[:-1], "next_obs/goal": -states[1:]}
        arrays |= {f"data/demo_{number}/{name}": values for name, values in demo.items()}
    return arrays


@pytest.fixture
def ogbench():
    """Episodes of 3 and 2 steps, each with one more row."""
    obs = np.array([0, 1, 2, 3, 100, 101, 102], np.float32)[:, None]
    return {"observations": obs, "actions": obs / 200, "terminals": np.isin(obs[:, 0], [3, 102]), "qpos": -obs}


def without(arrays, *words):
    return {name: values for name, values in arrays.items() if not any(word in name for word in words)}


def endings(data):
    return data.episodes[["length", "terminated"]].values.tolist()


def test_demos_stay_whole_and_in_the_order_of_their_numbers(demos, save, convert, small_blocks):
    data = convert(save("in.hdf5", demos))
    rows = data.transitions()
    assert endings(data) == [[5, True], [3, False], [2, True]]
    assert rows["next_obs"]["hand"].ravel().tolist() == [101, 102, 103, 104, 105, 201, 202, 203, 1001, 1002]
    assert rows["obs"]["goal"].ravel().tolist() == [-100, -101, -102, -103, -104, -200, -201, -202, -1000, -1001]
    assert data.episodes["return"].tolist() == [6, 2, 2]
    assert isinstance(data.action_space, Box)
    assert offrl.info(data)["reading"]["unused"] == ["states", "mask"]


def test_demos_may_lack_successors_rewards_flags_or_observations(demos, save, convert):
    assert endings(convert(save("in.hdf5", without(demos, "next_obs")))) == [[5, True], [2, False], [2, True]]
    data = convert(save("in.hdf5", without(demos, "obs", "rewards", "dones")))
    assert endings(data) == [[4, False], [2, False], [1, False]]
    assert data.transitions()["next_obs"][-1] == 500.5
    assert "There are no rewards" in " ".join(offrl.info(data)["reading"]["notes"])
    with pytest.raises(OffrlError, match='"data/demo_1/rewards" is missing'):
        convert(save("in.hdf5", without(demos, "demo_1/rewards")))


def test_options_overrule_the_dones_of_demos(demos, save, convert):
    path = save("in.hdf5", demos)
    assert endings(convert(path, episode_end="truncated")) == [[5, False], [3, False], [2, False]]
    assert endings(convert(path, time_limit=5)) == [[5, False], [3, True], [2, True]]


def test_parts_are_matched_with_an_environments_by_key(demos, save, convert):
    env = gym.Env()
    env.observation_space = Dict([(key, Box(-np.inf, np.inf, (1,), np.float64)) for key in ("hand", "goal")])
    env.action_space = Box(-1, 1, (2,), np.float64)
    rows = convert(save("in.hdf5", demos), env=env).transitions()
    assert (rows["obs"]["hand"][0], rows["next_obs"]["goal"][0]) == (100, -101)


def test_ogbench_episodes_are_cut_off_at_their_last_observation(ogbench, save, convert, small_blocks):
    path = save("in.npz", ogbench)
    data = convert(path)
    assert endings(data) == [[3, False], [2, False]]
    assert data.transitions()["next_obs"].ravel().tolist() == [1, 2, 3, 101, 102]
    assert offrl.info(data)["reading"]["format"] == "ogbench"
    assert convert(path, obs="qpos").transitions()["obs"].ravel().tolist() == [0, -1, -2, -100, -101]
    assert endings(convert(path, episode_end="terminated")) == [[4, True], [3, True]]
    assert convert(save("in.npz", ogbench | {"actions": np.arange(7) % 3})).action_space == Discrete(3)


@pytest.mark.parametrize("channels_first", [False, True])
def test_frames_shrink_as_pillow_shrinks_them(channels_first, ogbench, save, convert):
    frames = np.random.default_rng(0).integers(0, 256, (7, 20, 30, 3), np.uint8)
    expected = np.asarray(Image.fromarray(frames[1]).resize((12, 8), Image.Resampling.BILINEAR))
    if channels_first:
        frames, expected = frames.transpose(0, 3, 1, 2), expected.transpose(2, 0, 1)
    path = save("in.npz", ogbench | {"observations": frames})
    np.testing.assert_array_equal(convert(path, image_size="8x12").transitions()["obs"][1], expected)
    assert sorted(convert(path, image_size=25).observation_space.shape) == [3, 20, 25]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"obs": "hands"}, 'Did you mean "hand"'),
        ({"obs": []}, "one or more names"),
        ({"image_size": 16}, "no uint8 frames"),
        *(({"image_size": size}, "must be N or HxW") for size in (0, 7, -9, True, "16x", "16x16x3")),
        ({"order": "t"}, "--order is for tables"),
    ],
)
def test_bad_options_are_refused(options, message, demos, save, convert):
    with pytest.raises(OffrlError, match=message):
        convert(save("in.hdf5", demos), **options)


def test_other_sources_refuse_an_image_size(flat, save, convert):
    for source in [save("in.npz", flat), pd.DataFrame({"obs": [1.0], "action": [1], "reward": [1.0]})]:
        with pytest.raises(OffrlError, match="--image-size is for lerobot, robomimic, ogbench"):
            convert(source, image_size=16)


@pytest.mark.parametrize("name", ["in.h5", "in.npz"])
def test_flat_arrays_without_rewards_are_demonstrations(name, flat, save, convert):
    data = convert(save(name, flat | {"rewards": None}))
    assert endings(data) == [[2, True], [3, False], [2, False]]
    assert "There are no rewards" in offrl.info(data)["reading"]["notes"][0]


@pytest.mark.parametrize(
    ("name", "held"), [("in.h5", r"run_0/torque \(5, 2\), x \(5,\)"), ("in.npz", "run_0/torque, x")]
)
def test_an_unknown_layout_is_listed_with_what_is_needed(name, held, save, convert):
    path = save(name, {"run_0/torque": np.ones((5, 2)), "x": np.ones(5)})
    with pytest.raises(OffrlError, match=f"no observations or actions. It holds {held}. offrl needs"):
        convert(path)
