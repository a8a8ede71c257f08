"""Weights that favour a dataset's better episodes, after Hong et al. (2023), for a policy to imitate those more."""

import numpy as np

from offrl.replay.table import Table

BEST_SHARE = 0.25  # of the rows: those of the best episodes, which all get the full weight
LEAST_WEIGHT = 0.01  # of the full one


def episode_weights(table: Table, sharpness: float, chosen: np.ndarray | None) -> np.ndarray:
    """Weigh each episode of a store by its return, so that the rows of the `chosen` ones have a mean weight of 1.

    Below the best, a weight falls by the factor `exp(sharpness)` for each standard deviation of return.
    """
    assert table.store is not None
    returns = table.store.episodes["return"]
    rows = np.diff(table.ends, prepend=0) * (True if chosen is None else chosen)
    spread = np.sqrt(np.average((returns - np.average(returns, weights=rows)) ** 2, weights=rows))
    best = np.quantile(returns, 1 - BEST_SHARE, weights=rows, method="inverted_cdf")
    if spread <= 1e-9 * abs(best):  # only rounding tells them apart
        return np.ones(len(returns), np.float32)
    weights = np.exp(sharpness * np.minimum(returns - best, 0) / spread).clip(min=LEAST_WEIGHT)
    return (weights / np.average(weights, weights=rows)).astype(np.float32)
