"""Collects what a user must be told about how a source was read."""

from pathlib import Path
from typing import Any

import numpy as np

MOST_LISTED_ROWS = 1000  # in one remark


class Notes:
    """The messages about a source, and the remarks about its rows, that one reading of it has gathered.

    Rows are named by their numbers in the source. In a folder those run on from file to file, so it also keeps where
    each file begins.
    """

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget all, as the source is read again."""
        self.messages: list[str] = []
        self.remarks: dict[str, dict[str, Any]] = {}  # by what they say
        self.figures: dict[str, Any] = {}  # behind some of the messages, by their key in the account
        self.files: list[tuple[Path, int]] = []  # of a folder, each with the number of rows before it

    def add(self, message: str) -> None:
        """Note something about the source as a whole, unless it is noted already."""
        if message not in self.messages:
            self.messages.append(message)

    def remark(self, what: str, rows: np.ndarray, *, dropped: bool = False) -> None:
        """Note something about these rows, if there are any. `dropped` ones give no transition."""
        if len(rows):
            entry = self.remarks.setdefault(what, {"what": what, "dropped": dropped, "count": 0, "rows": []})
            entry["count"] += len(rows)
            entry["rows"] += rows[: MOST_LISTED_ROWS - len(entry["rows"])].tolist()

    def begin_file(self, file: Path, rows_before: int) -> None:
        """Note that the rows after the first `rows_before` come from this file of a folder."""
        self.files.append((file, rows_before))

    def file_number(self, rows: np.ndarray | int) -> np.ndarray:
        """Return which file of a folder each row is in, counted from 1. Without a folder it is 0."""
        return np.searchsorted([rows_before for _, rows_before in self.files], rows)
