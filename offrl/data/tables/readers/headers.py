"""Finding the row of column names, under whatever title a person put above it."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from offrl.data.ingest.incoming import ReadOptions
from offrl.data.schema.encoding import name_key
from offrl.data.tables.columns.names import USUAL, listed
from offrl.data.tables.contents.values import composed

ROWS_SEARCHED = 50


class Score(NamedTuple):
    """How much a row looks like a header. More is likelier, and the first field counts most."""

    known_names: int
    text_cells: int


class Header(NamedTuple):
    score: Score  # to compare with that of another sheet or delimiter
    row: int  # counted from 0


def best_header(rows: Sequence[Sequence[Any]], options: ReadOptions, expected: Sequence[str] = ()) -> Header:
    """Find the row that has most of the names that are `expected`, are given in `options` or are usual in a log."""
    asked = list(expected)
    for role in USUAL:
        asked += listed(getattr(options, role)) or []
    keys = {name_key(name) for name in [*asked, *USUAL["action"], *USUAL["reward"]] if len(name) > 1}
    globs = [name for name in asked if "*" in name and name.strip("*")]

    def score(row: Sequence[Any]) -> Score:
        names = [composed(cell.strip()) for cell in row if isinstance(cell, str) and cell.strip()]
        if len(names) <= 1:
            return Score(0, len(names))
        known = sum(name_key(name) in keys or any(fnmatchcase(name, glob) for glob in globs) for name in names)
        return Score(known, len(names))

    candidates = [Header(score(row), index) for index, row in enumerate(rows)]
    return max(candidates, key=lambda header: header.score, default=Header(Score(0, 0), 0))
