import time

import pytest

from offrl.envs import recorder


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
