"""Reads and writes Minari datasets: a `data` folder with `metadata.json` and the episodes."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete

from offrl.data.formats import minari_metadata
from offrl.data.formats.arrays import fitting, hdf5, hdf5_writing, lazy, parts, streaming
from offrl.data.formats.minari_episodes import MAIN_FILE, MASK, PROPENSITY, ArrowEpisodes, Hdf5Episodes, layout
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.schema import limits, spaces
from offrl.data.schema.schema import Schema
from offrl.data.store.reader import Store
from offrl.errors import OffrlError

METADATA = "metadata.json"
VERSION = "0.5.4"  # of Minari, whose layout is written
_COUNTS = ("total_episodes", "total_steps")
_SEARCHED_BYTES = 4096  # of a metadata file, to tell whether it is Minari's


def local_datasets() -> Path:
    """Return the folder in which Minari keeps the datasets that it downloads."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def data_folder(path: Path) -> Path | None:
    """Return a dataset's `data` folder. Return None if `path` is neither a dataset's folder nor that one."""
    return next(filter(_is_data_folder, (path / "data", path)), None)


def _is_data_folder(folder: Path) -> bool:
    if (folder / MAIN_FILE).is_file():
        return True
    if not (folder / METADATA).is_file():
        return False
    with (folder / METADATA).open("rb") as content:
        return b'"total_episodes"' in content.read(_SEARCHED_BYTES) or any(folder.glob("0/part-0.*"))


def read(path: Path, reading: Reading) -> Incoming:
    if path.is_file() and path.name != MAIN_FILE:
        raise OffrlError(
            f"{path} looks like the {MAIN_FILE} of a Minari dataset. Give it that name, beside its {METADATA}."
        )
    folder = data_folder(path) or path.parent
    metadata = _read_metadata(folder, reading)
    count = int(metadata["total_episodes"])
    steps = int(metadata["total_steps"])
    schema = _read_schema(metadata, reading)

    stored = metadata.get("data_format", "hdf5")
    if stored not in ("hdf5", "arrow", "parquet"):
        raise OffrlError(f"{path} has the data format {stored!r}. offrl reads Minari's hdf5, arrow and parquet.")
    episodes = Hdf5Episodes(folder, reading) if stored == "hdf5" else ArrowEpisodes(folder, stored, reading)

    infos = episodes.infos() if count else {}
    schema = _with_infos(schema, infos, reading)
    used = layout(schema).values()
    unused = lazy.listed(f"infos/{name}" for name in infos if ("infos", name) not in used)

    env = None
    if metadata.get("env_spec"):
        env = minari_metadata.parse_env(metadata["env_spec"])
        if env is None and reading.env is None:
            reading.notes.add("An id and arguments alone would not give its environment, so none is recorded.")

    blocks = streaming.blocks(schema, episodes.segments(schema, count))
    return Incoming("minari", schema, _expecting_steps(blocks, steps, reading), steps, env=env, unused=unused)


def _read_metadata(folder: Path, reading: Reading) -> dict[str, Any]:
    file = folder / METADATA
    if file.is_file():
        limits.within(file.stat().st_size, limits.MOST_LINE_BYTES, file, "bytes")
        try:
            metadata = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise OffrlError(f"{file} is not valid JSON: {error}. Copy or download it again.") from error
    else:  # Minari 0.4 kept it in the HDF5 file
        main_file = hdf5.File(folder / MAIN_FILE, reading)
        metadata = main_file.attributes(*_COUNTS, "observation_space", "action_space", "env_spec")
        if not metadata:
            raise OffrlError(f"{file} is missing. Copy the whole folder of the Minari dataset.")

    for name in _COUNTS:
        count = metadata.get(name) if isinstance(metadata, dict) else None
        if not isinstance(count, int | np.integer) or count < 0:
            raise OffrlError(f'{file} has no count "{name}". Copy or download it again.')
    return metadata


def _read_schema(metadata: dict[str, Any], reading: Reading) -> Schema:
    observation_space = _read_space(metadata, "observation_space", "observations", reading)
    action_space = _read_space(metadata, "action_space", "actions", reading)
    fitting.check_action_type(reading, action_space, "its metadata")
    return Schema(observation_space, action_space)


