"""Finding the row of column names, under whatever title a person put above it."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from offrl.data.ingest.incoming import ReadOptions
from offrl.data.schema.encoding import name_key
from offrl.data.tables.roles import USUAL, listed

ROWS_SEARCHED = 50


def best_header(
    rows: Sequence[Sequence[Any]], options: ReadOptions, expected: Sequence[str] = ()
) -> tuple[tuple[int, int], int]:
    """A score to compare with other readings of the file, and the index of the row that is likeliest the header."""
    asked = [*expected, *(name for role in USUAL for name in listed(getattr(options, role)) or ())]
    keys = {name_key(name) for name in [*asked, *USUAL["action"], *USUAL["reward"]] if len(name) > 1}
    globs = [name for name in asked if "*" in name and name.strip("*")]

    def score(row: Sequence[Any]) -> tuple[int, int]:
        names = [cell.strip() for cell in row if isinstance(cell, str) and cell.strip()]
        known = sum(name_key(name) in keys or any(fnmatchcase(name, glob) for glob in globs) for name in names)
        return (known if len(names) > 1 else 0), len(names)

    scores = [score(row) for row in rows]
    return (max(scores), scores.index(max(scores))) if scores else ((0, 0), 0)
