"""A table of logged decisions, whose labels, action space and order are certain only at its end."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from offrl.data.ingest.actions import action_kind
from offrl.data.ingest.incoming import EnvFacts, Incoming, MisleadingSampleError, Reading, ReadOptions, RowError
from offrl.data.ingest.prefetch import prefetched
from offrl.data.ingest.scratch import Scratch
from offrl.data.schema import spaces
from offrl.data.schema.encoding import Encoding, Field, name_key, size_of
from offrl.data.schema.limits import MOST_CHOICES
from offrl.data.schema.schema import Schema
from offrl.data.tables.choices import Actions, MultiActions
from offrl.data.tables.columns.names import USUAL, says_done, says_terminated
from offrl.data.tables.columns.roles import assign_roles
from offrl.data.tables.columns.sample import Sample
from offrl.data.tables.columns.survey import survey
from offrl.data.tables.contents.batches import Rows
from offrl.data.tables.contents.cells import Numbers, Vocabulary
from offrl.data.tables.contents.times import is_time_of_day
from offrl.data.tables.labels import note_odd_labels, question_labels
from offrl.data.tables.ordering import Ordering
from offrl.data.tables.parsing import Keys, Parser, Reader
from offrl.data.tables.readers import parquet
from offrl.data.tables.readers.open import explained, format_of, read_table
from offrl.data.tables.tagging import Tagger
from offrl.data.tables.unpacking import Unpacker
from offrl.errors import OffrlError

Marked: TypeAlias = Iterable[tuple[np.ndarray, Keys, np.ndarray | None]]
"""Batches of records in episode order, each with its keys and its `Ordering.mark`."""

_MOST_SHOWN_NAMES = 12


def read_log(source: Any, reading: Reading, *, one_pass: bool) -> Incoming:
    """Read a table file, a folder of them or a DataFrame as rows in episode order.

    With `one_pass`, rows are passed on as they come, and `MisleadingSampleError` is raised if the first ones did not
    show all. Otherwise all are read and kept on disk first, and read again if a column was misjudged.
    """
    try:
        return _Log(source, reading).streamed() if one_pass else _read_buffered(source, reading)
    except OSError as error:
        raise OffrlError(
            f"Cannot keep the rows of {reading.name} beside the output: {error.strerror or error}."
        ) from error


def _read_buffered(source: Any, reading: Reading) -> Incoming:
    scratch = reading.scratch.enter_context(Scratch(reading.scratch.parent))
    with suppress(MisleadingSampleError):
        return _Log(source, replace(reading, scratch=scratch)).buffered()
    scratch.close()
    reading.notes.clear()
    return _Log(source, reading, survey(source, reading)).buffered()


def with_own_description(source: Any, reading: Reading) -> Reading:
    """Add the options and the environment that offrl wrote into a Parquet file, unless the caller has others."""
    if not (isinstance(source, Path) and source.is_file() and format_of(source) == "parquet"):
        return reading
    with explained(source):
        own = parquet.own_description(source)
        given = reading.options.given()
        if own is None or given.keys() & {"obs", "action", "ignore"}:
            return reading
        reading = replace(reading, options=ReadOptions(**own["mapping"] | given), states_all_successors=True)
        if reading.env or not own["facts"] or given.keys() & {"categorical", "actions"}:
            return reading
        env = replace(EnvFacts.from_json(own["facts"]), inferred=tuple(own["inferred"]))
        return replace(reading, env=env)


def _fields(readers: list[tuple[str, Reader]]) -> tuple[Field, ...]:
    return tuple(
        Field(name, labels=tuple(sorted(reader.ids)))
        if isinstance(reader, Vocabulary)
        else Field(name, reader.width, has_decimal_comma=reader.decimal == ",", is_flag=reader.spellings.has_truths)
        for name, reader in readers
    )


def _check_fits(env: Schema, parser: Parser, reading: Reading) -> None:
    """Refuse a log whose columns do not fit an environment's spaces."""
    for role, space in [("obs", env.observation_space), ("action", env.action_space)]:
        for name, reader in parser.readers[role]:
            if isinstance(reader, Vocabulary):
                raise OffrlError(
                    f'{reading.name}: "{name}" holds labels, and an environment has numbers. '
                    "Leave out --env, or give numbers."
                )
        if parser.sizes[role] != size_of(space):
            names = ", ".join(name for name, _ in parser.readers[role][:_MOST_SHOWN_NAMES])
            raise OffrlError(
                f"The environment's {role} is {spaces.describe(space)}, and {reading.name} has {parser.sizes[role]} "
                f"values for it in {names}. Pass --{role} with the right columns."
            )

    kind = action_kind(env.action_space)
    asked = reading.options.actions
    # Mappings saved by earlier releases call a MultiDiscrete continuous.
    if asked not in (None, kind) and (asked, kind) != ("continuous", "multi-discrete"):
        raise OffrlError(f"The environment's actions are {kind}. Leave out --actions or --env.")
    masked = parser.sizes.get("mask")
    if masked and not (isinstance(env.action_space, Discrete) and env.action_space.n == masked):
        raise OffrlError(f"{reading.name} has masks for {masked} actions, unlike the environment. Pass --mask.")


