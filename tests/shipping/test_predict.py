import csv
import json
import shutil

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import offrl
from offrl.cli import main
from offrl.data.schema import limits
from offrl.models.ranges import FILE

ADDED = ["action", "q_low", "q_=high", "probability_low", "probability_=high", "unfamiliar", "unfamiliar_feature"]


def test_a_frame_keeps_its_rows_and_columns_and_gains_the_policys_answers(log_run, log):
    rows = log.sample(frac=1, random_state=0).assign(logged_action=1)
    result, policy = offrl.predict(log_run, rows), offrl.load_policy(log_run)
    pd.testing.assert_frame_equal(result.iloc[:, :8], rows.rename(columns={"action": "logged_logged_action"}))
    assert list(result.columns[8:]) == ADDED
    assert list(result["action"]) == list(policy.act(rows))
    np.testing.assert_allclose(result[["q_low", "q_=high"]], policy.q_values(rows), atol=1e-6)
    assert (result["probability_low"][result["mask_high"] == 0] == 1).all()
    assert not result["unfamiliar"].any()


def test_csv_keeps_numbers_and_codes_and_has_no_formula(log_run, tmp_path, capsys):
    (tmp_path / "in.csv").write_text(
        "id;Ward;height;weight;mask_low;mask_high;cost;note\n007;east;160,5;-9;0;1;-1.234,5;=1+1\n"
        "008;west;900;10,25;1;0;;-x\n"
    )
    main(["predict", str(log_run.path), str(tmp_path / "in.csv"), str(tmp_path / "out.csv"), "--json"])
    assert json.loads(capsys.readouterr().out).items() >= {"rows": 2, "unfamiliar": 1}.items()
    _, first, second = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert first[:9] == ["007", "east", "160.5", "-9", "0", "1", "-1234.5", "'=1+1", "'=high"]
    assert second[6:9] + second[-2:] == ["", "'-x", "low", "true", "height"]


@pytest.mark.parametrize(("kind", "out"), [("csv", "parquet"), ("jsonl", "csv"), ("parquet", "jsonl")])
def test_many_blocks_become_one_table_though_a_late_cell_changes_a_type(log_run, log, tmp_path, monkeypatch, kind, out):
    monkeypatch.setattr(limits, "BLOCK_BYTES", 4096)
    rows, source = log.assign(note=["1"] * 199 + ["late"], count=[*range(199), 0.5]), tmp_path / f"in.{kind}"
    if kind == "jsonl":
        rows.to_json(source, orient="records", lines=True)
    else:
        getattr(rows, f"to_{kind}")(source, index=False)
    written = offrl.predict(log_run, source, tmp_path / f"out.{out}")
    result = pd.read_json(written.path, lines=True) if out == "jsonl" else getattr(pd, f"read_{out}")(written)
    kept = result.iloc[:, :9].rename(columns={"logged_action": "action"})
    pd.testing.assert_frame_equal(kept.drop(columns="action"), rows.drop(columns="action"), check_dtype=False)
    assert [name.lstrip("'") for name in result["action"]] == list(offrl.load_policy(log_run).act(log))


def test_an_exported_table_is_read_with_its_masks(log_run, log_data, log, tmp_path):
    offrl.convert(log_data, tmp_path / "rows.csv")
    assert list(offrl.predict(log_run, tmp_path / "rows.csv")["action"]) == list(offrl.load_policy(log_run).act(log))


