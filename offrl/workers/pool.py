"""A worker pool shares jobs out among workers, here or on a Ray cluster, and gives a lost worker's job to a new one."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from offrl.errors import notify, whole_number
from offrl.workers.jobs import Job, JobFunction, Result
from offrl.workers.process import POLL_SECONDS, LocalWorker, Worker
from offrl.workers.ray import Cluster, join_cluster

ATTEMPTS = 3  # at a job whose worker dies


@dataclass(frozen=True)
class WorkerPool:
    """Runs up to `size` jobs at a time: on the `cluster`, or without one on this machine."""

    size: int
    cluster: Cluster | None

    def run(
        self,
        function: JobFunction,
        jobs: Sequence[Job],
        folder: Path,
        stopping: threading.Event,
        on_progress: Callable[[int], None],
    ) -> list[Result]:
        """Call `function` on each job in a worker, and return the results in the order of the jobs.

        The jobs write in `folder`. Once `stopping` is set, they save what they have and end. `on_progress` is told
        from time to time how many are over.
        """
        function_name = f"{function.__module__}:{function.__name__}"
        count = min(self.size, len(jobs))
        if self.cluster is None:
            local_workers = [LocalWorker(function_name) for _ in range(count)]
            results = _run_all(local_workers, jobs, stopping, on_progress)
        else:
            with self.cluster.workers(function_name, count, folder) as ray_workers:
                results = _run_all(ray_workers, jobs, stopping, on_progress)

        notes = [note for result in results for note in result.get("notes", ())]
        for note in dict.fromkeys(notes):
            notify(note)
        return results


@contextmanager
def open_pool(workers: int | None, ray: str | None, *, cpus: int = 1, gpus: int = 0) -> Iterator[WorkerPool]:
    """Open a pool on this machine, or on the Ray cluster at the address `ray`.

    By default it has as many workers as fit, if each takes `cpus` and on a cluster `gpus`.
    """
    size = None if workers is None else whole_number("workers", workers)
    if ray is None:
        yield WorkerPool(size or max(_usable_cores() // cpus, 1), cluster=None)
    else:
        with join_cluster(ray, cpus, gpus) as cluster:
            yield WorkerPool(size or cluster.capacity(), cluster)


def _usable_cores() -> int:
    # This is os.process_cpu_count(), which Python has only from 3.13.
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _run_all(
    workers: Sequence[Worker], jobs: Sequence[Job], stopping: threading.Event, on_progress: Callable[[int], None]
) -> list[Result]:
    """Give each worker a thread, which feeds it the next job that no other has taken."""
    waiting = enumerate(jobs)  # one iterator for all threads
    results: dict[int, Result] = {}
    failures: list[Exception] = []

    def feed(worker: Worker) -> None:
        try:
            with closing(worker):
                for number, job in waiting:
                    results[number] = _run_with_retries(worker, job, stopping)
        except Exception as error:  # not the job's fault, so the others would meet it too
            failures.append(error)
            stopping.set()

    # As daemons, so that a second Ctrl-C need not wait for them.
    threads = [threading.Thread(target=feed, args=[worker], daemon=True) for worker in workers]
    for thread in threads:
        thread.start()
    for thread in threads:
        while thread.is_alive():
            on_progress(len(results))
            thread.join(POLL_SECONDS)

    if failures:
        raise failures[0]
    return [results[number] for number in range(len(jobs))]


def _run_with_retries(worker: Worker, job: Job, stopping: threading.Event) -> Result:
    for attempt in range(1, ATTEMPTS + 1):
        if stopping.is_set():
            return {"error": "It was stopped."}
        result = worker.run(job, stopping)
        if "lost" not in result:
            return result
        if attempt < ATTEMPTS and not stopping.is_set():
            notify(f"The worker on {job['path']} {result['lost']}. A new one goes on from what was saved.")

    advice = "Try it without workers to see why, or with fewer if memory is short."
    return {"error": f"{ATTEMPTS} workers died on it, and the last {result['lost']}. {advice}"}
