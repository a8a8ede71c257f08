import json
import pickle
import signal

import numpy as np
import pytest
import safetensors.torch
import torch
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn

import offrl
from offrl.nets import devices
from tests.counting import Counting
from tests.toys import SMALL, Walk, one_step_data, snapshot, weights_of


def adam_steps(run):
    return safetensors.torch.load(weights_of(run))["learner.q_optimizer.step"].item()


def test_the_budget_is_exact_whatever_the_logging(train, data):
    run = train(data=data, updates=5001, log_every=10_000)
    assert adam_steps(run) == run.summary()["updates"] == 5001
    assert run.metrics["updates"].tolist() == [5001]


@pytest.mark.parametrize(("epochs", "batch_size", "updates"), [(3, 10, 30), (1, 64, 2), (1.1, 10, 11)])
def test_epochs_are_shuffled_passes_over_the_rows(train, data, epochs, batch_size, updates):
    run = train(data=data, epochs=epochs, batch_size=batch_size)
    assert (adam_steps(run), run.settings["sampler"]) == (updates, "shuffle")


@pytest.mark.parametrize(("ratio", "every", "updates"), [(1, 1, 100), (0.25, 1, 25), (2.5, 7, 250), (0.07, 500, 7)])
def test_steps_after_the_warm_up_earn_updates_at_any_ratio(train, ratio, every, updates):
    run = train(env=Walk, steps=120, warmup=20, updates_per_step=ratio, train_every=every, buffer_size=30)
    assert (adam_steps(run), run.summary()["steps"]) == (updates, 120)


@pytest.mark.parametrize("sampler", ["uniform", "shuffle", "prioritized"])
def test_the_seed_alone_decides_the_result(train, data, sampler):
    options = {"data": data, "env": Walk, "updates": 150, "steps": 40, "sampler": sampler, "n_step": 2}
    state = torch.get_rng_state()
    quiet = train("quiet", **options, eval_every=0, log_every=1000)
    busy = train("busy", **options, eval_every=33, log_every=7, checkpoint_every=50)
    assert weights_of(quiet) == weights_of(busy) != weights_of(train("other", **options, eval_every=0, seed=1))
    assert torch.equal(torch.get_rng_state(), state)


def test_dqn_learns_online(train):
    run = train(env=Walk, steps=600, warmup=100, gamma=0.5, lr=0.01, normalize_obs=True)
    assert run.summary()["eval_return"] == 10


