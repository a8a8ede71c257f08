"""Roles, actions, masks and propensities; mappings; the way out; and policies that speak in a log's terms."""

import csv
import json

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

import offrl
from offrl.cli import main
from offrl.runs.data import find_data


def bandit(actions, **columns):
    return pd.DataFrame({"x": np.arange(len(actions)) / 2, "action": actions, "reward": 1.0, **columns})


def choices_of(data):
    return offrl.info(data)["columns"]["choices"]


@pytest.mark.parametrize(
    ("actions", "asked", "space", "choices"),
    [
        ([0, 1, 2, 1.0], None, Discrete(3), None),
        ([0, 2, 3, 2], None, Discrete(3), ((0,), (2,), (3,))),
        (["stop", "go", "none"], None, Discrete(3), (("go",), ("none",), ("stop",))),
        ([250.0, 500.0], "discrete", Discrete(2), ((250,), (500,))),
        ([250.0, 500.0], "continuous", Box(250, 500, (1,), np.float64), None),
        ([0.3, 70.1], None, Box(0.3, 70.1, (1,), np.float64), None),
        ([[0, 5], [1, 0], [0, 5]], "discrete", Discrete(2), ((0, 5), (1, 0))),
    ],
)
def test_actions_are_choices_or_amounts(convert, actions, asked, space, choices):
    data = convert(bandit(actions), one_step=True, actions=asked)
    assert (data.action_space, choices_of(data)) == (space, choices)
    stored = data.transitions()["action"]
    assert np.ravel([choices[id] for id in stored] if choices else stored).tolist() == np.ravel(actions).tolist()


@pytest.mark.parametrize("actions", [[250.0, 500.0], [0, 5, 10], [0.5, 1.5] * 4, range(101), [[0, 1], [1, 1]]])
def test_actions_that_could_be_either_need_an_option(convert, actions):
    with pytest.raises(offrl.OffrlError, match="--actions discrete or --actions continuous"):
        convert(bandit(list(actions)), one_step=True)


def test_masks_follow_their_columns_names_and_must_allow_the_action(convert):
    frame = bandit(["up", "down"], mask_up=[1, 0], mask_stay=[0, 1], mask_down=["no", "yes"])
    data = convert(frame, one_step=True)
    assert choices_of(data) == (("up",), ("stay",), ("down",))
    assert data.transitions()["action"].tolist() == [0, 2]
    assert data.transitions()["action_mask"].tolist() == [[1, 0, 0], [0, 1, 1]]
    with pytest.raises(offrl.OffrlError, match="row 1: the mask forbids the action"):
        convert(frame.assign(action="up"), one_step=True)


def test_a_propensity_is_given_or_picked_from_a_list(convert):
    for given in ([0.2, 0.7, None], [[0.2, 0.8], [0.3, 0.7], None]):
        found = convert(bandit([0, 1, 1], propensity=given), one_step=True).transitions()["propensity"]
        np.testing.assert_array_equal(found, [0.2, 0.7, np.nan])
    with pytest.raises(offrl.OffrlError, match=r'row 1: "propensity" is 0.0'):
        convert(bandit([0, 1], propensity=[1, 0]), one_step=True)


def test_columns_are_chosen_by_name_or_glob_and_numbered_ones_are_put_in_order(convert):
    frame = pd.DataFrame({"f10": [10], "f2": 2, "Leak": 7, "Offer Id": 0, "spend": 3})
    data = convert(frame, one_step=True, obs="f*", action="offer_id", reward="spend")
    assert (data.transitions()["obs"].tolist(), offrl.info(data)["reading"]["unused"]) == ([[2, 10]], ["Leak"])
    assert (
        convert(frame, one_step=True, ignore="leak", action="Offer Id", reward="spend").fingerprint == data.fingerprint
    )
    with pytest.raises(offrl.OffrlError, match='Unknown column "spent". Did you mean "spend"'):
        convert(frame, reward="spent")


