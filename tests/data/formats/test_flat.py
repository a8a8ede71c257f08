"""D4RL's files, and plain arrays in an .npz."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

import offrl
from offrl import OffrlError, OffrlWarning

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")


def endings(data):
    return data.episodes[["length", "terminated"]].values.tolist()


@pytest.mark.parametrize("name", ["in.hdf5", "in.npz", "in.data"])
def test_flags_may_be_floats_in_a_column(name, save, flat, convert, small_blocks):
    flat |= {key: flat[key].astype(np.float32)[:, None] for key in ("terminals", "timeouts", "rewards")}
    data = convert(save(name, flat | {"infos/qpos": np.zeros(7)}))
    assert endings(data) == [[2, True], [3, False], [2, False]]
    np.testing.assert_array_equal(data.transitions()["next_obs"], flat["observations"] + 1)
    assert data.action_space == Box(-0.5, 0.7, (1,))
    assert offrl.info(data)["reading"]["unused"] == ["infos/qpos"]


def test_no_successor_comes_from_the_next_episode(save, flat, convert):
    with pytest.warns(OffrlWarning, match=r"2 rows not used.*\(4, 6\)"):
        rows = convert(save("in.h5", flat | {"next_observations": None})).transitions()
    assert rows["next_obs"][~rows["terminated"], 0].tolist() == [1, 101, 102, 201]


def test_successors_at_another_precision_still_follow(save, flat, convert):
    obs = flat["observations"].astype(np.float64) + 0.1
    flat |= {"observations": obs.astype(np.float32), "next_observations": obs + 1}
    assert len(convert(save("in.h5", flat)).episodes) == 3


def test_each_of_consecutive_terminals_ends_an_episode(save, flat, convert):
    flat |= {"terminals": np.array([1, 1, 0, 1, 1, 0, 1]), "timeouts": np.zeros(7), "next_observations": None}
    assert endings(convert(save("in.h5", flat))) == [[1, True], [1, True], [2, True], [1, True], [2, True]]


def test_without_timeouts(save, flat, convert):
    flat["timeouts"] = None
    with pytest.warns(OffrlWarning, match="no timeouts.*--time-limit"):
        assert endings(convert(save("in.h5", flat))) == [[2, True], [3, False], [2, False]]
    flat["next_observations"] = None
    assert endings(convert(save("in.h5", flat), time_limit=3)) == [[2, True], [2, False], [1, False]]
    assert not convert(save("in.h5", flat), episode_end="truncated").episodes["terminated"].any()
    with pytest.raises(OffrlError, match="does not say where episodes end"):
        convert(save("in.h5", flat | {"terminals": np.zeros(7)}))


def test_dones_are_not_taken_for_terminations(save, flat, convert):
    path = save("in.npz", flat | {"dones": flat["terminals"] | flat["timeouts"], "terminals": None, "timeouts": None})
    with pytest.raises(OffrlError, match="terminated or hit a time limit"):
        convert(path)
    assert offrl.info(path)["terminated"] is None
    assert endings(convert(path, time_limit=3)) == [[2, True], [3, False], [2, False]]


@pytest.mark.parametrize("name", ["episode_terminals", "dones"])
def test_a_flag_for_every_ending_beside_terminals(name, save, flat, convert):
    rows = convert(save("in.h5", flat | {name: flat["terminals"] | flat["timeouts"], "timeouts": None})).transitions()
    assert np.flatnonzero(rows["terminated"]).tolist() == [1]
    assert np.flatnonzero(rows["truncated"]).tolist() == [4, 6]


@pytest.mark.parametrize(
    ("values", "option", "space"),
    [
        ([0, 2, 3, 0, 0, 0, 0], None, Discrete(4)),
        ([0.0, 1.0, 1.0, 0.0, 2.0, 0.0, 0.0], None, Discrete(3)),
        ([[0, 1]] * 6 + [[2, 0]], None, MultiDiscrete([3, 2])),
        ([0, 2, 3, 0, 0, 0, 0], "continuous", Box(0, 3, (), np.float64)),
        ([250.0] * 6 + [500.0], "continuous", Box(250, 500, (), np.float64)),
        ([5.0] * 6 + [9.0], "discrete", Discrete(10)),
    ],
)
def test_action_spaces(values, option, space, save, flat, convert, small_blocks):
    data = convert(save("in.npz", flat | {"actions": values}), actions=option)
    assert data.action_space == space
    assert data.transitions()["action"].tolist() == values


@pytest.mark.parametrize(("doses", "option"), [(250.0, None), (250, None), (250.0, "discrete"), (0.25, "discrete")])
def test_doses_never_become_hundreds_of_classes(doses, option, save, flat, convert):
    with pytest.raises(OffrlError, match="--actions continuous"):
        convert(save("in.npz", flat | {"actions": [doses] * 6 + [2 * doses]}), actions=option)


def test_a_state_that_is_only_a_successor_is_in_the_space(save, flat, convert, small_blocks):
    states = flat["observations"][:, 0].astype(np.int64)
    data = convert(save("in.npz", flat | {"observations": states, "next_observations": states + 1}))
    assert data.observation_space == Discrete(203)


def test_the_environment_gives_the_spaces_and_must_fit(save, flat, convert):
    path = save("in.h5", flat)
    data = convert(path, env="MountainCarContinuous-v0")
    assert (data.action_space, offrl.info(data)["env"]) == (Box(-1, 1, (1,)), "MountainCarContinuous-v0")
    with pytest.raises(OffrlError, match=r"observations of the shape \(2,\).*Box\(\(3,\)"):
        convert(path, env="Pendulum-v1")
    with pytest.raises(OffrlError, match=r'row 0: "action" is -0.5'):
        convert(path, env="MountainCar-v0")
    with pytest.raises(OffrlError, match="Leave out --actions"):
        convert(path, env="MountainCarContinuous-v0", actions="discrete")


@pytest.mark.parametrize("name", ["in.h5", "in.npz"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"terminals": [0, 0, 0, 0.5, 0, 0, 0]}, '"terminals" is 0.5 in row 3'),
        ({"timeouts": np.zeros((7, 2))}, r'"timeouts" has rows of the shape \(2,\)'),
        ({"actions": np.zeros(6)}, '"actions" has 6 rows, and must have 7'),
        ({"rewards": [0, 0, np.nan, 0, 0, 0, 0]}, 'row 2: "reward" is nan'),
        ({"actions": None}, "has no actions. It holds"),
        ({"rewards": 1.0}, '"rewards" is a single value'),
        ({"observations": np.array([b"a.png"] * 7)}, '"observations" holds values of type'),
    ],
)
def test_bad_arrays_are_named(name, change, message, save, flat, convert, tmp_path):
    with pytest.raises(OffrlError, match=f"{name}.*{message}"):
        convert(save(name, flat | change))
    assert [path.name for path in tmp_path.iterdir()] == [name]


def grouped(flat, **parts):
    """With observations in parts, each of which a step raises by 1."""
    arrays = flat | {"observations": None, "next_observations": None}
    for key, values in parts.items():
        arrays |= {f"observations/{key}": values, f"next_observations/{key}": values + 1}
    return arrays


@pytest.mark.parametrize("name", ["in.hdf5", "in.npz"])
def test_a_group_of_observations_is_a_dict(name, save, flat, convert, small_blocks):
    obs = flat["observations"]
    cell = obs[:, 0].astype(np.int64)
    data = convert(save(name, grouped(flat, **{"the cell": cell, "arm/speed": obs + 0.5, "arm/angle": obs})))
    pair = Box(-np.inf, np.inf, (2,))
    assert data.observation_space == Dict({"arm": Dict(angle=pair, speed=pair), "the cell": Discrete(203)})
    assert endings(data) == [[2, True], [3, False], [2, False]]
    expected = {"arm": {"angle": obs + 1, "speed": obs + 1.5}, "the cell": cell + 1}
    np.testing.assert_equal(data.transitions()["next_obs"], expected)
    assert offrl.info(data)["reading"]["unused"] == []


def test_a_group_of_numbered_observations_is_a_tuple(save, flat, convert):
    arrays = {f"observations/{index}": flat["observations"] + index for index in range(11)}
    data = convert(save("in.h5", grouped(flat) | arrays))
    assert isinstance(data.observation_space, Tuple)
    assert [part[0, 0] for part in data.transitions()["next_obs"]] == list(range(1, 12))


def test_a_group_is_matched_with_the_environment_by_key(save, flat, convert):
    env, obs, pair = gym.Env(), flat["observations"], Box(0, 999, (2,))
    env.observation_space, env.action_space = Dict([("b", pair), ("a", pair)]), Box(-1, 1, (1,))
    data = convert(save("in.h5", grouped(flat, a=obs, b=obs + 5)), env=env)
    np.testing.assert_equal(data.transitions()["obs"], {"a": obs, "b": obs + 5})
    with pytest.raises(OffrlError, match='"observations" has the parts a, c, and the environment'):
        convert(save("in.h5", grouped(flat, a=obs, c=obs)), env=env)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"next_observations/b": None}, 'same parts as "observations", which has a, b'),
        ({"next_observations/a": None, "next_observations/b": None, "next_obs": np.zeros(7)}, '"next_obs" must have'),
        ({"observations/b": np.zeros((6, 2))}, '"observations/b" has 6 rows'),
        ({"observations/b/c": np.zeros(7)}, "both an array and a group named b"),
    ],
)
def test_bad_groups_are_named(change, message, save, flat, convert):
    with pytest.raises(OffrlError, match=message):
        convert(save("in.npz", grouped(flat, a=flat["observations"], b=flat["observations"]) | change))
