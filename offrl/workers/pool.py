"""Sharing jobs out among workers, here or on a Ray cluster, and giving a lost worker's job to a new one."""

import ast
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from offrl.envs.make import has_text_keys
from offrl.errors import OffrlError, notify, whole_number
from offrl.workers.process import SECONDS_BETWEEN_LOOKS, Job, LocalWorker, Result, Worker
from offrl.workers.ray import Cluster, connected

ATTEMPTS = 3  # at a job whose worker dies


def plain(name: str, value: Any) -> Any:
    """An argument as a worker will get it."""

    def convert(part: Any) -> Any:
        if isinstance(part, os.PathLike):
            return os.fspath(part)
        if isinstance(part, np.generic):
            return part.item()
        raise OffrlError(
            f"Workers take plain values, and {name} holds a {type(part).__name__}. "
            "Name it by a path, an id, module:Id or module:function."
        )

    return json.loads(json.dumps(value, default=convert))


def sendable(env_args: Mapping[str, Any]) -> str:
    """As a Python literal, for `received`. JSON would make lists of tuples, and text of every key."""
    with suppress(SyntaxError, ValueError):
        if ast.literal_eval(text := repr(dict(env_args))) == env_args:
            return text
    sent = json.dumps(plain("env_args", env_args))
    if not has_text_keys(env_args):
        raise OffrlError("env_args has both keys that are not text and values that are not literals. Change either.")
    return sent


def received(env_args: str) -> dict[str, Any]:
    with suppress(ValueError):
        return dict(json.loads(env_args))
    return dict(ast.literal_eval(env_args))


@dataclass(frozen=True)
class Crew:
    size: int
    cluster: Cluster | None

    def work(
        self, task: str, jobs: Sequence[Job], folder: Path, stopping: threading.Event, watch: Callable[[int], None]
    ) -> list[Result]:
        """Each job's result. The jobs write in `folder`. `watch` is told now and then how many are over."""
        results: dict[int, Result] = {}
        waiting, failures = enumerate(jobs), []

        def keep_busy(worker: Worker) -> None:
            try:
                with closing(worker):
                    for number, job in waiting:
                        results[number] = _persist(worker, job, stopping)
            except Exception as error:  # not the job's fault, so the others would meet it too
                failures.append(error)
                stopping.set()

        with self.cluster.workers(task, folder) if self.cluster else nullcontext(lambda: LocalWorker(task)) as hire:
            # As daemons, so that a second Ctrl-C need not wait for them.
            threads = [threading.Thread(target=keep_busy, args=[hire()], daemon=True) for _ in jobs[: self.size]]
            for thread in threads:
                thread.start()
            for thread in threads:
                while thread.is_alive():
                    watch(len(results))
                    thread.join(SECONDS_BETWEEN_LOOKS)
        if failures:
            raise failures[0]
        ordered = [results[number] for number in range(len(jobs))]
        for note in dict.fromkeys(note for result in ordered for note in result.get("notes", ())):
            notify(note)
        return ordered


@contextmanager
def gather_crew(workers: int | None, ray: str | None, *, cpus: int = 1, gpus: int = 0) -> Iterator[Crew]:
    """By default, as many workers as fit, if each takes `cpus` and on a cluster `gpus`."""
    size = None if workers is None else whole_number("workers", workers)
    if ray is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        yield Crew(size or max(cores // cpus, 1), None)
        return
    with connected(ray, cpus, gpus) as cluster:
        yield Crew(size or cluster.room(), cluster)


def _persist(worker: Worker, job: Job, stopping: threading.Event) -> Result:
    for attempt in range(1, ATTEMPTS + 1):
        if stopping.is_set():
            return {"error": "It was stopped."}
        if "lost" not in (result := worker.run(job, stopping)):
            return result
        if attempt < ATTEMPTS and not stopping.is_set():
            notify(f"The worker on {job['path']} {result['lost']}. A new one goes on from what was saved.")
    advice = "Try it without workers to see why, or with fewer if memory is short."
    return {"error": f"{ATTEMPTS} workers died on it, and the last {result['lost']}. {advice}"}