def _read_space(metadata: dict[str, Any], name: str, what: str, reading: Reading) -> Space:
    """Return a space as the metadata gives it, or else as `--env` does. If both give it, their shapes must agree."""
    of_env = getattr(reading.env.schema, name) if reading.env else None
    if name not in metadata:
        if of_env is None:
            raise OffrlError(f"{reading.name} does not give its {name}. Pass --env.")
        return of_env

    space = minari_metadata.parse_space(metadata[name], f"{reading.name}: {name}")
    if of_env is not None:
        shapes = [spaces.shape_of(leaf) for leaf in spaces.leaves(space, what).values()]
        fitting.check_fit(reading, what, shapes, of_env)
    return space


def _with_infos(schema: Schema, infos: Mapping[str, int | None], reading: Reading) -> Schema:
    """Add masks and propensities to the schema, if the infos have them with the right number of values."""
    space = schema.action_space
    has_mask = isinstance(space, Discrete) and infos.get(MASK) == int(space.n)
    if MASK in infos and not has_mask:
        reading.notes.add(f'"infos/{MASK}" is not used: it needs a value for each discrete action at each observation.')
    return replace(schema, has_mask=has_mask, has_propensity=infos.get(PROPENSITY) == 1)


def _expecting_steps(blocks: Iterable[spaces.Columns], declared: int, reading: Reading) -> Iterator[spaces.Columns]:
    """Pass the blocks on, and raise after the last if they held fewer steps than the metadata declares."""
    steps = 0
    for block in blocks:
        steps = int(block["row"][-1]) + 1
        yield block
    if steps < declared:
        raise OffrlError(f"{reading.name} has {steps:,} of its {declared:,} steps. Copy or download it again.")


def write(store: Store, draft: Path, path: Path) -> None:
    header = store.header
    places = layout(header.schema)
    for place in places.values():
        for key in place:
            if key in ("", ".") or "/" in key:
                raise OffrlError(
                    f"Minari cannot hold the key {key!r} in a space of {store.origin.path}. Rename that part."
                )

    folder = draft / "data"
    folder.mkdir(parents=True)
    _write_episodes(store, places, folder / MAIN_FILE)

    metadata = {
        "total_episodes": header.episodes,
        "total_steps": header.rows,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "dataset_id": _dataset_id(path),
        "minari_version": VERSION,
        "dataset_size": round((folder / MAIN_FILE).stat().st_size / 1e6, 1),  # MB
        "observation_space": json.dumps(minari_metadata.space_to_json(header.schema.observation_space)),
        "action_space": json.dumps(minari_metadata.space_to_json(header.schema.action_space)),
    }
    lost = []
    if header.env and header.env.is_wrapped:
        lost.append("an environment with wrappers or a choice of observation keys")
    elif header.env:
        if spec := minari_metadata.env_spec(header.env):
            metadata["env_spec"] = spec
        else:
            lost.append("an environment that is not registered with an importable entry point")
    (folder / METADATA).write_text(json.dumps(metadata))
    hdf5_writing.warn_of_losses(header.schema, "Minari", lost)


def _write_episodes(store: Store, places: Mapping[str, parts.Place], file: Path) -> None:
    observed = store.header.schema.observed()
    with hdf5_writing.creating(file) as output:
        for piece in hdf5_writing.pieces(store):
            group = f"episode_{piece.episode}"
            for name, place in places.items():
                values = piece.with_final(name) if name in observed else piece.columns[name]
                # Infos, as observations do, have a row for the final state, where no action was taken.
                if name == "propensity" and piece.is_last:
                    values = np.append(values, np.nan)
                has_final_row = name in observed or name == "propensity"
                length = piece.length + 1 if has_final_row else piece.length
                output.put("/".join([group, *place]), values, piece.start, length)

            if piece.is_last:
                total = store.episodes["return"][piece.episode]
                output.file[group].attrs.update(id=piece.episode, total_steps=piece.length, rewards_sum=total)
                output.file[group].require_group("infos")


def _dataset_id(path: Path) -> str:
    """Make an id as Minari wants it: `namespace/name-vN`, and among its local datasets equal to the path."""
    path = path.resolve()
    root = local_datasets().resolve()
    name = path.relative_to(root).as_posix() if root in path.parents else path.name
    name = re.sub(r"[^-\w/]", "_", name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"
