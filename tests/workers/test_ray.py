"""Sweeps and collection on a real Ray head and a second node."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import offrl
from benchmarks.cluster import LoopbackCluster, free_port, kill
from offrl import files
from offrl.workers import ray as ray_side
from offrl.workers.pool import open_pool
from tests.toys import weights_of
from tests.workflows.marked import ENV, finished_marks, marks_of

pytestmark = pytest.mark.xdist_group("ray")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OFFRL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.chdir(Path(__file__).parents[2])  # workers import the environment from here
        with LoopbackCluster() as cluster:
            yield cluster


@pytest.fixture
def losing_a_node(cluster, tmp_path, wait_until):
    """Calls a function, and kills the second node once an environment there has walked into the trap."""

    def call(function, *arguments, **options):
        node = cluster.add_node("second")
        (tmp_path / "trap").write_text("wait")

        def cut_power():
            try:
                wait_until((tmp_path / "sprung").exists)
            finally:
                kill(node)

        with ThreadPoolExecutor() as pool:
            cut = pool.submit(cut_power)
            result = function(*arguments, ray=cluster.address, workers=2, progress=False, **options)
        cut.result()
        return result

    return call


def test_a_run_on_a_lost_node_resumes_on_another_to_the_same_weights(losing_a_node, tmp_path):
    options = {"env": ENV, "env_args": {"folder": str(tmp_path), "at": 150, "node": "second"}, "steps": 200}
    options |= {"warmup": 50, "eval_every": 0, "checkpoint_every": 100, "hidden": [8]}
    result = losing_a_node(offrl.sweep, "dqn", out=tmp_path / "grid", seeds=2, **options)
    assert [run["status"] for run in result.runs] == ["finished"] * 2
    assert 80 < len(finished_marks(tmp_path)) < 80 + 20, "only the steps since the checkpoint were taken again"
    for run in result.runs:
        alone = offrl.train("dqn", out=tmp_path / "alone", seed=run["seed"], overwrite=True, progress=False, **options)
        assert weights_of(alone) == weights_of(offrl.open_run(run["path"]))


def test_a_lost_node_s_episodes_are_kept_and_none_comes_twice(losing_a_node, tmp_path):
    env_args = {"folder": tmp_path, "at": 53, "node": "second", "pause": 0.02}
    data = losing_a_node(offrl.collect, ENV, tmp_path / "d.zarr", 200, env_args=env_args)
    assert len(data) == 200
    assert sorted(marks_of(data)) == sorted(set(finished_marks(tmp_path))) == sorted(finished_marks(tmp_path))


def test_a_cluster_without_what_a_worker_needs_is_refused(cluster, tmp_path, monkeypatch):
    import ray

    ray.init(cluster.address)
    try:
        with pytest.raises(offrl.OffrlError, match="No node .* has 1 CPU and 1 GPU"), open_pool(None, "auto", gpus=1):
            pass
        with monkeypatch.context() as patch, pytest.raises(offrl.OffrlError, match="Install 9.9 there"):
            patch.setattr(ray_side, "version", lambda name: "9.9")
            offrl.collect(ENV, tmp_path / "d.h5", 10, ray="auto")
        assert ray.is_initialized() and not any(tmp_path.iterdir())
    finally:
        ray.shutdown()


def test_a_node_that_lacks_the_shared_folder_objects(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SECONDS_TO_APPEAR", 0)
    actor = ray_side._Actor("", ".")
    assert f"does not see {tmp_path}. Write to storage" in actor.find_problem(
        str(tmp_path / "token"), offrl.__version__
    )
    (tmp_path / "token").touch()
    assert actor.find_problem(str(tmp_path / "token"), offrl.__version__) is None


def test_no_cluster_and_no_ray_get_a_remedy_and_leave_nothing(tmp_path, monkeypatch):
    def refused(address, message):
        with pytest.raises(offrl.OffrlError, match=message):
            offrl.sweep("dqn", out=tmp_path / "grid", env="CartPole-v1", steps=9, ray=address)

    refused(f"127.0.0.1:{free_port()}", "Cannot reach a Ray cluster .* refused. Start one with `ray start --head`")
    refused("127.0.0.1", "takes the head node's HOST:PORT")
    monkeypatch.setitem(sys.modules, "ray", None)
    refused("auto", "pip install ray")
    assert not any(tmp_path.iterdir())


def test_a_lost_head_is_an_error_that_costs_no_episode(cluster, tmp_path, wait_until, monkeypatch):
    """The last test here, as it ends the cluster."""
    monkeypatch.setattr(ray_side, "PROBE_PAUSES", (0, 0.2))
    (tmp_path / "trap").write_text("wait")
    options = {"env_args": {"folder": tmp_path, "at": 23}, "progress": False}
    with ThreadPoolExecutor() as pool, pytest.raises(offrl.OffrlError, match="Ray head .* is gone.* waits in"):
        pool.submit(lambda: (wait_until((tmp_path / "sprung").exists), kill(cluster.head)))
        offrl.collect(ENV, tmp_path / "d.h5", 50, ray=cluster.address, workers=1, **options)
    data = offrl.collect(ENV, tmp_path / "d.h5", 50, workers=2, **options)
    assert len(data) == 50 and marks_of(data) == finished_marks(tmp_path)
