"""Sorts the sources into runs and datasets, and writes the page."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TypeAlias

from offrl import files
from offrl.data.checks.check import check_store
from offrl.data.dataset import Dataset, store_of
from offrl.data.location import Location
from offrl.data.open import find_location, open_to_look
from offrl.data.store.writer import check_outside_stores
from offrl.errors import OffrlError, in_words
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
    runs, data = _runs_and_data(sources)
    for path in data:
        files.check_apart(out, path)

    sections = _sections(runs, data.values())
    counts = [counted(len(found), noun) for found, noun in [(runs, "run"), (data, "dataset")] if found]
    content = page(f"Report on {' and '.join(counts)}", sections).encode(
        errors="replace"
    )  # a file's name need not be valid Unicode

    with files.sole_writer(out):
        _check_out(out, overwrite)  # again, as another process may have written it meanwhile
        with files.drafting(out) as draft:
            draft.write_bytes(content)
    return out


def _sections(runs: list[Location], data: Iterable[Subject]) -> list[Section]:
    """Open the datasets, and return the sections about the runs and then those about the datasets."""
    datasets = [open_to_look(source) for source in data]
    stores = [store_of(dataset) for dataset, _ in datasets]
    sections: list[Section] = []
    if runs:
        from offrl.reports.runs import run_sections  # imports torch, which datasets do not need

        sections += run_sections(runs, stores)
    for store, (_, knows_endings) in zip(stores, datasets, strict=True):
        warnings = list(map(in_words, check_store(store)["warnings"]))
        sections.append(dataset_section(store, warnings, knows_endings))
    return sections


def _check_out(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise OffrlError(f"A report is an HTML file, so it cannot be {out}. Pass a file name that ends in .html.")
    check_outside_stores(out)
    files.check_free(out, overwrite)


def _runs_and_data(sources: Subject | Iterable[Subject]) -> tuple[list[Location], dict[Path, Subject]]:
    """Return the run folders, and the datasets by their paths. What is named twice counts once."""
    runs: dict[Path, Location] = {}
    data: dict[Path, Subject] = {}
    given = sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    for source in chain.from_iterable(map(_expand_url, given)):
        if isinstance(source, Dataset):
            data[source.path.resolve()] = source
            continue
        location = _find(source)
        path = location.path
        found = list(_runs_under(path))
        if found:
            for run in found:
                runs[run.resolve()] = location if run == path else Location(run, hold=location.hold)
        elif path.is_dir() and not any(entry.is_file() for entry in path.rglob("*")):
            raise OffrlError(f"{path} holds no runs and no data. Pass the --out of `offrl train`, or a dataset.")
        else:
            data[path.resolve()] = location
    if not runs and not data:
        raise OffrlError("There is nothing to report on. Pass at least one run or dataset.")
    return list(runs.values()), data


def _find(source: object) -> Location:
    if not isinstance(source, str | os.PathLike):
        raise OffrlError(f"A source must be a run, a dataset or a path, not {type(source).__name__}.")
    location = find_location(source)
    files.recover(location.path)
    if not location.path.exists():
        raise OffrlError(f"{location.path} does not exist. Pass a run folder, a folder of runs or a dataset.")
    return location


def _expand_url(source: Subject) -> list[Subject]:
    """Replace the URL of a folder of runs with those of the runs."""
    if isinstance(source, Dataset) or not files.is_url(source):
        return [source]
    from offrl.data.buckets.listing import runs_under

    return [*runs_under(source)] or [source]


def _runs_under(path: Path) -> Iterator[Path]:
    """Yield the run folders at or under a path.

    Hidden folders are drafts and replaced runs, and are skipped. A link is followed only if it leads straight to a run.
    """
    if (path / "run.json").is_file():
        yield path
    elif path.is_dir() and not (path / "zarr.json").exists():
        for child in sorted(path.iterdir()):
            is_other_link = child.is_symlink() and not (child / "run.json").is_file()
            if not child.name.startswith(".") and not is_other_link:
                yield from _runs_under(child)
