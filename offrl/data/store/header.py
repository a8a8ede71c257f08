"""What a store says about itself: spaces, columns, counts and origin. docs/formats.md is the reference."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from offrl.data.schema import limits, spaces
from offrl.data.schema.schema import EnvRecord, Schema
from offrl.errors import OffrlError

FORMAT_VERSION = 1
CHUNK_BYTES = 1 << 20
MOST_CHUNK_ROWS = 1 << 16


@dataclass(frozen=True)
class Column:
    dtype: str
    shape: tuple[int, ...]  # of one row
    chunk_rows: int  # a power of two
    compressed: bool
    crc32: int = 0  # of all committed rows, whatever the format and chunking

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @property
    def most_encoded_bytes(self) -> int:
        """More than any codec makes of a chunk."""
        return 2 * self.chunk_bytes + 1024


@dataclass(frozen=True)
class Header:
    schema: Schema
    columns: dict[str, Column]
    rows: int = 0
    episodes: int = 0
    inferred: tuple[str, ...] = ()  # which of "obs" and "action" had their space guessed from the values
    env: EnvRecord | None = None
    provenance: tuple[dict[str, Any], ...] = ()

    def length(self, name: str) -> int:
        """How many committed rows a column has."""
        return self.episodes if per_episode(name) else self.rows

    def fingerprint(self) -> str:
        """Equal for stores that hold the same data, in either format, compressed or not."""
        checksums = {name: column.crc32 for name, column in self.columns.items()}
        unnamed = replace(self.schema, encoding=None).to_json()
        return _digest([unnamed, self.rows, self.episodes, checksums, *self.schema.labels()])

    def source_fingerprints(self) -> list[str]:
        """The fingerprints of the stores that this one was merged, split or filtered from."""
        return [source["fingerprint"] for entry in self.provenance for source in entry.get("sources", ())]

    def reading(self) -> dict[str, Any] | None:
        """How the data was read, if it was converted."""
        return next((entry["reading"] for entry in self.provenance if "reading" in entry), None)

    def to_json(self) -> dict[str, Any]:
        content = {
            "format_version": FORMAT_VERSION,
            "rows": self.rows,
            "episodes": self.episodes,
            **self.schema.to_json(),
            "columns": {name: asdict(column) for name, column in self.columns.items()},
            "inferred": self.inferred,
            "env": asdict(self.env) if self.env else None,
            "provenance": self.provenance,
        }
        return content | {"checksum": _digest(content)}

    @staticmethod
    def from_json(content: dict[str, Any], path: Path) -> "Header":
        if content["format_version"] > FORMAT_VERSION:
            raise OffrlError(
                f"{path} has format version {content['format_version']}, and this offrl reads up to "
                f"{FORMAT_VERSION}. Upgrade offrl."
            )
        if content["checksum"] != _digest({key: content[key] for key in content.keys() - {"checksum"}}):
            raise damaged(path, "its header fails its checksum")
        # A checksum shows only that a header is as it was written, and anyone can write one.
        try:
            schema = Schema.from_json(content)
            planned = plan_columns(schema, 0, None)
        except OffrlError as error:
            raise OffrlError(f"Cannot open {path}: {error}") from None
        rows, episodes = content["rows"], content["episodes"]
        if not (type(rows) is type(episodes) is int and (rows == episodes == 0 or 0 < episodes <= rows)):
            raise damaged(path, f"its header counts {episodes!r} episodes in {rows!r} rows")
        limits.within(rows, limits.MOST_ROWS, path, "rows")
        if odd := content["columns"].keys() ^ planned.keys():
            raise damaged(path, f'its columns and its spaces disagree about "{min(odd)}"')
        columns = {name: _column(path, name, content["columns"][name], plan) for name, plan in planned.items()}
        env = EnvRecord(**content["env"]) if content["env"] else None
        if env and not (isinstance(env.id, str) and isinstance(env.args, dict)):
            raise damaged(path, "its record of the environment is malformed")
        provenance = tuple(map(dict, content["provenance"]))
        return Header(schema, columns, rows, episodes, tuple(content["inferred"]), env, provenance)


def _column(path: Path, name: str, content: dict[str, Any], planned: Column) -> Column:
    if (content["dtype"], tuple(content["shape"])) != (planned.dtype, planned.shape):
        raise damaged(path, f'its columns and its spaces disagree about "{name}"')
    rows, most = content["chunk_rows"], max(1, min(MOST_CHUNK_ROWS, CHUNK_BYTES // planned.row_bytes))
    if not (type(rows) is int and 0 < rows <= most and rows.bit_count() == 1):
        raise damaged(path, f'"{name}" has chunks of {rows!r} rows, not a power of two up to {most:,}')
    return replace(planned, chunk_rows=rows, compressed=bool(content["compressed"]), crc32=int(content["crc32"]))


def per_episode(name: str) -> bool:
    return name.startswith("final_") or name == "episode_end"


def plan_columns(schema: Schema, expected_rows: int, compress: bool | None) -> dict[str, Column]:
    """Lay out a new store. With `compress=None` only images are compressed: floats hardly shrink."""
    schema.check_limits()
    parts = schema.observed() | schema.actions()
    types = schema.row_types()
    types |= {f"final_{name}": types[name] for name in schema.observed()}
    types["episode_end"] = (np.dtype(np.int64), ())
    columns = {}
    for name, (dtype, shape) in types.items():
        leaf = parts.get(name.removeprefix("final_"))
        if 0 in shape:
            raise OffrlError(f"{name} has the shape {shape}, which holds no values. Leave it out.")
        if isinstance(leaf, Discrete):
            dtype = _narrowest(int(leaf.start), int(leaf.start) + int(leaf.n) - 1)
        # The last chunk is padded, so small stores get small chunks.
        wanted = min(max(expected_rows // (128 if per_episode(name) else 8), 1024), MOST_CHUNK_ROWS)
        fitting = max(1, min(wanted, CHUNK_BYTES // (dtype.itemsize * math.prod(shape))))
        compressed = (leaf is not None and spaces.is_image(leaf)) if compress is None else compress
        columns[name] = Column(dtype.name, shape, 1 << (fitting.bit_length() - 1), compressed)
    return columns


def damaged(path: Path, cause: str) -> OffrlError:
    return OffrlError(f"{path} is damaged: {cause}. Restore it from a copy.")


def _narrowest(low: int, high: int) -> np.dtype:
    candidates = (np.iinfo(dtype) for dtype in ("int8", "int16", "int32", "int64"))
    return next(info.dtype for info in candidates if info.min <= low and high <= info.max)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
