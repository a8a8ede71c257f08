"""Finding the steps at which a smooth trajectory jumps, as it does where an episode ends without a flag.

A step jumps if a smooth feature changes far more than it usually does, and far more than in the steps on either side.
Collisions do that too, so it takes a second sign: most features jump, the state lands where episodes start, or the
change is enormous.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import Box

from offrl.data.schema import spaces
from offrl.data.schema.spaces import Columns
from offrl.data.store.copying import stored_blocks
from offrl.data.store.reader import Store

MOST_FEATURES = 128  # of a wider observation, evenly spaced ones are watched
SAMPLED_STEPS = 8192
LEAST_STEPS = 8
PIECE_ROWS = 4096

USUAL_QUANTILE = 0.75  # of the changes in a step; it holds while fewer than a quarter of the steps jump
SMOOTH = 0.6  # the usual change in a step, over that between any two rows; 1 for independent rows

# A feature stands out if its change is this many times the usual one, and this many times its neighbours'.
OVER_USUAL = 6
OVER_NEIGHBOURS = 3

# Over both the usual change and the neighbours'.
JOINS_IN = 2  # the feature counts towards "most features jump"
ENORMOUS = 50

_NO_STEP = -1
_WINDOW_OVERLAP = 3  # a step and its two neighbours span four states


class _Trajectory(NamedTuple):
    """Consecutive states of a store."""

    states: np.ndarray  # (states, watched features)
    rows: np.ndarray  # the row of each state, or `_NO_STEP` if the following state is not its successor


class _FeatureStatistics(NamedTuple):
    """What is normal for each watched feature."""

    usual_change: np.ndarray  # in a step; 0 if the feature is not smooth
    lowest_start: np.ndarray  # of an episode
    highest_start: np.ndarray


def find_jumps(store: Store) -> Iterator[np.ndarray]:
    """Yield the rows whose successor is far from them, in order and some at a time."""
    watched = _watched_features(store)
    if not watched or store.header.rows < LEAST_STEPS:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        statistics = _measure_features(store, watched)
        smooth = statistics.usual_change > 0
        if not smooth.any():
            return
        statistics = _FeatureStatistics(*(values[smooth] for values in statistics))
        for states, rows in _windows(_pieces(store, watched)):
            yield _jumps_in(states[:, smooth], rows, statistics)


def _jumps_in(states: np.ndarray, rows: np.ndarray, statistics: _FeatureStatistics) -> np.ndarray:
    """Find the rows that jump in one window. Its step `i` goes from state `i + 1` to state `i + 2`."""
    usual, lowest, highest = statistics
    changes = np.abs(np.diff(states, axis=0))
    change = changes[1:-1]
    neighbours = np.maximum(changes[:-2], changes[2:])
    stands_out = (change > OVER_USUAL * usual) & (change > OVER_NEIGHBOURS * neighbours)
    steps = np.flatnonzero(stands_out.any(axis=1) & (rows[1:-2] != _NO_STEP))

    ratio = change[steps] / np.maximum(neighbours[steps], usual)
    landing = states[steps + 2]
    # A gap is NaN, which is evidence for none of these.
    most_features_jump = (ratio > JOINS_IN).mean(axis=1) > 0.5
    lands_at_a_start = ((landing >= lowest - usual) & (landing <= highest + usual)).all(axis=1)
    is_enormous = (ratio > ENORMOUS).any(axis=1)
    return rows[steps[most_features_jump | lands_at_a_start | is_enormous] + 1]


def _watched_features(store: Store) -> dict[str, np.ndarray]:
    """Choose the flat indices to look at in each leaf. Ids and pixels have no smoothness to break."""
    leaves = spaces.leaves(store.header.schema.observation_space, "obs")
    sizes = {
        name: math.prod(leaf.shape)
        for name, leaf in leaves.items()
        if isinstance(leaf, Box) and not spaces.is_image(leaf)
    }
    stride = math.ceil(sum(sizes.values()) / MOST_FEATURES)
    return {name: np.arange(0, size, stride) for name, size in sizes.items()}


def _features(columns: Columns, which: slice | np.ndarray, watched: dict[str, np.ndarray]) -> np.ndarray:
    """Gather the watched features of the rows `which` into one matrix."""
    parts = []
    for name, indices in watched.items():
        values = columns[name]
        flat = values.reshape(len(values), math.prod(values.shape[1:]))
        parts.append(flat[which][:, indices])
    return np.concatenate(parts, axis=1, dtype=np.float64)


def _pieces(store: Store, watched: dict[str, np.ndarray]) -> Iterator[_Trajectory]:
    """Yield all states in order, some at a time.

    The state after a truncation is among them. That after a termination is left out: it often only stands in for one.
    """
    first = 0
    for block, finals in stored_blocks(store):
        terminated = block["terminated"]
        truncated = block["truncated"]
        final_index = np.cumsum(terminated | truncated) - 1  # into `finals`, for the rows that end an episode
        rows = np.where(terminated, _NO_STEP, np.arange(first, first + len(terminated)))
        first += len(rows)
        for start in range(0, len(rows), PIECE_ROWS):
            piece = slice(start, start + PIECE_ROWS)
            truncations = np.flatnonzero(truncated[piece] & ~terminated[piece])
            final_states = _features(finals, final_index[piece][truncations], watched)
            yield _Trajectory(
                states=np.insert(_features(block, piece, watched), truncations + 1, final_states, axis=0),
                rows=np.insert(rows[piece], truncations + 1, _NO_STEP),
            )


def _windows(pieces: Iterator[_Trajectory]) -> Iterator[_Trajectory]:
    """Make the pieces overlap, so that each step comes once with a state before it and one after it.

    The very first and the very last state are repeated for that.
    """
    first = next(pieces)
    states = np.concatenate([first.states[:1], first.states])
    rows = np.append(_NO_STEP, first.rows)
    for piece in pieces:
        yield _Trajectory(states, rows)
        states = np.concatenate([states[-_WINDOW_OVERLAP:], piece.states])
        rows = np.append(rows[-_WINDOW_OVERLAP:], piece.rows)
    yield _Trajectory(np.concatenate([states, states[-1:]]), np.append(rows, _NO_STEP))


def _usual(changes: np.ndarray) -> np.ndarray:
    """Find each feature's usual change among those that no gap hides. It is 0 if too few are known."""
    is_known = (~np.isnan(changes)).sum(axis=0) >= LEAST_STEPS
    return np.nanquantile(np.where(is_known, changes, 0), USUAL_QUANTILE, axis=0)


