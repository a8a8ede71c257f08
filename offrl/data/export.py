"""Writes a store in another format, all or nothing."""

from pathlib import Path

from offrl import files
from offrl.data.formats.detect import Exporter, exporters
from offrl.data.schema.encoding import NO_LABEL
from offrl.data.store.backend import SUFFIXES as STORES
from offrl.data.store.reader import Store
from offrl.data.store.writer import check_outside_stores
from offrl.errors import OffrlError, notify, unknown

TABLES = {"parquet": (".parquet",), "csv": (".csv", ".csv.gz", ".csv.bz2")}


def format_for(path: Path, asked: str | None) -> str | None:
    """Return the foreign format to write: the one `asked` for, or else that of the path's suffix.

    Return None for a store.
    """
    known = [*STORES, *TABLES, *exporters()]
    if asked is not None and asked not in known:
        raise unknown("format", asked, known)
    named = _format_of_suffix(path)
    if asked in STORES and asked != named:
        raise OffrlError(f"The name of a {asked} store ends in {' or '.join(STORES[asked])}, unlike {path}.")

    chosen = asked or named
    if chosen is None:
        raise OffrlError(
            f"The name {path} does not say what to write. End it in .h5, .zarr, .parquet or .csv, "
            f"or pass --to {'|'.join(exporters())}."
        )
    return None if chosen in STORES else chosen


def _format_of_suffix(path: Path) -> str | None:
    for name, suffixes in (STORES | TABLES).items():
        if path.name.lower().endswith(suffixes):
            return name
    return None


def check_export(path: Path, target: str, overwrite: bool) -> None:
    """Raise unless the format `target` may be written to `path`. The only folder to replace is a Minari dataset."""
    check_outside_stores(path)
    files.check_free(path, overwrite)
    if not path.is_dir():
        return
    replaces_minari_dataset = target == "minari" and all(entry.name == "data" for entry in path.iterdir())
    if not replaces_minari_dataset:
        raise OffrlError(f"{path} is a folder of other things, so offrl will not replace it. Choose another name.")


def export(store: Store, path: Path, target: str, overwrite: bool) -> None:
    """Write a store in the format `target`. Nothing appears at `path` until all of it is written."""
    write = _exporter(target)
    if target not in TABLES:
        _check_fits_other_tool(store, target)
    with files.sole_writer(path):
        check_export(path, target, overwrite)
        with files.drafting(path) as draft:
            write(store, draft, path)


def _check_fits_other_tool(store: Store, target: str) -> None:
    """Refuse data with no reward and warn of gaps, as the formats of other tools have a place for neither."""
    schema = store.header.schema
    if not schema.has_reward:
        raise OffrlError(
            f"{store.address} has no reward, and a {target} dataset needs one. Write Parquet or CSV, and convert that "
            "once you have added a reward column."
        )
    if schema.gaps:
        notify(f"{store.address} has gaps. In {target}, a missing number is NaN and a missing label is {NO_LABEL}.")


def _exporter(target: str) -> Exporter:
    if target not in TABLES:
        return exporters()[target]
    from offrl.data.tables import writing

    return writing.write_csv if target == "csv" else writing.write_parquet
