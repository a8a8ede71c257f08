"""Random choices among discrete actions, one for each row, with the probability of what was chosen."""

import numpy as np


def draw(probabilities: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    cumulative = probabilities.cumsum(axis=1)
    action = (cumulative > rng.random((len(cumulative), 1)) * cumulative[:, -1:]).argmax(axis=1)
    return action, probabilities[np.arange(len(action)), action]


def uniform(mask: np.ndarray) -> np.ndarray:
    """Equal probabilities for the legal actions, or for all if none is legal."""
    allowed = (mask != 0) | ~mask.any(axis=1, keepdims=True)
    return allowed / allowed.sum(axis=1, keepdims=True)


def epsilon_greedy(
    greedy: np.ndarray, actions: int, mask: np.ndarray | None, epsilon: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    if mask is None and len(greedy) == 1:  # every step of an online run comes here, and arrays are slower
        action = np.array([rng.integers(actions)]) if rng.random() < epsilon else greedy
        return action, np.array([min(epsilon / actions + (1 - epsilon) * (action[0] == greedy[0]), 1.0)])
    probabilities = epsilon * uniform(np.ones((len(greedy), actions)) if mask is None else mask)
    probabilities[np.arange(len(greedy)), greedy] += 1 - epsilon
    return draw(np.minimum(probabilities, 1.0), rng)


def boltzmann(scores: np.ndarray, temperature: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """In proportion to `exp(score / temperature)`. The highest score is taken off first, so nothing overflows."""
    weights = np.exp((scores.astype(np.float64) - scores.max(axis=1, keepdims=True)) / temperature)
    return draw(weights / weights.sum(axis=1, keepdims=True), rng)
