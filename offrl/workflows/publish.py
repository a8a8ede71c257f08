"""Publishing verifies a store or a finished run, and uploads it to a bucket."""

import os
from pathlib import Path
from typing import Any

from offrl import files
from offrl.data.buckets.fetch import fetch
from offrl.data.buckets.urls import Url, is_plain, parse
from offrl.data.checks.check import check
from offrl.data.dataset import Dataset, store_of
from offrl.data.open import STORE_SUFFIXES, is_store
from offrl.data.store.backend import backend_for
from offrl.data.store.journal import journal_path
from offrl.errors import OffrlError, notify
from offrl.files import PathLike
from offrl.progress import show_progress

MOST_NAMES_IN_A_NOTE = 10


def publish(src: Dataset | PathLike, url: str, *, overwrite: bool = False, progress: bool = True) -> dict[str, Any]:
    """Verify a store or a finished run, and upload it to `s3://BUCKET/NAME`. A store's NAME keeps its suffix.

    Readers see what was there before until all of it has arrived. If it is interrupted, call it again.
    Return the `url`, the `kind` (`"store"` or `"run"`), and the counts of `files` and `bytes`.
    """
    if not isinstance(src, Dataset | str | os.PathLike):
        raise OffrlError(f"src must be a store or a run, or its path, not {type(src).__name__}.")
    target = parse(url)
    from offrl.data.buckets import upload  # needs the extra

    source = store_of(src).origin if isinstance(src, Dataset) else fetch(src)
    path = source.path
    files.recover(path)
    with source.named_in_errors(), files.no_writer(path):
        kind = _find_kind(path, target)
        upload.check_free(target, path.is_dir(), overwrite)
        paths = _verified_run_files(path) if kind == "run" else _verified_store_files(path)

        size = sum(file.stat().st_size for file in paths.values())
        with show_progress("publish", size, progress) as report:
            if path.is_dir():
                upload.upload_folder(paths, target, overwrite, lambda sent: report(sent, "bytes"))
            else:
                upload.upload_file(path, target, overwrite, lambda sent: report(sent, "bytes"))
    return {"url": str(target), "kind": kind, "files": len(paths), "bytes": size}


def _find_kind(path: Path, target: Url) -> str:
    """Say whether `path` is a "run" or a "store". The URL must suit it, as readers tell the format by its end."""
    if not path.exists():
        raise OffrlError(f"{path} does not exist. Pass a store or a run folder.")
    is_named_like_a_store = target.name.lower().endswith(STORE_SUFFIXES)
    if (path / "run.json").is_file() or (path / "sweep.json").is_file():  # reading it as a run refuses a sweep
        if is_named_like_a_store:
            raise OffrlError(f"{path} is a run, and {target} is named like a store. Choose another name.")
        return "run"

    if not is_store(path):
        raise OffrlError(f"{path} is neither a store nor a run. Make a store of it with `offrl convert`.")
    if not (is_named_like_a_store and backend_for(Path(target.name)) is backend_for(path)):
        raise OffrlError(f"A published store keeps its format. End the URL in {path.suffix}, unlike {target}.")
    return "store"


def _verified_store_files(path: Path) -> dict[str, Path]:
    """Check a store, and return its files by their names in the bucket."""
    if journal_path(path.resolve()).exists():
        raise OffrlError(f"The last write to {path} was interrupted. Publish a copy, which `offrl convert` makes.")
    check(Dataset(path))
    return _visible_files(path) if path.is_dir() else {path.name: path}


def _verified_run_files(path: Path) -> dict[str, Path]:
    """Check that a run is finished and that its checkpoints load, and return its files by their names in the bucket."""
    from offrl.runs.checkpoints import Checkpoints  # imports torch, which stores do not need
    from offrl.runs.creating import RUN_FILE
    from offrl.runs.record import Record

    Record.read(path)
    checkpoints = Checkpoints(path)
    index = checkpoints.index()
    if not index.get("finished"):
        raise OffrlError(f"{path} is not finished. Finish it with `offrl resume`, and publish it then.")
    named = [checkpoints.find(name) for name in ("last", "best") if name in index]
    for number in {*named, *checkpoints.numbers()}:
        checkpoints.weights(number)

    found = _visible_files(path)
    others = [name for name in found if not RUN_FILE.fullmatch(name)]
    if others:
        listed = ", ".join(others[:MOST_NAMES_IN_A_NOTE])
        notify(f"Leaving out what is in {path} and is no part of the run: {listed}.")
    return {name: file for name, file in found.items() if RUN_FILE.fullmatch(name)}


def _visible_files(folder: Path) -> dict[str, Path]:
    """Return the files under `folder` by their relative names, without hidden ones, which are drafts and locks."""
    found: dict[str, Path] = {}
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for name in names:
            if not name.startswith("."):
                path = Path(parent, name)
                found[str(path.relative_to(folder))] = path

    for name in found:
        if not is_plain(name):
            raise OffrlError(f"{folder} holds {name!r}, which cannot be an object's name. Delete or rename it.")
    return dict(sorted(found.items()))
