"""Files that the other tools wrote give the values that their own readers see."""

import json

import numpy as np
import pytest

import offrl
from offrl import OffrlError

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")
MINARI = ["cartpole-hdf5", "pendulum-arrow", "dictobs-hdf5", "image32-jpeg-hdf5", "image32-raw-hdf5", "image8-hdf5"]


def total(values):
    return sum(map(total, values.values())) if isinstance(values, dict) else values.sum(dtype=np.float64)


@pytest.mark.parametrize(
    "name",
    [
        *(f"minari/{name}-v0" for name in MINARI),
        *("sb3_cartpole.npz", "sb3_pendulum_wrapped.npz", "d3rlpy_cartpole.h5", "d3rlpy_pendulum.h5"),
    ],
)
def test_written_by_peers(samples, name):
    expected = json.loads((samples / "written-by-peers" / "expected.json").read_text())[name]
    data = offrl.open_dataset(samples / "written-by-peers" / name)
    info, rows = offrl.info(data), data.transitions()
    expected["truncated"] += expected.get("unfinished_tails", 0)
    for key in ("transitions", "episodes", "terminated", "truncated", "reward_sum"):
        assert info[key] == pytest.approx(expected[key]), key
    if "next_obs_sum_nonterminal" in expected:
        rows["next_obs"] = rows["next_obs"][~rows["terminated"]]
    for key in ("obs", "next_obs", "action"):
        assert total(rows[key]) == pytest.approx(expected[f"{key}_sum"], abs=1e-4), key
    if lengths := expected.get("episode_lengths") or expected.get("episode_transitions"):
        assert data.episodes["length"].tolist() == lengths
    if "observation_space" in expected:
        assert str(data.observation_space) == expected["observation_space"]
        assert str(data.action_space) == expected["action_space"]


def test_sb3_actions_return_to_the_environments_units(samples, convert):
    data = convert(samples / "written-by-peers" / "sb3_pendulum_wrapped.npz", env="Pendulum-v1")
    assert total(data.transitions()["action"]) == pytest.approx(2 * -7.702503681182861, abs=1e-4)


def test_stable_baselines(samples, convert):
    path = samples / "public" / "stable_baselines" / "expert_cartpole.npz"
    with pytest.raises(OffrlError, match="--time-limit"):
        convert(path)
    whole = offrl.info(convert(path, episode_end="terminated"))
    assert (whole["transitions"], whole["episodes"], round(whole["return_mean"])) == (49_527, 100, 495)
    at_limit = int((np.load(path)["episode_returns"] == 500).sum())
    cut = offrl.info(convert(path, env="CartPole-v1"))
    assert (cut["transitions"], cut["truncated"], cut["terminated"]) == (49_527 - at_limit, at_limit, 100 - at_limit)


def test_imitation(samples, convert):
    path = samples / "public" / "imitation" / "cartpole_final.npz"
    with pytest.raises(OffrlError, match="--time-limit"):
        convert(path)
    data = convert(path, time_limit=500)
    assert (len(data), len(data.episodes)) == (26_964, 57)
    assert (data.episodes["truncated"] == (data.episodes["length"] == 500)).all()
    assert offrl.info(data)["reading"]["unused"] == ["infos"]
    np.testing.assert_array_equal(data.transitions()["next_obs"][-1], np.load(path)["obs"][-1])


def test_a_model_is_no_dataset(samples, convert):
    with pytest.raises(OffrlError, match=r"dynamics.npz is not a dataset.*tx_mat, r_mat, d_0"):
        convert(samples / "public" / "icu_sepsis" / "dynamics.npz")
