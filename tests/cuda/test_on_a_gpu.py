"""`make gpu` runs these."""

import numpy as np
import pytest
import torch
from torch import nn

import offrl
from examples.decision_transformer import DecisionTransformer
from examples.recurrent_dqn import RecurrentDQN
from offrl.data.dataset import store_of
from offrl.engines import cuda_graph
from offrl.engines.choose import choose_engine
from offrl.engines.cuda_graph import no_synchronizing
from offrl.engines.engine import Job
from offrl.models.acting.actor import Actor
from offrl.models.trial_inputs import example_inputs
from offrl.models.updater import Updater
from offrl.nets.uploads import Uploader
from offrl.replay.stream import Stream
from offrl.replay.table import map_store
from tests.gpu_cases import LEARNERS, assert_resident_equals_windows, awkward_data, model_and_settings
from tests.toys import SMALL, Drift, drift_data, weights_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
GPU = torch.device("cuda")


@pytest.fixture(params=["resident", "streamed"])
def either_way(request, monkeypatch):
    monkeypatch.setenv("OFFRL_GPU_DATA_GB", "0" if request.param == "streamed" else "1")


@pytest.mark.parametrize("case", LEARNERS)
def test_graphs_follow_eager_over_several_updates(case):
    means = []
    for engine in ("eager", "cuda-graph"):
        model, settings = model_and_settings(case)
        updater = Updater(model.to(GPU), settings, engine, 0)
        steps = min(updater.most_at_once, 2)
        inputs = {name: values[:steps] for name, values in example_inputs(model).items()}
        for variant in model.learner.VARIANTS * 3:
            updater.engine.run(inputs, [variant] * steps)
        means.append(updater.healthy_means(1.0))
    assert means[1] == pytest.approx(means[0], rel=1e-2, abs=1e-4)
    assert "fqe" in case or Actor(model, 1)._engine.name == "cuda-graph"


@pytest.mark.parametrize("engine", ["eager", "cuda-graph"])
def test_offline_rounds_never_wait_for_the_gpu(tmp_path, either_way, engine):
    model, settings = model_and_settings("td3bc")
    obs, ended = np.random.default_rng(0).uniform(-1, 1, (41, 3)).astype(np.float32), np.arange(40) == 39
    columns = {"obs": obs[:-1], "next_obs": obs[1:], "action": obs[1:, :2] + 1, "reward": obs[1:, 0]}
    data = offrl.from_arrays(tmp_path / "d.h5", **columns, terminated=ended, truncated=ended)
    updater = Updater(model.to(GPU), settings, engine, 0)
    stream = Stream(map_store(store_of(data)), model.needs(), settings.feed.sampling(0, 40), device=model.device)
    with no_synchronizing():
        for _ in range(5):
            updater.learn([stream], 8, 0.5)
    assert updater.updates == 40 and updater.healthy_means(1.0)["loss"] > 0


def test_windows_equal_the_hosts_bit_for_bit(store_path):
    assert_resident_equals_windows(awkward_data(store_path), GPU)


def test_a_loader_gives_the_cpus_batches(tmp_path, either_way):
    data = awkward_data(tmp_path / "d.h5")
    sides = [list(offrl.Loader(data, 16, 3, device=device, frame_stack=2).epoch()) for device in (GPU, "cpu")]
    assert sides[0][0].obs["image"].is_cuda
    for name in offrl.Batch.__slots__:
        fields = ([getattr(batch, name) for batch in side] for side in sides)
        torch.testing.assert_close(*fields, rtol=0, atol=0, check_device=False)


def test_uploads_stay_intact_while_the_gpu_is_behind():
    uploader, busy, sums = Uploader(GPU), torch.zeros(4096, 4096, device=GPU), []
    for i in range(30):
        block = uploader.send({"x": np.full(1 << 22, i, np.uint8)})["x"]
        torch.mm(busy, busy)
        sums.append(block.sum())
    assert torch.stack(sums).tolist() == [i << 22 for i in range(30)]


@pytest.mark.parametrize("algo", ["td3bc", "cql"])
def test_a_run_matches_the_cpu_and_repeats_itself(tmp_path, either_way, algo):
    options = {"data": drift_data(tmp_path / "d.h5", algo == "td3bc"), "updates": 30, **SMALL}
    cpu = offrl.train(algo, out=tmp_path / "cpu", **options)
    gpu, again = (offrl.train(algo, out=tmp_path / name, device="cuda", **options) for name in ("gpu", "again"))
    assert gpu.summary()["engine"] == "cuda-graph" and weights_of(gpu) == weights_of(again)
    np.testing.assert_allclose(gpu.metrics["loss"], cpu.metrics["loss"], rtol=1e-2)


def test_bfloat16_is_captured_and_stays_near_float32(tmp_path):
    options = SMALL | {"data": drift_data(tmp_path / "d.h5", True), "updates": 30, "hidden": [64, 64], "device": "cuda"}
    exact, rounded = (offrl.train("td3bc", out=tmp_path / name, precision=name, **options) for name in ("fp32", "bf16"))
    assert rounded.summary()["engine"] == "cuda-graph" and weights_of(rounded) != weights_of(exact)
    np.testing.assert_allclose(rounded.metrics["loss"], exact.metrics["loss"], rtol=0.1)


