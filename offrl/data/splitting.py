"""Chooses the episodes for each side of a split that follows a feature or a tag: in its order, or in groups."""

import math
import shlex
from typing import NamedTuple

import numpy as np

from offrl.data.schema import limits, spaces
from offrl.data.schema.encoding import LABELS, NO_LABEL, name_key
from offrl.data.schema.naming import Names
from offrl.data.store.reader import Store
from offrl.data.store.tags import Tag, as_options
from offrl.errors import OffrlError, notify, unknown

_MOST_SHOWN_FEATURES = 20
_UNREMARKABLE_MISS = 0.1  # of the fraction asked for


class _Feature(NamedTuple):
    """The column that holds a value of the observation, and its flat index in a row."""

    column: str
    place: int


class _EpisodeValues(NamedTuple):
    """The least and the greatest value of a feature in each episode. Both are NaN if all its values are missing."""

    least: np.ndarray
    greatest: np.ndarray
    are_labels: bool


def first_part(store: Store, fraction: float, seed: int, by: str | None, group: str | None) -> np.ndarray:
    """Return a mask of the episodes for the first store. The arguments are those of `split`."""
    count = store.header.episodes
    groups = np.arange(count) if group is None else groups_of(store, group)
    group_count = int(groups.max()) + 1
    if by is None:
        ranks = np.random.default_rng(seed).permutation(group_count)[groups]
    else:
        starts = _starts(store, by)
        earliest = np.full(group_count, starts.max())
        np.minimum.at(earliest, groups, starts)
        ranks = earliest[groups]

    # Episodes of one rank stay together, so the cut goes after the rank that comes nearest to the fraction.
    levels, sizes = np.unique(ranks, return_counts=True)
    if len(levels) < 2:
        what = f'"{group}" has one value' if group_count == 1 else f'all start at the same "{by}"'
        raise OffrlError(f"The episodes of {store.origin.path} cannot be split so: {what}.")
    shares = np.cumsum(sizes[:-1]) / count
    nearest = np.abs(shares - fraction).argmin()
    if abs(shares[nearest] - fraction) > _UNREMARKABLE_MISS:
        notify(f"The first part has {shares[nearest]:.0%} of the episodes. No cut comes nearer to {fraction:.0%}.")
    return ranks <= levels[nearest]


def groups_of(store: Store, name: str) -> np.ndarray:
    """Return the group of each episode, as a number from 0."""
    source = _find(store, name, "--group")
    if isinstance(source, Tag):
        groups = store.read(source.array)
        is_missing = groups == source.missing
    else:
        groups = _constant_values(store, name, source)
        is_missing = np.isnan(groups)
    if is_missing.any():
        notify(f'{is_missing.sum():,} episodes have no "{name}". They count as one group.')
    return np.unique(groups, return_inverse=True, equal_nan=True)[1]


def _constant_values(store: Store, name: str, feature: _Feature) -> np.ndarray:
    """Return the one value that a feature has in each episode."""
    values = _episode_values(store, feature)
    varies = values.least < values.greatest
    if varies.any():
        raise OffrlError(
            f'"{name}" changes within episode {varies.argmax():,} of {store.origin.path}. '
            "--group needs a feature with one value an episode."
        )
    return values.least


def _starts(store: Store, name: str) -> np.ndarray:
    """Return each episode's least value of the feature or tag that orders them."""
    source = _find(store, name, "--by")
    if isinstance(source, Tag):
        starts = store.read(source.array)
        if (starts == source.unreadable).any():
            raise OffrlError(
                f'Not all of "{name}" could be read when {store.origin.path} was made. '
                f"Convert the log with --time {shlex.quote(source.name)}, which reads it or names the bad cell."
            )
        missing = starts == source.missing
    else:
        values = _episode_values(store, source)
        if values.are_labels:
            raise OffrlError(f'"{name}" holds labels, which have no order. --by needs a time or a number.')
        starts = values.least
        missing = np.isnan(starts)
    if missing.any():
        raise OffrlError(f'Episode {missing.argmax():,} of {store.origin.path} has no "{name}". Fill it in the log.')
    return starts


def _episode_values(store: Store, feature: _Feature) -> _EpisodeValues:
    schema = store.header.schema
    column, index = feature
    are_labels = column == LABELS and schema.encoding is not None
    dtype = np.dtype(store.header.columns[column].dtype)
    if are_labels or dtype.kind == "b":
        dtype = np.dtype(np.float64)  # other integers stay so, as large ids differ in digits that a float lacks

    least = np.zeros(store.header.episodes, dtype)
    greatest = np.zeros(store.header.episodes, dtype)
    size = limits.block_rows(store.header.columns[column].row_bytes)
    for start in range(0, store.header.rows, size):
        rows = np.arange(start, min(start + size, store.header.rows))
        values = store.read(column, start, start + len(rows)).reshape(len(rows), -1)[:, index].astype(dtype)
        if are_labels:
            values[values == NO_LABEL] = np.nan
        episode = np.searchsorted(store.ends, rows, side="right")
        is_first = rows == store.episodes["start"][episode]
        for extremes, keep in [(least, np.fmin), (greatest, np.fmax)]:
            extremes[episode[is_first]] = values[is_first]
            keep.at(extremes, episode, values)
    return _EpisodeValues(least, greatest, are_labels)


def _find(store: Store, name: str, option: str) -> _Feature | Tag:
    """Find the feature or the tag that `--by` or `--group` names."""
    names = Names(store.header.schema, "obs")
    features = {
        names.name(column, index): _Feature(column, index)
        for column, leaf in names.leaves.items()
        if not spaces.is_image(leaf)
        for index in range(min(math.prod(spaces.shape_of(leaf)), limits.MOST_COLUMNS))
    }
    known: dict[str, _Feature | Tag] = features | {tag.name: tag for tag in store.header.tags if tag.option == option}
    if name in known:
        return known[name]
    alike = [source for known_name, source in known.items() if name_key(known_name) == name_key(str(name))]
    if len(alike) == 1:
        return alike[0]

    keeping = "--group" if option == "--group" else "--time"
    shown = ", ".join(list(features)[:_MOST_SHOWN_FEATURES]) or "only images"
    kept = f", and is ready for {as_options(store.header.tags)}" if store.header.tags else ""
    remedy = (
        f"If it is in the log, run `offrl convert` with {keeping} {shlex.quote(str(name))} and split the result. "
        f"As features, {store.origin.path} has {shown}{kept}."
    )
    raise unknown("column", name, known, remedy)
