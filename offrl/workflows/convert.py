"""Bringing data in from logs and other tools, and taking it out again."""

import json
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offrl import files
from offrl.data.dataset import Dataset, store_of
from offrl.data.edit import copy_store
from offrl.data.export import check_export, export, format_for
from offrl.data.ingest.importing import tell
from offrl.data.ingest.incoming import Reading, ReadOptions
from offrl.data.location import Location
from offrl.data.open import find_location, import_into, is_store
from offrl.data.store.writer import check_destination
from offrl.envs.make import EnvLike, facts_about
from offrl.errors import OffrlError, unknown
from offrl.files import PathLike
from offrl.settings import read_config

if TYPE_CHECKING:
    import pandas as pd


def convert(
    src: "Dataset | PathLike | pd.DataFrame",
    dst: PathLike,
    *,
    to: str | None = None,
    env: EnvLike | None = None,
    env_args: Mapping[str, Any] | None = None,
    mapping: PathLike | None = None,
    save_mapping: PathLike | None = None,
    compress: bool | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Dataset:
    """Write a log, a DataFrame, another tool's dataset or a store to `dst`, and return the data as a `Dataset`.

    The suffix of `dst` picks a store, Parquet or CSV; `to` also offers `"minari"`, `"d4rl"` and `"d3rlpy"`. `env`
    supplies the spaces and the time limit. `mapping` is a file of options, as `save_mapping` writes one.

    The options name columns (`obs action reward episode order next_obs terminated truncated propensity mask next_mask
    ignore categorical`) or say what a file does not (`time_limit episode_end one_step actions drop_incomplete decimal
    date_format encoding sheet`). `info(data)["reading"]` tells how it was read, and rows that gave no transition raise
    an `OffrlWarning`. Nothing is written unless all of the source can be read.
    """
    files.check_writable(dst, save_mapping)
    dst, how = Path(dst), _options(mapping, options)
    target = format_for(dst, to)
    if target is None:
        check_destination(dst, overwrite=overwrite)
    else:
        check_export(dst, target, overwrite)
    found = find_location(src) if isinstance(src, str | os.PathLike) else None
    source: Any = found.path if found else src
    for output in [dst, *([Path(save_mapping)] if save_mapping else [])]:
        files.check_apart(output, source.path if isinstance(source, Dataset) else source)
    if save_mapping:
        files.check_free(Path(save_mapping), overwrite)

    if isinstance(source, Dataset) or (isinstance(source, Path) and is_store(source)):
        data = source if isinstance(source, Dataset) else Dataset(found or source)
        if needless := [
            name for name, value in (how.given() | {"env": env, "save_mapping": save_mapping}).items() if value
        ]:
            raise OffrlError(
                f"{store_of(data).address} is a store, which describes itself. Leave out --{needless[0].replace('_', '-')}."
            )
        if target is None:
            return copy_store(data, dst, compress=compress, overwrite=overwrite)
    else:
        owner = source if isinstance(source, Path) else "The DataFrame"
        origin = found or Location(dst)
        with origin.named_in_errors(), Reading(owner, how, facts_about(env, env_args), dst.parent) as reading:
            store = dst if target is None else reading.scratch / "data.h5"
            import_into(store, source, reading, compress=compress, overwrite=overwrite, progress=progress)
            data = Dataset(dst) if target is None else Dataset(store, origin)  # an open HDF5 store outlives its file
        tell(data)
        if save_mapping:
            _save_mapping(Path(save_mapping), (store_of(data).header.reading() or {})["mapping"])
    if target is not None:
        export(data, dst, target, overwrite)
    return data


def _options(mapping: PathLike | None, options: Mapping[str, Any]) -> ReadOptions:
    given = read_config(mapping) | {name: value for name, value in options.items() if value is not None}
    known = [field.name for field in fields(ReadOptions)]
    for name in given.keys() - set(known):
        raise unknown("option", name, known)
    return ReadOptions(**given)


def _save_mapping(path: Path, mapping: Mapping[str, Any]) -> None:
    lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in mapping.items()]  # also TOML
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_file(path, "".join(lines).encode())
