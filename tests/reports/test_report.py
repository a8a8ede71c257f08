import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import offrl
from offrl.cli import main
from offrl.data.dataset import store_of
from offrl.reports import distributions
from offrl.reports.curves import across_seeds
from offrl.reports.history import read_history
from offrl.reports.returns import bootstrap_interval, interquartile_mean
from offrl.runs.record import Record
from offrl.workflows.sweep_table import rank_points
from tests.toys import SMALL, Walk, one_step_data

pytestmark = pytest.mark.filterwarnings("ignore::offrl.OffrlWarning")

HOSTILE = '<img src=x onerror=\'alert(1)\'> $\\frac$ "温度" &amp; <svg id="a"></svg>'


class Page(HTMLParser):
    """A report as a parser sees it. `text` has a bar between the pieces."""

    def __init__(self, *sources, out):
        super().__init__()
        self.tags, self.attributes, self.text = [], [], "|"
        self.source = offrl.report(sources, out / "report.html", overwrite=True).read_text()
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.text += f"{text}|" if text.strip() else ""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = one_step_data(folder / "data.h5", reward=np.full(100, 1.25))
    run = offrl.train("cql", data=data, env=Walk, updates=20, out=folder / "run", engine="eager", **SMALL)
    offrl.finetune(run, env=Walk, steps=10, offline_fraction=0, out=folder / "tuned", engine="eager", progress=False)
    return folder


def copy(run, to, metrics="clock,eval_return\n0,0\n20,1\n", settings=None, finished=True, **changes):
    """A run with this history, which costs no training."""
    shutil.copytree(run, to)
    record = Record.read(to)
    replace(record, settings=record.settings | (settings or {}), **changes).write(to)
    (to / "metrics.csv").write_text(metrics)
    (to / "checkpoints/index.json").write_text(json.dumps({"last": 20, "finished": finished}))
    return to


def estimate(value, **changes):
    interval = {"value": value, "low": value and value - 0.25, "high": value and value + 0.25}
    about = {"checkpoint": 20, "data": "log.h5", "fingerprint": "f", "gamma": 0.99, "estimator": "dr", "usable": True}
    return about | interval | {"warnings": [], "behaviour": {"value": 0.8, "low": 0.7, "high": 0.9}} | changes


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    assert interquartile_mean(np.array([100, 1, 7, 2, -50, 4, 3, 9])) == (2 + 3 + 4 + 7) / 4
    assert interquartile_mean(np.array([1, 2, 9])) == 4
    # Four draws hold at least three 8s with probability 13/256, which is over 2.5%.
    assert bootstrap_interval(np.array([0, 0, 0, 8])) == (0, 8)
    # Three draws of five are needed to lift it above 8/3: 5.8%. Four are needed to lift it above 16/3: 0.7%.
    assert bootstrap_interval(np.array([0, 0, 0, 0, 8])) == pytest.approx((0, 16 / 3))


def test_a_curve_is_the_mean_of_the_runs_that_got_that_far():
    points = across_seeds([pd.Series({0: 0.0, 20: 4.0}), pd.Series({0: 2.0, 10: 6.0}), pd.Series(dtype=float)])
    assert points.reset_index().to_numpy().tolist() == [[0, 1, 0, 2], [10, 4, 2, 6], [20, 4, 4, 4]]


def test_a_folder_of_runs_is_grouped_by_all_but_the_seed(trained, tmp_path):
    run, sweep = trained / "run", tmp_path / "sweep"
    for seed, final in enumerate([0, 0, 0, 0, 8]):
        copy(run, sweep / "slow" / str(seed), f"clock,eval_return\n0,99\n20,{final}\n", {"lr": 0.1}, seed=seed)
    copy(run, sweep / "fast", settings={"lr": 0.5})
    copy(run, sweep / "stopped", "clock,eval_return\n0,7\n10,99", {"lr": 0.5}, finished=False, seed=1)
    copy(run, sweep / ".fast.previous")
    page = Page(sweep, sweep / "fast", out=tmp_path)
    assert "|cql, lr=0.1|5 runs|0|0 to 5.33|" in page.text
    assert "|cql, lr=0.5|1 run, 1 unfinished, left out, too few seeds for an interval|1|" in page.text
    assert "|Settings that differ|lr|cql, lr=0.5|0.5|cql, lr=0.1|0.1|" in page.text
    assert "|unfinished|0|0|7|7|" in page.text  # without the row that was half written


def test_a_fine_tuned_run_goes_on_from_its_source_s_curve_and_data(trained, tmp_path):
    history = read_history(trained / "tuned")
    assert history.boundary == 20
    assert list(history.curve("eval_return", with_source=True).index) == [*range(0, 20, 2), *range(20, 31)]
    text = Page(trained / "tuned", out=tmp_path).text
    assert re.search(r"\|offline updates\|.*\|environment steps\|", text)
    assert list(history.stretch("eval_return", True, "environment steps").index) == list(range(11))
    assert list(history.stretch("eval_return", True, "offline updates").index) == list(range(0, 21, 2))
    assert re.search(r"mean return in data.h5 \(\w+\): 1.25\|", text)