def test_the_run_folder_holds_settings_metrics_and_checkpoints(train, data, tmp_path):
    (tmp_path / "c.toml").write_text("lr = 0.5\ngamma = 0.8")
    options = {"config": tmp_path / "c.toml", "lr": 0.002, "log_every": 10, "eval_every": 20, "checkpoint_every": 10}
    run = train(data=data, env=Walk, updates=20, steps=20, **options)
    record = json.loads((run.path / "run.json").read_text())
    assert (record["mode"], record["engine"]) == ("offline-online", "tape")
    assert record["data"]["fingerprint"] == data.fingerprint
    assert (record["settings"]["lr"], record["settings"]["gamma"]) == (0.002, 0.8)
    assert run.metrics["clock"].tolist() == run.checkpoints == [0, 10, 20, 30, 40]
    assert run.metrics["eval_return"].notna().tolist() == [True, False, True, False, True]
    logged = ["loss", "q_mean", "epsilon", "train_return", "updates_per_second", "steps_per_second", "peak_memory_mb"]
    assert run.metrics[logged].iloc[-1].notna().all()
    assert {path.suffix for path in run.path.rglob("*") if path.is_file()} == {".json", ".csv", ".safetensors"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.toml", "d.h5", "run"]


def test_rotation_keeps_the_newest_checkpoints_and_the_best(train, tmp_path):
    """The data rewards the action that the environment rewards least, so the first policy is the best."""
    action, network = np.arange(100) % 3, nn.Linear(3, 3)
    network.load_state_dict({"weight": torch.zeros(3, 3), "bias": torch.tensor([0, 0, 0.01])})
    data = one_step_data(tmp_path / "d.h5", action=action, reward=-100.0 * action)
    options = {"eval_every": 20, "checkpoint_every": 10, "keep_checkpoints": 2, "gamma": 0, "normalize_obs": False}
    run = train(data=data, env=Walk, network=network, dueling=False, updates=60, **options)
    assert run.checkpoints == [0, 50, 60]
    assert [offrl.load_policy(run, which).act([50, 50, 50]) for which in ("best", "last", 50)] == [2, 0, 0]


def test_save_data_keeps_all_that_was_experienced(train, tmp_path):
    taken = []
    options = {"steps": 23, "warmup": 10, "buffer_size": 5, "eval_every": 0, "save_data": tmp_path / "seen.zarr"}
    train(env=lambda: Walk(on_step=taken.append), **options)
    rows = offrl.open_dataset(tmp_path / "seen.zarr").transitions(0, 23)
    assert rows["action"].tolist() == rows["reward"].tolist() == taken
    assert np.flatnonzero(rows["truncated"]).tolist() == [4, 9, 14, 19, 22]


@pytest.mark.parametrize("options", [{"engine": "tape"}, {"engine": "eager"}, {"sampler": "prioritized"}])
def test_a_diverging_run_stops_and_keeps_its_last_good_checkpoint(train, data, tmp_path, options):
    unstable = {
        "optimizer": "sgd",
        "lr": 10,
        "loss": "mse",
        "clip_grad_norm": 0,
        "clip_grad_value": 0,
        "activation": "tanh",
    }
    with pytest.raises(offrl.DivergedError, match=r"diverged after .* keeps checkpoint \d"):
        train(data=data, updates=1000, checkpoint_every=2, **unstable, **options)
    assert not offrl.open_run(tmp_path / "run").summary()["finished"]
    assert np.isfinite(offrl.load_policy(tmp_path / "run").q_values([50, 50, 50])).all()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_a_checkpoint_and_the_data_so_far(train, tmp_path, number):
    taken = []

    def on_step(action):
        taken.append(action)
        if len(taken) == 33:
            signal.raise_signal(number)

    with pytest.raises(KeyboardInterrupt, match="from checkpoint 33"):
        train(env=lambda: Walk(on_step=on_step), steps=999, warmup=10, eval_every=0, save_data=tmp_path / "seen.h5")
    assert adam_steps(offrl.open_run(tmp_path / "run")) == 23
    assert len(offrl.open_dataset(tmp_path / "seen.h5")) == 30  # the open episode waits in the checkpoint


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"network": nn.Linear(3, 9)}, r"network gives the shape \(2, 9\)"),
        ({"network": nn.Linear(4, 3)}, "network cannot take"),
        ({"network": nn.Linear}, "network must be an nn.Module"),
        ({"network": nn.GRU(3, 3)}, "network returns a tuple"),
        ({"network": "mlp"}, "network must be a class, module or function"),
        ({"optimizer": list}, "optimizer must be a torch.optim class"),
        ({"optimizer": lambda parameters: None}, "optimizer must be a torch.optim class"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "Pass the class, as in optimizer=SGD"),
        ({"loss": torch.outer}, "loss gives the shape"),
    ],
)
def test_an_unusable_part_is_refused_before_anything_is_written(train, data, tmp_path, options, message):
    before = snapshot(tmp_path)
    with pytest.raises(offrl.OffrlError, match=message):
        train("runs/a", data=data, updates=1, **options)
    assert snapshot(tmp_path) == before


def test_overwrite_replaces_a_run_but_only_once_the_new_one_can_start(train, data):
    before = snapshot(train(data=data, updates=2).path)
    with pytest.raises(offrl.OffrlError, match="engine"):
        train(data=data, updates=3, overwrite=True, engine="warp")
    assert snapshot(data.path.parent / "run") == before
    assert train(data=data, updates=3, overwrite=True).checkpoints == [0, 3]