@pytest.mark.parametrize(("algo", "options"), [("dqn", {"warmup": 10, "sampler": "prioritized"}), ("ppo", {})])
def test_online_runs_use_graphs(tmp_path, algo, options):
    run = offrl.train(algo, env=Drift, steps=64, out=tmp_path / "run", device="cuda", **SMALL, **options)
    assert run.summary()["engine"] == "cuda-graph" and run.summary()["updates"] > 0


def test_a_step_that_needs_the_host_goes_to_eager_and_the_gpu_still_works():
    total, examples = torch.zeros(2, device=GPU), {"x": np.float32([[1, 2], [3, 5]])}
    for detour in (lambda x: x.cpu().cuda(), lambda x: x.new_tensor(x.tolist()), lambda x: x[x > 0]):
        job = Job(lambda inputs, _, detour=detour: total.add_(detour(inputs["x"])) * 1, [total], examples, most_steps=2)
        engine, reason = choose_engine("auto", job, GPU)
        assert engine.name == "eager" and reason
        assert engine.run(examples, [None, None]).tolist() == [[1, 2], [4, 7]]
        total.zero_()


def test_dropout_draws_new_numbers_at_each_replay():
    examples, dropout = {"x": np.ones((2, 256), np.float32)}, nn.Dropout()
    state = [torch.zeros(1, device=GPU)]
    job = Job(lambda inputs, _: dropout(inputs["x"]), state, examples, most_steps=2)
    first, second = choose_engine("cuda-graph", job, GPU)[0].run(examples, [None, None])
    assert (first != second).any()


def test_a_graph_draws_what_eager_does_from_the_same_seed():
    examples, state = {"x": np.ones((2, 256), np.float32)}, [torch.zeros(1, device=GPU)]
    job = Job(
        lambda inputs, _: torch.randn_like(inputs["x"]) + torch.rand_like(inputs["x"]), state, examples, most_steps=2
    )
    graph, eager = (
        choose_engine(name, job, GPU)[0].run(examples, [None] * 2, seed=7) for name in ("cuda-graph", "eager")
    )
    assert (graph == eager).all()


@pytest.mark.parametrize(("algo", "continuous"), [(DecisionTransformer, True), (RecurrentDQN, False)])
def test_the_examples_are_captured_and_repeat(tmp_path, algo, continuous):
    options = {"data": drift_data(tmp_path / "d.h5", continuous), "updates": 20, "env": lambda: Drift(continuous)}
    options |= {"device": "cuda", "engine": "cuda-graph", "eval_every": 10, **SMALL}
    first, second = (offrl.train(algo, out=tmp_path / name, **options).metrics for name in "ab")
    np.testing.assert_allclose(first["loss"], second["loss"], rtol=1e-3)
    assert first["eval_return"].count() == 3


def test_freeing_other_graphs_leaves_an_engine_working():
    weight = torch.randn(4096, 64, device=GPU)
    examples = {"x": np.random.default_rng(0).standard_normal((2, 64, 4096), np.float32)}
    job = Job(lambda inputs, _: inputs["x"] @ weight, [weight], examples, most_steps=2)
    kept = cuda_graph.CudaGraph(job, GPU)
    expected = kept.run(examples, [None, None])
    for _ in range(5):
        cuda_graph.CudaGraph(job, GPU)
    torch.cuda.empty_cache()
    np.testing.assert_array_equal(kept.run(examples, [None, None]), expected)


def test_a_capture_that_fails_gives_its_cause_and_the_gpu_still_works():
    total, examples = torch.zeros(2, device=GPU), {"x": np.float32([[1, 2], [3, 5]])}

    def step(inputs, _):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("the first cause")
        return total.add_(inputs["x"]) * 1

    engine, reason = choose_engine("auto", Job(step, [total], examples, most_steps=2), GPU)
    assert "the first cause" in reason and engine.run(examples, [None, None]).tolist() == [[1, 2], [4, 7]]


def test_training_leaves_the_callers_generator_alone(tmp_path):
    torch.cuda.manual_seed(123)
    before = torch.cuda.get_rng_state()
    for device in ("cpu", "cuda"):
        options = {"data": drift_data(tmp_path / f"{device}.h5"), "updates": 3, "engine": "eager", **SMALL}
        offrl.train("bc", out=tmp_path / device, device=device, **options)
        assert torch.equal(torch.cuda.get_rng_state(), before)


def test_a_torch_optimisers_state_moves_with_the_model(tmp_path):
    options = {"data": drift_data(tmp_path / "d.h5"), "env": Drift, "optimizer": torch.optim.AdamW, **SMALL}
    first = offrl.train("cql", out=tmp_path / "cpu", updates=3, **options)
    options = {"env": Drift, "steps": 40, "optimizer": torch.optim.AdamW, "progress": False}
    assert offrl.finetune(first, out=tmp_path / "gpu", device="cuda", **options).summary()["updates"] > 0
