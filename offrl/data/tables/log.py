"""A table of logged decisions, whose labels, action space and order are certain only at its end."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from gymnasium import Space
from gymnasium.spaces import Discrete

from offrl.data.ingest.actions import action_kind
from offrl.data.ingest.incoming import EnvFacts, Incoming, Reading, ReadOptions, SurpriseError
from offrl.data.ingest.prefetch import prefetched
from offrl.data.schema import spaces
from offrl.data.schema.encoding import Encoding, Field, name_key, size_of
from offrl.data.schema.limits import MOST_LABELS
from offrl.data.schema.schema import Schema
from offrl.data.tables.batches import Rows
from offrl.data.tables.cells import Vocabulary, lookalikes
from offrl.data.tables.choices import Actions
from offrl.data.tables.ordering import Ordering
from offrl.data.tables.parsing import Parser, Reader
from offrl.data.tables.readers import parquet
from offrl.data.tables.readers.open import explained, format_of, read_table
from offrl.data.tables.roles import USUAL, assign, says_terminated
from offrl.data.tables.sample import Sample
from offrl.data.tables.unpacking import Unpacker
from offrl.errors import OffrlError

Marked = Iterable[tuple[np.ndarray, np.ndarray | None]]
"""Batches of records in episode order, each with its `Ordering.mark`."""


def read_log(source: Any, reading: Reading, hopeful: bool) -> Incoming:
    """If `hopeful`, rows are passed on as they come, and `SurpriseError` is raised if the first ones misled."""
    inferred = _adopt_description(source, reading)
    try:
        log = _Log(source, reading)
        return log.streamed(inferred) if hopeful else log.surveyed(inferred)
    except OSError as error:
        raise OffrlError(
            f"Cannot keep the rows of {reading.name} beside the output: {error.strerror or error}."
        ) from error


def _adopt_description(source: Any, reading: Reading) -> tuple[str, ...]:
    """Parquet that offrl wrote says how to read it, unless the caller does. Returns which spaces were inferred."""
    if not (isinstance(source, Path) and source.is_file() and format_of(source) == "parquet"):
        return ()
    with explained(source):
        own, given = parquet.own_description(source), reading.options.given()
        if own is None or given.keys() & {"obs", "action", "ignore"}:
            return ()
        reading.options = ReadOptions(**own["mapping"] | given)
        if reading.env or not own["facts"] or given.keys() & {"categorical", "actions"}:
            return ()
        reading.env = EnvFacts.from_json(own["facts"])
        return tuple(own["inferred"])


def _field(name: str, reader: Reader) -> Field:
    if isinstance(reader, Vocabulary):
        return Field(name, labels=tuple(sorted(reader.ids)))
    return Field(name, reader.width)


def _check_fits(env: Schema, parser: Parser, reading: Reading) -> None:
    for role, space in [("obs", env.observation_space), ("action", env.action_space)]:
        for name, reader in parser.readers[role]:
            if isinstance(reader, Vocabulary):
                raise OffrlError(
                    f'{reading.name}: "{name}" holds labels, and an environment has numbers. '
                    "Leave out --env, or give numbers."
                )
        if (found := parser.sizes[role]) != size_of(space):
            names = ", ".join(name for name, _ in parser.readers[role][:12])
            raise OffrlError(
                f"The environment's {role} is {spaces.describe(space)}, and {reading.name} has {found} "
                f"values for it in {names}. Pass --{role} with the right columns."
            )
    if reading.options.actions not in (None, kind := action_kind(env.action_space)):
        raise OffrlError(f"The environment's actions are {kind}. Leave out --actions or --env.")
    masked = parser.sizes.get("mask")
    if masked and not (isinstance(env.action_space, Discrete) and env.action_space.n == masked):
        raise OffrlError(f"{reading.name} has masks for {masked} actions, unlike the environment. Pass --mask.")


def _note_odd_labels(field: Field, reading: Reading) -> None:
    if pair := lookalikes(field.labels or ()):
        reading.note(f'"{field.name}" has both {pair[0]!r} and {pair[1]!r}. They are kept apart.')
    for label in field.labels or ():
        if label in ("NA", "N/A", "NaN", "nan", "NULL", "null", "None"):
            reading.note(f'{label!r} in "{field.name}" is taken as a label. If it means no value, empty those cells.')


class _Log:
    def __init__(self, source: Any, reading: Reading) -> None:
        self._reading = reading
        batches = prefetched(read_table(source, reading))
        reading.callback(batches.close)
        self._sample = sample = Sample(batches, reading)
        self._roles = roles = assign(sample, reading)
        self._parser = parser = Parser(sample, roles, reading)
        if reading.env:
            _check_fits(reading.env.schema, parser, reading)
        self._actions, self._ordering = Actions(parser, reading), Ordering(parser.record, roles, reading)
        # One whole number that is called the state is its id, as in a tabular MDP.
        is_named_state = parser.sizes["obs"] == 1 and name_key(roles["obs"][0]).removesuffix("_id") in USUAL["obs"]
        self._states = 0 if is_named_state else None

    def surveyed(self, inferred: tuple[str, ...]) -> Incoming:
        for rows in self._sample.batches():
            self._ordering.keep(*self._take_in(rows))
        return self._incoming(inferred, self._ordering, self._ordering.rows)

    def streamed(self, inferred: tuple[str, ...]) -> Incoming:
        head = [self._take_in(rows) for rows in self._sample.head]

        def marked() -> Marked:
            done = 0
            for records, keys in chain(head, map(self._take_in, self._sample.rest)):
                if self._findings() != expected or self._ordering.is_disordered:
                    raise SurpriseError
                yield records, self._ordering.mark(records, keys, np.arange(done, done := done + len(records)))
            if self._ordering.needs_sort():
                raise SurpriseError

        incoming = self._incoming(inferred, marked(), None)
        expected = self._findings()
        return replace(incoming, final_schema=self._schema)

    def _findings(self) -> list[Any]:
        """All that rows already passed on depend on."""
        readers = self._parser.readers["obs"] + self._parser.readers["action"]
        labels = [len(reader.ids) for _, reader in readers if isinstance(reader, Vocabulary)]
        types = [self._parser.float_type(role) for role in ("obs", "action")]
        return [labels, types, self._states, self._ordering.restarts, self._actions.distinct()]

    def _take_in(self, rows: Rows) -> tuple[np.ndarray, dict[str, pa.Array]]:
        records, keys = self._parser(rows)
        self._ordering.inspect(keys, len(records))
        self._actions.add(records["action"][~records["obs_only"] & ~records["incomplete"]])
        if self._states is not None:
            ids = np.nan_to_num([records[name] for name in {"obs", "next_obs"} & self._parser.sizes.keys()])
            are_ids = ((ids == ids.round()) & (ids >= 0) & (ids < MOST_LABELS)).all()
            self._states = max(self._states, int(ids.max()) + 1) if are_ids else None
        return records, keys

    def _schema(self) -> Schema:
        readers, env = self._parser.readers, self._reading.env
        features, actions, masks = (
            tuple(_field(*entry) for entry in readers[role]) for role in ("obs", "action", "mask")
        )
        action_space = env.schema.action_space if env else self._actions.settle(self._parser.float_type("action"))
        encoding = Encoding(features, actions, self._actions.choices, masks)
        observation_space: Space
        if env:
            observation_space = env.schema.observation_space
        elif self._states and not encoding.texts:
            observation_space = Discrete(self._states)
        else:
            observation_space = encoding.observation_space(self._parser.float_type("obs"))
        for field in (*features, *actions):
            _note_odd_labels(field, self._reading)
        return Schema(observation_space, action_space, bool(masks), self._keeps_propensity(action_space), encoding)

    def _keeps_propensity(self, space: Space) -> bool:
        if (count := self._parser.sizes.get("propensity")) is None:
            return False
        name = self._roles["propensity"][0]
        if not isinstance(space, Discrete) and self._reading.options.propensity is None:
            self._reading.note(f'"{name}" is not kept: propensities are for discrete actions.')
            return False
        if count > 1 and not (isinstance(space, Discrete) and count >= space.n and not self._actions.choices):
            raise OffrlError(
                f'{self._reading.name}: "{name}" has {count} probabilities a row, and the actions are not ids into '
                "them. Give the logged action's own probability, or pass --propensity none."
            )
        return True

    def _ending_rule(self) -> tuple[str, str | None]:
        """What the termination column is to the assembler, and what a `done` before the time limit then means."""
        options, roles = self._reading.options, self._roles
        clarity = says_terminated(roles["terminated"][0]) if roles["terminated"] else "surely"
        if clarity == "unclear":
            is_named = options.terminated is not None and options.episode_end is None
            return "done", "terminated" if is_named else None
        is_plain = clarity == "surely" or roles["truncated"] or (options.episode_end and not self._reading.limit)
        return ("terminated", None) if is_plain else ("done", "terminated")

    def _incoming(self, inferred: tuple[str, ...], marked: Marked, rows: int | None) -> Incoming:
        reading, roles, schema = self._reading, self._roles, self._schema()
        flag, done_means = self._ending_rule()
        mapping = roles.as_options() | {"actions": action_kind(schema.action_space)}
        labelled = [field.name for field in (schema.encoding.texts if schema.encoding else ())]
        if categorical := sorted({*labelled, *roles.categorical}):
            mapping["categorical"] = categorical
        return Incoming(
            reading.format,
            schema,
            starmap(Unpacker(schema, self._parser, self._actions, roles, flag, reading), marked),
            rows,
            inferred=inferred if reading.env else ("obs", "action"),
            done_means=done_means,
            mapping=mapping,
            unused=roles.unused,
        )
