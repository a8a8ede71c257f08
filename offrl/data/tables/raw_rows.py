"""Rows with a log's columns, as the observations that its store would hold for them."""

import math
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from offrl.data.ingest.incoming import Reading, ReadOptions
from offrl.data.schema import limits, spaces
from offrl.data.schema.encoding import NO_LABEL, Encoding, Field, name_key
from offrl.data.schema.naming import MOST_TABLE_COLUMNS
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.tables.columns.sample import Sample
from offrl.data.tables.contents import cells
from offrl.data.tables.contents.batches import Rows, by_key, rows_of
from offrl.data.tables.contents.values import composed
from offrl.data.tables.parsing import Reader, read_column, read_matrix, refuse_cells
from offrl.data.tables.readers.open import read_table
from offrl.errors import OffrlError, notify

_MOST_SHOWN_NAMES = 10
_MOST_SHOWN_LABELS = 8
_MOST_SHOWN_LETTERS = 60


def _table_fields(leaves: Mapping[str, spaces.Leaf], names: Container[str] = ()) -> tuple[Field, ...]:
    """Return the columns that `Dataset.to_pandas` gives these leaves. One that is in `names` is a column of lists."""
    fields = []
    for path, leaf in leaves.items():
        name = path.replace("/", ".")
        size = math.prod(spaces.shape_of(leaf))
        if not spaces.shape_of(leaf):
            fields.append(Field(name))
        elif name in names or size > MOST_TABLE_COLUMNS:
            fields.append(Field(name, size))
        else:
            fields += [Field(f"{name}_{index}") for index in range(size)]
    return tuple(fields)


def encoding_of(schema: Schema, names: Container[str] = ()) -> Encoding:
    """Return the columns of a schema's log, or without one those of `Dataset.to_pandas`."""
    return schema.encoding or Encoding(_table_fields(spaces.leaves(schema.observation_space, "obs"), names), ())


def _mask_spellings(schema: Schema, names: Container[str]) -> Iterator[tuple[Field, ...]]:
    """Yield each set of columns that the mask may come in: as in the log, and as in tables that offrl writes."""
    if not schema.has_mask:
        return
    if schema.encoding:
        yield schema.encoding.masks
        yield tuple(Field(f"action_mask_{choice[0]}") for choice in schema.encoding.choices or ())
    yield _table_fields({"action_mask": schema.observed()["action_mask"]}, names)


def mask_fields(schema: Schema) -> tuple[Field, ...]:
    """Return the columns of the action mask, if there is one."""
    return next(filter(None, _mask_spellings(schema, ())), ())


def mask_columns(schema: Schema, state: Columns) -> Columns:
    """Divide the states' action masks among `mask_fields`."""
    columns = {}
    start = 0
    for field in mask_fields(schema):
        part = state["action_mask"][:, start : start + field.size]
        columns[field.name] = part if field.width else part[:, 0]
        start += field.size
    return columns


def expected_names(schema: Schema) -> list[str]:
    """Return the names of the columns that an observation is made from."""
    return [field.name for field in encoding_of(schema).features]


def had_decimal_commas(schema: Schema) -> bool:
    """Say whether any feature was read from text with a decimal comma."""
    return schema.encoding is not None and any(field.has_decimal_comma for field in schema.encoding.features)


def _listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (", ..." if len(names) > most else "")


class _LackingError(OffrlError):
    """The columns named in `missing` are not there."""

    def __init__(self, missing: list[str], owner: str) -> None:
        shown = _listed([f'"{name}"' for name in missing], _MOST_SHOWN_NAMES)
        super().__init__(f"{owner} lacks {shown}, which the policy was trained on. Add what is missing.")
        self.missing = missing


class Encoded(NamedTuple):
    """Rows as observations, with `action_mask` too if they have the log's mask columns."""

    columns: Columns
    novel_feature: np.ndarray
    """For each row, the name of a column with a new label or a gap that training had none of, or else None."""


@lru_cache(maxsize=64)  # acting on one row at a time would spend its time on this
def _seen_labels(field: Field) -> dict[str, int]:
    """Return the ids of labels as cells are read. The first release might keep a final NUL, or é as two."""
    ids = field.seen_labels()
    return {composed(label).rstrip("\0"): index for label, index in ids.items()} | ids


