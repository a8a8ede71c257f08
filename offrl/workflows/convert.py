"""Brings data in from logs and other tools, and takes it out again."""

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
from offrl.data.ingest.importing import warn_of_notes
from offrl.data.ingest.incoming import Reading, ReadOptions
from offrl.data.ingest.scratch import Scratch
from offrl.data.location import Location
from offrl.data.open import find_location, import_into, is_store
from offrl.data.store.reader import Store
from offrl.data.store.writer import check_destination
from offrl.envs.choice import EnvChoice, EnvLike, Names
from offrl.envs.make import facts_about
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
    wrappers: Names | None = None,
    obs_keys: Names | None = None,
    mapping: PathLike | None = None,
    save_mapping: PathLike | None = None,
    compress: bool | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **options: Any,
) -> Dataset:
    """Write a log, a DataFrame, another tool's dataset or a store to `dst`, and return the data as a `Dataset`.

    The suffix of `dst` picks a store, Parquet or CSV; `to` also offers `"minari"`, `"d4rl"` and `"d3rlpy"`. `env`
    supplies the spaces and the time limit, with `wrappers` and `obs_keys` as for `collect`.
    `mapping` is a file of options, as `save_mapping` writes one.

    The options name columns (`obs action reward episode order next_obs terminated truncated propensity mask next_mask
    ignore categorical`, and `time group` for `split`) or say what a file does not (`time_limit episode_end one_step
    actions drop_incomplete blank_reward decimal date_format encoding sheet image_size`). Missing features are kept as
    gaps, and the reward may be absent. `info(data)["reading"]` tells how it was read, and rows that gave no transition
    raise an `OffrlWarning`. Nothing is written unless all of the source can be read.
    """
    files.check_writable(dst, save_mapping)
    dst = Path(dst)
    mapping_file = Path(save_mapping) if save_mapping else None
    read_options = _read_options(mapping, options)
    target = format_for(dst, to)  # None for a store
    if target is None:
        check_destination(dst, overwrite=overwrite)
    else:
        check_export(dst, target, overwrite)

    location = find_location(src) if isinstance(src, str | os.PathLike) else None
    source: Any = location.path if location else src
    _check_outputs(source, dst, mapping_file, overwrite)

    if isinstance(source, Dataset) or (isinstance(source, Path) and is_store(source)):
        data = source if isinstance(source, Dataset) else Dataset(location or source)
        others = {"env": env, "wrapper": wrappers, "obs_keys": obs_keys, "save_mapping": save_mapping}
        _refuse_options(store_of(data).address, read_options.given() | others)
        if target is None:
            return copy_store(data, dst, compress=compress, overwrite=overwrite)
    else:
        name = str(source) if isinstance(source, Path) else "The DataFrame"
        origin = location or Location(dst)
        with origin.named_in_errors(), Scratch(dst.parent) as scratch:
            facts = facts_about(EnvChoice.of(env, env_args, wrappers, obs_keys))
            reading = Reading(name, read_options, facts, scratch)
            store_path = dst if target is None else scratch.folder / "data.h5"
            import_into(store_path, source, reading, compress=compress, overwrite=overwrite, progress=progress)
            # An open HDF5 store outlives its file, and so the scratch folder.
            data = Dataset(dst) if target is None else Dataset(store_path, origin)
        warn_of_notes(store_of(data))
        if mapping_file:
            _save_mapping(store_of(data), mapping_file)

    if target is not None:
        export(store_of(data), dst, target, overwrite)
    return data


def _read_options(mapping: PathLike | None, options: Mapping[str, Any]) -> ReadOptions:
    """Combine the options in a mapping file with those passed directly, which win."""
    given = read_config(mapping) | {name: value for name, value in options.items() if value is not None}
    known = [field.name for field in fields(ReadOptions)]
    for name in given:
        if name not in known:
            raise unknown("option", name, known)
    return ReadOptions(**given)


def _check_outputs(source: Any, dst: Path, mapping_file: Path | None, overwrite: bool) -> None:
    """Raise if an output would replace the source, or the mapping would replace a file unasked."""
    source_path = source.path if isinstance(source, Dataset) else source
    files.check_apart(dst, source_path)
    if mapping_file:
        files.check_apart(mapping_file, source_path)
        files.check_free(mapping_file, overwrite)


def _refuse_options(address: str, options: Mapping[str, Any]) -> None:
    """Raise if any option about reading was given for a store."""
    for name, value in options.items():
        if value or value == 0:
            raise OffrlError(f"{address} is a store, which describes itself. Leave out --{name.replace('_', '-')}.")


def _save_mapping(store: Store, path: Path) -> None:
    """Write the options that a converted store was read with, as TOML."""
    account = store.header.reading()
    assert account is not None
    # These values are spelled the same in JSON and in TOML, which the standard library cannot write.
    lines = [f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in account["mapping"].items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_file(path, "".join(lines).encode())
