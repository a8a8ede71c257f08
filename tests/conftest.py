import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest

import offrl
from offrl.envs import recorder
from offrl.workflows.improve import candidates
from tests.s3_server import bucket, s3_server  # noqa: F401
from tests.toys import SMALL, one_step_data


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """No test touches the user's cache folder."""
    monkeypatch.setenv("OFFRL_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True, scope="session")
def ctrl_c_interrupts():
    """A shell starts background jobs with Ctrl-C ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["h5", "zarr"])
def store_path(request, tmp_path):
    """Where to put a store: the test runs once for each format."""
    return tmp_path / f"data.{request.param}"


@pytest.fixture(scope="session")
def samples():
    folder = Path(__file__).parents[2] / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip("the sample files that other software wrote are not in ../shared/samples")
    return folder


@pytest.fixture
def data(tmp_path):
    return one_step_data(tmp_path / "d.h5")


@pytest.fixture
def train(tmp_path):
    """Trains a small DQN into a folder of the given name."""
    usual = SMALL | {"checkpoint_every": 0, "updates_per_step": 1, "train_every": 1}
    return lambda name="run", algo="dqn", **options: offrl.train(algo, out=tmp_path / name, **(usual | options))


@pytest.fixture(autouse=True)
def usual_commits(monkeypatch):
    """Puts back what `marked.Marked` changes."""
    monkeypatch.setattr(recorder, "SECONDS_BETWEEN_COMMITS", recorder.SECONDS_BETWEEN_COMMITS)


@pytest.fixture
def wait_until():
    def wait(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.05)

    return wait


@pytest.fixture(scope="module")
def brief_improve():
    """`improve` takes the same steps, sooner."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(candidates, "DISCRETE", [replace(recipe, updates=400) for recipe in candidates.DISCRETE[:2]])
        patch.setattr("offrl.workflows.improve.steps.JUDGING_REFITS", 3)
        patch.setattr("offrl.estimators.network.FEWEST_UPDATES", 300)
        yield