def test_images_train_through_a_convolutional_network(train, tmp_path):
    action = np.arange(30) % 3
    images = np.broadcast_to(np.uint8(255) * np.eye(3, dtype=np.uint8)[action // 2, None, None], (30, 8, 8, 3))
    columns = {"obs": images, "next_obs": images, "action": action, "reward": action // 2 * 5.0}
    data = one_step_data(tmp_path / "d.h5", rows=30, space=Box(0, 255, (8, 8, 3), np.uint8), **columns)
    run = train(data=data, updates=100, gamma=0, lr=0.01, lr_end_factor=0, hidden="", threads=1)
    assert offrl.load_policy(run).q_values(images[:3]).diagonal() == pytest.approx([0, 0, 5], abs=0.5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
def test_a_gpu_run_matches_the_cpu_and_loads_without_a_gpu(train, data):
    options = {"data": data, "updates": 20, "normalize_obs": True}
    cpu, gpu = train("cpu", **options), train("gpu", device="cuda", **options)
    np.testing.assert_allclose(*(offrl.load_policy(run).q_values([40, 50, 60]) for run in (cpu, gpu)), atol=1e-3)
    tuned = offrl.finetune(gpu, out=gpu.path.parent / "tuned", env=Walk, steps=30, device="cuda", progress=False)
    assert (tuned.metrics["gpu_memory_mb"] > 0).all()


PPO = SMALL | {"rollout_steps": 4, "rollout_epochs": 1, "engine": "eager", "eval_every": 0, "checkpoint_every": 0}


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_ppo_takes_exactly_its_budget_of_true_steps_from_parallel_environments(tmp_path, mode):
    env = Counting if mode is None else SyncVectorEnv([Counting] * 4, autoreset_mode=mode)
    lanes = {"num_envs": 4} if mode is None else {}
    run = offrl.train("ppo", env=env, steps=39, out=tmp_path / "run", save_data=tmp_path / "d.h5", **lanes, **PPO)
    assert (run.summary()["steps"], run.settings["num_envs"]) == (39, 4)
    assert offrl.open_dataset(tmp_path / "d.h5").episodes["length"].tolist() == [3] * 12 + [1] * 3
    assert set(run.metrics["train_return"].dropna()) == {1 + 2 + 3}


def test_training_stops_at_the_first_evaluation_that_reaches_stop_return(train):
    run = train(env=Walk, steps=5000, warmup=20, gamma=0, lr=0.02, normalize_obs=True, eval_every=50, stop_return=10)
    *earlier, last = run.metrics["eval_return"].dropna()
    assert last == 10 > max(earlier) and run.summary()["finished"] and run.summary()["steps"] < 5000


def test_the_callback_and_tensorboard_get_the_rows_of_metrics(train, data):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    rows = []
    run = train(data=data, updates=30, log_every=10, engine="eager", tensorboard=True, callback=rows.append)
    logged = events.EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in logged] == [row["clock"] for row in rows] == [10, 20, 30]
    for losses in ([event.value for event in logged], [row["loss"] for row in rows]):
        assert losses == pytest.approx(run.metrics["loss"].tolist())


def test_a_warning_points_at_the_caller_s_line(train):
    with pytest.warns(offrl.OffrlWarning, match="nothing will be learned") as caught:
        train(env=Walk, steps=2, engine="eager")
    assert caught[0].filename.endswith("tests/conftest.py")


def test_a_policy_in_place_of_a_run_is_told_what_to_pass(train, data):
    with pytest.raises(offrl.OffrlError, match="a Run or a run folder's path, not Policy"):
        offrl.evaluate(offrl.load_policy(train(data=data, updates=1, engine="eager")))


def test_a_device_may_be_given_by_its_number(train, data, monkeypatch):
    resolve = devices.resolve_device
    monkeypatch.setattr(devices, "resolve_device", lambda name: resolve("cpu" if name == 0 else name))
    assert train(data=data, updates=1, engine="eager", device=0).summary()["device"] == "cpu"


def test_a_run_can_be_unpickled_in_another_folder(train, data, tmp_path, monkeypatch):
    train(data=data, updates=1, engine="eager")
    monkeypatch.chdir(tmp_path)
    saved = pickle.dumps(offrl.open_run("run"))
    monkeypatch.chdir(tmp_path.parent)
    assert pickle.loads(saved).summary()["updates"] == 1


def test_features_that_float32_would_blur_are_named(train, tmp_path):
    rising = np.linspace(0, 1, 20)
    constant = np.resize([0.3, 0.1 + 0.2], 20)  # the two differ in their last bit
    obs = np.column_stack([rising, 1.7e9 + 60 * rising, 1.7e9 + 1e6 * rising, constant, -4e12 + rising])
    data = offrl.from_arrays(tmp_path / "d.h5", obs=obs, action=[0, 1] * 10, reward=rising, terminated=[True] * 20)
    with pytest.warns(offrl.OffrlWarning, match=r'"obs\[1\]" and 1 more differ too little'):
        train(algo="bc", data=data, updates=1, engine="eager", normalize_obs=False)
