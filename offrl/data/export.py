"""Writing a dataset in another format, all or nothing."""

from pathlib import Path

from offrl import files
from offrl.data.dataset import Dataset
from offrl.data.formats.detect import EXPORTERS, Exporter
from offrl.data.store.backend import SUFFIXES as STORES
from offrl.data.store.writer import check_outside_stores
from offrl.errors import OffrlError, unknown

TABLES = {"parquet": (".parquet",), "csv": (".csv", ".csv.gz", ".csv.bz2")}


def format_for(path: Path, asked: str | None) -> str | None:
    """The foreign format to write, or None for a store."""
    named = next((name for name, ends in (STORES | TABLES).items() if path.name.lower().endswith(ends)), None)
    if asked is not None and asked not in (known := [*STORES, *TABLES, *EXPORTERS]):
        raise unknown("format", asked, known)
    if asked in STORES and asked != named:
        raise OffrlError(f"The name of a {asked} store ends in {' or '.join(STORES[asked])}, unlike {path}.")
    if (chosen := asked or named) is None:
        raise OffrlError(
            f"The name {path} does not say what to write. End it in .h5, .zarr, .parquet or .csv, "
            f"or pass --to {'|'.join(EXPORTERS)}."
        )
    return None if chosen in STORES else chosen


def check_export(path: Path, target: str, overwrite: bool) -> None:
    check_outside_stores(path)
    files.check_free(path, overwrite)
    if path.is_dir() and not (target == "minari" and {entry.name for entry in path.iterdir()} <= {"data"}):
        raise OffrlError(f"{path} is a folder of other things, so offrl will not replace it. Choose another name.")


def export(data: Dataset, path: Path, target: str, overwrite: bool) -> None:
    write: Exporter
    if target in TABLES:
        from offrl.data.tables import writing

        write = {"csv": writing.write_csv, "parquet": writing.write_parquet}[target]
    else:
        write = EXPORTERS[target]
    with files.sole_writer(path):
        check_export(path, target, overwrite)
        with files.drafting(path) as draft:
            write(data, draft, path)
