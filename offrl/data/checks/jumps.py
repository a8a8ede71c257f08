"""Finding the steps at which a smooth trajectory jumps, as it does where an episode ends without a flag.

A step jumps if a smooth feature changes far more than it usually does, and far more than in the steps on either side.
Collisions do that too, so it takes a second sign: most features jump, the state lands where episodes start, or the
change is enormous.
"""

import math
from collections.abc import Iterator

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

# The usual change is the upper quartile, which holds while fewer than a quarter of the steps jump.
SMOOTH = 0.6  # the usual change in a step, over that between any two rows; 1 for independent rows
OVER_USUAL, OVER_NEIGHBOURS = 6, 3
JOINS_IN, ENORMOUS = 2, 50  # over both the usual change and the neighbours


def find_jumps(store: Store) -> Iterator[np.ndarray]:
    """The rows whose successor is far from them, in order and some at a time."""
    watched = _watched(store)
    if not watched or store.header.rows < LEAST_STEPS:
        return
    with np.errstate(over="ignore", invalid="ignore"):
        usual, lowest, highest = _survey(store, watched)
        if not (smooth := usual > 0).any():
            return
        usual, lowest, highest = usual[smooth], lowest[smooth], highest[smooth]
        for states, rows in _windows(_pieces(store, watched)):
            states = states[:, smooth]
            changes = np.abs(np.diff(states, axis=0))
            change, neighbours = changes[1:-1], np.maximum(changes[:-2], changes[2:])
            stands_out = (change > OVER_USUAL * usual) & (change > OVER_NEIGHBOURS * neighbours)
            steps = np.flatnonzero(stands_out.any(axis=1) & (rows[1:-2] >= 0))
            ratio, landing = change[steps] / np.maximum(neighbours[steps], usual), states[steps + 2]
            is_confirmed = (
                ((ratio > JOINS_IN).mean(axis=1) > 0.5)
                | ((landing >= lowest - usual) & (landing <= highest + usual)).all(axis=1)
                | (ratio > ENORMOUS).any(axis=1)
            )
            yield rows[steps[is_confirmed] + 1]


def _watched(store: Store) -> dict[str, np.ndarray]:
    """Which values of each leaf to look at. Ids and pixels have no smoothness to break."""
    leaves = spaces.leaves(store.header.schema.observation_space, "obs")
    sizes = {
        name: math.prod(leaf.shape)
        for name, leaf in leaves.items()
        if isinstance(leaf, Box) and not spaces.is_image(leaf)
    }
    stride = -(-sum(sizes.values()) // MOST_FEATURES)
    return {name: np.arange(0, size, stride) for name, size in sizes.items()}


def _pieces(store: Store, watched: dict[str, np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """All states in order, and for each its row, or -1 if the following state is not its successor.

    The state after a termination is left out: it often only stands in for one.
    """

    def features(columns: Columns, which: slice | np.ndarray) -> np.ndarray:
        parts = [columns[name].reshape(len(columns[name]), math.prod(columns[name].shape[1:])) for name in watched]
        chosen = [part[which][:, index] for part, index in zip(parts, watched.values(), strict=True)]
        return np.concatenate(chosen, axis=1, dtype=np.float64)

    first = 0
    for block, finals in stored_blocks(store):
        terminated, truncated = block["terminated"], block["truncated"]
        episode = np.cumsum(terminated | truncated) - 1
        rows = np.where(terminated, -1, np.arange(first, first + len(episode)))
        first += len(rows)
        for start in range(0, len(rows), PIECE_ROWS):
            piece = slice(start, start + PIECE_ROWS)
            cut = np.flatnonzero(truncated[piece] & ~terminated[piece])
            states = np.insert(features(block, piece), cut + 1, features(finals, episode[piece][cut]), axis=0)
            yield states, np.insert(rows[piece], cut + 1, -1)


def _windows(pieces: Iterator[tuple[np.ndarray, np.ndarray]]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The pieces, overlapping so that each step comes once with a state before it and one after it."""
    states, rows = next(pieces)
    states, rows = np.concatenate([states[:1], states]), np.append(-1, rows)
    for more_states, more_rows in pieces:
        yield states, rows
        states, rows = np.concatenate([states[-3:], more_states]), np.append(rows[-3:], more_rows)
    yield np.concatenate([states, states[-1:]]), np.append(rows, -1)


def _survey(store: Store, watched: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each feature: its usual change in a step (0 if it is not smooth), and its range where episodes start."""
    rng, width = np.random.default_rng(0), sum(map(len, watched.values()))
    lowest, highest = np.full(width, np.inf), np.full(width, -np.inf)
    sampled, changes = [], []
    for states, rows in _windows(_pieces(store, watched)):
        now, successors, is_step = states[1:-2], states[2:-1], rows[1:-2] >= 0
        starts = now[rows[:-3] < 0]
        lowest = np.minimum(lowest, starts.min(axis=0, initial=np.inf))
        highest = np.maximum(highest, starts.max(axis=0, initial=-np.inf))
        drawn = is_step & (rng.random(len(now)) < SAMPLED_STEPS / store.header.rows)
        sampled.append(now[drawn])
        changes.append(np.abs(successors[drawn] - now[drawn]))
    if len(sample := np.concatenate(sampled)) < LEAST_STEPS:
        return np.zeros(width), lowest, highest
    usual = np.quantile(np.concatenate(changes), 0.75, axis=0)
    apart = np.quantile(np.abs(sample - rng.permutation(sample)), 0.75, axis=0)
    return np.where(usual < SMOOTH * apart, usual, 0), lowest, highest
