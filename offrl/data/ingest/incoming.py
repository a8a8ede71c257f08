"""A reader of foreign data is given a `Reading`, and gives back an `Incoming`."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypeAlias

from offrl.data.ingest.notes import Notes
from offrl.data.ingest.scratch import Scratch
from offrl.data.schema.schema import EnvRecord, Schema
from offrl.data.schema.spaces import Columns
from offrl.data.store.tags import Tag
from offrl.errors import OffrlError, unknown, whole_number

Names: TypeAlias = str | Sequence[str] | None
"""Column names or globs: a list, or one text with commas. "none" turns a role off."""

FOR_EVERY_FORMAT = ("time_limit", "episode_end", "actions")  # a format lists any others that it takes
_CHOICES = {
    "episode_end": ("terminated", "truncated"),
    "actions": ("discrete", "multi-discrete", "continuous"),
    "decimal": (".", ","),
}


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
    time: Names = None
    group: Names = None
    time_limit: int | None = None
    episode_end: str | None = None
    one_step: bool = False
    actions: str | None = None
    drop_incomplete: bool = False
    blank_reward: float | None = None
    decimal: str | None = None
    date_format: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    image_size: int | str | None = None

    def __post_init__(self) -> None:
        for name, known in _CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in known:
                raise unknown(name, value, known)
        for name in ("one_step", "drop_incomplete"):
            value = getattr(self, name)
            if not isinstance(value, bool):
                raise OffrlError(f"{name} must be true or false, not {value!r}.")
        if self.blank_reward is not None:
            object.__setattr__(self, "blank_reward", _finite_number("blank_reward", self.blank_reward))
        if self.time_limit is not None:
            object.__setattr__(self, "time_limit", whole_number("time_limit", self.time_limit))

    def given(self) -> dict[str, Any]:
        """Return the options that are set."""
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}


def _finite_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise OffrlError(f"{name} must be a finite number, such as 0, not {value!r}.")
    return float(value)


@dataclass(frozen=True)
class EnvFacts:
    """What `--env` says about data that does not describe itself."""

    schema: Schema
    limit: int | None  # of steps in an episode
    record: EnvRecord | None
    inferred: tuple[str, ...] = ()  # which of "obs" and "action" were only inferred, if an exported table says so

    def to_json(self) -> dict[str, Any]:
        record = self.record.to_json() if self.record else None
        return {"schema": self.schema.to_json(), "limit": self.limit, "record": record}

    @staticmethod
    def from_json(content: dict[str, Any]) -> "EnvFacts":
        record = EnvRecord.from_json(content["record"]) if content["record"] else None
        return EnvFacts(Schema.from_json(content["schema"]), content["limit"], record)


@dataclass(frozen=True)
class Reading:
    """What a reader was asked to do, with a place for its temporary files and one for what it has to tell."""

    name: str  # of the source, in messages
    options: ReadOptions
    env: EnvFacts | None = None
    scratch: Scratch = field(default_factory=Scratch)
    notes: Notes = field(default_factory=Notes)
    states_all_successors: bool = False  # as a table that offrl wrote does, so that a blank one is all gaps

    @property
    def limit(self) -> int | None:
        """The time limit: that of the options, or else the environment's."""
        if self.options.time_limit:
            return self.options.time_limit
        return self.env.limit if self.env else None

    def where(self, row: int) -> str:
        """Name a row for a message. One in a folder is named by its own file, and its number there."""
        if not self.notes.files:
            return f"{self.name} row {row}"
        file, rows_before = self.notes.files[self.notes.file_number(row) - 1]
        return f"{file} row {row - rows_before}"

    def error(self, row: int, problem: str) -> OffrlError:
        error = RowError(f"{self.where(int(row))}: {problem}")
        error.row = int(row)
        return error


class RowError(OffrlError):
    """A source is refused for what the row of this number holds."""

    row: int


class MisleadingSampleError(Exception):
    """The first rows of a source did not show all that a reader assumed from them, so it has to start again."""


@dataclass(frozen=True)
class Incoming:
    """A source's rows in episode order, in blocks of any length that all have the same keys.

    A block has the schema's observation and action columns, and `reward`, `action_mask` and `propensity` if the
    schema does, and each row's value of the `tags`. Any of these may join them, all but the last two as bool:

    - `terminated`, `truncated`; or `done`, for an ending that may be either
    - `first`: the row begins an episode
    - `obs_only`: the row holds only an episode's final observation
    - `incomplete`: the row's episode is to be dropped
    - `has_next`: the row's `next_` values are real. Default: all are
    - `next_obs...`, `next_action_mask`
    - `row`: its number in messages. Default: counted from 0

    A reader that takes the schema and the order from the first rows alone gives `confirm`. That reads all that is
    left, and raises `MisleadingSampleError` if they were wrong. Or else it returns the schema of all rows, in which
    only the actions' bounds may differ.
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
    tags: Sequence[Tag] = ()
    confirm: Callable[[], Schema] | None = None
