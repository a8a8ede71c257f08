"""What a store says about itself: spaces, columns, counts and origin. docs/formats.md is the reference."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
from gymnasium.spaces import Discrete

from offrl.data.schema import limits, spaces
from offrl.data.schema.schema import EnvRecord, Schema
from offrl.data.store.tags import Kind, Tag
from offrl.errors import OffrlError

FORMAT_VERSION = 2  # the newest that can be read
CHUNK_BYTES = 1 << 20
MOST_CHUNK_ROWS = 1 << 16

# The last chunk is padded, so small stores get small chunks: a share of their expected rows.
_FEWEST_CHUNK_ROWS = 1024  # unless so many are more than CHUNK_BYTES
_CHUNKS_PER_COLUMN = 8
_EXPECTED_EPISODE_LENGTH = 16


@dataclass(frozen=True)
class Column:
    """How one array of a store is laid out: in chunks of equally many rows."""

    dtype: str
    shape: tuple[int, ...]  # of one row
    chunk_rows: int  # a power of two
    compressed: bool
    crc32: int = 0  # of all committed rows, whatever the format and chunking

    @property
    def row_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self.chunk_rows, *self.shape

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.row_bytes

    @property
    def most_encoded_bytes(self) -> int:
        """A size that is more than any codec makes of a chunk."""
        return 2 * self.chunk_bytes + 1024


@dataclass(frozen=True)
class Header:
    """The description of a store as of one commit. `provenance` has an entry for each writer that added rows.

    The `tags` lie beside the `columns`, and are no part of the data: only `split` uses them.
    """

    schema: Schema
    columns: dict[str, Column]
    rows: int = 0
    episodes: int = 0
    inferred: tuple[str, ...] = ()  # which of "obs" and "action" had their space guessed from the values
    env: EnvRecord | None = None
    provenance: tuple[dict[str, Any], ...] = ()
    tags: dict[Tag, Column] = field(default_factory=dict)

    @cached_property
    def arrays(self) -> dict[str, Column]:
        """The columns and the tags, by the names of their arrays."""
        return self.columns | {tag.array: column for tag, column in self.tags.items()}

    def length(self, name: str) -> int:
        """Count the committed rows of a column."""
        return self.episodes if per_episode(name) else self.rows

    def fingerprint(self) -> str:
        """Hash the data. Stores that hold the same get the same hash, in either format, compressed or not."""
        checksums = {name: column.crc32 for name, column in self.columns.items()}
        unnamed = replace(self.schema, encoding=None).to_json()
        return _digest([unnamed, self.rows, self.episodes, checksums, *self.schema.labels()])

    def source_fingerprints(self) -> list[str]:
        """List the fingerprints of the stores that this one was merged, split or filtered from."""
        return [source["fingerprint"] for entry in self.provenance for source in entry.get("sources", ())]

    def reading(self) -> dict[str, Any] | None:
        """Return the record of how the data was read, if it was converted."""
        return next((entry["reading"] for entry in self.provenance if "reading" in entry), None)

    def to_json(self) -> dict[str, Any]:
        content = {
            "format_version": max(part.format_version() for part in (self.schema, self.env) if part),
            "rows": self.rows,
            "episodes": self.episodes,
            **self.schema.to_json(),
            "columns": {name: asdict(column) for name, column in self.columns.items()},
            "inferred": self.inferred,
            "env": self.env.to_json() if self.env else None,
            "provenance": self.provenance,
        }
        if self.tags:  # a release that knows no tags opens the store all the same, and omits them if it appends
            content["tags"] = [tag._asdict() | asdict(column) for tag, column in self.tags.items()]
        return content | {"checksum": _digest(content)}

    @staticmethod
    def from_json(content: dict[str, Any], path: Path) -> "Header":
        """Read and check the header of the store at `path`."""
        _check_version_and_checksum(path, content)

        # A checksum shows only that a header is as it was written, and anyone can write one.
        try:
            schema = Schema.from_json(content)
            planned = plan_columns(schema, expected_rows=0, compress=None)
        except OffrlError as error:
            raise OffrlError(f"Cannot open {path}: {error}") from None
        _check_counts(path, content["rows"], content["episodes"])
        if unmatched := content["columns"].keys() ^ planned.keys():
            raise damaged(path, f'its columns and its spaces disagree about "{min(unmatched)}"')
        columns = {name: _read_column(path, name, content["columns"][name], plan) for name, plan in planned.items()}
        env = EnvRecord.from_json(content["env"]) if content["env"] else None
        if env and not (isinstance(env.id, str) and isinstance(env.args, dict)):
            raise damaged(path, "its record of the environment is malformed")

        provenance = tuple(map(dict, content["provenance"]))
        inferred = tuple(content["inferred"])
        tags = dict(_read_tag(path, entry) for entry in content.get("tags", ()))
        return Header(schema, columns, content["rows"], content["episodes"], inferred, env, provenance, tags)


def _check_version_and_checksum(path: Path, content: dict[str, Any]) -> None:
    if content["format_version"] > FORMAT_VERSION:
        raise OffrlError(
            f"{path} has format version {content['format_version']}, and this offrl reads up to "
            f"{FORMAT_VERSION}. Upgrade offrl."
        )
    summed = {key: value for key, value in content.items() if key != "checksum"}
    if content["checksum"] != _digest(summed):
        raise damaged(path, "its header fails its checksum")


def _check_counts(path: Path, rows: Any, episodes: Any) -> None:
    are_ints = type(rows) is int and type(episodes) is int
    if not (are_ints and (rows == episodes == 0 or 0 < episodes <= rows)):
        raise damaged(path, f"its header counts {episodes!r} episodes in {rows!r} rows")
    limits.within(rows, limits.MOST_ROWS, path, "rows")


def _read_column(path: Path, name: str, content: dict[str, Any], planned: Column) -> Column:
    """Read a column's entry in a header. Its dtype and shape must be those `planned` from the spaces."""
    if (content["dtype"], tuple(content["shape"])) != (planned.dtype, planned.shape):
        raise damaged(path, f'its columns and its spaces disagree about "{name}"')
    rows = content["chunk_rows"]
    most = _most_chunk_rows(planned.row_bytes)
    if not (type(rows) is int and 0 < rows <= most and rows.bit_count() == 1):
        raise damaged(path, f'"{name}" has chunks of {rows!r} rows, not a power of two up to {most:,}')
    return replace(planned, chunk_rows=rows, compressed=bool(content["compressed"]), crc32=int(content["crc32"]))


