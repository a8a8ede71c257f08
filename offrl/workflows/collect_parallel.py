"""Collects on several workers. Each fills a store of its own, called a part, and one commit joins the parts.

The parts lie in a folder beside the store, with a manifest from which a command that was killed can be finished.
"""

import hashlib
import json
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from offrl import files
from offrl.data.store.copying import stored_blocks
from offrl.data.store.reader import Store, parts_folder
from offrl.data.store.writer import Writer
from offrl.envs.recorder import SECONDS_BETWEEN_COMMITS
from offrl.errors import OffrlError, notify
from offrl.interrupts import deferred_interrupts
from offrl.progress import Report, show_progress
from offrl.seeds import derive_seed
from offrl.workers.jobs import Job, JobFunction, Result
from offrl.workers.pool import WorkerPool

MANIFEST = "collect.json"
ROWS_TO_COMPARE = 100


class _Manifest(TypedDict):
    """Says what was asked for, and how it is shared out."""

    request: dict[str, Any]
    shares: list[dict[str, int]]  # each part's `steps` and `seed`
    mark: str  # goes into the store's provenance, where it shows that these parts have been joined


class _PartNotVisibleError(OffrlError):
    """A finished part does not show all its rows on this machine, so the parts may hold more than they seem to."""


def collect_in_parts(
    pool: WorkerPool,
    fill_part: JobFunction,
    out: Path,
    request: dict[str, Any],
    root_seed: int,
    writer_options: dict[str, Any],
    progress: bool,
) -> int:
    """Have the pool fill the parts, join them into `out`, and return how many rows that gained.

    `request` holds arguments of `collect`, as plain values. Each job is that request, with one part's share and `path`.
    """
    folder = parts_folder(out)
    steps = request["steps"]
    with files.sole_writer(folder), deferred_interrupts() as stopping:
        manifest = _unfinished_manifest(folder, out, request)
        if manifest is None:
            manifest = _create_folder(folder, request, root_seed, count=min(pool.size, steps))
        shares = manifest["shares"]
        parts = [folder.absolute() / f"{number}{out.suffix}" for number in range(len(shares))]
        jobs = [request | share | {"path": str(part)} for part, share in zip(parts, shares, strict=True)]

        try:
            with files.sole_writer(out), show_progress("collect", steps, progress) as report:
                results = pool.run(fill_part, jobs, folder, stopping, _row_reporter(parts, report))
                report(_count_rows(parts), "")
            for job, result in zip(jobs, results, strict=True):
                if "error" not in result:
                    _await_part(job)
        except OffrlError as error:
            if not _count_rows(parts) and not isinstance(error, _PartNotVisibleError):
                files.discard(folder)
                raise
            raise OffrlError(f"{error} What was collected waits in {folder}: repeat the command to finish.") from None

        stores = [Store(part) for part in parts if part.exists()]
        _warn_of_equal_parts(stores)
        source = {"seed": request["seed"], "workers": len(parts), "parts": manifest["mark"]}
        rows = _join(stores, out, source, writer_options)
        files.discard(folder)

    if not stopping.is_set():
        _raise_if_any_failed(results, out, rows)
    return rows


def _create_folder(folder: Path, request: dict[str, Any], root_seed: int, count: int) -> _Manifest:
    """Divide the steps into `count` shares, and make the parts' folder with a manifest of them."""
    steps_each, remainder = divmod(request["steps"], count)
    shares = []
    for number in range(count):
        steps = steps_each + 1 if number < remainder else steps_each
        shares.append({"steps": steps, "seed": derive_seed(root_seed, "worker", number)})

    manifest = _Manifest(request=request, shares=shares, mark=uuid.uuid4().hex)
    with files.drafting(folder) as draft:
        draft.mkdir()
        files.write_json(draft / MANIFEST, manifest)
    return manifest


