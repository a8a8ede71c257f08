"""Tags: what a store keeps of its log's columns so that it can be split by them, with one value for each episode."""

import hashlib
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

Kind: TypeAlias = Literal["group", "time", "integer", "number"]


class Tag(NamedTuple):
    """A column of a log. A "group" is kept as a hash, and any other kind as each episode's least value."""

    name: str
    kind: Kind

    @property
    def array(self) -> str:
        """The name of its array, which is the same in every store and fit for any file system."""
        return "tag_" + hashlib.sha256(f"{self.kind} {self.name}".encode()).hexdigest()[:12]

    @property
    def option(self) -> str:
        """The option of `split` that it serves."""
        return "--group" if self.kind == "group" else "--by"

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.kind == "number" else np.int64)

    @property
    def missing(self) -> float:
        """What stands for an empty cell: the greatest value, so that any real one in the episode replaces it."""
        return np.inf if self.kind == "number" else np.iinfo(np.int64).max

    @property
    def unreadable(self) -> float:
        """What stands for a cell that could not be read: the least value, so that none replaces it."""
        return -np.inf if self.kind == "number" else np.iinfo(np.int64).min


def as_options(tags: Iterable[Tag]) -> str:
    """List the options of `split` that tags serve, for a message."""
    return ", ".join(f"{tag.option} {tag.name}" for tag in tags)