def test_a_run_without_a_log_takes_numbered_columns_or_lists(box_run, box_data):
    obs = box_data.transitions(0, 100)["obs"]
    for rows in (pd.DataFrame({"obs": list(obs)}), box_data.to_pandas()):
        result = offrl.predict(box_run, rows)
        np.testing.assert_allclose(result[["action_0", "action_1"]], offrl.load_policy(box_run).act(obs), rtol=1e-6)
    assert result["logged_action_1"].equals(rows["action_1"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("north,160,1", 'row 3: .*"ward" is "north", which the training data never had. Use one of: east, west'),
        ("east,,1", 'row 3: column "height" is empty'),
        ("east,160,1e300", 'row 3: column "weight" is 1e\\+300, which is too large'),
    ],
)
def test_a_bad_cell_is_named_and_nothing_is_written(log_run, tmp_path, line, message):
    (tmp_path / "in.csv").write_text(f"ward,height,weight\neast,160,1\n{line}\n")
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.predict(log_run, tmp_path / "in.csv", tmp_path / "out.csv", strict=True)
    assert [path.name for path in tmp_path.iterdir()] == ["in.csv"]


def test_what_cannot_work_is_refused(log_run, log, log_data, box_data, train, tmp_path):
    log.to_csv(source := tmp_path / "in.csv")
    stacked = train("bc", box_data, tmp_path / "run", frame_stack=2)
    for arguments, message in [
        ((log_run, log.drop(columns="height")), 'lacks "height"'),
        ((log_run, log, source), "pass --overwrite"),
        ((log_run, source, source), "which it is made from"),
        ((log_run, log, tmp_path / "out.xlsx"), "End it in .csv"),
        ((log_run, log_data.path), "is a store"),
        ((stacked, box_data.to_pandas()), "frame_stack"),
    ]:
        with pytest.raises(offrl.OffrlError, match=message):
            offrl.predict(*arguments)


def test_an_absent_or_empty_mask_allows_all_and_says_so(log_run, log):
    free = offrl.predict(log_run, log.assign(mask_high=1))["probability_low"]
    for rows in (log.drop(columns=["mask_low", "mask_high"]), log.assign(mask_low=0, mask_high=0)):
        with pytest.warns(offrl.OffrlWarning, match="all actions are allowed"):
            assert offrl.predict(log_run, rows)["probability_low"].equals(free)


def test_rows_are_flagged_for_one_feature_or_for_an_unseen_combination(log_run, log):
    rows = log[:4].assign(height=[201, 260, 160, 152], weight=[31, 0, -90, 28])
    result = offrl.predict(log_run, rows)
    assert list(result["unfamiliar"]) == [False, True, True, True]
    assert list(result["unfamiliar_feature"][1:3]) == ["height", "weight"]


def test_a_run_without_statistics_uses_its_normaliser_or_says_that_it_cannot_flag(box_run, box_data, train, tmp_path):
    rows = pd.DataFrame({"obs_0": 50, "obs_1": [50, 500], "obs_2": 50})
    (shutil.copytree(box_run, tmp_path / "old") / FILE).unlink()
    assert list(offrl.predict(tmp_path / "old", rows)["unfamiliar_feature"].fillna("")) == ["", "obs_1"]

    raw = train("bc", box_data, tmp_path / "raw", normalize_obs=False)
    assert list(offrl.predict(raw, rows)["unfamiliar"]) == [False, True]
    (raw.path / FILE).unlink()
    with pytest.warns(offrl.OffrlWarning, match="cannot be flagged"):
        assert "unfamiliar" not in offrl.predict(raw, rows)


def test_a_state_that_the_data_never_had_is_flagged_after_fine_tuning_too(train, tmp_path):
    env = gym.make("FrozenLake-v1")
    data = offrl.collect(env, tmp_path / "d.h5", steps=3, progress=False)
    run = train("dqn", data, tmp_path / "run", eval_every=0)
    quick = {"steps": 10, "offline_fraction": 0, "eval_every": 0, "engine": "eager", "progress": False}
    tuned = offrl.finetune(run, out=tmp_path / "tuned", env=env, **quick)
    assert list(offrl.predict(tuned, pd.DataFrame({"obs": [0, 14]}))["unfamiliar"]) == [False, True]
    with pytest.raises(offrl.OffrlError, match='row 1: column "obs" is 16.0, and must be in Discrete'):
        offrl.predict(tuned, pd.DataFrame({"obs": [0, 16]}))
