"""A raw export answers a table's rows as `predict` does."""

import numpy as np
import pandas as pd
import pytest

import offrl

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")


def serve(run, rows, folder):
    """As a server would, from the file alone."""
    offrl.export(run, folder / "policy.onnx", raw=True)
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    feeds = {}
    for given in session.get_inputs():
        column = rows[given.name.removeprefix("logged_")]
        is_text = given.type == "tensor(string)"
        feeds[given.name] = column.fillna("").to_numpy(object) if is_text else np.array(column.tolist(), float)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def test_labels_gaps_masks_and_far_rows_are_answered_as_by_predict(log, log_run, tmp_path):
    rows = log.head(40).copy()
    rows.loc[0, "ward"] = "north"
    rows.loc[1, "ward"] = None
    rows.loc[2, "height"] = np.nan
    rows.loc[3, "height"] = 300
    rows.loc[4, ["height", "weight"]] = 152, 28  # each is usual, but not with the other
    rows.loc[5, ["mask_low", "mask_high"]] = 0
    rows.loc[6:9, ["mask_low", "mask_high"]] = 0, 1
    served, predicted = serve(log_run, rows, tmp_path), offrl.predict(log_run, rows)
    assert served["unfamiliar"].tolist() == predicted["unfamiliar"].tolist() == [True] * 5 + [False] * 35
    assert served["action"].tolist() == predicted["action"].tolist()
    assert served["action"][6:10].tolist() == ["=high"] * 4
    assert served["q_values"] == pytest.approx(predicted[["q_low", "q_=high"]].to_numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("actions", "options"),
    [
        ({"dose": [0.5, 1.25, 7.5, 3.1]}, {"actions": "continuous"}),
        ({"kind": ["a", "b", "a", "b"], "size": [5, 5, 20, 20]}, {"actions": "multi-discrete"}),
    ],
)
def test_usual_gaps_large_numbers_and_clashing_names(train, tmp_path, actions, options):
    features = {"unfamiliar": ["x", None, "y", "ü"], "time": 1.7e9 + np.arange(4), "level": [1, 2, None, 4]}
    log = pd.DataFrame({name: list(values) * 10 for name, values in (features | actions).items()}).assign(reward=1.0)
    roles = {"action": list(actions), "obs": list(features), "one_step": True}
    data = offrl.convert(log, tmp_path / "d.h5", **roles, **options, progress=False)
    run = train("bc", data, tmp_path / "run")
    served = serve(run, log, tmp_path)
    assert not served["unfamiliar"].any()
    acted = offrl.load_policy(run).act(log[list(features)])
    if "dose" in actions:
        assert served["action"] == pytest.approx(acted, abs=1e-4)
    else:
        assert served["action"].tolist() == acted.astype(str).tolist()


def test_data_from_no_log_has_the_columns_of_its_table(box_data, box_run, tmp_path):
    rows = box_data.to_pandas().head(3)
    rows.loc[1, "obs_2"] = 500
    served = serve(box_run, rows, tmp_path)
    assert served["unfamiliar"].tolist() == [False, True, False]
    assert served["action"] == pytest.approx(offrl.predict(box_run, rows)[["action_0", "action_1"]].to_numpy())


def test_only_onnx_takes_raw_columns(log_run, tmp_path):
    with pytest.raises(offrl.OffrlError, match="Only ONNX"):
        offrl.export(log_run, tmp_path / "policy.pt2", raw=True)