def _measure_features(store: Store, watched: dict[str, np.ndarray]) -> _FeatureStatistics:
    """Find where episodes start from all of them, and the usual change from a sample of the steps."""
    rng = np.random.default_rng(0)
    width = sum(map(len, watched.values()))
    lowest = np.full(width, np.inf)
    highest = np.full(width, -np.inf)
    sampled = []
    changes = []
    for states, rows in _windows(_pieces(store, watched)):
        current = states[1:-2]
        successors = states[2:-1]
        starts = current[rows[:-3] == _NO_STEP]
        lowest = np.fmin(lowest, np.fmin.reduce(starts, axis=0, initial=np.inf))
        highest = np.fmax(highest, np.fmax.reduce(starts, axis=0, initial=-np.inf))

        is_step = rows[1:-2] != _NO_STEP
        drawn = is_step & (rng.random(len(current)) < SAMPLED_STEPS / store.header.rows)
        sampled.append(current[drawn])
        changes.append(np.abs(successors[drawn] - current[drawn]))

    sample = np.concatenate(sampled)
    if len(sample) < LEAST_STEPS:
        return _FeatureStatistics(np.zeros(width), lowest, highest)
    usual = _usual(np.concatenate(changes))
    between_any_two = _usual(np.abs(sample - rng.permutation(sample)))
    is_smooth = usual < SMOOTH * between_any_two
    return _FeatureStatistics(np.where(is_smooth, usual, 0), lowest, highest)