def test_runs_outlive_their_data_and_their_source(trained, tmp_path):
    record = Record.read(trained / "run").data | {"path": str(tmp_path / "gone.h5"), "relative": "gone.h5"}
    record.pop("return_mean", None)
    source = {"run": str(tmp_path / "gone"), "checkpoint": 20}
    run = copy(trained / "tuned", tmp_path / "run", data=record, source=source)
    text = Page(run, out=tmp_path).text
    assert "its return is not marked" in text and "fine-tuned from is gone" in text
    assert "): 1.25|" in Page(run, trained / "data.h5", out=tmp_path).text
    recorded = copy(run, tmp_path / "recorded", data=record | {"return_mean": 3.5})
    assert "): 3.5|" in Page(recorded, out=tmp_path).text


def test_runs_without_evaluation_show_training_and_validation(trained, tmp_path):
    logged = copy(trained / "run", tmp_path / "logged", "clock,q,loss,val_loss,seconds\n10,1,2,,1\n20,inf,1,3,2\n")
    (copy(trained / "run", tmp_path / "just begun", finished=False, seed=1) / "metrics.csv").unlink()
    offrl.Agent("dqn", Walk.observation_space, Walk.action_space, hidden="8", engine="eager").save(tmp_path / "agent")
    page = Page(logged, tmp_path / "just begun", tmp_path / "agent", out=tmp_path)
    assert re.findall("<figcaption>(.*?)<", page.source) == ["loss", "q"]
    assert "|validation|" in page.text and "|saved by an Agent|" in page.text and "Final return" not in page.text


def test_estimates_are_ranked_beside_the_logging_policy_for_each_data_and_gamma(trained, tmp_path):
    run = copy(trained / "run", tmp_path / "run")
    doubtful = [estimate(156, usable=False, warnings=["Impossible."]), estimate(None, usable=False)]
    entries = [*doubtful, estimate(1), estimate(5, gamma=0.5), estimate(2)]
    (run / "estimates.json").write_text(json.dumps({"estimates": entries}))
    first, second = Page(run, out=tmp_path).text.split("|On log.h5, with gamma ")[1:]
    assert re.findall(r"(?:data|robust|warning 1)\|(.*?)\|", first) == ["0.8", "2", "1", "156", "none"]
    assert first.endswith("|0.7|2.25|Impossible.")  # the scale leaves out what is not usable
    assert second.startswith("0.5|") and "|5|4.75 to 5.25|" in second
    (run / "estimates.json").write_text('{"estimates": [{}]}')
    with pytest.raises(offrl.OffrlError, match="estimates.json is damaged"):
        Page(run, out=tmp_path)


def test_names_stay_text_and_the_file_refers_to_nothing_outside(trained, tmp_path):
    labels = [f"label {HOSTILE}", "b", "b", "b"] * 10
    log = {f"number {HOSTILE}": np.arange(40.0), f"text {HOSTILE}": labels, "fixed": 1, "reward": 1.0}
    log["action"] = [f"choice {HOSTILE}", "wait"] * 20
    data = offrl.convert(pd.DataFrame(log), tmp_path / "<b>$.h5", one_step=True, progress=False)
    metrics = pd.DataFrame({"clock": [0, 1], "eval_return": 1, f"metric {HOSTILE}": 2}).to_csv(index=False)
    runs = [copy(trained / "run", tmp_path / f"<b>{i}", metrics, {"loss": f"{i} {HOSTILE}"}) for i in range(2)]
    (runs[0] / "estimates.json").write_text(json.dumps({"estimates": [estimate(1, warnings=[f"warning {HOSTILE}"])]}))
    page = Page(data, *runs, out=tmp_path)

    for kind in ("number", "text", "metric", "warning", "1"):
        assert f"|{kind} {HOSTILE}|" in page.text
    assert f"|label {HOSTILE}|25.0%|" in page.text and f"|choice {HOSTILE}|50.0%|" in page.text
    assert "|Dataset <b>$.h5|" in page.text and f"|{runs[0]}|" in page.text
    assert "A feature never changes: fixed" in page.text and "|How it was converted|" in page.text
    assert not {"img", "script", "link"} & set(page.tags)
    assert not re.search(r"https?:|@import|url\((?!#)", page.source)
    assert ("http-equiv", "Content-Security-Policy") in page.attributes
    ids = [value for name, value in page.attributes if name == "id"]
    targets = [value for name, value in page.attributes if name in ("href", "src")]
    assert len(ids) == len(set(ids))
    assert {*targets, *re.findall(r"url\((.*?)\)", page.source)} <= {f"#{each}" for each in ids}


