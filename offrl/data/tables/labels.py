"""What a user must be told about a log's labels: those that look alike, like gaps, like amounts or like ids."""

import pyarrow as pa

from offrl.data.ingest.incoming import Reading
from offrl.data.schema.encoding import Field
from offrl.data.tables.columns.sample import CODE
from offrl.data.tables.contents import cells
from offrl.errors import OffrlError

_LIKE_GAPS = ("NA", "N/A", "NaN", "nan", "NULL", "null", "None")
# A feature is like an id if it has many labels, or if it has more than a few and they are rare.
_FEW_LABELS = 50
_MANY_LABELS = 1000
_MOST_RARE_LABELS = 4096  # past this, it is refused
_RARE = 3  # rows a label, on average


def note_odd_labels(field: Field, reading: Reading) -> None:
    """Note labels that may be one, or none."""
    if pair := cells.lookalikes(field.labels or ()):
        reading.notes.add(f'"{field.name}" has both {pair[0]!r} and {pair[1]!r}. They are kept apart.')
    for label in field.labels or ():
        if label in _LIKE_GAPS:
            reading.notes.add(
                f'{label!r} in "{field.name}" is taken as a label. If it means no value, empty those cells.'
            )


def question_labels(field: Field, rows: int, reading: Reading) -> None:
    """Note a feature that was taken for labels unasked and may be amounts or an id. Refuse what is surely an id."""
    labels = pa.array(field.labels, pa.string())
    are_rare = rows < _RARE * len(labels)
    summary = f'"{field.name}" has {len(labels):,} labels in {rows:,} rows'
    remedy = "If it is an id or free text, pass --ignore for it; if not, --categorical."
    if are_rare and len(labels) > _MOST_RARE_LABELS:
        raise OffrlError(f"{reading.name}: {summary}, too many to learn from. {remedy}")

    numbers = int(cells.looks_numeric(labels).sum())
    if 2 * numbers > len(labels) and not cells.matches(labels, CODE).any():
        reading.notes.add(
            f"{summary}, of which {numbers:,} are numbers. If they are amounts, empty the cells that hold text."
        )
    elif len(labels) > (_FEW_LABELS if are_rare else _MANY_LABELS):
        reading.notes.add(f"{summary}. {remedy}")