def test_one_whole_number_called_state_is_an_id(convert):
    assert convert("state,action,reward,next_state,terminated\n2,0,1,5,1\n").observation_space == Discrete(6)


def test_an_environment_supplies_the_spaces_and_the_limit(convert):
    frame = pd.DataFrame(np.ones((3, 4))).add_prefix("obs_").assign(action=1, reward=1, done=[0, 0, 1])
    data = convert(frame, env="CartPole-v1", env_args={"max_episode_steps": 3})
    assert (data.observation_space, data.action_space) == (gym.make("CartPole-v1").observation_space, Discrete(2))
    assert (offrl.info(data)["env"], offrl.info(data)["truncated"], len(data)) == ("CartPole-v1", 1, 2)
    with pytest.raises(offrl.OffrlError, match=r"Box\(\(6,\).* has 4 values"):
        convert(frame, env="Acrobot-v1")
    with pytest.raises(offrl.OffrlError, match=r'row 0: "action" is 2.0, and must be in Discrete\(2\)'):
        convert(frame.assign(action=2), env="CartPole-v1")


def test_a_saved_mapping_reads_the_next_log_in_the_same_way(convert, tmp_path):
    frame = pd.DataFrame({"who": [1, 1], 'a, "b"': [3, 4], "dose": [250, 500], "gain": 1, "alive": [1, 0]})
    options = {"episode": "who", "action": "dose", "reward": "gain", "terminated": "not:alive", "actions": "discrete"}
    first = convert(frame, save_mapping=tmp_path / "map.toml", **options)
    assert convert(frame.assign(extra=5).iloc[:, ::-1], mapping=tmp_path / "map.toml").fingerprint == first.fingerprint
    with pytest.raises(offrl.OffrlError, match="exists"):
        convert(frame, save_mapping=tmp_path / "map.toml", **options)


def test_the_command_says_how_it_read_the_file(tmp_path, capsys):
    (tmp_path / "log.csv").write_text(
        "user,x,action,reward,terminated,date\na,1,go,1,0,2024-01-01\na,2,stop,1,0,2024-01-02\n"
    )
    main(["convert", str(tmp_path / "log.csv"), str(tmp_path / "log.zarr"), "--order", "none"])
    said = " ".join(capsys.readouterr().out.split())
    for part in [
        "episode user",
        "not used date",
        "Discrete(2): go, stop",
        "1 row not used",
        "(0 terminated, 1 truncated)",
    ]:
        assert part in said


@pytest.mark.parametrize("name", ["out.parquet", "out.csv", "out.csv.gz"])
def test_a_log_goes_out_in_its_own_labels_and_comes_back(convert, tmp_path, name):
    frame = bandit(["=1+1", "-go", "'@x"], user=[1, 1, 2], terminal=[0, 1, 1], propensity=0.5, tags=[[1, 2]] * 3)
    data = convert(frame.assign(**{"=city": ["+A1", 'b,"c"', "b\nd"]}))
    offrl.convert(data, tmp_path / name)
    assert convert(tmp_path / name).fingerprint == data.fingerprint
    if name == "out.csv":
        cells = [cell for row in csv.reader((tmp_path / name).open(newline="")) for cell in row]
        assert "'=1+1" in cells
        assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_parquet_keeps_every_space_and_byte(tmp_path):
    space = Dict(
        b=Box(0, 255, (20, 20), np.uint8), a=Tuple([Discrete(3, start=-1), MultiBinary(2)]), c=Box(-1, 1, (2,))
    )
    space.seed(0)
    obs = gym.vector.utils.batch_space(space, 3).sample()
    options = {
        "action": np.float32([[1], [2], [2]]),
        "reward": [0.1, 2, 3],
        "terminated": [0, 1, 1],
        "action_space": Box(0, 9),
    }
    data = offrl.from_arrays(tmp_path / "a.zarr", obs=obs, observation_space=space, **options)
    offrl.convert(data, tmp_path / "a.parquet")
    assert offrl.convert(tmp_path / "a.parquet", tmp_path / "b.zarr").fingerprint == data.fingerprint
    assert pd.read_parquet(tmp_path / "a.parquet")["obs.c_1"].tolist() == obs["c"][:, 1].tolist()