def test_wide_and_image_observations_get_a_bounded_share_of_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(distributions, "MOST_CHARTS", 4)
    monkeypatch.setattr(distributions, "SAMPLE_ROWS", 30)
    space = Dict({"a": Box(0, 999, (500,)), "камера": Box(0, 255, (3, 8, 8), np.uint8), "z": Discrete(2, start=5)})
    obs = {"a": np.ones((100, 500), np.float32), "камера": np.full((100, 3, 8, 8), 9, np.uint8), "z": np.full(100, 6)}
    page = Page(one_step_data(tmp_path / "data.h5", space=space, obs=obs, next_obs=obs), out=tmp_path)
    assert "|obs/a[1]|1|100.0%|obs/z|6|100.0%|obs/камера: examples|obs/камера: pixels|9|100.0%|" in page.text
    assert "sample of 30 transitions" in page.text and "498 more are left out" in page.text
    assert [value[:22] for name, value in page.attributes if name == "src"] == ["data:image/png;base64,"] * 6


def test_a_sample_holds_the_chosen_rows_across_chunks(tmp_path):
    obs = np.arange(600 * 1000, dtype=np.float32).reshape(600, 1000)
    store = store_of(one_step_data(tmp_path / "d.h5", rows=600, space=Box(0, 1e6, (1000,)), obs=obs, next_obs=obs))
    assert store.chunk_count("obs") > 2
    rows = np.array([0, 1, 300, 599])
    assert np.array_equal(distributions._read(store, "obs", rows, 2), obs[rows, :2])


def test_the_command_writes_only_what_it_may(trained, tmp_path, capsys):
    data, out = trained / "data.h5", tmp_path / "new" / "report.html"
    main(["report", str(data), "--out", str(out), "--json"])
    assert json.loads(capsys.readouterr().out) == {"report": str(out)}
    assert "<b>100</b>transitions" in out.read_text()
    (tmp_path / "empty").mkdir()
    for sources, target, message in [
        (data, out, "exists"),
        (data, data, "ends in .html"),
        ([], tmp_path / "a.html", "nothing to report"),
        ([3], tmp_path / "a.html", "not int"),
        (tmp_path / "typo", tmp_path / "a.html", "does not exist"),
        (tmp_path / "empty", tmp_path / "a.html", "no runs and no data"),
    ]:
        with pytest.raises(offrl.OffrlError, match=message):
            offrl.report(sources, target)


def test_an_estimate_stands_beside_a_value_that_also_goes_on_past_the_log(trained, tmp_path):
    run = copy(trained / "run", tmp_path / "run")
    continued = {"value": 4, "low": 3, "high": 5}
    released = estimate(5, behaviour={"value": 0.8, "low": 0.7, "high": 0.9, "continued": continued})
    lift = {"lift": 1, "lift_low": 0.5, "lift_high": 1.5, "logged": continued, "horizon": 12}
    (run / "estimates.json").write_text(json.dumps({"estimates": [released, estimate(5, **lift)]}))
    text = Page(run, out=tmp_path).text
    assert text.count("|The logging policy|estimated in the same way|4|") == 2
    assert "|On log.h5, over 12 decisions|" in text and "|run|lift 1 (0.5 to 1.5), checkpoint 20" in text


def test_labels_are_short_and_distinct(trained, tmp_path):
    runs = [copy(trained / "run", tmp_path / str(i), settings={"loss": "x" * 80 + str(i)}) for i in range(2)]
    label = f"cql, loss={'x' * 37}…"
    assert f"|{label} (1 run)|{label} #2 (1 run)|" in Page(*runs, out=tmp_path).text


def test_a_sweep_shows_its_table_and_its_failures_even_with_no_run(tmp_path):
    runs = [{"settings": {"lr": 0.1}, "score": score, "error": None, "seed": 0} for score in (1, 3)]
    runs.append({"settings": {"lr": 9}, "score": None, "error": f"It diverged {HOSTILE}", "seed": 4})
    runs = [run | {"logged": None, "by": "return", "warnings": []} for run in runs]
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/sweep.json").write_text("{}")
    assert "no table yet" in Page(tmp_path / "sweep", out=tmp_path).text
    rank_points([{"lr": 9}, {"lr": 0.1}], runs).to_csv(tmp_path / "sweep/results.csv", index=False)
    text = Page(tmp_path / "sweep", out=tmp_path).text
    assert "|0.1|2|-10.7 to 14.7|2 of 2|9.0|none|0 of 1|" in text
    assert f"|Failures|lr=9,seed=*. Seed 4: It diverged {HOSTILE}|" in text


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")])
def test_curves_are_saved_as_a_figure(trained, tmp_path, suffix, start):
    content = offrl.report(trained, tmp_path / f"curves.{suffix}").read_bytes()
    assert content.startswith(start)
    if suffix == "svg":
        assert {"environment steps", "cql", "cql after cql"} <= set(re.findall(">([^<>]*)</text>", content.decode()))
        with pytest.raises(offrl.OffrlError, match='Did you mean "loss"'):
            offrl.report(trained, tmp_path / "loss.svg", metric="los")
