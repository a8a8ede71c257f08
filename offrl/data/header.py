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

from offrl.data import limits, spaces
from offrl.data.encoding import Encoding
from offrl.errors import OffrlError

FORMAT_VERSION = 1
CHUNK_BYTES = 1 << 20
MOST_CHUNK_ROWS = 1 << 16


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

    def choices(self) -> list[tuple[Any, ...]]:
        """What each discrete action stands for: a log's labels, or else its id."""
        if self.encoding and self.encoding.choices:
            return list(self.encoding.choices)
        space = self.action_space
        assert isinstance(space, Discrete)
        return [(int(space.start) + index,) for index in range(space.n)]

    def labels(self) -> list[Any]:
        """What gives its ids their meaning, if they stand for a log's labels."""
        return self.encoding.labels() if self.encoding else []

    def check_limits(self) -> None:
        for name, space in [("obs", self.observation_space), ("action", self.action_space)]:
            spaces.check_size(name, [spaces.shape_of(leaf) for leaf in spaces.leaves(space, name).values()])
        if self.has_mask:
            if not isinstance(self.action_space, Discrete):
                raise OffrlError("action_mask needs a Discrete action space.")
            spaces.check_size("action_mask", [[int(self.action_space.n)]])
        if self.encoding:
            fields = self.encoding.features + self.encoding.actions + self.encoding.masks
            limits.within(len(fields), limits.MOST_COLUMNS, "The log", "columns")
            limits.within(len(self.encoding.choices or ()), limits.MOST_LABELS, "action", "labels")
            for part in fields:
                limits.within(part.size, limits.MOST_VALUES, f'"{part.name}"', "values")
                limits.within(len(part.labels or ()), limits.MOST_LABELS, f'"{part.name}"', "labels")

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
            spaces.from_json(content["observation_space"], "obs"),
            spaces.from_json(content["action_space"], "action"),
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