class _KnownLabels:
    """Reads a column of labels as their ids in training. A new label is `NO_LABEL`, and a missing one NaN."""

    def __init__(self, field: Field) -> None:
        self._ids = _seen_labels(field)

    def __call__(self, column: pa.Array) -> np.ndarray:
        encoded = cells.labels(column)
        ids = [self._ids.get(label, NO_LABEL) for label in encoded.dictionary.to_pylist()]
        return pa.array(ids, pa.float64()).take(encoded.indices).to_numpy(zero_copy_only=False)


class RowEncoder:
    """Turns a table's rows into observations of `schema`.

    For data that came from no log, the columns are those of `Dataset.to_pandas`, and must have no gaps. Otherwise
    a cell is *novel* if it has a new label, or is empty in a column that had no gaps. `strict` refuses those.

    With `spelled_as_log`, text has a decimal comma in the columns where the log had one. Without `has_options`,
    messages advise no option.
    """

    def __init__(
        self,
        schema: Schema,
        sample: Sample,
        reading: Reading,
        *,
        strict: bool = False,
        spelled_as_log: bool = False,
        has_options: bool = True,
    ) -> None:
        self._schema = schema
        self._is_strict = strict
        self._novel_rows = 0
        self._first_novelty = ""
        self._encoding = encoding_of(schema, sample.names)
        self._reading = reading
        spelled = {name_key(name): name for name in sample.names} | {name: name for name in sample.names}

        def find(field: Field) -> str | None:
            # Exported tables put "obs." before features that are named like another role.
            return spelled.get(f"obs.{field.name}") or spelled.get(field.name) or spelled.get(name_key(field.name))

        # The mask may be left out, but not a part of it.
        present = [fields for fields in _mask_spellings(schema, sample.names) if any(map(find, fields))]
        masks = max(present, key=lambda fields: all(map(find, fields)), default=())
        if missing := [field.name for field in (*self._encoding.features, *masks) if not find(field)]:
            raise _LackingError(missing, reading.name)

        amounts = [field for field in self._encoding.features if field.size]
        fields = {str(find(field)): field for field in (*amounts, *masks)}
        with_commas = [name for name, field in fields.items() if spelled_as_log and field.has_decimal_comma]
        numbers = {name: cells.Numbers(decimal=",") for name in with_commas}
        numbers |= sample.number_readers([name for name in fields if name not in numbers])

        def reader(field: Field) -> tuple[str, Reader]:
            name = str(find(field))
            read = replace(numbers[name], width=field.width, remedy="Correct it")
            if not has_options:
                mark = "comma, as its log had" if read.decimal == "," else "point"
                read = replace(read, remedy_for_other_mark=f"The policy reads text with a decimal {mark}. Pass a float")
            return name, read

        self._numbers = [reader(field) for field in amounts]
        self._texts = [(str(find(field)), _KnownLabels(field)) for field in self._encoding.texts]
        # A field and a column for each value of an observation: the numbers, and then the labels.
        self._fields = [field for field in amounts for _ in range(field.size)] + self._encoding.texts
        self._columns = np.array([find(field) for field in self._fields], object)
        self._had_gaps = np.array([field.has_gaps for field in self._fields])
        self._masks = [reader(field) for field in masks]
        self.has_masks = bool(masks)
        self.label_columns = [name for name, _ in self._texts]
        marks = {part.decimal for part in numbers.values() if part.decimal}
        self.decimal = "," if "," in marks else min(marks, default=reading.options.decimal)

    def names_by_leaf(self) -> dict[str, list[str]]:
        """Return the column that each value of an observation comes from."""
        numbers = [
            f"{name}[{index}]" if reader.size > 1 else name
            for name, reader in self._numbers
            for index in range(reader.size)
        ]
        # The names go through the encoding as one row of values would.
        amounts = np.array([numbers], object)
        labels = np.array([self.label_columns], object)
        leaves = self._encoding.observations(self._schema.observation_space, amounts, labels)
        return {leaf: names.ravel().tolist() for leaf, names in leaves.items()}

    def __call__(self, rows: Rows) -> Encoded:
        numbers = self._matrix(self._numbers, rows, allows_gaps=self._schema.encoding is not None)
        ids = np.zeros((len(rows.numbers), len(self._texts)))
        for place, (name, reader) in enumerate(self._texts):
            ids[:, place] = read_column(reader, rows, name, self._reading)

        is_missing = np.isnan(np.hstack([numbers, ids]))
        is_novel = is_missing & ~self._had_gaps
        is_novel[:, numbers.shape[1] :] |= ids == NO_LABEL
        has_novelty = is_novel.any(axis=1)
        if has_novelty.any() and not self._novel_rows:
            self._meet_first_novelty(rows, is_novel, is_missing)
        self._novel_rows += int(has_novelty.sum())

        ids[np.isnan(ids)] = NO_LABEL
        columns = self._encoding.observations(self._schema.observation_space, numbers, ids)
        if self._masks:
            columns["action_mask"] = self._matrix(self._masks, rows, allows_gaps=False) != 0
        novel_feature = self._columns[is_novel.argmax(axis=1)]
        novel_feature[~has_novelty] = None
        return Encoded(columns, novel_feature)

    def warn_of_novelties(self) -> None:
        """Warn once of all the rows so far that had a novel cell."""
        if self._novel_rows:
            count = f" {self._novel_rows:,} rows have a new label or a new gap." if self._novel_rows > 1 else ""
            notify(self._first_novelty + count)

    def _meet_first_novelty(self, rows: Rows, is_novel: np.ndarray, is_missing: np.ndarray) -> None:
        """Refuse the first novel cell, or word the warning about it."""
        row, place = np.unravel_index(is_novel.argmax(), is_novel.shape)
        field = self._fields[place]
        name = self._columns[place]
        if is_missing[row, place]:
            problem = "is empty, which it never was in training"
            remedy = "Fill it"
        else:
            problem = (
                f'is "{rows.column(name)[row].as_py()!s:.{_MOST_SHOWN_LETTERS}}", which the training data never had'
            )
            remedy = f"Use one of: {_listed(list(field.seen_labels()), _MOST_SHOWN_LABELS)}"

        if self._is_strict:
            raise self._reading.error(rows.numbers[row], f'column "{name}" {problem}. {remedy}.')
        outcome = f"The policy takes it as {'missing' if field.has_gaps else 'average'}"
        self._first_novelty = str(self._reading.error(rows.numbers[row], f'column "{name}" {problem}. {outcome}.'))

    def _matrix(self, readers: list[tuple[str, Reader]], rows: Rows, allows_gaps: bool) -> np.ndarray:
        if not readers:
            return np.zeros((len(rows.numbers), 0))
        matrix = read_matrix(readers, rows, self._reading)
        refuse_cells(np.isinf(matrix), readers, rows, self._reading, "is infinite. Correct it.")
        if not allows_gaps:
            refuse_cells(np.isnan(matrix), readers, rows, self._reading, "is empty. Fill it.")
        return matrix


