"""Finds the labels that a store lists and a run never trains on, such as those on the other side of a split."""

from dataclasses import replace

import numpy as np

from offrl.data.schema.encoding import LABELS
from offrl.replay.table import Table
from offrl.runs.record import Record


def with_unseen_labels(record: Record, table: Table) -> Record:
    """Mark the labels that are in none of the rows that a new run trains on, nor were in those of its source."""
    encoding = record.schema.encoding
    if encoding is None or not encoding.texts:
        return record

    texts = []
    episodes = record.training_episodes(len(table.ends))
    for field, present in zip(encoding.texts, _ids_in(table, episodes), strict=True):
        unseen_so_far = field.unseen if record.source else range(len(field.labels or ()))
        texts.append(replace(field, unseen=tuple(index for index in unseen_so_far if index not in present)))
    return replace(record, schema=replace(record.schema, encoding=encoding.with_texts(texts)))


def _ids_in(table: Table, episodes: np.ndarray | None) -> list[set[int]]:
    """Collect the ids that occur in each text column, in the marked `episodes` or else in all."""
    assert table.schema.encoding is not None
    found: list[set[int]] = [set() for _ in table.schema.encoding.texts]
    start = 0
    for rows in table.columns[LABELS].blocks():
        numbers = np.arange(start, start + len(rows))
        start += len(rows)
        if episodes is not None:
            rows = rows[episodes[np.searchsorted(table.ends, numbers, side="right")]]
        for ids, column in zip(found, rows.T, strict=True):
            ids.update(np.unique(column).tolist())
    return found
