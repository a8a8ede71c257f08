"""A column is read for what all of it holds, and not only its first rows."""

import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import offrl
from offrl.data import open as opening
from offrl.data.dataset import store_of
from offrl.data.tables.columns import sample


@pytest.fixture(params=["buffered", "one pass"])
def in_parts(request, convert, tmp_path, monkeypatch):
    """Converts a folder with a file for each list of cells of the column "late". Only the first is sampled."""
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 2)
    if request.param == "one pass":
        monkeypatch.setattr(opening, "LARGE_LOG_BYTES", 0)

    def run(*parts, suffix="csv", **options):
        (tmp_path / "parts").mkdir()
        for index, cells in enumerate(parts):
            frame = pd.DataFrame({"x": np.float32(0.5), "late": cells, "action": "a", "reward": 1})
            getattr(frame, f"to_{suffix}")(tmp_path / "parts" / f"{index}.{suffix}", index=False)
        return convert(tmp_path / "parts", one_step=True, **options)

    return run


def notes(data):
    return " ".join(offrl.info(data)["reading"]["notes"])


@pytest.mark.parametrize(
    "parts",
    [
        (["none", "none"], ["none", "call"]),
        (["", ""], ["", ""], ["b", "a"]),
        (["1", "2"], ["a", "b"], ["c", "1"]),
        (["yes", "no"], ["maybe", "no"]),
        (["10115", "80331"], ["01067", "10115"]),
    ],
    ids=str,
)
def test_labels_that_show_late_are_labels(in_parts, parts):
    data = in_parts(*parts)
    labels = [*offrl.info(data)["columns"]["features"][1]["labels"], ""]
    assert [labels[id] for id in data.transitions()["obs"]["labels"][:, 0]] == [cell for part in parts for cell in part]


@pytest.mark.parametrize("options", [{}, {"obs": "x,late"}])
def test_lists_after_an_empty_start_keep_their_width(in_parts, options):
    obs = in_parts(["", "NA"], ["[1, 2]", "[3, 4]"], **options).transitions()["obs"]
    assert_array_equal(obs[:, 1:], [[np.nan, np.nan], [np.nan, np.nan], [1, 2], [3, 4]])


def test_the_only_feature_may_start_empty(in_parts):
    assert_array_equal(in_parts(["", ""], ["7"], ignore="x").transitions()["obs"], [[np.nan], [np.nan], [7]])


def test_a_late_typo_among_numbers_is_still_named(in_parts):
    with pytest.raises(offrl.OffrlError, match=r'1.csv row 3: column "late" is "1O"'):
        in_parts(["1", "2"], ["3", "1O"])


def test_numbers_after_a_start_of_text_are_pointed_out(in_parts):
    assert "of which 3 are numbers" in notes(in_parts(["unknown", "unknown"], ["1.5", "2.5", "3.5"]))


def test_a_large_offset_that_shows_late_is_stored_exactly(in_parts):
    data = in_parts(np.float32([0, 1]), [1.7e9 + 0.25, 1.7e9 + 1], suffix="parquet")
    assert data.transitions()["obs"][:, 1].tolist() == [0, 1, 1.7e9 + 0.25, 1.7e9 + 1]


def test_a_json_key_that_shows_late_takes_its_role(convert, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "SAMPLE_ROWS", 1)
    (tmp_path / "parts").mkdir()
    for index, late in enumerate([{}, {"y": 2, "reward": 5, "terminated": True}]):
        (tmp_path / "parts" / f"{index}.jsonl").write_text(json.dumps({"x": 1.5, "action": "a"} | late))
    data = convert(tmp_path / "parts", blank_reward=0)
    assert_array_equal(data.transitions()["obs"], [[1.5, np.nan], [1.5, 2]])
    assert data.episodes[["return", "terminated"]].values.tolist() == [[5, True]]
    assert "NO REWARD" not in notes(data)


def test_a_declared_float32_space_that_blurs_a_feature_is_pointed_out(convert, tmp_path):
    obs = np.column_stack([np.linspace(0, 1, 4), np.full(4, 0.1), np.zeros(4), 1.7e9 + np.arange(4)])
    frame = pd.DataFrame(obs, columns=["x", "v", "angle", "clock"]).assign(action=0, reward=1)
    assert '"clock" lies between 1700000000 and 1700000003' in notes(convert(frame, env="CartPole-v1", one_step=True))
    space = gym.spaces.Box(-np.inf, np.inf, (4,))
    with pytest.warns(offrl.OffrlWarning, match=r'"obs\[3\]" lies between'):
        offrl.from_arrays(tmp_path / "d.h5", obs=obs, action=[0] * 4, terminated=[1] * 4, observation_space=space)


def test_thousands_of_labels_convert_unless_they_are_ids(convert):
    names = [f"item{index:04}" for index in range(5000)]
    frame = pd.DataFrame({"item": names * 3, "action": "a", "reward": 1})
    data = convert(frame, one_step=True)
    assert data.transitions()["obs"]["labels"][:, 0].tolist() == [*range(5000)] * 3
    assert '"item" has 5,000 labels in 15,000 rows. If it is an id' in notes(data)
    assert store_of(data).header.schema.format_version() == 2

    with pytest.raises(offrl.OffrlError, match=r"5,000 labels in 5,000 rows, too many .*--ignore"):
        convert(frame[:5000], one_step=True)
    assert len(convert(frame[:5000], one_step=True, categorical="item")) == 5000
