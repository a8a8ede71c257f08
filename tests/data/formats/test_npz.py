"""SB3 buffers, imitation's files, and guards on any .npz."""

import io
import pickle
import zipfile

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import offrl
from offrl import OffrlError, OffrlWarning

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")


class Trap:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def buffer():
    """Two environments after 6 steps in a ring of 4. obs is 100 x environment + step."""
    obs = (np.array([4, 5, 2, 3])[:, None] + [0, 100]).astype(np.float32)[..., None].repeat(3, axis=2)
    return {
        "observations": obs,
        "next_observations": obs + 1,
        "actions": np.linspace(-0.9, 0.5, 8, dtype=np.float32).reshape(4, 2, 1),
        "rewards": obs[..., 0],
        "dones": np.isin(obs[..., 0], [3, 102]).astype(np.float32),
        "timeouts": (obs[..., 0] == 102).astype(np.float32),
        "pos": 2,
        "full": True,
    }


def test_a_ring_is_unrolled_for_each_environment(buffer, save, convert, small_blocks):
    with pytest.warns(OffrlWarning, match=r"stay in -1\.\.1"):
        data = convert(save("in.npz", buffer))
    assert data.transitions()["reward"].tolist() == [2, 3, 4, 5, 102, 103, 104, 105]
    assert data.episodes[["length", "terminated"]].values.tolist() == [[2, True], [2, False], [1, False], [3, False]]
    assert data.action_space == Box(-1, 1, (1,))
    assert convert(save("in.npz", buffer | {"full": False})).transitions()["reward"].tolist() == [4, 5, 104, 105]


def test_the_overwritten_row_of_a_buffer_without_successors_is_left_out(buffer, save, convert):
    rows = convert(save("in.npz", buffer | {"next_observations": None})).transitions()
    assert rows["reward"].tolist() == [3, 4, 103, 104]


def test_timeouts_that_were_never_recorded_do_not_overrule_a_time_limit(save, convert):
    obs = np.array([0, 1, 2, 10, 11, 20, 21, 0], np.float32).reshape(8, 1, 1)
    dones = np.isin(obs[..., 0], [2, 11])
    buffer = {"observations": obs, "actions": np.ones((8, 1, 1), int), "rewards": obs[..., 0], "dones": dones}
    path = save("in.npz", buffer | {"timeouts": np.zeros((8, 1)), "pos": 7, "full": False})
    with pytest.warns(OffrlWarning, match="optimize_memory_usage, Stable-Baselines3 records no timeouts"):
        assert convert(path).episodes["terminated"].tolist() == [True, True, False]
    data = convert(path, time_limit=3)
    assert data.episodes["terminated"].tolist() == [False, True, False]
    assert data.transitions()["next_obs"][:2].ravel().tolist() == [1, 2]  # and never the reset to 10
    assert not convert(path, episode_end="truncated").episodes["terminated"].any()


@pytest.mark.parametrize(("saved", "expected"), [(1, 2), (2, 2)])
def test_only_scaled_actions_are_scaled_back(saved, expected, buffer, save, convert):
    data = convert(save("in.npz", buffer | {"actions": saved * buffer["actions"]}), env="Pendulum-v1")
    assert data.transitions()["action"][:4, 0] == pytest.approx(expected * buffer["actions"][[2, 3, 0, 1], 0, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pos": 9}, "past the buffer's 4 rows"),
        ({"pos": -1}, "whole number from 0"),
        ({"pos": 0, "full": False}, "has no rows"),
        ({"dones": np.zeros((4, 3))}, r'"dones" has the shape \(4, 3\)'),
    ],
)
def test_bad_buffers(change, message, buffer, save, convert):
    with pytest.raises(OffrlError, match=message):
        convert(save("in.npz", buffer | change))


def test_imitation_skips_its_pickled_infos(save, convert, tmp_path, small_blocks):
    arrays = {
        "obs": np.array([0, 1, 2, 100, 101, 200, 201], np.float32),
        "acts": np.array([1.5, 2.5, 3.5, 4.5]),
        "rews": np.ones(4),
        "indices": [2, 3],
        "terminal": [True, True, False],
        "infos": np.array([Trap(tmp_path / "trap")] * 4),
    }
    data = convert(save("in.npz", arrays), time_limit=2)
    assert data.transitions()["next_obs"].tolist() == [1, 2, 101, 201]
    assert data.episodes["terminated"].tolist() == [False, True, False]
    assert data.action_space == Box(1.5, 4.5, (), np.float64)
    assert not (tmp_path / "trap").exists()
    with pytest.raises(OffrlError, match='"indices" does not split 4 rows into 3 episodes'):
        convert(save("in.npz", arrays | {"indices": [3, 2]}), time_limit=2)


def test_episode_starts(save, convert):
    arrays = {"obs": np.arange(5.0), "actions": [[0], [1], [1], [0], [1]], "rewards": np.ones(5)}
    data = convert(save("in.npz", arrays | {"episode_starts": [1, 0, 0, 1, 0]}), time_limit=3)
    assert data.episodes[["length", "terminated"]].values.tolist() == [[2, False], [2, True]]
    assert (data.action_space, offrl.info(data)["reading"]["format"]) == (Discrete(2), "stable-baselines")


def test_pickles_are_never_loaded(save, flat, convert, tmp_path):
    with pytest.raises(OffrlError, match='"observations" is pickled'):
        convert(save("in.npz", flat | {"observations": np.array([Trap(tmp_path / "trap")] * 7)}))
    for name in ("buffer.pkl", "data.pt", "disguised.npz"):
        (tmp_path / name).write_bytes(pickle.dumps(Trap(tmp_path / "trap")))
        with pytest.raises(OffrlError, match=f"{name} (is a pickle|does not begin as)"):
            offrl.info(tmp_path / name)
    assert not (tmp_path / "trap").exists()


def test_fortran_order_and_big_endian(save, flat, convert):
    obs = np.asfortranarray((flat["observations"] * [1, 2]).astype(">f4"))
    data = convert(save("in.npz", flat | {"observations": obs, "next_observations": obs + np.array([1, 2])}))
    np.testing.assert_array_equal(data.transitions()["obs"], obs)


@pytest.mark.parametrize(("shape", "message"), [((10**12, 2), "but holds 8 bytes"), ((7, 10**9), "values in a row")])
def test_declared_shapes(shape, message, save, flat, convert):
    header = io.BytesIO()
    np.lib.format.write_array_header_2_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile(path := save("in.npz", flat | {"observations": None}), "a") as archive:
        archive.writestr("observations.npy", header.getvalue() + bytes(8))
    with pytest.raises(OffrlError, match=message):
        convert(path)


def test_damage_is_named(flat, convert, tmp_path):
    np.savez(path := tmp_path / "in.npz", **flat)
    content = path.read_bytes()
    path.write_bytes(content.replace(flat["rewards"].tobytes(), np.ones(7).tobytes()))
    with pytest.raises(OffrlError, match=r'"rewards" cannot be read.*CRC'):
        convert(path)
    path.write_bytes(content[:900])
    with pytest.raises(OffrlError, match=r"in\.npz is cut short"):
        convert(path)
