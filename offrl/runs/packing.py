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
    arrays: dict[str, np.ndarray] = {}

    def set_aside(array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            return array.item()
        arrays[key := str(len(arrays))] = np.ascontiguousarray(array)
        return {"$array": key, "crc32": zlib.crc32(arrays[key].data)}

    text = json.dumps(state, default=set_aside)
    safetensors.numpy.save_file(arrays, stem.with_suffix(".safetensors"))
    files.sync(stem.with_suffix(".safetensors"))
    files.write_file(stem.with_suffix(".json"), text.encode())
    shutil.copymode(stem.with_suffix(".json"), stem.with_suffix(".safetensors"))  # safetensors keeps out other users


def read_packed(stem: Path) -> Any:
    def put_back(entry: dict[str, Any]) -> Any:
        if "$array" in entry and zlib.crc32(arrays[entry["$array"]].data) != entry["crc32"]:
            raise ValueError("an array fails its checksum")
        return arrays[entry["$array"]] if "$array" in entry else entry

    try:
        arrays = safetensors.numpy.load_file(stem.with_suffix(".safetensors"))
        return json.loads(stem.with_suffix(".json").read_bytes(), object_hook=put_back)
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise OffrlError(
            f"The files {stem}.* are missing or damaged: {error}. Fine-tune from the run instead."
        ) from error
