"""Exports, read back by offrl and by h5py. benchmarks/exchange.py checks them with the tools' own readers."""

import errno
import json
import os

import h5py
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space

import offrl
from offrl import OffrlError, OffrlWarning
from offrl.data.dataset import store_of
from offrl.data.store import header
from tests.counting import counting_rows

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")
VECTOR, IMAGE = Box(-np.inf, np.inf, (3,), np.float64), Box(0, 255, (32, 32, 3), np.uint8)
NESTED = Dict([("z z", Tuple([Discrete(3, start=-1), MultiBinary(2)])), ("a", IMAGE), ("m", MultiDiscrete([2, 5]))])


def shifted(values, rows):
    if isinstance(values, dict):
        return {key: shifted(part, rows) for key, part in values.items()}
    return tuple(shifted(part, rows) for part in values) if isinstance(values, tuple) else values[rows]


@pytest.fixture
def make(tmp_path):
    """Episodes of 1, 6, 1 and 4 steps. The first two terminate."""

    def build(observed=VECTOR, acted=None, **more):
        acted = Discrete(2) if acted is None else acted
        states, actions = batch_space(observed, 16), batch_space(acted, 12)
        states.seed(0), actions.seed(0)
        obs, rows = states.sample(), np.arange(12) + np.repeat(range(4), [1, 6, 1, 4])
        return offrl.from_arrays(
            tmp_path / "in.h5",
            obs=shifted(obs, rows),
            next_obs=shifted(obs, rows + 1),
            action=actions.sample(),
            reward=np.arange(12) / 7,
            terminated=np.isin(np.arange(12), [0, 6]),
            truncated=np.isin(np.arange(12), [6, 7, 11]),
            observation_space=observed,
            action_space=acted,
            **more,
        )

    return build


EXTRAS = {"action_mask": np.ones((12, 2)), "propensity": np.linspace(0.1, 1, 12)}


@pytest.mark.parametrize(
    ("observed", "acted", "more"), [(NESTED, Tuple([VECTOR, Discrete(2)]), {}), (Discrete(9), None, EXTRAS)]
)
def test_minari_loses_nothing(observed, acted, more, make, tmp_path, convert, small_blocks):
    data = make(observed, acted, **more)
    offrl.convert(data, tmp_path / "toy-v1", to="minari")
    assert convert(tmp_path / "toy-v1").fingerprint == data.fingerprint


def test_minari_names_the_dataset_and_its_environment(tmp_path, monkeypatch, convert):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "local"))
    data = offrl.collect("Pendulum-v1", tmp_path / "in.h5", steps=9, env_args={"g": 3.0, "max_episode_steps": 4})
    for name, expected in [("local/lab/toy-v2", "lab/toy-v2"), ("my data", "my_data-v0")]:
        offrl.convert(data, tmp_path / name, to="minari")
        assert json.loads((tmp_path / name / "data" / "metadata.json").read_text())["dataset_id"] == expected
    assert store_of(convert("lab/toy-v2")).header.env == store_of(data).header.env


@pytest.mark.parametrize("observed", [VECTOR, IMAGE])
def test_d4rl_keeps_every_value(observed, make, tmp_path, convert, small_blocks):
    data = make(observed, **EXTRAS)
    offrl.convert(data, tmp_path / "d4rl.hdf5", to="d4rl")
    np.testing.assert_equal(convert(tmp_path / "d4rl.hdf5").transitions(), data.transitions())
    with h5py.File(tmp_path / "d4rl.hdf5") as file:
        assert set(file) == {
            "observations",
            "next_observations",
            "actions",
            "rewards",
            "terminals",
            "timeouts",
            "infos",
        }


