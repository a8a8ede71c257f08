"""Making a run folder, so that a start that fails costs nothing that was there."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from offrl import files
from offrl.data.store.journal import journal_path
from offrl.data.store.writer import check_outside_stores
from offrl.errors import OffrlError
from offrl.files import PathLike
from offrl.runs.checkpoints import Checkpoints
from offrl.runs.metrics import has_progress
from offrl.runs.record import Record

OWN_ENTRIES = ("estimates.json", "run.json", "metrics.csv", "checkpoints", "tensorboard", ".DS_Store")
RUN_FILE = re.compile(  # of a finished run
    r"run\.json|estimates\.json|metrics\.csv|tensorboard/events\.out\.tfevents[^/]*"
    r"|checkpoints/(index\.json|features\.json|\d+/(checkpoint\.json|weights\.safetensors))"
)
LEFTOVERS = (".draft", ".draft-journal", ".lock", ".replaced")  # of the hidden files that a killed writer leaves


def check_out(out: Path, overwrite: bool, save_data: PathLike | None = None) -> None:
    """Refuse a folder that a new run may not be written to.

    It must be missing or empty, or with `overwrite` hold a run and at most the store `save_data`.
    """
    check_outside_stores(out)
    if Path.cwd().is_relative_to(out.resolve()):  # a run folder is put in place by renaming
        raise OffrlError(f"The run folder cannot be {out}, because you are working in it. Name a new folder.")
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return

    if not overwrite:
        raise OffrlError(f"{out} exists. Choose another name, or pass --overwrite to replace it.")
    if not (out / "run.json").is_file():
        raise OffrlError(f"{out} is not a run folder, so offrl will not replace it. Choose another name.")
    store = None if save_data is None else Path(save_data).resolve()
    for path in sorted(out.iterdir()):
        if path.name not in OWN_ENTRIES and not _is_replaceable(path, store):
            raise OffrlError(f"Replacing {out} would delete {path}. Move that away, or choose another name.")


def _is_replaceable(path: Path, store: Path | None) -> bool:
    """Say whether `path` is a killed writer's leftover, `store` or its journal, or a folder with only those."""
    if path.name.startswith(".") and path.suffix in LEFTOVERS:
        return True
    if store is None:
        return False
    if path.resolve() in (store, journal_path(store)):
        return True
    leads_to_store = path.is_dir() and store.is_relative_to(path.resolve())
    return leads_to_store and all(_is_replaceable(child, store) for child in path.iterdir())


@contextmanager
def new_folder(record: Record, out: Path, overwrite: bool) -> Iterator[None]:
    """Make `out`, whose sole writer the caller is.

    A run that was there waits under a hidden name until `drop_previous`, and an error before then puts it back.
    With no such run, an error before any progress leaves no folder.
    """
    save_data = record.save_data["path"] if record.save_data else None
    check_out(out, overwrite, save_data)

    out = out.resolve()
    draft = files.beside(out, "draft")
    files.remove(draft)
    draft.mkdir()
    record.write(draft)

    drop_previous(out)
    previous = files.beside(out, "previous")
    if (out / "run.json").exists() and not previous.exists():  # else a killed start has set one aside already
        out.rename(previous)
    try:
        files.publish(draft, out)
        yield
    except BaseException:
        _undo_failed_start(out, previous)
        raise


def _undo_failed_start(out: Path, previous: Path) -> None:
    if _has_trained(out):
        return
    if previous.exists():
        files.discard(out)
        previous.rename(out)
    elif not has_progress(out):
        files.discard(out)


def drop_previous(out: Path) -> None:
    """Delete the run that `out` replaced, if `out` has a checkpoint worth keeping."""
    previous = files.beside(out.resolve(), "previous")
    if previous.exists() and _has_trained(out):
        files.discard(previous)


def _has_trained(out: Path) -> bool:
    """Say whether the run has finished, or has a checkpoint later than its start."""
    try:
        index = Checkpoints(out).index()
    except OffrlError:
        return False
    return bool(index.get("last") or index.get("finished"))
