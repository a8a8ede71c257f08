"""Opens any data as a `Dataset`. What is not a store is converted into one in the cache, once."""

import os
from contextlib import suppress
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from offrl.data import cache
from offrl.data.buckets.fetch import fetch
from offrl.data.dataset import Dataset, store_of, summary
from offrl.data.formats.detect import FORMATS, find_format, locate
from offrl.data.ingest.episodes import UnclearEndingError
from offrl.data.ingest.importing import warn_of_notes, write_store
from offrl.data.ingest.incoming import FOR_EVERY_FORMAT, EnvFacts, MisleadingSampleError, Reading, ReadOptions
from offrl.data.ingest.notes import Notes
from offrl.data.ingest.scratch import Scratch
from offrl.data.location import Location
from offrl.data.store.backend import SUFFIXES
from offrl.data.store.reader import Store
from offrl.errors import OffrlError, notify
from offrl.files import PathLike, is_url, size_on_disk

STORE_SUFFIXES = tuple(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
LARGE_LOG_BYTES = 32 << 20  # a larger log is first tried in one pass
TABLE_OPTIONS = {option.name for option in fields(ReadOptions)} - {"image_size"}
READERS_REVISION = 2  # raise it whenever some source is read differently, so that its cached copy is made anew


def is_store(path: Path) -> bool:
    """Say whether a path is to be opened as a store.

    That includes what is missing, or is named like a store and is nothing else, so that opening it says what is wrong.
    """
    return not path.exists() or (path.suffix.lower() in STORE_SUFFIXES and find_format(path) is None)


def import_into(store: Path, source: Any, reading: Reading, **how: Any) -> None:
    """Write the rows of a DataFrame, or of a path that is not a store. `how` is as for `write_store`."""
    format = find_format(source) if isinstance(source, Path) else None
    taken = TABLE_OPTIONS if format is None else {*FOR_EVERY_FORMAT, *format.options}
    needless = reading.options.given().keys() - taken
    if needless:
        option = min(needless)
        flag = option.replace("_", "-")
        raise OffrlError(f"--{flag} is for {_takers(option)}, and not for {reading.name}. Leave it out.")

    if format is None:
        _import_log(store, source, reading, **how)
    else:
        write_store(format.read(source, reading), reading, store, **how)


def _takers(option: str) -> str:
    """Name the kinds of source that an option is for."""
    tables = ["tables"] if option in TABLE_OPTIONS else []
    return ", ".join(tables + [name for name, format in FORMATS.items() if option in format.options])


def _import_log(store: Path, source: Any, reading: Reading, **how: Any) -> None:
    """Write the rows of a table. A large one is read a second time if its first rows did not show all."""
    from offrl.data.tables.log import read_log, with_own_description

    reading = with_own_description(source, reading)
    if isinstance(source, Path) and size_on_disk(source) > LARGE_LOG_BYTES:
        # Most large logs are in order, and can go straight into the store.
        with suppress(MisleadingSampleError), Scratch(reading.scratch.parent) as scratch:
            attempt = replace(reading, scratch=scratch, notes=Notes())
            write_store(read_log(source, attempt, one_pass=True), attempt, store, **how)
            return
    write_store(read_log(source, reading, one_pass=False), reading, store, **how)


def find_location(data: object) -> Location:
    """Find data as files on this machine, and download it if it is at a URL. Keep the result while they are read."""
    if not isinstance(data, str | os.PathLike):
        raise OffrlError(
            f"data must be a Dataset or a path, not {type(data).__name__}. See `convert` and `from_arrays`."
        )
    if isinstance(data, Location) or is_url(data):
        return fetch(data)
    return fetch(locate(Path(data)))


def open_dataset(path: PathLike) -> Dataset:
    """Open a `.h5`, `.hdf5` or `.zarr` store for reading. Its data stays on disk.

    Anything else that `convert` reads without options opens too, through a copy in the cache. An `s3://` URL
    is downloaded into the cache, unless it is there and has not changed.
    """
    return as_dataset(path)


def as_dataset(data: Dataset | PathLike, env: EnvFacts | None = None) -> Dataset:
    """Open whatever a public function was given as data. `env` describes data that does not describe itself."""
    if isinstance(data, Dataset):
        return data
    source = find_location(data)
    if is_store(source.path):
        return Dataset(source)
    try:
        return _open_converted(source, ReadOptions(), env)
    except OffrlError as error:
        if " --" in str(error) and "convert" not in str(error):
            error.args = (f"{error} Such options are for `offrl convert`: make a store with it first.",)
        raise


def open_store(data: Dataset | PathLike, env: EnvFacts | None = None) -> Store:
    """Open the store behind whatever a public function was given as data."""
    return store_of(as_dataset(data, env))


def open_to_look(data: Dataset | PathLike) -> tuple[Dataset, bool]:
    """Open data to inspect it, and say whether it is known how its episodes end. Only training needs to know that."""
    if isinstance(data, Dataset):
        return data, True
    source = find_location(data)
    try:
        return as_dataset(source), True
    except UnclearEndingError as error:
        notify(str(error))
        return _open_converted(source, ReadOptions(episode_end="terminated"), None), False


def info(data: Dataset | PathLike) -> dict[str, Any]:
    """Return spaces, counts, the distribution of returns and the size on disk, as plain values.

    `reading` tells how converted data was read. `terminated` and `truncated` are None if a source does not say.
    """
    dataset, knows_endings = open_to_look(data)
    facts = summary(store_of(dataset))
    if not knows_endings:
        facts |= {"terminated": None, "truncated": None}
    return facts


def _open_converted(source: Location, options: ReadOptions, env: EnvFacts | None) -> Dataset:
    """Open the copy of a source in the cache, and make it first if none was made of these files in this way."""
    path = source.path
    env_json = env.to_json() if env else None
    key = cache.digest([_file_stamps(path), options.given(), env_json, version("offrl"), READERS_REVISION])
    copy = cache.cache_folder() / "converted" / f"{key}.h5"

    def convert(draft: Path) -> None:
        with source.named_in_errors(), Scratch(draft.parent) as scratch:
            import_into(draft, path, Reading(str(path), options, env, scratch))

    dataset = cache.add(copy, source.url or path, convert, lambda published: Dataset(published, source))
    warn_of_notes(store_of(dataset))
    return dataset


def _file_stamps(path: Path) -> list[tuple[str, int, int, int]]:
    """Return the name, size and times of a file, or of each file in a folder. Any edit changes them."""
    entries = sorted(path.rglob("*")) if path.is_dir() else [path]
    stamps = []
    for file in filter(Path.is_file, entries):
        status = file.stat()
        stamps.append((str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return stamps
