import numpy as np
import pytest

import offrl
from tests.toys import Walk


class Telling(Walk):
    """Every second episode gives these `infos` at its five steps, and the others give none."""

    def __init__(self, infos):
        super().__init__()
        self.infos = infos
        self.ended = 0

    def step(self, action):
        *outcome, _ = super().step(action)
        info = {} if self.ended % 2 else self.infos[self.time - 1]
        self.ended += self.time == 5
        return *outcome, info


def flags(key, values):
    return [{key: value} for value in values]


@pytest.mark.parametrize(
    ("infos", "rate"),
    [
        (flags("is_success", np.float32([0, 0, 0, 0, 1])), 0.5),
        (flags("is_success", [False, True, True, True, False]), 0),
        (flags("success", [0.0, 1.0, 0.0, 0.0, 0.0]), 0.5),
        (flags("success", [False] * 5), 0),
        (flags("success", ["no", {}, None, np.ones(2), [1]]), None),
        ([{}] * 5, None),
    ],
)
def test_is_success_counts_at_the_last_step_and_success_at_any(train, data, infos, rate):
    run = train(data=data, env=lambda: Telling(infos), updates=0, engine="eager")
    score = offrl.evaluate(run, env=lambda: Telling(infos), episodes=4)
    assert (score["length_mean"], score["success_rate"]) == (5, rate)
    assert (run.summary()["eval_length"], run.summary()["eval_success"]) == (5, rate)
    assert list(run.metrics.get("eval_success", [None])) == [rate]


def test_a_report_shows_length_and_success(train, data, tmp_path):
    run = train(data=data, env=lambda: Telling(flags("success", [True] * 5)), updates=0, engine="eager")
    page = offrl.report(run, tmp_path / "report.html").read_text()
    assert "50% success" in page and "eval_length" in page
