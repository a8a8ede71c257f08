"""Workers can run on a Ray cluster. Ray only places them: an actor holds a node's resources and runs a `LocalWorker`.

Ray is an extra and slow to import, so `join_cluster` imports it and passes the module on as `ray`.
"""

import json
import logging
import math
import os
import socket
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from offrl import files
from offrl.errors import OffrlError, missing_extra, notify
from offrl.workers.jobs import Job, Result
from offrl.workers.process import POLL_SECONDS, LocalWorker, Worker

SECONDS_TO_CONNECT = 20
SECONDS_BEFORE_A_NOTE = 30
SECONDS_BETWEEN_PROBES = 3
PROBE_TIMEOUT = 5  # seconds
PROBE_PAUSES = (0, 1, 2)  # seconds before each try
_REMEDY = "Start one with `ray start --head`, and pass the address that it prints."


@dataclass(frozen=True)
class Cluster:
    """A connection to a Ray cluster, on which each worker reserves `cpus` and `gpus`."""

    ray: Any
    cpus: int
    gpus: int

    def capacity(self) -> int:
        """Count the workers that the living nodes have room for, and refuse if that is none."""
        needs = {"CPU": self.cpus}
        if self.gpus:
            needs["GPU"] = self.gpus

        count = 0
        for node in self.ray.nodes():
            if node["Alive"]:
                count += min(int(node["Resources"].get(name, 0) // need) for name, need in needs.items())
        if not count:
            listed = " and ".join(f"{need} {name}" for name, need in needs.items())
            raise OffrlError(
                f"No node of the Ray cluster has {listed} for a worker. "
                "Add one, or pass --workers to wait for the autoscaler."
            )
        return count

    @contextmanager
    def workers(self, function_name: str, count: int, folder: Path) -> Iterator[list[Worker]]:
        """Make `count` workers. Each will prove that its node sees this very `folder`, by finding a token in it."""
        # Two calls at a time, so that `stop` gets through during `run`.
        actor_class = self.ray.remote(num_cpus=self.cpus, num_gpus=self.gpus, max_concurrency=2)(_Actor)
        head = _HeadMonitor(self.ray.get_runtime_context().gcs_address)

        def start_actor() -> Any:
            return actor_class.remote(function_name, os.getcwd())

        with tempfile.NamedTemporaryFile(dir=folder.absolute(), prefix=".shared-") as token:
            yield [_RayWorker(self.ray, head, start_actor, token.name) for _ in range(count)]


@contextmanager
def join_cluster(address: str, cpus: int, gpus: int) -> Iterator[Cluster]:
    """Connect to the cluster at `address`. A program that has called `ray.init` itself keeps its connection."""
    try:
        import ray
    except ImportError:
        raise missing_extra("--ray needs Ray", "ray", "ray") from None
    if ray.is_initialized():
        yield Cluster(ray, cpus, gpus)
        return

    _connect(ray, address)
    try:
        yield Cluster(ray, cpus, gpus)
    finally:
        ray.shutdown()


def _connect(ray: Any, address: str) -> None:
    """Call `ray.init` in a thread that can be given up on, as it takes no timeout and tries for many minutes."""
    if address != "auto":
        _probe(address)
    errors: list[Exception] = []

    def init() -> None:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=init, daemon=True)
    with warnings.catch_warnings(action="ignore"):
        thread.start()
        thread.join(SECONDS_TO_CONNECT)
    if thread.is_alive():
        raise OffrlError(f"No Ray cluster answered at {address} in {SECONDS_TO_CONNECT} seconds. {_REMEDY}")
    if errors:
        raise OffrlError(_explain_refusal(ray, address, errors[0]))


def _explain_refusal(ray: Any, address: str, error: Exception) -> str:
    if isinstance(error, ray.exceptions.AuthenticationError):
        return (
            f"Cannot join a Ray cluster at {address}: if one is there, it does not accept this machine's token. Copy "
            "~/.ray/auth_token from its head, or set RAY_AUTH_MODE=disabled if it has none."
        )
    if address == "auto" and isinstance(error, ConnectionError):
        return f"No Ray cluster runs on this machine. {_REMEDY}"
    cause = " ".join(str(error).split())
    return f"Cannot join the Ray cluster at {address}. {cause}"


def _probe(address: str) -> None:
    """Refuse unless something listens at the head's `HOST:PORT`."""
    # A socket of our own, because Ray has no public health check, and its other calls block if the head is not there.
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=PROBE_TIMEOUT).close()
    except ValueError:
        raise OffrlError(f'--ray takes the head node\'s HOST:PORT, or auto, not "{address}".') from None
    except OSError as error:
        raise OffrlError(f"Cannot reach a Ray cluster at {address}: {error.strerror or error}. {_REMEDY}") from None