def test_an_output_never_replaces_its_source_or_an_existing_file(tmp_path):
    (log := tmp_path / "log.csv").write_text("x,action,reward\n1,0,1\n")
    for options, message in [({}, "exists"), ({"overwrite": True}, "which it is made from")]:
        with pytest.raises(offrl.OffrlError, match=message):
            offrl.convert(log, log, one_step=True, **options)
    assert log.read_text() == "x,action,reward\n1,0,1\n"


def test_logs_with_different_labels_merge_without_mixing_them_up(convert, tmp_path):
    logs = [bandit(["b", "c"], city=["Oslo", "Rome"]), bandit(["a", "c"], city=["Rome", "Bern"])]
    merged = offrl.merge([convert(log, one_step=True) for log in logs], tmp_path / "both.h5")
    assert merged.fingerprint == convert(pd.concat(logs), one_step=True).fingerprint


def test_a_policy_takes_raw_rows_and_answers_in_the_log_s_labels(convert, tmp_path):
    frame = pd.DataFrame({"City": ["Oslo", "Rome"] * 20, "age": [30, 30, 60, 60] * 10, "reward": 1})
    frame["action"] = np.where(frame["age"] > 40, 3, np.where(frame["City"] == "Oslo", 0, 2))
    options = {"updates": 150, "lr": 0.02, "hidden": [16], "batch_size": 16, "progress": False, "engine": "eager"}
    offrl.train("bc", data=(data := convert(frame, one_step=True)), out=tmp_path / "run", **options)
    policy = offrl.load_policy(tmp_path / "run")
    assert policy.act(frame).tolist() == policy.act(data.transitions()["obs"]).tolist() == frame["action"].tolist()
    assert policy.act({"city": "Rome", "age": "30"}) == policy.act(frame.iloc[1]) == 2
    assert policy.act([{"City": "Oslo", "age": 60}]).tolist() == [3]
    with pytest.raises(offrl.OffrlError, match='lacks "age"'):
        policy.act({"City": "Oslo"})
    with pytest.warns(offrl.OffrlWarning, match='"Bern", which the training data never had'):
        policy.act({"City": "Bern", "age": 1})


def test_ids_that_stand_for_labels_are_never_played_in_an_environment(convert, tmp_path):
    frame = pd.DataFrame(np.ones((2, 6))).add_prefix("obs_").assign(action=[0, 2], reward=1)
    with pytest.raises(offrl.OffrlError, match="different labels. Convert the log with --env"):
        offrl.train("bc", data=convert(frame, one_step=True), env="Acrobot-v1", out=tmp_path / "run")


def test_a_log_is_used_directly_and_read_again_when_it_changes(tmp_path, monkeypatch):
    frame = pd.DataFrame(np.ones((3, 4))).add_prefix("obs_").assign(action=1, reward=1, done=[0, 0, 1])
    frame.to_csv(log := tmp_path / "log.csv")
    with pytest.warns(offrl.OffrlWarning, match="does not say whether"):
        assert [offrl.info(log)[key] for key in ("transitions", "terminated", "format")] == [3, None, "csv"]
    run = offrl.train(
        "bc", data=log, env="CartPole-v1", out=tmp_path / "run", updates=2, eval_every=0, progress=False, engine="eager"
    )
    assert json.loads((run.path / "run.json").read_text())["data"]["path"] == str(log)
    monkeypatch.setenv("OFFRL_CACHE", str(tmp_path / "empty"))
    record = json.loads((run.path / "run.json").read_text())["data"]
    assert find_data(run.path, record, "").header.fingerprint() == record["fingerprint"]
    frame.assign(reward=2).to_csv(log)
    assert find_data(run.path, record, "").transitions(0, None)["reward"].tolist() == [2, 2, 2]


