"""What a store says about itself: spaces, columns, counts and origin. docs/formats.md is the reference."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiBinary

from offrl.data import spaces
from offrl.data.encoding import Encoding
from offrl.errors import OffrlError

FORMAT_VERSION = 1
CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class EnvRecord:
    """Enough to make an environment again. `module` is only a hint for messages: it is never imported."""

    id: str
    args: dict[str, Any] = field(default_factory=dict)
    module: str | None = None


@dataclass(frozen=True)
class Schema:
    """What one transition consists of."""

    observation_space: Space
    action_space: Space
    has_mask: bool = False
    has_propensity: bool = False
    encoding: Encoding | None = None  # if it came from a log

    def observed(self) -> dict[str, spaces.Leaf]:
        """The columns that describe a state, and so have one more entry at the end of each episode."""
        columns = spaces.leaves(self.observation_space, "obs")
        if self.has_mask:
            assert isinstance(self.action_space, Discrete)
            columns["action_mask"] = MultiBinary(int(self.action_space.n))
        return columns

    def actions(self) -> dict[str, spaces.Leaf]:
        return spaces.leaves(self.action_space, "action")

    def row_types(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """The dtype and shape of one row of each per-transition column, as callers see it."""
        parts = self.observed() | self.actions()
        types = {name: (np.dtype(leaf.dtype), spaces.shape_of(leaf)) for name, leaf in parts.items()}
        scalars = {"reward": "float64", "terminated": "bool", "truncated": "bool"}
        if self.has_propensity:
            scalars["propensity"] = "float64"
        return types | {name: (np.dtype(dtype), ()) for name, dtype in scalars.items()}

    def labels(self) -> list[Any]:
        """What gives its ids their meaning, if they stand for a log's labels."""
        return self.encoding.labels() if self.encoding else []

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": spaces.to_json(self.observation_space),
            "action_space": spaces.to_json(self.action_space),
            "has_mask": self.has_mask,
            "has_propensity": self.has_propensity,
            **({"encoding": self.encoding.to_json()} if self.encoding else {}),
        }

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Schema":
        return Schema(
            spaces.from_json(content["observation_space"]),
            spaces.from_json(content["action_space"]),
            content["has_mask"],
            content["has_propensity"],
            Encoding.from_json(content["encoding"]) if "encoding" in content else None,
        )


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
        schema = Schema.from_json(content)
        columns = {name: content["columns"][name] for name in plan_columns(schema, 0, None)}
        return Header(
            schema,
            {name: Column(**column | {"shape": tuple(column["shape"])}) for name, column in columns.items()},
            content["rows"],
            content["episodes"],
            tuple(content["inferred"]),
            EnvRecord(**content["env"]) if content["env"] else None,
            tuple(content["provenance"]),
        )


def per_episode(name: str) -> bool:
    return name.startswith("final_") or name == "episode_end"


def plan_columns(schema: Schema, expected_rows: int, compress: bool | None) -> dict[str, Column]:
    """Lay out a new store. With `compress=None` only images are compressed: floats hardly shrink."""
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
        wanted = min(max(expected_rows // (128 if per_episode(name) else 8), 1024), 65_536)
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