class _HeadMonitor:
    """Tells the workers whether the head is still there. Once it is gone, it stays so.

    They ask before each request, because one to a head that is gone blocks for a minute and then Ray ends this process.
    """

    def __init__(self, address: str) -> None:
        self._address = address
        self._lock = threading.Lock()
        self._seen_at = time.monotonic()
        self._is_gone = False

    def is_alive(self, max_age: float = 0) -> bool:
        """Probe the head, unless it answered within the last `max_age` seconds."""
        with self._lock:
            if self._is_gone:
                return False
            if time.monotonic() - self._seen_at < max_age:
                return True

            for pause in PROBE_PAUSES:
                time.sleep(pause)
                with suppress(OffrlError):
                    _probe(self._address)
                    self._seen_at = time.monotonic()
                    return True
            self._is_gone = True
            return False

    def check(self, max_age: float = 0) -> None:
        if not self.is_alive(max_age):
            raise OffrlError(f"The Ray head at {self._address} is gone. Repeat the command when a cluster is up.")


class _RayWorker:
    """Runs each job in an actor, which starts at the first job, and again after it was lost."""

    def __init__(self, ray: Any, head: _HeadMonitor, start_actor: Callable[[], Any], token: str) -> None:
        self._ray = ray
        self._head = head
        self._start_actor = start_actor
        self._token = token
        self._actor: Any = None

    def run(self, job: Job, stopping: threading.Event) -> Result:
        try:
            if self._actor is None and not self._start(stopping):
                return {"lost": "never started"}
            return self._run_in_actor(job, stopping)
        except self._ray.exceptions.RayError as error:
            self.close()
            self._head.check()
            if getattr(error, "actor_init_failed", False):
                cause = str(error).strip().splitlines()[-1]
                raise OffrlError(f"A Ray node cannot start offrl ({cause}). Install it on every node.") from None
            return {"lost": f"was lost to Ray ({type(error).__name__})"}

    def close(self) -> None:
        actor = self._actor
        self._actor = None
        if actor is not None and self._head.is_alive():
            self._ray.kill(actor)

    def _start(self, stopping: threading.Event) -> bool:
        """Wait for a place on a node, and check that node. Return False if it is stopped first."""
        self._head.check()
        self._actor = self._start_actor()
        note_at = time.monotonic() + SECONDS_BEFORE_A_NOTE
        answer = self._actor.find_problem.remote(self._token, version("offrl"))
        while not self._is_ready(answer):
            if stopping.is_set():
                return False
            if time.monotonic() > note_at:
                notify("A worker is waiting for room on the Ray cluster. See `ray status`.")
                note_at = math.inf

        problem = self._ray.get(answer)
        if problem:
            raise OffrlError(problem)
        return True

    def _run_in_actor(self, job: Job, stopping: threading.Event) -> Result:
        answer = self._actor.run.remote(json.dumps(job))
        was_told_to_stop = False
        while not self._is_ready(answer):
            if stopping.is_set() and not was_told_to_stop:
                self._actor.stop.remote()
                was_told_to_stop = True
        return dict(json.loads(self._ray.get(answer)))

    def _is_ready(self, answer: Any) -> bool:
        self._head.check(max_age=SECONDS_BETWEEN_PROBES)
        ready, _ = self._ray.wait([answer], timeout=POLL_SECONDS)
        return bool(ready)


class _Actor:
    """Lives on a node, and passes jobs on to a `LocalWorker` there. Jobs and results travel as JSON."""

    def __init__(self, function_name: str, working_folder: str) -> None:
        with suppress(OSError):  # only the user's own modules and files need it
            os.chdir(working_folder)
        self._worker = LocalWorker(function_name)
        self._stopping = threading.Event()

    def find_problem(self, token: str, expected_version: str) -> str | None:
        """Say why this node cannot take jobs, if it has another offrl or does not see the file `token`."""
        node = f"The Ray node {socket.gethostname()}"
        if version("offrl") != expected_version:
            return f"{node} has offrl {version('offrl')}. Install {expected_version} there, as here."
        if not files.wait_until(Path(token).exists):
            return f"{node} does not see {Path(token).parent}. Write to storage that every node mounts at that path."
        return None

    def run(self, job: str) -> str:
        return json.dumps(self._worker.run(json.loads(job), self._stopping))

    def stop(self) -> None:
        self._stopping.set()
