"""A real Ray cluster that stays on loopback, for the sweep benchmark and the tests."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import psutil

OWN_SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),  # one for all clusters, as a process keeps the first that it reads
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # or the head reports that statistics are off
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # every process keeps to 127.0.0.1
}
# The `ray` command. With that last setting it would start no second node, and without it none on 127.0.0.1.
RAY = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER, services.get_node_ip_address = True, lambda address=None: "127.0.0.1"
main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class LoopbackCluster(ExitStack):
    """A head with one CPU. Within the block, this process has the settings and the token to join it."""

    def __enter__(self):
        with ExitStack() as undo:
            undo.push(self)
            self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            # A head that lacks this file asks the clouds' metadata services where it is, even with statistics off.
            (self._folder / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
            self.enter_context(patch.dict(os.environ, OWN_SETTINGS, RAY_TMPDIR=str(self._folder)))
            port = free_port()
            self.address = f"127.0.0.1:{port}"
            ports = [f"--port={port}"]
            if find_spec("grpc"):  # Ray then serves clients too, and its usual port may be taken
                ports.append(f"--ray-client-server-port={free_port()}")
            self.head = self._start("head", "--head", "--include-dashboard=false", *ports)
            undo.pop_all()
        return self

    def add_node(self, name):
        return self._start(name, f"--address={self.address}")

    def _start(self, name, *options):
        """Processes on the node can tell its name from the variable NODE."""
        command = [sys.executable, "-c", RAY, "start", "--block", "--disable-usage-stats", *options]
        command += ["--node-ip-address=127.0.0.1", "--num-cpus=1", "--object-store-memory=80000000"]
        command += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        own = {"HOME": str(self._folder), "NODE": name, "PYTHONUNBUFFERED": "1"}
        with (log := self._folder / f"{name}.log").open("w") as output:
            node = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | own, start_new_session=True)
        self.callback(kill, node)
        deadline = time.monotonic() + 120
        while "Ray runtime started" not in log.read_text():
            assert node.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        return node


def kill(node):
    """As a power cut would: every process of the node, with no time to save anything."""
    if node.returncode is None:
        processes = psutil.Process(node.pid).children(recursive=True)
        for process in psutil.process_iter():  # those whose parent has died are still in the node's session
            with suppress(ProcessLookupError):
                processes += [process] if os.getsid(process.pid) == node.pid else []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()
