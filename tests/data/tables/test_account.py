"""What reading a log may have merged or mistaken is told, and a refusal names its likely cause."""

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Discrete

import offrl
from offrl.data.dataset import store_of
from offrl.data.schema.encoding import LABELS, Encoding, Field
from offrl.data.schema.schema import Schema
from offrl.data.tables.raw_rows import encode_rows

LONG = 2**53


def log_of(cells):
    return "x,action,reward\n" + "".join(f'"{cell}",{"ab"[row % 2]},1\n' for row, cell in enumerate(cells))


def notes_on(data, name):
    return [note for note in offrl.info(data)["reading"]["notes"] if f'"{name}"' in note]


def features(data):
    return store_of(data).header.schema.encoding.features


@pytest.mark.parametrize(
    ("cells", "values", "told"),
    [
        (["$5.00", "€5.00", "¥500"], [5, 5, 500], 'mixes currencies, as in "$5.00" and "€5.00" and "¥500"'),
        (["50%", "0", "50"], [0.5, 0, 50], 'has both "50%" and "50"'),
        (["[50%, 1%]", "[2, 3]"], [0.5, 0.01, 2, 3], 'has both "50%" and "2"'),
        ([LONG + 1, LONG], [LONG, LONG], f"as long as {LONG + 1}"),
        (["$5.00", "7", "$1.50"], [5, 7, 1.5], None),
        (["50%", "0", "25%"], [0.5, 0, 0.25], None),
        ([LONG - 1, "1e30"], [LONG - 1, 1e30], None),
    ],
)
def test_cells_that_may_have_become_one_number_are_told(convert, cells, values, told):
    data = convert(log_of(cells), one_step=True)
    assert data.transitions()["obs"].ravel().tolist() == values
    assert [told in note for note in notes_on(data, "x")] == ([True] if told else [])


def test_spellings_are_compared_across_the_files_of_a_folder(convert, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/1.csv").write_text(log_of([50, 60]))
    (tmp_path / "parts/2.csv").write_text(log_of(["50%", "60%"]))
    assert 'both "50%" and "50"' in notes_on(convert(tmp_path / "parts", one_step=True), "x")[0]


def test_long_integers_stay_apart_as_labels(convert):
    frame = pd.DataFrame({"x": [LONG + 1, LONG], "action": ["a", "b"], "reward": 1})
    assert "--categorical" in notes_on(convert(frame, one_step=True), "x")[0]
    data = convert(frame, one_step=True, categorical="x")
    assert features(data)[0].labels == (str(LONG), str(LONG + 1))
    assert not notes_on(data, "x")


@pytest.mark.parametrize(("levels", "choices", "is_told"), [(17, 34, True), (3, 6, False)])
def test_amounts_beside_a_label_in_the_action_are_told(convert, levels, choices, is_told):
    rows = "".join(f"0.5,{['call', 'mail'][row % 2]},{row % levels}.5,1\n" for row in range(40))
    data = convert("x,channel,discount,reward\n" + rows, action="channel,discount", one_step=True)
    assert data.action_space == Discrete(choices)
    told = ["17 values" in note and "34 unrelated choices in 40 rows" in note for note in notes_on(data, "discount")]
    assert told == [True] * is_told


@pytest.mark.parametrize(("obs", "names"), [(None, ["x", "r"]), ("*", ["x", "r"]), ("x,Reward", ["x", "Reward"])])
def test_a_reward_that_is_set_aside_is_a_feature_only_by_name(convert, obs, names):
    data = convert("x,r,action,Reward\n0.5,2,a,1\n1.5,3,b,4\n", reward="none", obs=obs, one_step=True)
    assert [field.name for field in features(data)] == names


@pytest.mark.parametrize(
    ("place", "row", "ending"),
    [
        (0, ",kg,,EUR", "first row: if it holds units or descriptions, delete it."),
        (3, "Total,7.5,,3", "last row: if it holds totals or a footnote, delete it."),
        (2, "Total,7.5,,3", "to skip those episodes."),
    ],
)
def test_a_refused_first_or_last_row_may_be_no_data(convert, place, row, ending):
    rows = ["1,1.5,a,1", "1,2.5,b,2", "2,3.5,a,0"]
    rows.insert(place, row)
    with pytest.raises(offrl.OffrlError, match=f"row {place + 2}: .*{ending}$"):
        convert("\n".join(["episode,x,action,reward", *rows, ""]), episode_end="terminated")


def test_the_end_of_a_batch_is_not_taken_for_the_last_row(convert, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/1.csv").write_text(log_of([1.5] * 5000) + "2.5,,1\n")
    (tmp_path / "parts/2.csv").write_text(log_of([3.5]))
    with pytest.raises(offrl.OffrlError, match=r"row 5002: .* to skip those episodes.$"):
        convert(tmp_path / "parts", one_step=True)


def test_a_trailing_nul_is_no_part_of_a_label(convert):
    data = convert("action,reward,x\na,1,pro\nb,1,basic\na,1,pro\0", one_step=True)
    assert features(data)[0].labels == ("basic", "pro")


def test_a_label_that_the_first_release_kept_with_its_nul_is_still_known():
    encoding = Encoding((Field("x", labels=("basic\0", "pro", "pro\0")),), (Field("action"),))
    schema = Schema(encoding.observation_space(np.float32), Discrete(2), encoding=encoding)
    columns, _ = encode_rows(schema, [{"x": "basic\0"}, {"x": "pro"}])
    assert columns[LABELS].tolist() == [[0], [1]]
