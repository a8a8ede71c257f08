"""How large a file may say that things are. Past these, offrl refuses before it allocates anything."""

import json
from typing import Any

from offrl.errors import OffrlError

MOST_COLUMNS = 20_000  # of a table
MOST_LEAVES = 1024  # arrays in one space
MOST_DEPTH = 16  # of nested spaces, objects and lists
MOST_AXES = 31  # of one row of an array; HDF5 takes 32 in all
MOST_VALUES = 1 << 25  # in one observation or action; a 4K colour frame has 25 million
MOST_ROWS = 1 << 40  # of a store
MOST_LABELS = 30_000  # of a text feature; its ids are int16
MOST_CHOICES = 4096  # of a log's discrete action, or of one column of it
MOST_LINE_BYTES = 1 << 26  # of one line of text, or of a file of metadata
BLOCK_BYTES = 1 << 23  # of rows that are handled at once


def within(amount: int, limit: int, owner: object, what: str) -> None:
    """Refuse an `amount` past `limit`, with the message "`owner` has `amount` `what`"."""
    if amount > limit:
        raise OffrlError(f"{owner} has {amount:,} {what}, and offrl takes at most {limit:,}.")


def metadata(text: str | bytes, owner: object) -> Any:
    """Parse JSON whose size and depth are within bounds. It raises `ValueError` if the text is not JSON."""
    within(len(text), MOST_LINE_BYTES, owner, "bytes of metadata")
    try:
        return json.loads(text)
    except RecursionError:
        raise OffrlError(f"{owner} has metadata that is nested too deeply to read.") from None


def block_rows(row_bytes: int) -> int:
    """Count the rows of this size that make a block: at least one."""
    return max(BLOCK_BYTES // max(row_bytes, 1), 1)
