"""A policy reads a row as it read its log, however the row reaches it."""

import json

import numpy as np
import pandas as pd
import pytest

import offrl

ROW = {"ward": "east", "height": 170.0, "weight": 0.5}


def format_version(run):
    return json.loads((run.path / "run.json").read_text())["format_version"]


@pytest.fixture(scope="module")
def comma_run(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("comma")
    rows = [f"{1 + row % 3}.{100 + row};0,{row + 10};{'ab'[row % 2]};1\n" for row in range(20)]
    (folder / "log.csv").write_text("sales;share;action;reward\n" + "".join(rows))
    data = offrl.convert(folder / "log.csv", folder / "data.h5", decimal=",", one_step=True, progress=False)
    return train("cql", data, folder / "run")


def test_text_is_read_with_the_decimal_mark_of_the_log(comma_run):
    policy = offrl.load_policy(comma_run)
    expected = policy.q_values(np.array([2500, 0.5]))
    text = {"sales": "2.500", "share": "0,50"}
    np.testing.assert_allclose(policy.q_values(text), expected)
    predicted = offrl.predict(comma_run, pd.DataFrame([text | {"share": 0.5}]))
    np.testing.assert_allclose(predicted.loc[0, ["q_a", "q_b"]].astype(float), expected, rtol=1e-5)

    beside_text = policy.q_values([text, {"sales": 2.125, "share": 0.5}])[1]
    np.testing.assert_allclose(beside_text, policy.q_values(np.array([2.125, 0.5])), rtol=1e-5)
    assert format_version(comma_run) == 1


def test_text_with_another_or_a_doubtful_mark_is_refused(comma_run, log_run, tmp_path):
    with pytest.raises(offrl.OffrlError, match='"0.5".* decimal comma, as its log had. Pass a float'):
        offrl.load_policy(comma_run).act({"sales": 1, "share": "0.5"})
    with pytest.raises(offrl.OffrlError, match='"0,50".* decimal point. Pass a float'):
        offrl.load_policy(log_run).act(ROW | {"weight": "0,50"})
    (tmp_path / "in.csv").write_text("sales,share\n2.500,1\n")
    with pytest.raises(offrl.OffrlError, match="may be a fraction or thousands. Pass --decimal"):
        offrl.predict(comma_run, tmp_path / "in.csv")


def test_a_row_gets_the_same_answer_alone_and_in_a_list(log_run):
    policy = offrl.load_policy(log_run)
    masked = [ROW | {"mask_low": low, "mask_high": 1 - low} for low in (0, 1)]
    rows = [ROW, {"Ward": "west", "Height": 199, "weight": 29}, *masked, ROW | {"height": 151}]
    np.testing.assert_allclose(policy.q_values(rows), [policy.q_values(row) for row in rows], rtol=1e-4)
    assert list(policy.act(rows)) == [policy.act(row) for row in rows]
    with pytest.raises(offrl.OffrlError, match='row 1 lacks "weight"'):
        policy.act([ROW, {"ward": "east", "height": 170}])


def test_a_number_too_large_for_the_model_is_refused(log_run):
    policy = offrl.load_policy(log_run)
    for obs in (ROW | {"height": 1e39}, {"labels": [0], "numbers": [1e39, 0]}):
        with pytest.raises(offrl.OffrlError, match=r"is 1e\+39, which is too large"):
            policy.act(obs)


@pytest.mark.parametrize(("embed_over", "first_site"), [(0, "a"), (0, None), (2, "a")])
def test_a_label_on_the_other_side_of_a_split_is_new(train, tmp_path, embed_over, first_site):
    sites = [first_site] + ["a", "b"] * 10 + ["c"] * 19
    log = pd.DataFrame({"site": sites, "day": range(40), "action": ["x", "y"] * 20, "reward": 1.0})
    data = offrl.convert(log, tmp_path / "all.h5", obs="site,day", one_step=True, progress=False)
    early, _ = offrl.split(data, tmp_path / "early.h5", tmp_path / "late.h5", by="day", fraction=0.5)
    run = train("cql", early, tmp_path / "run", embed_over=embed_over, holdout=0, engine="tape")
    policy = offrl.load_policy(run)
    assert format_version(run) == 2

    answers = []
    for obs in ({"site": "new", "day": 3}, {"site": "c", "day": 3}, {"labels": [2], "numbers": [3]}):
        with pytest.warns(offrl.OffrlWarning, match="which the training data never had"):
            answers.append(policy.q_values(obs).tolist())
    assert answers[0] == answers[1] == answers[2] != policy.q_values({"site": "b", "day": 3}).tolist()
    with pytest.raises(offrl.OffrlError, match=r'"c", which the training data never had. Use one of: a, b\.'):
        offrl.predict(run, log.tail(1), strict=True)


@pytest.mark.parametrize(("start", "embed_over", "version"), [(0, 0, 1), (0, 1, 2), (1.7e9, 0, 2)])
def test_origins_and_embeddings_need_format_version_2(train, tmp_path, start, embed_over, version):
    log = pd.DataFrame({"site": ["a", "b"] * 10, "level": start + np.arange(20), "action": ["x", "y"] * 10})
    data = offrl.convert(log.assign(reward=1), tmp_path / "data.h5", obs="site,level", one_step=True, progress=False)
    assert format_version(train("cql", data, tmp_path / "run", embed_over=embed_over, normalize_obs=True)) == version
