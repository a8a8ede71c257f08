"""A reader of foreign data is given a `Reading`, and gives back an `Incoming`."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from offrl.data.schema.schema import EnvRecord, Schema
from offrl.data.schema.spaces import Columns
from offrl.errors import OffrlError, unknown, whole_number

Names: TypeAlias = str | Sequence[str] | None
"""Column names or globs: a list, or one text with commas. "none" turns a role off."""

MOST_LISTED_ROWS = 1000
FOR_EVERY_FORMAT = ("time_limit", "episode_end", "actions")  # the other options are for tables only
_CHOICES = {"episode_end": ("terminated", "truncated"), "actions": ("discrete", "continuous"), "decimal": (".", ",")}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options that say how to read a source. docs/converting.md explains each."""

    obs: Names = None
    action: Names = None
    reward: Names = None
    episode: Names = None
    order: Names = None
    next_obs: Names = None
    terminated: Names = None
    truncated: Names = None
    propensity: Names = None
    mask: Names = None
    next_mask: Names = None
    ignore: Names = None
    categorical: Names = None
    time_limit: int | None = None
    episode_end: str | None = None
    one_step: bool = False
    actions: str | None = None
    drop_incomplete: bool = False
    decimal: str | None = None
    date_format: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        for name, known in _CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in known:
                raise unknown(name, value, known)
        for name in ("one_step", "drop_incomplete"):
            value = getattr(self, name)
            if not isinstance(value, bool):
                raise OffrlError(f"{name} must be true or false, not {value!r}.")
        if self.time_limit is not None:
            object.__setattr__(self, "time_limit", whole_number("time_limit", self.time_limit))

    def given(self) -> dict[str, Any]:
        """Return the options that are set."""
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}


@dataclass(frozen=True)
class EnvFacts:
    """What `--env` says about data that does not describe itself."""

    schema: Schema
    limit: int | None  # of steps in an episode
    record: EnvRecord | None

    def to_json(self) -> dict[str, Any]:
        record = vars(self.record) if self.record else None
        return {"schema": self.schema.to_json(), "limit": self.limit, "record": record}

    @staticmethod
    def from_json(content: dict[str, Any]) -> "EnvFacts":
        record = EnvRecord(**content["record"]) if content["record"] else None
        return EnvFacts(Schema.from_json(content["schema"]), content["limit"], record)


class Reading(ExitStack):
    """One reading of a source: what the caller said, the open files, and all that the caller must be told.

    Leaving it closes the files and removes `scratch`.
    """

    def __init__(self, name: object, options: ReadOptions, env: EnvFacts | None, room: Path | None = None) -> None:
        super().__init__()
        self.name, self.options, self.env, self._room = str(name), options, env, room
        self.notes: list[str] = []
        self.remarks: dict[str, dict[str, Any]] = {}
        # The rest is about tables, and is filled in by `read_table` as it goes.
        self.format = ""
        self.decimal_is_doubtful = False  # semicolons come with decimal commas, so 1.234 may be thousands
        self._parts: list[tuple[str, int]] = []  # in a folder, each file's name and the rows before it

    def again(self) -> "Reading":
        """Another of the same source."""
        return Reading(self.name, self.options, self.env, self._room)

    @cached_property
    def scratch(self) -> Path:
        """A folder that lasts as long as the reading. It lies beside the output, as /tmp may be memory."""
        if self._room:
            self._room.mkdir(parents=True, exist_ok=True)
        return Path(self.enter_context(tempfile.TemporaryDirectory(prefix=".offrl-", dir=self._room)))

    @property
    def limit(self) -> int | None:
        return self.options.time_limit or (self.env.limit if self.env else None)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def remark(self, what: str, rows: np.ndarray, *, dropped: bool = False) -> None:
        """Report rows, by their numbers in the source. `dropped` ones give no transition."""
        if len(rows):
            entry = self.remarks.setdefault(what, {"what": what, "dropped": dropped, "count": 0, "rows": []})
            entry["count"] += len(rows)
            entry["rows"] += rows[: MOST_LISTED_ROWS - len(entry["rows"])].tolist()

    def begin_part(self, file: Path, before: int) -> None:
        """The rows after the first `before` come from this file of a folder."""
        self._parts.append((str(file), before))

    def part_of(self, rows: np.ndarray | int) -> np.ndarray:
        """Which file of a folder each row is in, counted from 1. Without a folder it is 0."""
        return np.searchsorted([before for _, before in self._parts], rows)

    def where(self, row: int) -> str:
        name, before = self._parts[self.part_of(row) - 1] if self._parts else (self.name, 0)
        return f"{name} row {row - before}"

    def error(self, row: int, problem: str) -> OffrlError:
        return OffrlError(f"{self.where(int(row))}: {problem}")


class SurpriseError(Exception):
    """A reader that trusted a source's first rows has to start again."""


@dataclass(frozen=True)
class Incoming:
    """A source's rows in episode order, in blocks of any length that all have the same keys.

    A block has the schema's observation and action columns and `reward`, and `action_mask` and `propensity` if the
    schema does. Any of these may join them, all but the last two as bool:

    - `terminated`, `truncated`; or `done`, for an ending that may be either
    - `first`: the row begins an episode
    - `obs_only`: the row holds only an episode's final observation
    - `incomplete`: the row's episode is to be dropped
    - `has_next`: the row's `next_` values are real. Default: all are
    - `next_obs...`, `next_action_mask`
    - `row`: its number in messages. Default: counted from 0
    """

    format: str  # as `offrl info` names it
    schema: Schema
    blocks: Iterable[Columns]
    rows: int | None  # roughly, to size chunks by; None for many
    env: EnvRecord | None = None
    inferred: tuple[str, ...] = ()  # which of "obs" and "action" have a space that was inferred from the values
    done_means: str | None = None  # "terminated", if that is what `done` is before any time limit
    mapping: dict[str, Any] = field(default_factory=dict)  # options that would read a log in the same way
    unused: Sequence[str] = ()  # columns or arrays
    final_schema: Callable[[], Schema] | None = None  # after the last block; only the actions' bounds may differ
