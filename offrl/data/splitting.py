"""Chooses the episodes for each side of a split that follows a feature: in its order, or in groups."""

import math
from typing import NamedTuple

import numpy as np

from offrl.data.schema import limits, spaces
from offrl.data.schema.encoding import NO_LABEL, name_key
from offrl.data.schema.naming import Names
from offrl.data.store.reader import Store
from offrl.errors import OffrlError, notify, unknown

_MOST_SHOWN_FEATURES = 20
_UNREMARKABLE_MISS = 0.1  # of the fraction asked for


class _EpisodeValues(NamedTuple):
    """The least and the greatest value of a feature in each episode. Both are NaN if all its values are missing."""

    least: np.ndarray
    greatest: np.ndarray
    are_labels: bool


def first_part(store: Store, fraction: float, seed: int, by: str | None, group: str | None) -> np.ndarray:
    """Return a mask of the episodes for the first store. The arguments are those of `split`."""
    count = store.header.episodes
    groups = np.arange(count) if group is None else _groups(store, group)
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


def _groups(store: Store, name: str) -> np.ndarray:
    """Return the group of each episode, as a number from 0."""
    values = _episode_values(store, name, "--group")
    varies = values.least < values.greatest
    if varies.any():
        raise OffrlError(
            f'"{name}" changes within episode {varies.argmax():,} of {store.origin.path}. '
            "--group needs a feature with one value an episode."
        )
    if missing := int(np.isnan(values.least).sum()):
        notify(f'{missing:,} episodes have no "{name}". They count as one group.')
    return np.unique(values.least, return_inverse=True, equal_nan=True)[1]


def _starts(store: Store, name: str) -> np.ndarray:
    """Return each episode's least value of the feature that orders them."""
    values = _episode_values(store, name, "--by")
    if values.are_labels:
        raise OffrlError(f'"{name}" holds labels, which have no order. --by needs a number, such as a day\'s.')
    missing = np.isnan(values.least)
    if missing.any():
        raise OffrlError(f'Episode {missing.argmax():,} of {store.origin.path} has no "{name}". Fill it in the log.')
    return values.least


def _episode_values(store: Store, name: str, option: str) -> _EpisodeValues:
    schema = store.header.schema
    column, index = _find_feature(store, name, option)
    are_labels = column == "obs/labels" and schema.encoding is not None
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


def _find_feature(store: Store, name: str, option: str) -> tuple[str, int]:
    """Return the column that holds a value of the observation, and its flat index in a row."""
    names = Names(store.header.schema, "obs")
    features = {
        names.name(column, index): (column, index)
        for column, leaf in names.leaves.items()
        if not spaces.is_image(leaf)
        for index in range(min(math.prod(spaces.shape_of(leaf)), limits.MOST_COLUMNS))
    }
    if name in features:
        return features[name]
    alike = [place for feature, place in features.items() if name_key(feature) == name_key(str(name))]
    if len(alike) == 1:
        return alike[0]
    shown = ", ".join(list(features)[:_MOST_SHOWN_FEATURES]) or "only images"
    remedy = f"A store keeps no other column of its log, so {option} needs a feature. {store.origin.path} has {shown}."
    raise unknown("feature", name, features, remedy)