def _unfinished_manifest(folder: Path, out: Path, request: dict[str, Any]) -> _Manifest | None:
    """Return the manifest of a command like this one that was killed, if it left episodes that `out` does not have."""
    if not folder.exists():
        return None
    try:
        manifest: _Manifest = json.loads((folder / MANIFEST).read_bytes())
        earlier = manifest["request"]
        mark = manifest["mark"]
    except (OSError, ValueError, KeyError, TypeError):
        raise OffrlError(f"Workers collect into {folder}, and something else has that name. Move it away.") from None
    if _was_joined(mark, out):
        return None

    changed = [name for name in request if earlier.get(name) != request[name]]
    if not changed:
        return manifest
    if any(folder.glob(f"[0-9]*{out.suffix}")):
        raise OffrlError(
            f"{folder} holds the episodes of an unfinished collection with {changed[0]}={earlier.get(changed[0])}. "
            "Repeat that command to finish it, or move the folder away."
        )
    return None


def _was_joined(mark: str, out: Path) -> bool:
    try:
        provenance = Store(out).header.provenance
    except OffrlError:
        return False
    return any(source.get("parts") == mark for source in provenance)


def _count_rows(parts: list[Path]) -> int:
    return sum(Store(part).header.rows for part in parts if part.exists())


def _await_part(job: Job) -> None:
    """Wait until this machine sees all rows of a finished job. Until then, its part must not be joined and deleted."""
    part = Path(job["path"])
    if not files.wait_until(lambda: _count_rows([part]) == job["steps"]):
        raise _PartNotVisibleError(f"A worker has finished {part}, and this machine does not see all of it.")


def _row_reporter(parts: list[Path], report: Report) -> Callable[[int], None]:
    """Make the pool's progress callback. It counts the parts' rows, no more often than they are committed."""
    due = 0.0

    def on_progress(finished_jobs: int) -> None:
        nonlocal due
        if time.monotonic() >= due and finished_jobs < len(parts):
            with suppress(OffrlError, OSError):  # the join will tell if it matters
                report(_count_rows(parts), "")
            due = time.monotonic() + SECONDS_BETWEEN_COMMITS

    return on_progress


def _warn_of_equal_parts(parts: list[Store]) -> None:
    digests = [_digest_first_rows(part) for part in parts if part.header.rows >= ROWS_TO_COMPARE]
    if len(set(digests)) < len(digests):
        notify(
            f"Two workers began with the same {ROWS_TO_COMPARE} transitions. If the policy or the environment seeds a "
            "generator of its own, every worker has that seed: draw from numpy.random or random instead."
        )


def _digest_first_rows(part: Store) -> bytes:
    digest = hashlib.sha256()
    for name in part.header.schema.row_types():
        digest.update(part.read(name, 0, ROWS_TO_COMPARE).tobytes())
    return digest.digest()


def _join(parts: list[Store], out: Path, source: dict[str, Any], writer_options: dict[str, Any]) -> int:
    """Copy the parts into `out` in one commit, and return their rows. `source` adds to the first one's provenance."""
    if not parts:
        return 0
    first = parts[0].header
    rows = sum(part.header.rows for part in parts)
    source = first.provenance[0] | source
    source.pop("first_row", None)

    try:
        with Writer(out, first.schema, source=source, expected_rows=rows, env=first.env, **writer_options) as writer:
            for part in parts:
                if part.header.schema != first.schema:
                    raise OffrlError(f"{part.path} has other spaces or columns than {parts[0].path}.")
                for block in stored_blocks(part):
                    writer.append(*block)
            writer.commit()
    except OffrlError as error:
        raise OffrlError(f"{error} The new episodes wait in {parts[0].path.parent}.") from None
    return rows


def _raise_if_any_failed(results: list[Result], out: Path, rows: int) -> None:
    errors = [result["error"] for result in results if "error" in result]
    if not errors:
        return
    failure = f"{len(errors)} of {len(results)} shares of the steps failed: {errors[0].rstrip('.')}."
    if not rows:
        raise OffrlError(f"{failure} Nothing was collected.")
    raise OffrlError(f"{failure} {out} keeps the {rows:,} transitions collected. Add to it with --append.")
