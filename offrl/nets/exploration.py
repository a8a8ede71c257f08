"""Random choices among discrete actions, one for each row, with the probability of what was chosen."""

import math
from bisect import bisect_right
from itertools import accumulate

import numpy as np

MOST_ACTIONS_IN_LISTS = 32  # for one row of up to so many actions, Python lists are quicker than arrays


def draw(probabilities: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw an action for each row of `probabilities`, which has the shape (rows, actions)."""
    cumulative = probabilities.cumsum(axis=1)
    point = rng.random((len(cumulative), 1)) * cumulative[:, -1:]
    action = (cumulative > point).argmax(axis=1)
    return action, probabilities[np.arange(len(action)), action]


def uniform(mask: np.ndarray) -> np.ndarray:
    """Return equal probabilities for the legal actions, or for all if none is legal."""
    allowed = (mask != 0) | ~mask.any(axis=1, keepdims=True)
    return allowed / allowed.sum(axis=1, keepdims=True)


def epsilon_greedy(
    greedy: np.ndarray, actions: int, mask: np.ndarray | None, epsilon: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Take the `greedy` action, or with the chance `epsilon` any legal one."""
    if mask is None and len(greedy) == 1:  # every step of an online run comes here, and arrays are slower
        best = greedy.item()
        action = int(rng.integers(actions)) if rng.random() < epsilon else best
        probability = epsilon / actions
        if action == best:
            probability += 1 - epsilon
        return np.array([action]), np.array([min(probability, 1.0)])

    probabilities = epsilon * uniform(np.ones((len(greedy), actions)) if mask is None else mask)
    probabilities[np.arange(len(greedy)), greedy] += 1 - epsilon
    return draw(np.minimum(probabilities, 1.0), rng)


def boltzmann(scores: np.ndarray, temperature: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Draw in proportion to `exp(score / temperature)`. The highest score is taken off first, so nothing overflows."""
    if len(scores) == 1 and scores.size <= MOST_ACTIONS_IN_LISTS:
        values = scores[0].tolist()
        best = max(values)
        chances = [math.exp((value - best) / temperature) for value in values]
        cumulative = list(accumulate(chances))
        action = bisect_right(cumulative, rng.random() * cumulative[-1]) % len(values)  # NaN would run past the end
        return np.array([action]), np.array([chances[action] / cumulative[-1]])

    weights = np.exp((scores.astype(np.float64) - scores.max(axis=1, keepdims=True)) / temperature)
    return draw(weights / weights.sum(axis=1, keepdims=True), rng)
