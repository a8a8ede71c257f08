import json
import pickle

import h5py
import numpy as np
import pytest
import zarr
from gymnasium.spaces import Box, Dict, Discrete, Text, Tuple

import offrl
from offrl import OffrlError
from tests.counting import LEAVES, ODD_KEYS, assert_same, counting_rows, random_space, rows_of, samples_of


def assert_round_trip(path, observation_space, action_space, **options):
    states, step = samples_of(observation_space, 8), np.arange(6)
    rows = {
        "obs": rows_of(states, step + step // 3),
        "next_obs": rows_of(states, step + step // 3 + 1),
        "action": samples_of(action_space, 6),
        "reward": step / 3,
        "terminated": step == 2,
        "truncated": step == 5,
    }
    data = offrl.from_arrays(path, **rows, observation_space=observation_space, action_space=action_space, **options)
    assert (data.observation_space, data.action_space) == (observation_space, action_space)
    assert repr(data.observation_space) == repr(observation_space)  # equality ignores the order of keys
    assert_same(data.transitions(), rows)


@pytest.mark.parametrize("compress", [False, True])
def test_every_kind_of_space_comes_back_byte_for_byte(store_path, compress):
    assert_round_trip(store_path, Tuple(LEAVES), Tuple(LEAVES), compress=compress)


def test_any_text_can_be_a_dict_key(store_path):
    assert_round_trip(store_path, Dict(list(zip(ODD_KEYS, LEAVES, strict=False))), Discrete(2))
    assert [path.name for path in store_path.parent.iterdir()] == [store_path.name]


@pytest.mark.parametrize("seed", range(5))
def test_random_nested_spaces_come_back(store_path, seed):
    rng = np.random.default_rng(seed)
    assert_round_trip(store_path, random_space(rng), random_space(rng), compress=seed % 2 == 0)


@pytest.mark.parametrize(("shape", "compressed"), [((3,), False), ((2, 64, 64), True), ((64, 64, 4), True)])
def test_only_images_are_compressed_by_default_and_keep_their_layout(store_path, shape, compressed):
    assert_round_trip(store_path, Box(0, 255, shape, np.uint8), Discrete(2))
    assert offrl.info(store_path)["compressed"] == compressed


def test_bounds_too_long_for_a_plain_hdf5_attribute_are_kept(store_path):
    high = np.arange(1, 9001) / 7
    assert_round_trip(store_path, Box(-high, high, dtype=np.float64), Discrete(2))


@pytest.mark.parametrize("space", [Text(3), Dict(), Dict({1: Discrete(2)}), Box(0, 1, (0,))])
def test_a_space_that_cannot_be_stored_is_refused(tmp_path, space):
    rows = counting_rows([2]) | {"obs": np.zeros((2, 0)), "next_obs": np.zeros((2, 0))}
    with pytest.raises(OffrlError, match="obs"):
        offrl.from_arrays(tmp_path / "d.h5", **rows, observation_space=space)


@pytest.mark.parametrize("compress", [False, True])
def test_slices_match_the_arrays_across_chunks_and_a_very_long_episode(store_path, compress):
    rows = counting_rows([1, 40_000, 1, 1, 7])
    data = offrl.from_arrays(store_path, **rows, compress=compress)
    for start, stop in [(0, None), (0, 1), (1, 1), (9, 3), (4095, 4097), (39_990, 40_001), (-9, -1), (-2, 10**6)]:
        assert_same(data.transitions(start, stop), rows_of(rows, slice(start, stop)))


@pytest.mark.parametrize("compress", [False, True])
def test_the_plain_library_reads_what_was_written_and_appended(store_path, compress):
    offrl.from_arrays(store_path, **counting_rows([3, 1500]), compress=compress)
    offrl.from_arrays(store_path, **counting_rows([900], first=2), append=True)
    rows, is_zarr = counting_rows([3, 1500, 900]), store_path.is_dir()
    root = zarr.open_group(store_path, mode="r") if is_zarr else h5py.File(store_path)
    header = root.attrs["offrl"] if is_zarr else json.loads(root.attrs["offrl"])
    assert (header["format_version"], header["rows"], header["episodes"]) == (1, 2403, 3)
    for name in ("obs", "action", "reward", "terminated", "truncated"):
        np.testing.assert_array_equal(root[name][:], rows[name])
    assert root["episode_end"][:].tolist() == [3, 1503, 2403]
    assert root["final_obs"][:].tolist() == [[3], [1600], [1100]]


def test_the_fingerprint_follows_the_data_and_not_the_container(tmp_path):
    rows = counting_rows([3, 4])
    first = offrl.from_arrays(tmp_path / "a.h5", **rows)
    offrl.from_arrays(tmp_path / "b.zarr", **counting_rows([3]), compress=True)
    assert offrl.from_arrays(tmp_path / "b.zarr", **counting_rows([4], 1), append=True).fingerprint == first.fingerprint
    rows["reward"][5] += 1e-9
    assert offrl.from_arrays(tmp_path / "c.h5", **rows).fingerprint != first.fingerprint


def test_pandas_views_and_info_match_values_worked_by_hand(store_path):
    obs = {"xy": np.arange(8.0).reshape(4, 2), "id": np.array([0, 1, 0, 1])}
    with pytest.warns(offrl.OffrlWarning, match="continuous"):
        data = offrl.from_arrays(store_path, obs=obs, action=[0.0] * 4, reward=[1, 2, 3, 4], terminated=[1, 1, 0, 1])
    assert data.episodes.to_dict("list") == {
        "start": [0, 1, 2],
        "length": [1, 1, 2],
        "return": [1, 2, 7],
        "terminated": [True] * 3,
        "truncated": [False] * 3,
    }
    table = data.to_pandas(2)
    assert table.index.tolist() == [2, 3]
    assert table[["episode", "step", "obs.xy_1", "obs.id", "reward"]].to_numpy().tolist() == [
        [2, 0, 5, 0, 3],
        [2, 1, 7, 1, 4],
    ]
    assert table.loc[2, "next_obs.xy_0"] == 6
    info = json.loads(json.dumps(offrl.info(data)))
    expected = {"transitions": 4, "episodes": 3, "terminated": 3, "truncated": 0, "reward_sum": 10, "return_median": 2}
    assert {key: info[key] for key in expected} == expected
    assert info["return_histogram"]["counts"] == [2, 0, 1]
    assert info["bytes"] == sum(path.stat().st_size for path in store_path.parent.rglob("*") if path.is_file())


def test_an_image_takes_one_table_column(tmp_path):
    obs = samples_of(Box(0, 255, (20, 20), np.uint8), 2)
    data = offrl.from_arrays(tmp_path / "d.h5", obs=obs, action=[0, 1], reward=[0, 0], terminated=[0, 1])
    assert_same(data.to_pandas().loc[1, "obs"], obs[1])


@pytest.mark.parametrize("reward", [[0.3, 0.1 + 0.2], [1e17, 1e17]])
def test_info_copes_with_returns_too_close_for_a_histogram(tmp_path, reward):
    data = offrl.from_arrays(tmp_path / "d.h5", obs=[0.5, 1.5], action=[0, 1], reward=reward, terminated=[1, 1])
    assert offrl.info(data)["return_histogram"]["counts"] == [2]


def test_an_empty_store_can_be_viewed_but_not_sampled(store_path):
    rows = rows_of(counting_rows([1]), slice(0))
    data = offrl.from_arrays(store_path, **rows, observation_space=Box(0, 9, (1,)), action_space=Discrete(3))
    assert_same(data.transitions(), rows)
    assert (len(data), len(data.episodes), len(data.to_pandas()), offrl.info(data)["return_mean"]) == (0, 0, 0, None)
    with pytest.raises(OffrlError, match="no transitions"):
        offrl.Loader(data)


def test_a_dataset_pickles_by_its_path(store_path, monkeypatch):
    monkeypatch.chdir(store_path.parent)
    data = offrl.from_arrays(store_path.name, **counting_rows([3, 4]))
    expected = data.transitions()
    monkeypatch.chdir(store_path.parent.parent)
    assert_same(pickle.loads(pickle.dumps(data)).transitions(), expected)
