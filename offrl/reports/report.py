"""Sorting the sources into runs and datasets, and writing the page."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeAlias

from offrl import files
from offrl.data.dataset import Dataset
from offrl.data.location import Location
from offrl.data.open import find_location, open_to_look
from offrl.data.store.writer import check_outside_stores
from offrl.errors import OffrlError
from offrl.files import PathLike
from offrl.reports.datasets import dataset_section
from offrl.reports.markup import Section, counted
from offrl.reports.page import page

Subject: TypeAlias = Dataset | PathLike


def report(sources: Subject | Iterable[Subject], out: PathLike, *, overwrite: bool = False) -> Path:
    """Write one HTML file that needs no network and no script, and return its path.

    A source is a run, a dataset, or a folder, which stands for all runs under it. Each can be a URL.
    """
    files.check_writable(out)
    out = Path(out)
    _check_out(out, overwrite)
    runs, data = _sorted(sources)
    for path in data:
        files.check_apart(out, path)
    datasets = [open_to_look(source) for source in data.values()]
    sections: list[Section] = []
    if runs:
        from offrl.reports.runs import run_sections  # imports torch, which datasets do not need

        sections += run_sections(runs, [dataset for dataset, _ in datasets])
    sections += [dataset_section(dataset, knows_endings) for dataset, knows_endings in datasets]
    subject = " and ".join(counted(len(found), noun) for found, noun in [(runs, "run"), (data, "dataset")] if found)
    content = page(subject, sections).encode(errors="replace")  # a file's name need not be valid Unicode
    with files.sole_writer(out):
        _check_out(out, overwrite)
        with files.drafting(out) as draft:
            draft.write_bytes(content)
    return out


def _check_out(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise OffrlError(f"A report is an HTML file, so it cannot be {out}. Pass a file name that ends in .html.")
    check_outside_stores(out)
    files.check_free(out, overwrite)


def _sorted(sources: Subject | Iterable[Subject]) -> tuple[list[Location], dict[Path, Subject]]:
    """The run folders, and the datasets by their paths. What is named twice counts once."""
    runs: dict[Path, Location] = {}
    data: dict[Path, Subject] = {}
    given = sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    for source in (each for one in given for each in _expanded(one)):
        if isinstance(source, Dataset):
            data[source.path.resolve()] = source
            continue
        if not isinstance(source, str | os.PathLike):
            raise OffrlError(f"A source must be a run, a dataset or a path, not {type(source).__name__}.")
        local = find_location(source)
        files.recover(path := local.path)
        if not path.exists():
            raise OffrlError(f"{path} does not exist. Pass a run folder, a folder of runs or a dataset.")
        if found := list(_runs_under(path)):
            runs |= {run.resolve(): local if run == path else Location(run, hold=local.hold) for run in found}
        elif path.is_dir() and not any(entry.is_file() for entry in path.rglob("*")):
            raise OffrlError(f"{path} holds no runs and no data. Pass the --out of `offrl train`, or a dataset.")
        else:
            data[path.resolve()] = local
    if not runs and not data:
        raise OffrlError("There is nothing to report on. Pass at least one run or dataset.")
    return list(runs.values()), data


def _expanded(source: Subject) -> list[Subject]:
    """The URL of a folder of runs stands for theirs."""
    if isinstance(source, Dataset) or not files.is_url(source):
        return [source]
    from offrl.data.buckets.listing import runs_under

    return [*runs_under(source)] or [source]


def _runs_under(path: Path) -> Iterator[Path]:
    """Hidden folders are drafts and replaced runs. A link is followed only if it leads straight to a run."""
    if (path / "run.json").is_file():
        yield path
    elif path.is_dir() and not (path / "zarr.json").exists():
        for child in sorted(path.iterdir()):
            if not child.name.startswith(".") and (not child.is_symlink() or (child / "run.json").is_file()):
                yield from _runs_under(child)
