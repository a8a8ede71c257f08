"""Fine-tuning as another learner starts from the policy that the source acted with, and lets go of it slowly."""

import numpy as np
import pytest

import offrl
from tests.toys import Drift, drift_data

OBS = np.random.default_rng(0).normal(size=(20, 2))


@pytest.fixture
def tune(train, tmp_path):
    def tune(source, algo, continuous=True, source_options=(), **options):
        start = train(
            "source", source, data=drift_data(tmp_path / "d.h5", continuous), updates=40, **dict(source_options)
        )
        options = {"env": lambda: Drift(continuous), "steps": 12, "checkpoint_every": 6, "progress": False} | options
        return start, offrl.finetune(start, algo=algo, out=tmp_path / "tuned", **options)

    return tune


@pytest.mark.parametrize(("source", "algo"), [("td3bc", "td3"), ("rebrac", "sac"), ("iql", "td3"), ("cql", "sac")])
def test_the_first_policy_is_the_sources_and_is_anchored(tune, source, algo):
    start, tuned = tune(source, algo)
    np.testing.assert_array_equal(offrl.load_policy(tuned, checkpoint=0).act(OBS), offrl.load_policy(start).act(OBS))
    assert tuned.settings["anchor_weight"] == 0.4


def test_the_anchor_begins_at_the_sources_restraint(tune):
    _, tuned = tune("cql", "dqn", False, {"cql_alpha": 3})
    assert (tuned.settings["anchor_weight"], tuned.settings["cql_alpha"]) == (3, 0)


@pytest.mark.parametrize(("given", "tau"), [({}, 0.01), ({"tau": 0.3}, 0.3)])
def test_td3_moves_its_targets_at_the_handovers_rate_unless_the_caller_gives_one(tune, given, tau):
    _, tuned = tune("bc", "td3", **given)
    assert tuned.settings["tau"] == tau


def test_a_restraint_that_the_caller_gives_is_the_only_one(tune):
    _, tuned = tune("td3bc", "td3", bc_weight=0.1)
    assert (tuned.settings["anchor_weight"], tuned.settings["bc_weight"]) == (0, 0.1)


def test_values_keep_their_units_across_a_switch(tune):
    start, tuned = tune("cql", "dqn", False)
    first = offrl.load_policy(tuned, checkpoint=0)
    np.testing.assert_array_equal(first.q_values(OBS), offrl.load_policy(start).q_values(OBS))


def test_sac_with_data_goes_online_at_once(train, tmp_path):
    run = train(algo="sac", data=drift_data(tmp_path / "d.h5", True), env=lambda: Drift(True), steps=20, warmup=8)
    assert run.summary()["steps"] == 20
    assert 0 < run.summary()["updates"] <= 20