BANDIT = {"action": "item_id", "reward": "click", "one_step": True}


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("coach/acrobot_dataset.csv", {"time_limit": 500}, (9804, 30, 13, -9787)),
        ("rllib/cartpole_large.json", {"time_limit": 200}, (4137, 21, 20, 4137)),
        ("reagent/dqn_workflow", {}, (323, 18, 0, 323)),
        ("open_bandit/bts_men.csv", BANDIT, (10_000, 10_000, 0, 69)),
        ("open_bandit/random_men.csv", BANDIT, (10_000, 10_000, 0, 46)),
    ],
)
def test_public_logs_convert_to_their_published_values(convert, samples, name, options, expected):
    data = convert(samples / "public" / name, **options)
    found, rows = offrl.info(data), data.transitions()
    assert tuple(found[key] for key in ("transitions", "episodes", "truncated", "reward_sum")) == expected
    assert found["has_propensity"]
    if name.startswith("coach"):
        assert (rows["obs"].sum(), rows["next_obs"].sum()) == pytest.approx((5979.972, 5887.697), abs=1e-3)
    else:
        assert data.action_space == Discrete(34 if options is BANDIT else 2)


@pytest.mark.parametrize(("later", "glob"), [("s_{}_next", "s_*"), ("next_s_{}", "*"), ("new_s_{}", None)])
def test_a_successor_never_becomes_a_feature(convert, later, glob):
    frame = pd.DataFrame(
        [[1, 2, 3, 4, 0, 1, 1]], columns=["s_0", "s_1", *map(later.format, "01"), "action", "reward", "terminated"]
    )
    rows = convert(frame, obs=glob).transitions()
    assert (rows["obs"].tolist(), rows["next_obs"].tolist()) == ([[1, 2]], [[3, 4]])


def test_rows_after_the_first_are_held_to_the_same_rules(convert, tmp_path, monkeypatch):
    monkeypatch.setattr("offrl.data.tables.columns.sample.SAMPLE_ROWS", 1)
    (tmp_path / "parts").mkdir()
    for index, x in enumerate([np.float32([1]), np.float64([123456789.123])]):
        bandit([0], x=x, late=[None, "here"][index]).to_parquet(tmp_path / "parts" / f"{index}.parquet")
    data = convert(tmp_path / "parts", one_step=True)
    assert data.transitions()["obs"]["numbers"].ravel().tolist() == [1, 123456789.123]
    assert data.transitions()["obs"]["labels"].ravel().tolist() == [-1, 0]
    (tmp_path / "text").mkdir()
    for index, x in enumerate(["950", "1.500"]):
        (tmp_path / "text" / f"{index}.csv").write_text(f"x;action;reward\n{x};0;1\n")
    with pytest.raises(offrl.OffrlError, match=r"1.csv row 2: .*Pass --decimal"):
        convert(tmp_path / "text", one_step=True)


@pytest.mark.parametrize("other", [[0, 1], [0, 1, 2], [0, 3]])
def test_logs_that_took_different_ids_merge(convert, tmp_path, other):
    logs = [bandit([0, 2]), bandit(other)]
    merged = offrl.merge([convert(log, one_step=True) for log in logs], tmp_path / "both.h5")
    assert merged.fingerprint == convert(pd.concat(logs), one_step=True).fingerprint


def test_columns_of_unusual_types_do_not_stop_a_dataframe(convert):
    frame = bandit([0, 1], x=pd.arrays.SparseArray([0.0, 2.0]), phase=[1j, 2j])
    assert convert(frame, one_step=True, ignore="phase").transitions()["obs"].tolist() == [[0], [2]]
