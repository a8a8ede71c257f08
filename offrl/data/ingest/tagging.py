"""Reduces the values that rows have for a tag to one for each episode."""

from collections.abc import Sequence

import numpy as np

from offrl.data.ingest.incoming import Reading
from offrl.data.schema.spaces import Columns
from offrl.data.store.tags import Tag


class EpisodeTags:
    """Takes consecutive blocks of transitions, and gives the tags of the episodes that end in each."""

    def __init__(self, tags: Sequence[Tag], reading: Reading) -> None:
        self._reading = reading
        self._unfinished = {tag: tag.missing for tag in tags}  # so far, in the episode that the last block left open

    def __call__(self, rows: Columns) -> Columns:
        ends = np.flatnonzero(rows["terminated"] | rows["truncated"])
        starts = np.append(0, ends + 2)  # among `values`, which have one more entry at either end
        finished = {}
        for tag, earlier in self._unfinished.items():
            values = np.concatenate([[earlier], rows[tag.array], [tag.missing]], dtype=tag.dtype)
            least = np.minimum.reduceat(values, starts)
            if tag.kind == "group":
                self._check_constant(tag, values, starts, least, rows["row"])
            finished[tag.array] = least[:-1]
            self._unfinished[tag] = least[-1]
        return finished

    def _check_constant(
        self, tag: Tag, values: np.ndarray, starts: np.ndarray, least: np.ndarray, numbers: np.ndarray
    ) -> None:
        expected = np.repeat(least, np.diff(starts, append=len(values)))
        differs = (values != expected) & (values != tag.missing)
        if differs.any():
            raise self._reading.error(
                numbers[max(int(differs.argmax()) - 1, 0)],
                f'column "{tag.name}" changes within this row\'s episode. --group needs one value an episode.',
            )
