import pytest

import offrl
from offrl.learners.bc import BC
from tests.toys import SMALL


class Talkative(BC):
    """It reports 100 metrics, of which half only at every other update."""

    VARIANTS = (0, 1)

    def variant(self, update):
        return update % 2

    def update(self, batch, inputs, variant):
        metrics = super().update(batch, inputs, None)
        return metrics | {f"m{i}": batch.weight.mean() * i for i in range(50 + 50 * variant)}


@pytest.mark.parametrize("engine", ["eager", "tape"])
def test_a_learner_may_report_any_number_of_metrics(data, tmp_path, engine):
    run = offrl.train(Talkative, data=data, out=tmp_path / "run", updates=4, log_every=4, engine=engine, **SMALL)
    assert [run.metrics[f"m{i}"].iloc[-1] for i in range(100)] == list(range(100))
