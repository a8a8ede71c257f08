"""Rows with a log's columns, as the observations that its store would hold for them."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offrl.data.encoding import Field, name_key
from offrl.data.header import Schema
from offrl.data.incoming import Reading, ReadOptions
from offrl.data.logs.batches import Rows, by_key, rows_of
from offrl.data.logs.cells import Numbers, Vocabulary
from offrl.data.logs.parsing import Reader, column_at, read_matrix
from offrl.data.logs.sample import Sample
from offrl.data.logs.tables import read_table
from offrl.data.spaces import Columns
from offrl.errors import OffrlError


class RowEncoder:
    def __init__(self, schema: Schema, sample: Sample, reading: Reading) -> None:
        assert schema.encoding is not None
        self._schema, self._encoding, self._reading = schema, schema.encoding, reading
        spelled = {name_key(name): name for name in sample.names} | {name: name for name in sample.names}

        def find(field: Field) -> str | None:
            return spelled.get(field.name) or spelled.get(name_key(field.name))

        masks = self._encoding.masks if any(map(find, self._encoding.masks)) else ()
        if missing := [field.name for field in (*self._encoding.features, *masks) if not find(field)]:
            listed = ", ".join(f'"{name}"' for name in missing[:10]) + ", ..." * (len(missing) > 10)
            raise OffrlError(f"{reading.name} lacks {listed}, which the policy was trained on. Add what is missing.")
        fields = {str(find(field)): field for field in (*self._encoding.features, *masks)}
        numbers = sample.number_readers([name for name, field in fields.items() if field.size])

        def readers(chosen: Any) -> list[tuple[str, Reader]]:
            return [
                (
                    name,
                    Numbers(field.width, numbers[name].decimal)
                    if field.size
                    else Vocabulary(field.labels or (), fixed=True),
                )
                for name, field in fields.items()
                if field in chosen
            ]

        self._numbers = readers([field for field in self._encoding.features if field.size])
        self._texts, self._masks = readers(self._encoding.texts), readers(masks)

    def __call__(self, rows: Rows) -> Columns:
        """With `action_mask` too, if the rows have the log's mask columns."""
        numbers, ids, masks = (self._matrix(readers, rows) for readers in (self._numbers, self._texts, self._masks))
        columns = self._encoding.observations(self._schema.observation_space, numbers, ids)
        return columns | ({"action_mask": masks != 0} if self._masks else {})

    def _matrix(self, readers: list[tuple[str, Reader]], rows: Rows) -> np.ndarray:
        matrix = read_matrix(readers, rows, self._reading) if readers else np.zeros((len(rows.numbers), 0))
        if (bad := ~np.isfinite(matrix)).any():
            row, place = np.unravel_index(bad.argmax(), bad.shape)
            raise self._reading.error(
                rows.numbers[row], f'column "{column_at(readers, int(place))}" is empty or not finite. Fill it.'
            )
        return matrix


def encode_rows(schema: Schema, given: Any) -> tuple[Columns, bool]:
    """From a DataFrame, a list of rows, or one row as a dict or Series; and whether it was one row."""
    is_single = isinstance(given, Mapping) or type(given).__name__ == "Series"
    reading = Reading("The input", ReadOptions(decimal="."), None)
    batches: Iterator[Rows]
    if is_single or isinstance(given, list):
        records = [dict(given)] if is_single else given
        batches = iter([rows_of(by_key(records).items(), np.arange(len(records)), reading.name)])
    else:
        batches = read_table(given, reading, keep_blank=True)
    sample = Sample(batches, reading)
    blocks = list(map(RowEncoder(schema, sample, reading), sample.batches()))
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}, is_single
