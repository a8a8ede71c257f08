"""Opening any data as a `Dataset`. What is not a store is converted into one in the cache, once."""

import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from offrl.data import cache
from offrl.data.buckets.fetch import fetch
from offrl.data.dataset import Dataset, store_of, summary
from offrl.data.formats.detect import find_reader, locate
from offrl.data.ingest.episodes import UnclearEndingError
from offrl.data.ingest.importing import tell, write_store
from offrl.data.ingest.incoming import FOR_EVERY_FORMAT, EnvFacts, Reading, ReadOptions, SurpriseError
from offrl.data.location import Location
from offrl.data.store.backend import SUFFIXES
from offrl.data.store.reader import Store
from offrl.errors import OffrlError, notify
from offrl.files import PathLike, is_url, size_on_disk

STORE_SUFFIXES = tuple(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
LARGE_LOG_BYTES = 32 << 20


def is_store(path: Path) -> bool:
    """Also true for what is named like a store and is nothing else, so that opening it says what is wrong."""
    return not path.exists() or (path.suffix.lower() in STORE_SUFFIXES and find_reader(path) is None)


def import_into(store: Path, source: Any, reading: Reading, **how: Any) -> None:
    """Write the rows of a DataFrame, or of a path that is not a store. `how` is as for `write_store`."""
    if isinstance(source, Path) and (reader := find_reader(source)):
        if needless := sorted(reading.options.given().keys() - set(FOR_EVERY_FORMAT)):
            raise OffrlError(f"--{needless[0].replace('_', '-')} is for tables, and {source} is not one. Leave it out.")
        return write_store(reader(source, reading), reading, store, **how)
    from offrl.data.tables.log import read_log

    if isinstance(source, Path) and size_on_disk(source) > LARGE_LOG_BYTES:
        # Most large logs are in order, and can go straight into the store. Any error may come from assuming so.
        with suppress(OffrlError, SurpriseError), reading.again() as attempt:
            return write_store(read_log(source, attempt, hopeful=True), attempt, store, **how)
    return write_store(read_log(source, reading, hopeful=False), reading, store, **how)


def find_location(data: object) -> Location:
    """Data as files on this machine. Keep the result for as long as they are read."""
    if not isinstance(data, str | os.PathLike):
        raise OffrlError(
            f"data must be a Dataset or a path, not {type(data).__name__}. See `convert` and `from_arrays`."
        )
    return fetch(data if isinstance(data, Location) or is_url(data) else locate(Path(data)))


def open_dataset(path: PathLike) -> Dataset:
    """Open a `.h5`, `.hdf5` or `.zarr` store for reading. Its data stays on disk.

    Anything else that `convert` reads without options opens too, through a copy in the cache. An `s3://` URL
    is downloaded into the cache, unless it is there and has not changed.
    """
    return as_dataset(path)


def as_dataset(data: Dataset | PathLike, env: EnvFacts | None = None) -> Dataset:
    if isinstance(data, Dataset):
        return data
    source = find_location(data)
    return Dataset(source) if is_store(source.path) else _converted(source, ReadOptions(), env)


def open_store(data: Dataset | PathLike, env: EnvFacts | None = None) -> Store:
    """The store behind whatever a public function was given as data."""
    return store_of(as_dataset(data, env))


def open_to_look(data: Dataset | PathLike) -> tuple[Dataset, bool]:
    """The dataset, and whether it is known how its episodes end. Looking does not need that, as training does."""
    data = data if isinstance(data, Dataset) else find_location(data)
    try:
        return as_dataset(data), True
    except UnclearEndingError as error:
        notify(str(error))
        return _converted(find_location(data), ReadOptions(episode_end="terminated"), None), False


def info(data: Dataset | PathLike) -> dict[str, Any]:
    """Spaces, counts, the distribution of returns and the size on disk, as plain values.

    `reading` tells how converted data was read. `terminated` and `truncated` are None if a source does not say.
    """
    dataset, knows_endings = open_to_look(data)
    return summary(dataset) | ({} if knows_endings else {"terminated": None, "truncated": None})


def _converted(source: Location, options: ReadOptions, env: EnvFacts | None) -> Dataset:
    path = source.path
    stamps = [
        (str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for file in (sorted(path.rglob("*")) if path.is_dir() else [path])
        if file.is_file() and (status := file.stat())
    ]
    key = cache.digest([stamps, options.given(), env and env.to_json(), version("offrl")])
    copy = cache.cache_folder() / "converted" / f"{key}.h5"

    def convert(draft: Path) -> None:
        with source.named_in_errors(), Reading(path, options, env, draft.parent) as reading:
            import_into(draft, path, reading)

    dataset = cache.add(copy, source.url or path, convert, lambda published: Dataset(published, source))
    tell(dataset)
    return dataset
