import json

import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import offrl
from offrl.data import open as opening
from offrl.data.tables.columns import sample

NAN = np.nan
LOG = """episode,age,city,pos,action,reward,terminated
1,30,Rome,"[1, 2]",a,1,0
1,,Oslo,"[3, nan]",b,2,0
1,NA,,,a,3,1
2,null,NA,"[null, 6]",b,4,0
2,50,None,"[7, 8]",a,5,1
"""
NUMBERS = [[30, 1, 2], [NAN, 3, NAN], [NAN, NAN, NAN], [NAN, NAN, 6], [50, 7, 8]]


def reading(data):
    return offrl.info(data)["reading"]


def notes(data):
    return " ".join(reading(data)["notes"])


def version(data):
    with h5py.File(data.path) as file:
        return json.loads(file.attrs["offrl"])["format_version"]


def test_gaps_are_stored_and_counted_and_labels_that_look_like_gaps_stay_labels(convert):
    data = convert(LOG)
    obs = data.transitions()["obs"]
    assert_array_equal(obs["numbers"], NUMBERS)
    assert offrl.info(data)["columns"]["features"][1]["labels"] == ("NA", "None", "Oslo", "Rome")
    assert obs["labels"][:, 0].tolist() == [3, 2, -1, 0, 1]
    assert reading(data)["missing"] == {"age": 0.6, "city": 0.2, "pos": 0.4}
    assert '"age" 60.0%, "pos" 40.0%, "city" 20.0%' in notes(data)
    assert offrl.check(data)["warnings"] == []
    assert version(data) == 2


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_gaps_go_back_to_a_table_as_empty_cells(convert, tmp_path, suffix):
    data = convert(LOG)
    path = tmp_path / f"out.{suffix}"
    offrl.convert(data, path)
    table = pd.read_parquet(path) if suffix == "parquet" else pd.read_csv(path, keep_default_na=False, na_values="")
    assert table["age"].isna().tolist() == [False, True, True, True, False]
    assert table["city"].isna().tolist() == [False, False, True, False, False]
    assert convert(path).fingerprint == data.fingerprint


def test_a_gap_on_either_side_does_not_cut_an_episode(convert):
    data = convert("x,y,next_x,next_y,action,reward,truncated\n1,u,,v,0,1,0\n2,,3,,1,1,0\n,u,4,,0,1,1\n")
    assert data.episodes["length"].tolist() == [3]
    successors = data.transitions()["next_obs"]
    assert_array_equal(successors["numbers"][:, 0], [2, NAN, 4])
    assert successors["labels"][:, 0].tolist() == [-1, 0, -1]


@pytest.mark.parametrize("one_pass", [False, True])
def test_a_first_gap_after_the_sample_is_kept(convert, tmp_path, monkeypatch, one_pass):
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 2)
    monkeypatch.setattr(opening, "LARGE_LOG_BYTES", 0 if one_pass else 1 << 30)
    (tmp_path / "parts").mkdir()
    for index, rows in enumerate(["1.5,u,a,1\n2.5,v,b,1\n", ",u,a,1\n3.5,,b,1\n"]):
        (tmp_path / "parts" / f"{index}.csv").write_text("x,y,action,reward\n" + rows)
    data = convert(tmp_path / "parts", one_step=True)
    assert_array_equal(data.transitions()["obs"]["numbers"][:, 0], [1.5, 2.5, NAN, 3.5])
    assert data.transitions()["obs"]["labels"][:, 0].tolist() == [0, 1, 0, -1]
    assert reading(data)["missing"] == {"x": 0.25, "y": 0.25}


def test_stores_with_and_without_gaps_merge(convert, tmp_path):
    whole = convert("x,city,action,reward\n1.5,Bern,a,1\n2.5,Rome,b,1\n", one_step=True)
    gappy = convert("x,city,action,reward\n,Oslo,a,1\n3.5,,b,1\n", one_step=True)
    assert version(whole) == 1
    obs = offrl.merge([whole, gappy], tmp_path / "both.h5").transitions()["obs"]
    assert_array_equal(obs["numbers"][:, 0], [1.5, 2.5, NAN, 3.5])
    assert obs["labels"][:, 0].tolist() == [0, 2, 1, -1]


def test_check_sees_through_gaps(convert):
    rng = np.random.default_rng(0)
    walk = np.sin(np.arange(400)[:, None] / [30, 40, 50]) + np.where(np.arange(400) > 200, 9, 0)[:, None]
    blank = rng.random(walk.shape) < 0.1
    blank[195:205] = False
    frame = pd.DataFrame(np.where(blank, NAN, walk), columns=list("xyz")).assign(void=NAN, action=[0, 1] * 200)
    data = convert(frame, obs="x,y,z,void", episode_end="terminated")
    found = {warning["kind"]: warning for warning in offrl.check(data)["warnings"]}
    assert found.keys() == {"jumps", "constant_features"}
    assert found["jumps"]["rows"] == [200]
    assert "void (always missing)" in found["constant_features"]["message"]


