import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Discrete
from torch import nn

import offrl
from tests.toys import SMALL, Drift, Walk, drift_data, one_step_data, snapshot, weights_of


@pytest.fixture
def source(train, data):
    return train(
        "source", "cql", data=data, env=Walk, updates=300, gamma=0.5, lr=0.01, normalize_obs=True, cql_alpha=0.1
    )


@pytest.fixture
def finetune(tmp_path):
    usual = {"out": tmp_path / "tuned", "env": Walk, "steps": 40, "progress": False, "checkpoint_every": 0}
    usual |= {"updates_per_step": 1, "train_every": 1}
    return lambda run, **options: offrl.finetune(run, **(usual | options))


def test_it_starts_from_the_source_s_policy_and_leaves_source_and_dataset_alone(source, finetune, tmp_path):
    before = snapshot(tmp_path)
    tuned = finetune(source)
    assert snapshot(tmp_path).items() >= before.items()
    assert tuned.metrics["eval_return"].iloc[0] == source.metrics["eval_return"].iloc[-1]
    first = safetensors.torch.load_file(tuned.path / "checkpoints/0/weights.safetensors")
    torch.testing.assert_close(first, safetensors.torch.load(weights_of(source)), rtol=0, atol=0)
    last = safetensors.torch.load(weights_of(tuned))
    assert {name.split(".")[0] for name in first if not torch.equal(first[name], last[name])} == {"learner"}


def test_there_is_no_second_random_warm_up(source, finetune):
    taken = []
    options = {"warmup": 1000, "epsilon_start": 0, "epsilon_end": 0, "lr": 0, "offline_fraction": 0.5}
    tuned = finetune(source, env=lambda: Walk(on_step=taken.append), eval_every=0, **options)
    assert taken == [2] * 40
    assert tuned.summary()["updates"] == 40 - 4  # it waits only for its half of a batch of 8


@pytest.mark.parametrize("fraction", [0, 0.25, 1])
def test_batches_hold_the_offline_fraction_of_dataset_rows(train, finetune, tmp_path, fraction):
    """With Q fixed at 0, a dataset row's loss is a million and an online row's at most 4."""
    network = nn.Linear(3, 3)
    network.load_state_dict({"weight": torch.zeros(3, 3), "bias": torch.zeros(3)})
    data = one_step_data(tmp_path / "d.h5", reward=np.full(100, 1000.0))
    run = train(data=data, updates=1, network=network, lr=0, loss="mse", dueling=False, cql_alpha=0)
    losses = finetune(run, offline_fraction=fraction, updates_per_step=3).metrics["loss"].dropna()
    assert len(losses) > 10 and np.allclose(losses, fraction * 1e6, atol=5)


def test_settings_are_inherited_except_what_defined_another_algorithm(source, finetune):
    settings = finetune(source, algo="dqn", lr=0.002).settings
    assert [settings[name] for name in ("gamma", "lr", "cql_alpha", "normalize_obs")] == [0.5, 0.002, 0, True]


def test_the_optimiser_can_change(source, finetune):
    assert finetune(source, optimizer="rmsprop", lr=1e-4).summary()["eval_return"] == 10


def test_masks_hold_online_though_the_dataset_had_none(source, finetune):
    taken = []
    finetune(source, env=lambda: Walk(True, taken.append), epsilon_end=0.5)
    assert set(taken) == {0, 1}


def test_a_run_moved_with_its_dataset_still_finds_it(source, finetune, tmp_path):
    (moved := tmp_path / "moved").mkdir()
    shutil.move(source.path, moved)
    shutil.move(tmp_path / "d.h5", moved)
    assert finetune(moved / "source").summary()["finished"]
    (moved / "d.h5").unlink()
    with pytest.raises(offrl.OffrlError, match="which is gone"):
        finetune(moved / "source", out=tmp_path / "again")


def test_requests_that_would_harm_the_source_or_cannot_work_are_refused(source, finetune, tmp_path):
    before = snapshot(tmp_path)
    for options, message in [
        ({"out": source.path}, "leaves alone"),
        ({"out": tmp_path}, "leaves alone"),
        ({"save_data": source.path / "seen.h5"}, "leaves alone"),
        ({"save_data": tmp_path / "d.h5"}, "which this run reads"),
        ({"hidden": "16"}, "cannot change"),
        ({"env": "CartPole-v1"}, "does not match"),
        ({"checkpoint": 7}, 'no checkpoint "7"'),
    ]:
        with pytest.raises(offrl.OffrlError, match=message):
            finetune(source, overwrite=True, **options)
    assert snapshot(tmp_path) == before


def test_a_dataset_with_actions_that_the_network_lacks_is_refused(train, finetune, data, tmp_path):
    narrow = one_step_data(tmp_path / "narrow.h5", action=np.arange(100) % 2, action_space=None)
    assert narrow.action_space == Discrete(2)
    with pytest.raises(offrl.OffrlError, match="does not match"):
        finetune(train(data=narrow, updates=1), data=data)


@pytest.mark.parametrize(
    ("algo", "to", "continuous"),
    [(algo, None, False) for algo in ("dqn", "cql", "bcq", "iql", "ppo")]
    + [(algo, None, True) for algo in ("td3", "td3bc", "iql", "ppo")]
    + [("cql", "dqn", False), ("td3bc", "td3", True), ("iql", "td3", True), ("bc", "ppo", True), ("bc", None, False)],
)
def test_every_learner_goes_online_with_the_policy_that_it_had(tmp_path, algo, to, continuous):
    usual = {"env": lambda: Drift(continuous), "engine": "eager", "eval_every": 99, "checkpoint_every": 0} | SMALL
    budget = {"steps": 16} if algo == "ppo" else {"data": drift_data(tmp_path / "d.h5", continuous), "updates": 10}
    source = offrl.train(algo, out=tmp_path / "source", lr=0.02, **budget, **usual)
    tuned = offrl.finetune(source, algo=to, out=tmp_path / "tuned", steps=16, **usual)
    assert tuned.metrics["eval_return"].iloc[0] == source.metrics["eval_return"].iloc[-1]
    obs = np.random.default_rng(0).normal(size=(50, 2))
    np.testing.assert_array_equal(offrl.load_policy(tuned, 0).act(obs), offrl.load_policy(source).act(obs))
    assert tuned.summary()["updates"] > 0


@pytest.mark.parametrize(
    ("algo", "options", "message"),
    [
        ("cql", {"algo": "ppo"}, "cannot act with the networks of cql. Use one of: dqn, cql"),
        ("cql", {"algo": "td3"}, "td3 needs continuous actions"),
        ("bc", {"algo": "dqn"}, "Use one of: iql, ppo"),
        ("bc", {"algo": "bc"}, "data only"),
        ("bc", {"offline_fraction": 0.5}, "only from its own actions"),
    ],
)
def test_an_impossible_switch_says_what_would_work(train, data, tmp_path, algo, options, message):
    source = train("source", algo, data=data, updates=1, engine="eager")
    with pytest.raises(offrl.OffrlError, match=message):
        offrl.finetune(source, out=tmp_path / "tuned", env=Walk, steps=10, **options)


def test_too_few_steps_for_any_update_are_pointed_out(source, finetune):
    with pytest.warns(offrl.OffrlWarning, match="none is learned from"):
        assert finetune(source, steps=4).summary()["updates"] == 0
