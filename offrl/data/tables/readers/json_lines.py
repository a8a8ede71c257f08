"""JSON Lines: an object a row, or as RLlib writes them, a batch of columns a line. Also one JSON array of rows."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.tables.contents.batches import Rows, by_key, rows_of
from offrl.data.tables.readers import rllib, text
from offrl.errors import OffrlError

_MOST_BATCH_ROWS = 10_000  # fewer than in other formats, as each is a Python object


def read(path: Path, reading: Reading, expected: Sequence[str]) -> Iterator[Rows]:
    """Yield a row for each object, or for each step of an RLlib batch."""
    records: list[dict[str, Any]] = []
    numbers: list[int] = []
    size = 0
    format = "jsonl"
    for number, value, length in _values(path, text.encoding_of(path, reading)):
        if not isinstance(value, dict):
            raise OffrlError(f"{path} row {number} is not a JSON object. Write one object for each row.")
        if rllib.is_batch(value):
            found = rllib.steps(value, f"{path} row {number}")
            format = "rllib"
        else:
            found = [value]
        records += found
        numbers += [number] * len(found)
        size += length

        if size >= limits.BLOCK_BYTES or len(records) >= _MOST_BATCH_ROWS:
            yield rows_of(by_key(records).items(), np.array(numbers), path)._replace(format=format)
            records = []
            numbers = []
            size = 0
    if records:
        yield rows_of(by_key(records).items(), np.array(numbers), path)._replace(format=format)


def _values(path: Path, encoding: str) -> Iterator[tuple[int, Any, int]]:
    """Yield each value's row number, the value, and its length as text."""
    lines = ((number, line) for number, line in enumerate(text.lines(path, encoding), 1) if line.strip())
    for number, line in lines:
        if line.lstrip().startswith("["):  # an array, which takes the rest of the file
            content = _joined(chain([line], (rest for _, rest in lines)), path)
            values = _decoded(content, path, number)
            for index, value in enumerate(values, 1):
                yield index, value, len(content) // len(values)
        else:
            yield number, _decoded(line, path, number), len(line)


def _joined(lines: Iterable[str], path: Path) -> str:
    """Join the lines of an array, and refuse one that is too long before all of it is read."""
    parts = []
    size = 0
    for line in lines:
        parts.append(line)
        size += len(line)
        limits.within(size, limits.MOST_LINE_BYTES, path, "characters in one JSON array")
    return "".join(parts)


def _decoded(content: str, path: Path, number: int) -> Any:
    """Parse JSON that begins on the row `number`."""
    try:
        return json.loads(content)
    except RecursionError:
        raise OffrlError(f"{path} row {number} is nested more than {limits.MOST_DEPTH} levels deep.") from None
    except ValueError as error:
        line = min(getattr(error, "lineno", 1), content.count("\n"))  # an unfinished value fails after its last line
        row = number + max(line - 1, 0)
        cause = getattr(error, "msg", error)
        raise OffrlError(f"{path} row {row} is not valid JSON ({cause}). Each line must be one whole object.") from None
