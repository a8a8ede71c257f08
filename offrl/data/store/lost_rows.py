"""The rows that a log lost when it was converted, because its episodes were cut off and those rows had no successor.

A row that terminates needs no successor, and is kept. So what is left terminates more often than the log did.
"""

from collections.abc import Sequence
from typing import NamedTuple

from offrl.data.store.reader import Store

# How the account of a conversion names them. Stores hold these words, so they must not change.
LAST_ROW = "the last row of a cut-off episode has no successor, and became its final observation"
ONLY_ROW = "a cut-off episode's only row, with no successor"


class LostRows(NamedTuple):
    """Rates, which hold for a random part of a store as they do for all of it."""

    per_cut: float
    """The share of the stored episodes that were cut off which lost their last row."""
    per_episode: float
    """For each stored episode, how many others had only one row, and were lost whole."""


def lost_rows(stores: Sequence[Store]) -> LostRows:
    """Return the rates for all these stores together."""
    last_rows = only_rows = cuts = episodes = 0.0
    for store in stores:
        counts = _counts(store)
        last_rows += counts[0]
        only_rows += counts[1]
        cuts += _count_cuts(store)
        episodes += store.header.episodes
    return LostRows(min(last_rows / (cuts or 1), 1.0), only_rows / (episodes or 1))


def _count_cuts(store: Store) -> int:
    return store.header.episodes - sum(int(chunk.sum()) for chunk in store.chunks("terminated"))


def _counts(store: Store) -> tuple[float, float]:
    """Count the last rows and the only rows that a store lost, or that its sources did."""
    header = store.header
    for entry in header.provenance:
        if "lost_rows" in entry:
            rates = LostRows(**entry["lost_rows"])
            return rates.per_cut * _count_cuts(store), rates.per_episode * header.episodes
    remarks = [remark for entry in header.provenance for remark in entry.get("reading", {}).get("rows", ())]
    last_rows = sum(remark["count"] for remark in remarks if remark["what"] == LAST_ROW)
    only_rows = sum(remark["count"] for remark in remarks if remark["what"] == ONLY_ROW)
    return last_rows, only_rows
