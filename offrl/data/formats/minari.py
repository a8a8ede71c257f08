"""Minari datasets: a `data` folder with `metadata.json` and the episodes."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from offrl.data.dataset import Dataset, store_of
from offrl.data.formats import minari_metadata
from offrl.data.formats.arrays import fitting, hdf5, hdf5_writing, lazy, streaming
from offrl.data.formats.minari_episodes import MAIN_FILE, MASK, PROPENSITY, ArrowEpisodes, Hdf5Episodes, layout
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.schema import limits, spaces
from offrl.data.schema.schema import Schema
from offrl.errors import OffrlError

METADATA = "metadata.json"
VERSION = "0.5.4"  # of Minari, whose layout is written
_COUNTS = ("total_episodes", "total_steps")


def local_datasets() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def data_folder(path: Path) -> Path | None:
    """None if `path` is neither a dataset's folder nor its `data` folder."""
    for folder in (path / "data", path):
        if (folder / MAIN_FILE).is_file():
            return folder
        if (folder / METADATA).is_file():
            with (folder / METADATA).open("rb") as content:
                if b'"total_episodes"' in content.read(4096) or any(folder.glob("0/part-0.*")):
                    return folder
    return None


def read(path: Path, reading: Reading) -> Incoming:
    folder = data_folder(path) or path.parent
    metadata = _metadata(folder, reading)
    schema, stored = _schema(metadata, reading), metadata.get("data_format", "hdf5")
    if stored not in ("hdf5", "arrow", "parquet"):
        raise OffrlError(f"{path} has the data format {stored!r}. offrl reads Minari's hdf5, arrow and parquet.")
    episodes = Hdf5Episodes(folder, reading) if stored == "hdf5" else ArrowEpisodes(folder, stored, reading)
    count, steps = (int(metadata[name]) for name in _COUNTS)

    infos, acted = episodes.infos() if count else {}, schema.action_space
    has_mask = isinstance(acted, Discrete) and infos.get(MASK) == int(acted.n)
    schema = replace(schema, has_mask=has_mask, has_propensity=infos.get(PROPENSITY) == 1)
    if MASK in infos and not has_mask:
        reading.note(f'"infos/{MASK}" is not used: it needs a value for each discrete action at each observation.')
    used = layout(schema).values()
    unused = lazy.listed(f"infos/{name}" for name in infos if ("infos", name) not in used)

    env = minari_metadata.parse_env(metadata["env_spec"]) if metadata.get("env_spec") else None
    if metadata.get("env_spec") and env is None and reading.env is None:
        reading.note("An id and arguments alone would not give its environment, so none is recorded.")
    blocks = _counted(streaming.blocks(reading, schema, episodes.segments(schema, count)), steps, reading)
    return Incoming("minari", schema, blocks, steps, env=env, unused=unused)


def _metadata(folder: Path, reading: Reading) -> dict[str, Any]:
    file = folder / METADATA
    if file.is_file():
        limits.within(file.stat().st_size, limits.MOST_LINE_BYTES, file, "bytes")
        try:
            metadata = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise OffrlError(f"{file} is not valid JSON: {error}. Copy or download it again.") from error
    else:  # Minari 0.4 kept it in the HDF5 file
        names = (*_COUNTS, "observation_space", "action_space", "env_spec")
        if not (metadata := hdf5.File(folder / MAIN_FILE, reading).attributes(*names)):
            raise OffrlError(f"{file} is missing. Copy the whole folder of the Minari dataset.")
    for name in _COUNTS:
        if not (
            isinstance(metadata, dict) and isinstance(metadata.get(name), int | np.integer) and metadata[name] >= 0
        ):
            raise OffrlError(f'{file} has no count "{name}". Copy or download it again.')
    return metadata


def _schema(metadata: dict[str, Any], reading: Reading) -> Schema:
    found = []
    for name, what in [("observation_space", "observations"), ("action_space", "actions")]:
        of_env = getattr(reading.env.schema, name) if reading.env else None
        if name not in metadata and of_env is None:
            raise OffrlError(f"{reading.name} does not give its {name}. Pass --env.")
        space = minari_metadata.parse_space(metadata[name], f"{reading.name}: {name}") if name in metadata else of_env
        assert space is not None
        if of_env is not None:
            shapes = [spaces.shape_of(leaf) for leaf in spaces.leaves(space, what).values()]
            fitting.check_fit(reading, what, shapes, of_env)
        found.append(space)
    fitting.check_action_type(reading, found[1], "its metadata")
    return Schema(found[0], found[1])


def _counted(blocks: Iterable[spaces.Columns], declared: int, reading: Reading) -> Iterator[spaces.Columns]:
    steps = 0
    for block in blocks:
        steps = int(block["row"][-1]) + 1
        yield block
    if steps < declared:
        raise OffrlError(f"{reading.name} has {steps:,} of its {declared:,} steps. Copy or download it again.")


def write(data: Dataset, draft: Path, path: Path) -> None:
    header = store_of(data).header
    places, observed = layout(header.schema), header.schema.observed()
    for key in (key for place in places.values() for key in place if key in ("", ".") or "/" in key):
        raise OffrlError(f"Minari cannot hold the key {key!r} in a space of {data.path}. Rename that part.")
    (folder := draft / "data").mkdir(parents=True)
    with hdf5_writing.creating(folder / MAIN_FILE) as output:
        for piece in hdf5_writing.pieces(data):
            group = f"episode_{piece.episode}"
            for name, place in places.items():
                values = piece.with_final(name) if name in observed else piece.columns[name]
                if name == "propensity" and piece.is_last:
                    values = np.append(values, np.nan)
                length = piece.length + (name in observed or name == "propensity")
                output.put("/".join([group, *place]), values, piece.start, length)
            if piece.is_last:
                total = store_of(data).episodes["return"][piece.episode]
                output.file[group].attrs.update(id=piece.episode, total_steps=piece.length, rewards_sum=total)
                output.file[group].require_group("infos")

    env = minari_metadata.spell_env(header.env) if header.env else None
    metadata = {
        "total_episodes": header.episodes,
        "total_steps": header.rows,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "dataset_id": _dataset_id(path),
        "minari_version": VERSION,
        "dataset_size": round((folder / MAIN_FILE).stat().st_size / 1e6, 1),
        "observation_space": json.dumps(minari_metadata.spell_space(data.observation_space)),
        "action_space": json.dumps(minari_metadata.spell_space(data.action_space)),
    }
    (folder / METADATA).write_text(json.dumps(metadata | ({"env_spec": env} if env else {})))
    unnamed = "an environment that is not registered with an importable entry point"
    hdf5_writing.tell_lost(data, "Minari", {unnamed: bool(header.env) and env is None})


def _dataset_id(path: Path) -> str:
    """Minari wants `namespace/name-vN`, and among its local datasets an id that equals the path."""
    path, root = path.resolve(), local_datasets().resolve()
    name = re.sub(r"[^-\w/]", "_", path.relative_to(root).as_posix() if root in path.parents else path.name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"