def test_d3rlpy_gets_a_row_for_the_final_observation_of_a_cut_off_episode(make, tmp_path, convert, small_blocks):
    data = make(**EXTRAS)
    with pytest.warns(OffrlWarning, match="no place for action masks; propensities; the observation after a term"):
        offrl.convert(data, tmp_path / "dump.h5", to="d3rlpy")
    with h5py.File(tmp_path / "dump.h5") as file:
        assert [file[f"actions_{index}"].shape for index in range(4)] == [(1, 1), (6, 1), (2, 1), (5, 1)]
        assert [file[f"terminated_{index}"][()] for index in range(4)] == [True, True, False, False]
    before, after = data.transitions(), convert(tmp_path / "dump.h5").transitions()
    for name in ("obs", "action", "reward", "terminated"):
        np.testing.assert_array_equal(after[name], before[name])
    going_on = ~before["terminated"]
    np.testing.assert_array_equal(after["next_obs"][going_on], before["next_obs"][going_on])


def test_d3rlpy_takes_a_dict_as_a_tuple(make, tmp_path, convert):
    data = make(Dict([("b", VECTOR), ("a", IMAGE)]))
    with pytest.warns(OffrlWarning, match=r"become the tuple \(obs/b, obs/a\)"):
        offrl.convert(data, tmp_path / "dump.h5", to="d3rlpy")
    np.testing.assert_equal(
        convert(tmp_path / "dump.h5").transitions()["obs"], tuple(data.transitions()["obs"].values())
    )


def test_a_d3rlpy_dump_that_lacks_an_episode(make, tmp_path, convert):
    offrl.convert(make(), tmp_path / "dump.h5", to="d3rlpy")
    with h5py.File(tmp_path / "dump.h5", "r+") as file:
        file["num_episodes"][()] = 10**15
    with pytest.raises(OffrlError, match='"rewards_4" is missing'):
        convert(tmp_path / "dump.h5")


@pytest.mark.parametrize(
    ("to", "observed", "acted", "message"),
    [
        ("d4rl", NESTED, None, "--to minari"),
        ("d3rlpy", VECTOR, Tuple([Discrete(2)]), "--to minari"),
        ("minari", Dict({"a/b": VECTOR}), None, "the key 'a/b'"),
    ],
)
def test_spaces_that_a_format_cannot_hold(to, observed, acted, message, make, tmp_path):
    with pytest.raises(OffrlError, match=message):
        offrl.convert(make(observed, acted), tmp_path / "out", to=to)
    assert [path.name for path in tmp_path.iterdir()] == ["in.h5"]


@pytest.mark.parametrize("room", [0, 3000, 30_000])
@pytest.mark.parametrize("to", ["minari", "d4rl", "d3rlpy"])
def test_a_full_disk_gives_a_message_and_leaves_nothing(to, room, make, tmp_path, monkeypatch):
    data, pwrite = make(IMAGE), os.pwrite

    def limited(descriptor, content, offset):
        if offset + len(content) > room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, content, offset)

    monkeypatch.setattr(os, "pwrite", limited)
    with pytest.raises(OffrlError, match="No space left on device"):
        offrl.convert(data, tmp_path / "out", to=to)
    assert [path.name for path in tmp_path.iterdir()] == ["in.h5"]


@pytest.mark.parametrize("column", ["obs", "final_obs"])
@pytest.mark.parametrize("to", ["minari", "d4rl", "d3rlpy", "csv", "parquet"])
def test_chunks_in_the_wrong_place_are_not_exported(to, column, tmp_path, monkeypatch, small_blocks):
    monkeypatch.setattr(header, "CHUNK_BYTES", 16)
    store = offrl.from_arrays(tmp_path / "in.zarr", **counting_rows([2] * 8)).path
    one, other = (store / column / f"c.{index}.0" for index in range(2))
    first, second = one.read_bytes(), other.read_bytes()
    one.write_bytes(second), other.write_bytes(first)
    with pytest.raises(OffrlError, match=f'column "{column}" does not match the checksum'):
        offrl.convert(store, tmp_path / "out", to=to)
    assert [path.name for path in tmp_path.iterdir()] == ["in.zarr"]
