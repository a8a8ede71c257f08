import subprocess
import sys

import pytest

import offrl
from tests.counting import counting_rows


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    """An old and a new store in each format, by file name."""
    folder = tmp_path_factory.mktemp("stores")
    return {
        f"{age}.{suffix}": offrl.from_arrays(folder / f"{age}.{suffix}", **counting_rows(lengths))
        for age, lengths in [("old", [5, 20]), ("new", [7, 30, 3])]
        for suffix in ("h5", "zarr")
    }


@pytest.fixture
def start():
    """Runs Python code in a process that moves blocks of `block` bytes."""
    processes = []

    def start(code, block=8 << 20):
        setup = f"import offrl; from offrl.data.buckets import client; client.BLOCK_BYTES = {block}"
        command = [sys.executable, "-c", f"{setup}; client.SILENCE_SECONDS = 60; {code}"]
        processes.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
