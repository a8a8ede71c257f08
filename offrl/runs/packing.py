"""Nested state with arrays in it, as a JSON file and a safetensors file. Nothing is pickled."""

import json
import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from offrl import files
from offrl.errors import OffrlError


def write_packed(stem: Path, state: Any) -> None:
    """Write `state` to `stem.json`, in which each array is a reference into `stem.safetensors`."""
    arrays: dict[str, np.ndarray] = {}

    def set_aside(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value.item()  # a NumPy scalar
        key = str(len(arrays))
        arrays[key] = np.ascontiguousarray(value)
        return {"$array": key, "crc32": zlib.crc32(arrays[key].data)}

    text = json.dumps(state, default=set_aside)

    json_path = stem.with_suffix(".json")
    arrays_path = stem.with_suffix(".safetensors")
    try:
        safetensors.numpy.save_file(arrays, arrays_path)
    except safetensors.SafetensorError as error:  # its form of an OSError
        raise OffrlError(f"Cannot write {arrays_path}: {error}. Make room there.") from error
    files.sync(arrays_path)
    files.write_file(json_path, text.encode())
    shutil.copymode(json_path, arrays_path)  # safetensors keeps out other users


def read_packed(stem: Path) -> Any:
    """Read what `write_packed` wrote, and check each array against its checksum."""

    def put_back(entry: dict[str, Any]) -> Any:
        if "$array" not in entry:
            return entry
        array = arrays[entry["$array"]]
        if zlib.crc32(array.data) != entry["crc32"]:
            raise ValueError("an array fails its checksum")
        return array

    try:
        arrays = safetensors.numpy.load_file(stem.with_suffix(".safetensors"))
        return json.loads(stem.with_suffix(".json").read_bytes(), object_hook=put_back)
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise OffrlError(
            f"The files {stem}.* are missing or damaged: {error}. Fine-tune from the run instead."
        ) from error
