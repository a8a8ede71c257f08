"""Rows with a log's columns, as the observations that its store would hold for them."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from offrl.data.ingest.incoming import Reading, ReadOptions
from offrl.data.schema import spaces
from offrl.data.schema.encoding import Encoding, Field, name_key
from offrl.data.schema.naming import MOST_TABLE_COLUMNS
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.tables.batches import Rows, by_key, rows_of
from offrl.data.tables.cells import Vocabulary
from offrl.data.tables.parsing import Reader, read_matrix, refuse_cells
from offrl.data.tables.readers.open import read_table
from offrl.data.tables.sample import Sample
from offrl.errors import OffrlError

_MOST_SHOWN_NAMES = 10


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


def _encoding_of(schema: Schema, names: Container[str] = ()) -> Encoding:
    return schema.encoding or Encoding(_table_fields(spaces.leaves(schema.observation_space, "obs"), names), ())


def _mask_spellings(schema: Schema, names: Container[str]) -> Iterator[tuple[Field, ...]]:
    """Yield each set of columns that the mask may come in: as in the log, and as in tables that offrl writes."""
    if not schema.has_mask:
        return
    if schema.encoding:
        yield schema.encoding.masks
        yield tuple(Field(f"action_mask_{choice[0]}") for choice in schema.encoding.choices or ())
    yield _table_fields({"action_mask": schema.observed()["action_mask"]}, names)


def expected_names(schema: Schema) -> list[str]:
    """Return the names of the columns that an observation is made from."""
    return [field.name for field in _encoding_of(schema).features]


def _lacking_error(missing: list[str], owner: str) -> OffrlError:
    shown = ", ".join(f'"{name}"' for name in missing[:_MOST_SHOWN_NAMES])
    if len(missing) > _MOST_SHOWN_NAMES:
        shown += ", ..."
    return OffrlError(f"{owner} lacks {shown}, which the policy was trained on. Add what is missing.")


class RowEncoder:
    """Turns a table's rows into observations of `schema`.

    For data that came from no log, the columns are those of `Dataset.to_pandas`.
    """

    def __init__(self, schema: Schema, sample: Sample, reading: Reading) -> None:
        self._schema = schema
        self._encoding = _encoding_of(schema, sample.names)
        self._reading = reading
        spelled = {name_key(name): name for name in sample.names} | {name: name for name in sample.names}

        def find(field: Field) -> str | None:
            # Exported tables put "obs." before features that are named like another role.
            return spelled.get(f"obs.{field.name}") or spelled.get(field.name) or spelled.get(name_key(field.name))

        # The mask may be left out, but not a part of it.
        present = [fields for fields in _mask_spellings(schema, sample.names) if any(map(find, fields))]
        masks = max(present, key=lambda fields: all(map(find, fields)), default=())
        if missing := [field.name for field in (*self._encoding.features, *masks) if not find(field)]:
            raise _lacking_error(missing, reading.name)

        amounts = [field for field in self._encoding.features if field.size]
        numbers = sample.number_readers([str(find(field)) for field in (*amounts, *masks)])

        def reader(field: Field) -> tuple[str, Reader]:
            name = str(find(field))
            if field.labels is not None:
                return name, Vocabulary(field.labels, fixed=True)
            return name, replace(numbers[name], width=field.width, remedy="Correct it")

        self._numbers = [reader(field) for field in amounts]
        self._texts = [reader(field) for field in self._encoding.texts]
        self._masks = [reader(field) for field in masks]
        self.has_masks = bool(masks)
        self.label_columns = [name for name, _ in self._texts]
        self.decimal = "," if any(part.decimal == "," for part in numbers.values()) else reading.options.decimal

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

    def __call__(self, rows: Rows) -> Columns:
        """Return the observations, and `action_mask` too if the rows have the log's mask columns."""
        numbers = self._matrix(self._numbers, rows)
        ids = self._matrix(self._texts, rows)
        columns = self._encoding.observations(self._schema.observation_space, numbers, ids)
        if self._masks:
            columns["action_mask"] = self._matrix(self._masks, rows) != 0
        return columns

    def _matrix(self, readers: list[tuple[str, Reader]], rows: Rows) -> np.ndarray:
        if not readers:
            return np.zeros((len(rows.numbers), 0))
        matrix = read_matrix(readers, rows, self._reading)
        refuse_cells(~np.isfinite(matrix), readers, rows, self._reading, "is empty or not finite. Fill it.")
        return matrix


def encode_rows(schema: Schema, given: Any) -> tuple[Columns, bool]:
    """Encode a DataFrame, a list of rows, or one row as a dict or Series. Also return whether it was one row."""
    is_single = isinstance(given, Mapping) or type(given).__name__ == "Series"
    reading = Reading("The input", ReadOptions(decimal="."))
    batches: Iterator[Rows]
    if is_single or isinstance(given, list):
        records = [dict(given)] if is_single else given
        batches = iter([rows_of(by_key(records).items(), np.arange(len(records)), reading.name)])
    else:
        batches = read_table(given, reading, keep_blank=True)

    sample = Sample(batches, reading)
    encoder = RowEncoder(schema, sample, reading)
    blocks = [encoder(rows) for rows in sample.batches()]
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}, is_single