class _Assumptions(NamedTuple):
    """All that rows which were already passed on depend on."""

    label_counts: list[int]
    gaps: list[bool]
    float_types: list[type[np.floating]]
    state_count: int | None
    restarts: bool
    action_count: int | None


class _Log:
    """A log that is being read. `buffered` or `streamed` gives its rows."""

    def __init__(self, source: Any, reading: Reading, surveyed: Mapping[str, pa.Array] | None = None) -> None:
        self._reading = reading
        batches = prefetched(read_table(source, reading))
        reading.scratch.callback(batches.close)
        self._sample = Sample(batches, reading, surveyed)
        self._roles = assign_roles(self._sample, reading)
        self._tagger = Tagger(self._sample, self._roles, reading)
        self._parser = Parser(self._sample, self._roles, reading, self._tagger.fields)
        if reading.env:
            _check_fits(reading.env.schema, self._parser, reading)
        is_multi_discrete = reading.options.actions == "multi-discrete" and not reading.env
        self._actions = (MultiActions if is_multi_discrete else Actions)(self._parser, reading)

        order = self._roles["order"]
        by_time_of_day = len(order) == 1 and is_time_of_day(self._sample.values(order[0]))
        self._ordering = Ordering(self._parser.record, self._roles, reading, by_time_of_day)

        # One whole number that is called the state is its id, as in a tabular MDP. The count is None for all else.
        is_named_state = name_key(self._roles["obs"][0]).removesuffix("_id") in USUAL["obs"]
        self._state_count = 0 if is_named_state and self._parser.sizes["obs"] == 1 else None
        self._parse_error: OffrlError | MisleadingSampleError | None = None

    def buffered(self) -> Incoming:
        """Read all rows before any is passed on, and sort them if need be."""
        for rows in self._sample.batches():
            records, keys = self._parse(rows)
            self._ordering.keep(records, keys)
        incoming = self._incoming(self._ordering, self._ordering.rows)
        self._report(incoming.schema)
        return incoming

    def streamed(self) -> Incoming:
        """Pass rows on as they are read, assuming that they are in order and that the sample has shown all labels."""
        head = [self._parse(rows) for rows in self._sample.head]
        rest = self._parse_rest()

        def check_assumptions() -> None:
            if self._assumptions() != assumed or self._ordering.is_disordered:
                raise MisleadingSampleError

        def marked() -> Marked:
            start = 0
            for records, keys in chain(head, rest):
                check_assumptions()
                yield records, keys, self._ordering.mark(records, keys, np.arange(start, start + len(records)))
                start += len(records)

        def confirm() -> Schema:
            if self._parse_error:
                raise self._parse_error
            for _ in rest:  # any is left only if an error has stopped the blocks
                check_assumptions()
            check_assumptions()
            if self._ordering.needs_sort():
                raise MisleadingSampleError
            schema = self._schema()
            if type(schema.action_space) is not type(incoming.schema.action_space):
                raise MisleadingSampleError
            self._report(schema)
            return schema

        try:
            incoming = self._incoming(marked(), None)
        except OffrlError as error:  # the sample's actions settle no space, but all of them may
            raise MisleadingSampleError from error
        assumed = self._assumptions()  # only after `_incoming`, which settles the action space
        return replace(incoming, confirm=confirm)

    def _parse_rest(self) -> Iterator[tuple[np.ndarray, Keys]]:
        """Parse the batches after the sample. An error is kept too, as it may arise in reading ahead, and go unseen."""
        try:
            for rows in self._sample.rest:
                yield self._parse(rows)
        except (OffrlError, MisleadingSampleError) as error:
            self._parse_error = error
            raise

    def _assumptions(self) -> _Assumptions:
        readers = self._parser.readers["obs"] + self._parser.readers["action"]
        return _Assumptions(
            label_counts=[len(reader.ids) for _, reader in readers if isinstance(reader, Vocabulary)],
            gaps=self._parser.gaps.by_feature(),
            float_types=[self._parser.float_type(role) for role in ("obs", "action")],
            state_count=self._state_count,
            restarts=self._ordering.restarts,
            action_count=self._actions.distinct(),
        )

    def _parse(self, rows: Rows) -> tuple[np.ndarray, Keys]:
        """Parse a batch, and learn from it about the order, the actions and the states."""
        try:
            records, keys = self._parser(rows)
            self._tagger.fill(records, rows)
        except RowError as error:
            if hint := self._sample.stray_row_hint(error.row, rows):
                raise OffrlError(f"{error} {hint}") from None
            raise
        self._ordering.inspect(keys, len(records))
        self._actions.add(records["action"][~records["obs_only"] & ~records["incomplete"]])
        if self._state_count is not None:
            ids = np.nan_to_num([records[name] for name in {"obs", "next_obs"} & self._parser.sizes.keys()])
            are_ids = ((ids == ids.round()) & (ids >= 0) & (ids < MOST_CHOICES)).all()
            self._state_count = max(self._state_count, int(ids.max()) + 1) if are_ids else None
        return records, keys

    def _schema(self) -> Schema:
        """Make the schema for the rows so far."""
        env = self._reading.env
        gaps = zip(_fields(self._parser.readers["obs"]), self._parser.gaps.by_feature(), strict=True)
        features = tuple(replace(field, has_gaps=has_gaps) for field, has_gaps in gaps)
        actions = _fields(self._parser.readers["action"])
        masks = _fields(self._parser.readers["mask"])
        action_space = env.schema.action_space if env else self._actions.settle(self._parser.float_type("action"))
        encoding = Encoding(features, actions, self._actions.choices, masks, self._actions.levels)

        observation_space: Space
        if env:
            observation_space = env.schema.observation_space
        elif self._state_count and not encoding.texts and not features[0].has_gaps:
            observation_space = Discrete(self._state_count)
        else:
            observation_space = encoding.observation_space(self._parser.float_type("obs"))

        return Schema(
            observation_space,
            action_space,
            has_mask=bool(masks),
            has_propensity=self._keeps_propensity(action_space),
            encoding=encoding,
            has_reward=bool(self._roles["reward"]),
        )

    def _report(self, schema: Schema) -> None:
        """Add to the account what all rows have shown of the gaps, the actions, the numbers and the labels."""
        reading = self._reading
        encoding = schema.encoding
        assert encoding is not None
        self._parser.gaps.report(reading.notes)
        self._actions.report()
        for name, reader in chain(*self._parser.readers.values()):
            if isinstance(reader, Numbers):
                for problem in reader.spellings.problems():
                    reading.notes.add(f'"{name}" {problem}')
        for field in (*encoding.features, *encoding.actions):
            note_odd_labels(field, reading)
        for field in encoding.texts:
            if field.name not in self._roles.categorical:
                question_labels(field, self._parser.gaps.rows, reading)
        if self._state_count and isinstance(schema.observation_space, Box) and not reading.env:
            name = encoding.features[0].name
            reading.notes.add(f'"{name}" has gaps, and is taken as an amount. If it is an id, pass --categorical.')

    def _keeps_propensity(self, space: Space) -> bool:
        """Say whether the log has propensities that go with this action space."""
        count = self._parser.sizes.get("propensity")
        if count is None:
            return False
        name = self._roles["propensity"][0]
        if not (isinstance(space, Discrete) or self._actions.levels) and self._reading.options.propensity is None:
            self._reading.notes.add(f'"{name}" is not kept: propensities are for discrete actions.')
            return False
        actions_index_list = isinstance(space, Discrete) and count >= space.n and not self._actions.choices
        if count > 1 and not actions_index_list:
            raise OffrlError(
                f'{self._reading.name}: "{name}" has {count} probabilities a row, and the actions are not ids into '
                "them. Give the logged action's own probability, or pass --propensity none."
            )
        return True

    def _ending_rule(self) -> tuple[str, str | None]:
        """Return the termination column's key in a block, and what a `done` before the time limit then means."""
        options = self._reading.options
        if not self._roles["terminated"]:
            return "terminated", None
        (name,) = self._roles["terminated"]
        if says_done(name):
            is_named_terminated = options.terminated is not None and options.episode_end is None
            return "done", "terminated" if is_named_terminated else None
        if says_terminated(name) or self._roles["truncated"] or (options.episode_end and not self._reading.limit):
            return "terminated", None
        return "done", "terminated"  # a name such as `terminal`, which some logs also set at the time limit

    def _incoming(self, marked: Marked, rows: int | None) -> Incoming:
        schema = self._schema()
        termination_key, done_means = self._ending_rule()
        unpacker = Unpacker(schema, self._parser, self._actions, self._roles, termination_key, self._reading)
        blocks = (unpacker(records, first) | self._tagger.columns(records, keys) for records, keys, first in marked)
        return Incoming(
            self._sample.format,
            schema,
            blocks,
            rows,
            inferred=self._reading.env.inferred if self._reading.env else ("obs", "action"),
            done_means=done_means,
            mapping=self._mapping(schema),
            unused=self._roles.unused,
            tags=self._tagger.tags,
        )

    def _mapping(self, schema: Schema) -> dict[str, Any]:
        """Return the options that would read another log in the same way."""
        mapping = self._roles.as_options() | {"actions": action_kind(schema.action_space)}
        categorical = set(self._roles.categorical)
        if schema.encoding:
            categorical.update(field.name for field in schema.encoding.texts)
        if categorical:
            mapping["categorical"] = sorted(categorical)
        return mapping