def test_dropping_incomplete_episodes_says_how_the_rest_differ(convert):
    text = "episode,x,action,reward\n1,1,a,1\n2,1,a,2\n2,,b,4\n2,3,a,6\n3,1,b,3\n3,2,a,4\n"
    data = convert(text, episode_end="terminated", drop_incomplete=True)
    assert version(data) == 1
    assert reading(data)["incomplete"] == {
        "kept": {"episodes": 2, "mean_length": 1.5, "mean_return": 4},
        "dropped": {"episodes": 1, "mean_length": 3, "mean_return": 12},
        "all": {"episodes": 3, "mean_length": 2, "mean_return": 20 / 3},
    }
    assert "kept 2 of 3 episodes (66.7%)" in notes(data)
    assert "mean return is 4, against 12 for those dropped and 6.66667 for all" in notes(data)


def test_a_blank_reward_counts_as_what_the_option_says(convert):
    text = "episode,x,action,reward\n1,1,a,\n1,2,b,5\n1,3,,\n"
    data = convert(text, episode_end="truncated", blank_reward=0)
    assert data.transitions()["reward"].tolist() == [0, 5]
    assert {remark["what"]: remark["rows"] for remark in reading(data)["rows"]}["a blank reward, counted as 0"] == [2]
    with pytest.raises(offrl.OffrlError, match="blank_reward must be a finite number"):
        convert(text, blank_reward=NAN)


DEMONSTRATIONS = "x,spend,action,terminated\n1.5,7,a,0\n2.5,8,b,1\n"


def test_a_log_with_no_reward_says_so_unless_the_caller_did(convert):
    assert 'NO REWARD and serves only to imitate its actions. If one of "x", "spend"' in notes(convert(DEMONSTRATIONS))
    data = convert(DEMONSTRATIONS, reward="none")
    assert "REWARD" not in notes(data)
    facts = offrl.info(data)
    assert [facts[key] for key in ("has_reward", "episodes", "reward_sum", "return_mean")] == [False, 1, None, None]
    assert not {"reward", "return"} & {*data.transitions(), *data.to_pandas(), *data.episodes}
    assert version(data) == 2


def test_no_export_or_merge_invents_rewards(convert, tmp_path):
    data = convert(DEMONSTRATIONS, ignore="spend")
    offrl.convert(data, tmp_path / "out.parquet")
    assert "reward" not in pd.read_parquet(tmp_path / "out.parquet")
    assert convert(tmp_path / "out.parquet").fingerprint == data.fingerprint
    with pytest.raises(offrl.OffrlError, match="has no reward, and a d4rl dataset needs one"):
        offrl.convert(data, tmp_path / "out.hdf5", to="d4rl")
    with pytest.raises(offrl.OffrlError, match="only one has rewards"):
        offrl.merge([data, convert(DEMONSTRATIONS, reward="spend")], tmp_path / "both.h5")


def test_arrays_may_lack_a_reward_but_not_a_number(tmp_path):
    arrays = {"obs": [[0.5], [1.5]], "action": [0, 1], "terminated": [0, 1]}
    assert not offrl.info(offrl.from_arrays(tmp_path / "d.h5", **arrays))["has_reward"]
    with pytest.raises(offrl.OffrlError, match="holds no rewards, unlike the new rows"):
        offrl.from_arrays(tmp_path / "d.h5", **arrays, reward=[1, 2], append=True)
    with pytest.raises(offrl.OffrlError, match="is nan, and must be a finite number"):
        offrl.from_arrays(tmp_path / "e.h5", **arrays | {"obs": [[0.5], [NAN]]})


def test_a_final_observation_that_is_all_gaps_comes_back_from_parquet(convert, tmp_path):
    data = convert("episode,x,action,reward\n1,1.5,a,1\n1,2.5,b,1\n1,,,\n", episode_end="truncated")
    offrl.convert(data, tmp_path / "out.parquet")
    assert_array_equal(convert(tmp_path / "out.parquet").transitions()["next_obs"], [[2.5], [NAN]])


def test_a_report_shows_gaps_and_no_returns(convert, tmp_path):
    frame = pd.DataFrame({"x": [*range(9), None], "city": ["Rome", None] * 5, "action": "a"})
    offrl.report(convert(frame, one_step=True), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("10.0% missing", "(missing)", "0 to 8, mean 4", "the data has no reward"))
    assert "mean return" not in page
