import pandas as pd
import pytest
from gymnasium.spaces import Discrete, MultiDiscrete

import offrl
from offrl.data.dataset import store_of

HEADER = "x,dose,channel,reward\n"
LOG = HEADER + "0.5,500,sms,1\n1.5,250,call,1\n2.5,500,mail,1\n"
OPTIONS = {"action": "dose,channel", "one_step": True}


def logged(data):
    encoding = store_of(data).header.schema.encoding
    return encoding.logged_actions(data.transitions()["action"]).tolist()


def test_each_action_column_is_a_part_on_request(convert):
    assert convert(LOG, **OPTIONS).action_space == Discrete(3)
    data = convert(LOG, actions="multi-discrete", **OPTIONS)
    assert data.action_space == MultiDiscrete([2, 3])
    assert data.transitions()["action"].tolist() == [[1, 2], [0, 0], [1, 1]]
    assert logged(data) == [[500, "sms"], [250, "call"], [500, "mail"]]
    assert offrl.info(data)["reading"]["mapping"]["actions"] == "multi-discrete"


@pytest.mark.parametrize(("log", "version"), [(LOG, 2), (HEADER + "0.5,0,1,1\n1.5,1,0,1\n", 1)])
def test_the_parts_go_to_a_table_and_back(convert, tmp_path, log, version):
    data = convert(log, actions="multi-discrete", **OPTIONS)
    assert store_of(data).header.schema.format_version() == version
    offrl.convert(data, tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")[["dose", "channel"]].values.tolist() == logged(data)
    assert convert(tmp_path / "out.parquet").fingerprint == data.fingerprint


@pytest.mark.parametrize(("name", "actions"), [("step", "multi-discrete"), ("dose", "discrete")])
def test_action_columns_are_numbered_if_they_are_one_choice_or_a_name_is_taken(convert, tmp_path, name, actions):
    data = convert(LOG.replace("dose", name), action=[name, "channel"], actions=actions, one_step=True)
    offrl.convert(data, tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")[["action_0", "action_1"]].values.tolist() == logged(data)


def test_merging_unites_the_labels_of_each_part(convert, tmp_path):
    one = convert(LOG, actions="multi-discrete", **OPTIONS)
    other = convert(HEADER + "3.5,100,post,1\n", actions="multi-discrete", **OPTIONS)
    both = offrl.merge([one, other], tmp_path / "both.h5")
    assert both.action_space == MultiDiscrete([3, 4])
    assert logged(both) == [[500, "sms"], [250, "call"], [500, "mail"], [100, "post"]]
    with pytest.raises(offrl.OffrlError, match="actions are of different kinds"):
        offrl.merge([one, convert(LOG, **OPTIONS)], tmp_path / "mixed.h5")
