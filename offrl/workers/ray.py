"""Workers on a Ray cluster. Ray only places them: an actor holds a node's resources and runs a `LocalWorker` there."""

import json
import logging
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
from offrl.workers.process import SECONDS_BETWEEN_LOOKS, Job, LocalWorker, Result, Worker

SECONDS_TO_CONNECT = 20
SECONDS_BEFORE_A_NOTE = 30
SECONDS_BETWEEN_KNOCKS = 3
KNOCK_PAUSES = (0, 1, 2)  # seconds before each try
_REMEDY = "Start one with `ray start --head`, and pass the address that it prints."


@dataclass(frozen=True)
class Cluster:
    ray: Any
    cpus: int  # for each worker
    gpus: int

    def room(self) -> int:
        """For how many workers."""
        needs = {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})
        nodes = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        if count := sum(min(int(node.get(name, 0) // need) for name, need in needs.items()) for node in nodes):
            return count
        raise OffrlError(
            f"No node of the Ray cluster has {' and '.join(f'{need} {name}' for name, need in needs.items())} "
            "for a worker. Add one, or pass --workers to wait for the autoscaler."
        )

    @contextmanager
    def workers(self, task: str, folder: Path) -> Iterator[Callable[[], Worker]]:
        """A way to make workers, each of which proves that its node sees this very `folder`."""
        host = self.ray.remote(num_cpus=self.cpus, num_gpus=self.gpus, max_concurrency=2)(_Host)
        head = _Head(self.ray.get_runtime_context().gcs_address)
        with tempfile.NamedTemporaryFile(dir=folder.absolute(), prefix=".shared-") as token:
            yield lambda: _RayWorker(self.ray, head, lambda: host.remote(task, os.getcwd()), token.name)


@contextmanager
def connected(address: str, cpus: int, gpus: int) -> Iterator[Cluster]:
    """A program that has called `ray.init` itself keeps its connection."""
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
    """Left to itself, Ray tries for many minutes."""
    if address != "auto":
        _knock(address)
    errors: list[Exception] = []

    def connect() -> None:
        try:
            ray.init(address, logging_level=logging.ERROR)
        except Exception as error:
            errors.append(error)

    with warnings.catch_warnings(action="ignore"):
        (thread := threading.Thread(target=connect, daemon=True)).start()
        thread.join(SECONDS_TO_CONNECT)
    if thread.is_alive():
        raise OffrlError(f"No Ray cluster answered at {address} in {SECONDS_TO_CONNECT} seconds. {_REMEDY}")
    if errors and type(errors[0]).__name__ == "AuthenticationError":
        raise OffrlError(
            f"Cannot join a Ray cluster at {address}: if one is there, it does not accept this machine's token. Copy "
            "~/.ray/auth_token from its head, or set RAY_AUTH_MODE=disabled if it has none."
        )
    if errors and address == "auto" and isinstance(errors[0], ConnectionError):
        raise OffrlError(f"No Ray cluster runs on this machine. {_REMEDY}")
    if errors:
        raise OffrlError(f"Cannot join the Ray cluster at {address}. {' '.join(str(errors[0]).split())}")


def _knock(address: str) -> None:
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.path:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=5).close()
    except ValueError:
        raise OffrlError(f'--ray takes the head node\'s HOST:PORT, or auto, not "{address}".') from None
    except OSError as error:
        raise OffrlError(f"Cannot reach a Ray cluster at {address}: {error.strerror or error}. {_REMEDY}") from None


class _Head:
    """A request to a head that is gone blocks for a minute, and then Ray ends this process. So ask first."""

    def __init__(self, address: str) -> None:
        self._address, self._lock = address, threading.Lock()
        self._seen_at, self._is_gone = time.monotonic(), False

    def is_there(self, seconds_ago: float = 0) -> bool:
        with self._lock:
            for pause in () if self._is_gone or time.monotonic() - self._seen_at < seconds_ago else KNOCK_PAUSES:
                time.sleep(pause)
                self._is_gone = True
                with suppress(OffrlError):
                    _knock(self._address)
                    self._seen_at, self._is_gone = time.monotonic(), False
                    break
            return not self._is_gone

    def check(self, seconds_ago: float = 0) -> None:
        if not self.is_there(seconds_ago):
            raise OffrlError(f"The Ray head at {self._address} is gone. Repeat the command when a cluster is up.")


class _RayWorker:
    def __init__(self, ray: Any, head: _Head, start: Callable[[], Any], token: str) -> None:
        self._ray, self._head, self._start, self._token = ray, head, start, token
        self._host: Any = None

    def run(self, job: Job, stopping: threading.Event) -> Result:
        try:
            if self._host is None and not self._settle(stopping):
                return {"lost": "never started"}
            answer, was_told = self._host.run.remote(json.dumps(job)), False
            while not self._is_ready(answer):
                if stopping.is_set() and not was_told:
                    self._host.stop.remote()
                    was_told = True
            return dict(json.loads(self._ray.get(answer)))
        except self._ray.exceptions.RayError as error:
            self.close()
            self._head.check()
            if getattr(error, "actor_init_failed", False):
                cause = str(error).strip().splitlines()[-1]
                raise OffrlError(f"A Ray node cannot start offrl ({cause}). Install it on every node.") from None
            return {"lost": f"was lost to Ray ({type(error).__name__})"}

    def _settle(self, stopping: threading.Event) -> bool:
        """Wait for a place on a node, and check that node."""
        self._head.check()
        self._host, note_at = self._start(), time.monotonic() + SECONDS_BEFORE_A_NOTE
        answer = self._host.objection.remote(self._token, version("offrl"))
        while not self._is_ready(answer):
            if stopping.is_set():
                return False
            if time.monotonic() > note_at:
                notify("A worker is waiting for room on the Ray cluster. See `ray status`.")
                note_at = float("inf")
        if objection := self._ray.get(answer):
            raise OffrlError(objection)
        return True

    def _is_ready(self, answer: Any) -> bool:
        self._head.check(SECONDS_BETWEEN_KNOCKS)
        return bool(self._ray.wait([answer], timeout=SECONDS_BETWEEN_LOOKS)[0])

    def close(self) -> None:
        host, self._host = self._host, None
        if host is not None and self._head.is_there():
            self._ray.kill(host)


class _Host:
    """The actor."""

    def __init__(self, task: str, working_folder: str) -> None:
        with suppress(OSError):  # only the user's own modules and files need it
            os.chdir(working_folder)
        self._worker, self._stopping = LocalWorker(task), threading.Event()

    def objection(self, token: str, expected: str) -> str | None:
        node = f"The Ray node {socket.gethostname()}"
        if version("offrl") != expected:
            return f"{node} has offrl {version('offrl')}. Install {expected} there, as here."
        if not files.comes_true(Path(token).exists):
            return f"{node} does not see {Path(token).parent}. Write to storage that every node mounts at that path."
        return None

    def run(self, job: str) -> str:
        return json.dumps(self._worker.run(json.loads(job), self._stopping))

    def stop(self) -> None:
        self._stopping.set()
