import signal
from pathlib import Path

import pytest

from tests.s3_server import bucket, s3_server  # noqa: F401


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