def encode_rows(schema: Schema, given: Any) -> tuple[Columns, bool]:
    """Encode a DataFrame, a list of rows, or one row as a dict or Series. Also return whether it was one row."""
    reading = Reading("The input", ReadOptions(decimal="."))
    if isinstance(given, Mapping) or type(given).__name__ == "Series":
        return _encode_records(schema, [dict(given)], reading), True
    if isinstance(given, list):
        return _encode_records(schema, given, reading), False
    return _encode_batches(schema, read_table(given, reading, keep_blank=True), reading), False


def _encode_batches(schema: Schema, batches: Iterator[Rows], reading: Reading) -> Columns:
    sample = Sample(batches, reading)
    encoder = RowEncoder(schema, sample, reading, spelled_as_log=True, has_options=False)
    blocks = [encoder(rows).columns for rows in sample.batches()]
    encoder.warn_of_novelties()
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _encode_records(schema: Schema, records: list[Any], reading: Reading) -> Columns:
    """Encode each dict as if it came alone. Only those with the same keys are read as one table."""
    groups = defaultdict(list)
    for place, record in enumerate(records):
        groups[_keys_of(record)].append(place)

    columns: Columns = {}
    for places in groups.values():
        rows = rows_of(by_key([records[place] for place in places]).items(), np.array(places), reading.name)
        try:
            encoded = _encode_batches(schema, iter([rows]), reading)
        except _LackingError as error:
            raise _LackingError(error.missing, reading.where(places[0]) if len(groups) > 1 else reading.name) from None
        for name, values in encoded.items():
            if name not in columns:  # ones, as a row with no mask allows every action
                columns[name] = np.ones((len(records), *values.shape[1:]), values.dtype)
            columns[name][places] = values
    return columns


def _keys_of(value: Any, depth: int = 0) -> Hashable:
    """Return the keys of a dict, each with those of its value."""
    if not isinstance(value, Mapping) or depth > limits.MOST_DEPTH:
        return None
    return frozenset((key, _keys_of(part, depth + 1)) for key, part in value.items())