def _read_tag(path: Path, content: dict[str, Any]) -> tuple[Tag, Column]:
    tag = Tag(content["name"], content["kind"])
    if not isinstance(tag.name, str) or tag.kind not in get_args(Kind):
        raise damaged(path, "its list of tags is malformed")
    planned = plan_tags([tag], expected_rows=0, compress=None)[tag]
    return tag, _read_column(path, tag.array, content, planned)


def per_episode(name: str) -> bool:
    """Say whether a column has a row for each episode, and not for each transition."""
    return name.startswith(("final_", "tag_")) or name == "episode_end"


def plan_columns(schema: Schema, expected_rows: int, compress: bool | None) -> dict[str, Column]:
    """Lay out a new store. With `compress=None` only images are compressed: floats hardly shrink."""
    schema.check_limits()
    leaves = schema.observed() | schema.actions()
    types = schema.row_types()
    types |= {f"final_{name}": types[name] for name in schema.observed()}
    types["episode_end"] = (np.dtype(np.int64), ())

    columns = {}
    for name, (dtype, shape) in types.items():
        if 0 in shape:
            raise OffrlError(f"{name} has the shape {shape}, which holds no values. Leave it out.")
        leaf = leaves.get(name.removeprefix("final_"))
        if isinstance(leaf, Discrete):
            dtype = _narrowest_int(int(leaf.start), int(leaf.start) + int(leaf.n) - 1)
        length = expected_rows // _EXPECTED_EPISODE_LENGTH if per_episode(name) else expected_rows
        chunk_rows = _plan_chunk_rows(length, dtype.itemsize * math.prod(shape))
        is_image = leaf is not None and spaces.is_image(leaf)
        columns[name] = Column(dtype.name, shape, chunk_rows, compressed=is_image if compress is None else compress)
    return columns


def plan_tags(tags: Iterable[Tag], expected_rows: int, compress: bool | None) -> dict[Tag, Column]:
    """Lay out the tags of a new store."""
    episodes = expected_rows // _EXPECTED_EPISODE_LENGTH
    return {
        tag: Column(tag.dtype.name, (), _plan_chunk_rows(episodes, tag.dtype.itemsize), compressed=bool(compress))
        for tag in tags
    }


def _plan_chunk_rows(expected_length: int, row_bytes: int) -> int:
    wanted = max(expected_length // _CHUNKS_PER_COLUMN, _FEWEST_CHUNK_ROWS)
    rows = min(wanted, _most_chunk_rows(row_bytes))
    return 1 << (rows.bit_length() - 1)  # rounded down to a power of two


def _most_chunk_rows(row_bytes: int) -> int:
    return max(1, min(MOST_CHUNK_ROWS, CHUNK_BYTES // row_bytes))


def damaged(path: Path, cause: str) -> OffrlError:
    """Make the error for a store that is not as it was written."""
    return OffrlError(f"{path} is damaged: {cause}. Restore it from a copy.")


def _narrowest_int(low: int, high: int) -> np.dtype:
    candidates = (np.iinfo(dtype) for dtype in ("int8", "int16", "int32", "int64"))
    return next(info.dtype for info in candidates if info.min <= low and high <= info.max)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
