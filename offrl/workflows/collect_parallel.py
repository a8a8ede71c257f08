"""Collecting on several workers. Each fills a store of its own, a part, and one commit joins the parts."""

import hashlib
import json
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from offrl import files
from offrl.data.store.copying import stored_blocks
from offrl.data.store.reader import Store, parts_folder
from offrl.data.store.writer import Writer
from offrl.envs.recorder import SECONDS_BETWEEN_COMMITS
from offrl.errors import OffrlError, notify
from offrl.interrupts import deferred_interrupts
from offrl.progress import Report, show_progress
from offrl.seeds import derive_seed
from offrl.workers.pool import Crew

PLAN = "collect.json"
ROWS_TO_COMPARE = 100


class _UnseenError(OffrlError):
    """The parts may hold more than they show."""


def collect_spread(
    crew: Crew, out: Path, request: dict[str, Any], stream: int, storing: dict[str, Any], progress: bool
) -> int:
    """Returns how many rows `out` gained. `request` holds arguments of `collect`, and `storing` those of `Writer`."""
    folder, steps = parts_folder(out), request["steps"]
    with files.sole_writer(folder), deferred_interrupts() as stopping:
        plan = _unfinished(folder, out, request) or _begin(folder, request, stream, min(crew.size, steps))
        parts = [folder.absolute() / f"{number}{out.suffix}" for number in range(len(plan["shares"]))]
        jobs = [request | share | {"path": str(part)} for part, share in zip(parts, plan["shares"], strict=True)]
        try:
            with files.sole_writer(out), show_progress("collect", steps, progress) as report:
                results = crew.work("offrl.workflows.collect:fill_part", jobs, folder, stopping, _watch(parts, report))
                report(_rows(parts), "")
            for part, job, result in zip(parts, jobs, results, strict=True):
                if "error" not in result:
                    _await_part(part, job["steps"])
        except OffrlError as error:
            if not _rows(parts) and not isinstance(error, _UnseenError):
                files.discard(folder)
                raise
            raise OffrlError(f"{error} What was collected waits in {folder}: repeat the command to finish.") from None
        source = {"seed": request["seed"], "workers": len(parts), "parts": plan["mark"]}
        stores = [Store(part) for part in parts if part.exists()]
        _tell_of_twins(stores)
        rows = _join(stores, out, source, storing)
        files.discard(folder)
    _raise_failure(results, out, rows, stopping)
    return rows


def _begin(folder: Path, request: dict[str, Any], stream: int, count: int) -> dict[str, Any]:
    each, more = divmod(request["steps"], count)
    shares = [{"steps": each + (i < more), "seed": derive_seed(stream, "worker", i)} for i in range(count)]
    plan = {"request": request, "shares": shares, "mark": uuid.uuid4().hex}
    with files.drafting(folder) as draft:
        draft.mkdir()
        files.write_json(draft / PLAN, plan)
    return plan


def _unfinished(folder: Path, out: Path, request: dict[str, Any]) -> dict[str, Any] | None:
    """The plan of a command like this one that was killed, if it left episodes that `out` does not have."""
    if not folder.exists():
        return None
    try:
        plan = json.loads((folder / PLAN).read_bytes())
        before, mark = plan["request"], plan["mark"]
    except (OSError, ValueError, KeyError, TypeError):
        raise OffrlError(f"Workers collect into {folder}, and something else has that name. Move it away.") from None
    with suppress(OffrlError):
        if any(origin.get("parts") == mark for origin in Store(out).header.provenance):
            return None
    if changed := [name for name in request if before.get(name) != request[name]]:
        if not any(folder.glob(f"[0-9]*{out.suffix}")):
            return None
        raise OffrlError(
            f"{folder} holds the episodes of an unfinished collection with {changed[0]}={before.get(changed[0])}. "
            "Repeat that command to finish it, or move the folder away."
        )
    return dict(plan)


def _rows(parts: list[Path]) -> int:
    return sum(Store(part).header.rows for part in parts if part.exists())


def _await_part(part: Path, rows: int) -> None:
    """One that does not show all of its rows here yet must not be joined and deleted."""
    if not files.comes_true(lambda: _rows([part]) == rows):
        raise _UnseenError(f"A worker has finished {part}, and this machine does not see all of it.")


def _watch(parts: list[Path], report: Report) -> Callable[[int], None]:
    due = 0.0

    def watch(finished: int) -> None:
        nonlocal due
        if time.monotonic() >= due and finished < len(parts):
            with suppress(OffrlError, OSError):  # the join will tell if it matters
                report(_rows(parts), "")
            due = time.monotonic() + SECONDS_BETWEEN_COMMITS

    return watch


def _tell_of_twins(parts: list[Store]) -> None:
    def beginning(part: Store) -> bytes:
        columns = (part.read(name, 0, ROWS_TO_COMPARE) for name in part.header.schema.row_types())
        return hashlib.sha256(b"".join(column.tobytes() for column in columns)).digest()

    beginnings = [beginning(part) for part in parts if part.header.rows >= ROWS_TO_COMPARE]
    if len(set(beginnings)) < len(beginnings):
        notify(
            f"Two workers began with the same {ROWS_TO_COMPARE} transitions. If the policy or the environment seeds a "
            "generator of its own, every worker has that seed: draw from numpy.random or random instead."
        )


def _join(parts: list[Store], out: Path, source: dict[str, Any], storing: dict[str, Any]) -> int:
    if not parts:
        return 0
    first, rows = parts[0].header, sum(part.header.rows for part in parts)
    source = {name: value for name, value in first.provenance[0].items() if name != "first_row"} | source
    try:
        with Writer(out, first.schema, source=source, expected_rows=rows, env=first.env, **storing) as writer:
            for part in parts:
                if part.header.schema != first.schema:
                    raise OffrlError(f"{part.path} has other spaces or columns than {parts[0].path}.")
                for block in stored_blocks(part):
                    writer.append(*block)
            writer.commit()
    except OffrlError as error:
        raise OffrlError(f"{error} The new episodes wait in {parts[0].path.parent}.") from None
    return rows


def _raise_failure(results: list[dict[str, Any]], out: Path, rows: int, stopping: threading.Event) -> None:
    errors = [result["error"] for result in results if "error" in result]
    if errors and not stopping.is_set():
        kept = (
            f" {out} keeps the {rows:,} transitions collected. Add to it with --append."
            if rows
            else " Nothing was collected."
        )
        raise OffrlError(f"{len(errors)} of {len(results)} shares of the steps failed: {errors[0].rstrip('.')}.{kept}")
