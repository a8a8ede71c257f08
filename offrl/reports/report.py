"""Sorts the sources into runs and datasets, and writes the page or the figure."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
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
from offrl.reports.markup import counted
from offrl.reports.page import page
from offrl.reports.sweeps import sweep_section

Subject: TypeAlias = Dataset | PathLike
PAGES = (".html", ".htm")
FIGURES = (".png", ".svg", ".pdf")


@dataclass
class _Sources:
    """Holds each source by its resolved path, so that what is named twice counts once."""

    runs: dict[Path, Location] = field(default_factory=dict)
    sweeps: dict[Path, Location] = field(default_factory=dict)
    data: dict[Path, Subject] = field(default_factory=dict)


def report(
    sources: Subject | Iterable[Subject], out: PathLike, *, metric: str | None = None, overwrite: bool = False
) -> Path:
    """Write one HTML file that needs no network and no script, and return its path.

    A source is a run, a dataset, or a folder, which stands for all runs and sweeps under it. Each can be a URL.
    If `out` ends in `.png`, `.svg` or `.pdf`, it gets a figure of the runs' learning curves, or of another `metric`.
    """
    files.check_writable(out)
    out = Path(out)
    _check_out(out, overwrite)
    is_figure = out.suffix.lower() in FIGURES
    if metric is not None and not is_figure:
        raise OffrlError("A page shows every metric. Leave out --metric, or write a .png, .svg or .pdf file.")
    found = _sort_sources(sources)
    for path in found.data:
        files.check_apart(out, path)

    content = _figure(found, metric, out.suffix.lower()[1:]) if is_figure else _page(found)
    with files.sole_writer(out):
        _check_out(out, overwrite)  # again, as another process may have written it meanwhile
        with files.drafting(out) as draft:
            draft.write_bytes(content)
    return out


def _figure(found: _Sources, metric: str | None, kind: str) -> bytes:
    from offrl.reports.figure import figure_bytes  # imports torch, which datasets do not need

    stores = [store_of(open_to_look(source)[0]) for source in found.data.values()]
    return figure_bytes(list(found.runs.values()), stores, metric, kind)


def _page(found: _Sources) -> bytes:
    datasets = [open_to_look(source) for source in found.data.values()]
    stores = [store_of(dataset) for dataset, _ in datasets]
    sections = [sweep_section(sweep.path) for sweep in found.sweeps.values()]
    if found.runs:
        from offrl.reports.runs import run_sections  # as above

        sections += run_sections(list(found.runs.values()), stores)
    for store, (_, knows_endings) in zip(stores, datasets, strict=True):
        warnings = list(map(in_words, check_store(store)["warnings"]))
        sections.append(dataset_section(store, warnings, knows_endings))

    sizes = {"sweep": len(found.sweeps), "run": len(found.runs), "dataset": len(found.data)}
    counts = [counted(size, noun) for noun, size in sizes.items() if size]
    document = page(f"Report on {' and '.join(counts)}", sections)
    return document.encode(errors="replace")  # a file's name need not be valid Unicode


def _check_out(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() not in PAGES + FIGURES or out.is_dir():
        raise OffrlError(f"A report cannot be {out}. Pass a file name that ends in .html, .png, .svg or .pdf.")
    check_outside_stores(out)
    files.check_free(out, overwrite)


def _sort_sources(sources: Subject | Iterable[Subject]) -> _Sources:
    found = _Sources()
    given = sources if isinstance(sources, Iterable) and not isinstance(sources, str) else [sources]
    for source in chain.from_iterable(map(_expand_url, given)):
        if isinstance(source, Dataset):
            found.data[source.path.resolve()] = source
            continue
        location = _find(source)
        path = location.path
        folders = list(_folders_under(path))
        if folders:
            for folder in folders:
                kind = found.runs if (folder / "run.json").is_file() else found.sweeps
                kind[folder.resolve()] = location if folder == path else Location(folder, hold=location.hold)
        elif path.is_dir() and not any(entry.is_file() for entry in path.rglob("*")):
            raise OffrlError(f"{path} holds no runs and no data. Pass the --out of `offrl train`, or a dataset.")
        else:
            found.data[path.resolve()] = location
    if not (found.runs or found.sweeps or found.data):
        raise OffrlError("There is nothing to report on. Pass at least one run or dataset.")
    return found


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


def _folders_under(path: Path) -> Iterator[Path]:
    """Yield the folders of runs and of sweeps at or under a path.

    Hidden folders are drafts and replaced runs, and are skipped. A link is followed only if it leads straight to a run.
    """
    if (path / "run.json").is_file():
        yield path
    elif path.is_dir() and not (path / "zarr.json").exists():
        if (path / "sweep.json").is_file():
            yield path
        for child in sorted(path.iterdir()):
            is_other_link = child.is_symlink() and not (child / "run.json").is_file()
            if not child.name.startswith(".") and not is_other_link:
                yield from _folders_under(child)
