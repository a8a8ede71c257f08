"""Noting which dataset a run trains on, and finding it again."""

import os
from pathlib import Path

from offrl.data import cache
from offrl.data.dataset import Dataset
from offrl.data.ingest.incoming import EnvFacts
from offrl.data.open import is_store, open_store
from offrl.data.store import maps
from offrl.data.store.reader import Store
from offrl.errors import OffrlError
from offrl.files import PathLike, is_url
from offrl.runs.record import DataRecord


def describe_data(store: Store, run: Path) -> DataRecord:
    path = store.origin.path.resolve()
    record: DataRecord = {
        "path": store.origin.url or str(path),
        "relative": store.origin.url or os.path.relpath(path, run.resolve()),
        "fingerprint": store.header.fingerprint(),
        "return_mean": _mean_return(store),
    }
    sources = store.header.source_fingerprints()
    if sources:
        record["sources"] = sources
    env_facts = store.header.provenance[0].get("reading", {}).get("env")
    if env_facts and not is_store(path):
        record["read_with"] = env_facts
    return record


def find_data(run: Path, record: DataRecord, remedy: str, given: Dataset | PathLike | None = None) -> Store:
    """Open a run's dataset, which may have been moved along with it. A copy that is unchanged comes first."""
    env_facts = EnvFacts.from_json(record["read_with"]) if "read_with" in record else None
    if given is not None:
        return open_store(given, env_facts)
    if is_url(record["path"]):
        try:
            return open_store(record["path"], env_facts)
        except OffrlError as error:
            raise OffrlError(f"{error}\n{run} was trained on that data. If it has moved: {remedy}") from None

    moved_along = Path(os.path.normpath(run.resolve() / record["relative"]))
    paths = dict.fromkeys([moved_along, Path(record["path"])])
    found = [open_store(path, env_facts) for path in paths if path.exists()]
    if not found:
        raise OffrlError(f"{run} was trained on {record['path']}, which is gone. {remedy}")
    return max(found, key=lambda store: store.header.fingerprint() == record["fingerprint"])


def _mean_return(store: Store) -> float:
    """Return a store's mean return.

    That of a large store is kept in the cache, so that starting a run does not read all of its rewards.
    """
    header = store.header
    if header.rows * header.columns["reward"].row_bytes < maps.FEWEST_BYTES_TO_REMEMBER:
        return store.mean_return()
    return cache.remembered(["mean return", header.fingerprint()], store.origin.path, store.mean_return)
