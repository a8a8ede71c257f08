"""Small regression trees on binned features, which checks use to see what predicts what."""

from dataclasses import dataclass

import numpy as np

BINS = 32  # the first holds missing values
ROUNDS = 24
LEARNING_RATE = 0.35
DEPTH = 4
FEWEST_LEAF_ROWS = 30


@dataclass(frozen=True)
class Binned:
    """Holds a matrix of features as bins. Bin b of a feature has the values up to its `edges[b - 1]`."""

    bins: np.ndarray  # (rows, features)
    edges: list[np.ndarray]

    @staticmethod
    def of(values: np.ndarray) -> "Binned":
        bins = np.zeros(values.shape, np.int64)
        edges = []
        for place, column in enumerate(values.T):
            is_known = ~np.isnan(column)
            known = column[is_known]
            cuts = np.unique(known)
            if len(cuts) >= BINS:
                cuts = np.unique(np.quantile(known, np.linspace(0, 1, BINS)[1:], method="higher"))
            bins[is_known, place] = 1 + np.searchsorted(cuts, known)
            edges.append(cuts)
        return Binned(bins, edges)


@dataclass(frozen=True)
class Tree:
    """A full binary tree. Node n has the children 2n, for the rows up to its `bin` of its `feature`, and 2n + 1.

    The root is node 1. A node that does not split has a bin that sends all rows to its first child.
    """

    depth: int
    feature: np.ndarray
    bin: np.ndarray

    @staticmethod
    def grow(bins: np.ndarray, targets: np.ndarray, depth: int, fewest_rows: int, least_gain: float = 0) -> "Tree":
        """Split so as to lower the squared error of `targets`, (rows, outputs), by more than `least_gain` each time."""
        features = bins.shape[1]
        tree = Tree(depth, np.zeros(1 << depth, np.int64), np.full(1 << depth, BINS))
        cells = bins + BINS * np.arange(features)
        node = np.ones(len(bins), np.int64)
        for first in 1 << np.arange(depth):  # the level's first node, and also how many it has
            keys = (cells + (node - first)[:, None] * features * BINS).ravel()
            shape = (first, features, BINS)
            counts = _sums_up_to_bins(keys, None, shape)
            others = counts[..., -1:] - counts
            gain = np.zeros(shape)
            for target in targets.T:
                sums = _sums_up_to_bins(keys, target.repeat(features), shape)
                gap = sums / counts.clip(1) - (sums[..., -1:] - sums) / others.clip(1)
                gain += gap**2 * counts * others / (counts + others).clip(1)
            gain = (gain * (np.minimum(counts, others) >= fewest_rows)).reshape(first, -1)

            feature, bin = np.divmod(gain.argmax(axis=1), BINS)
            tree.feature[first : 2 * first] = feature
            tree.bin[first : 2 * first] = np.where(gain.max(axis=1) > least_gain, bin, BINS)
            node = tree._children(node, bins)
        return tree

    def _children(self, node: np.ndarray, bins: np.ndarray) -> np.ndarray:
        return 2 * node + (bins[np.arange(len(bins)), self.feature[node]] > self.bin[node])

    def leaves(self, bins: np.ndarray) -> np.ndarray:
        """Return the node that each row ends in."""
        node = np.ones(len(bins), np.int64)
        for _ in range(self.depth):
            node = self._children(node, bins)
        return node


def _sums_up_to_bins(keys: np.ndarray, weights: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    return np.bincount(keys, weights, int(np.prod(shape))).reshape(shape).cumsum(axis=-1)


def group_means(groups: np.ndarray, targets: np.ndarray, learns: np.ndarray) -> np.ndarray:
    """Give each row the mean of `targets` over the rows of its group that are marked in `learns`."""
    size = groups.max() + 1
    counts = np.bincount(groups[learns], minlength=size).clip(1)
    means = [np.bincount(groups[learns], target[learns], size) / counts for target in targets.T]
    return np.stack(means, axis=1)[groups]


def predictions(bins: np.ndarray, targets: np.ndarray, learns: np.ndarray) -> np.ndarray:
    """Predict `targets`, (rows, outputs), for all rows by gradient boosting on those that are marked in `learns`."""
    predicted = np.zeros(targets.shape) + targets[learns].mean(axis=0)
    learned = bins[learns]
    for _ in range(ROUNDS):
        errors = targets - predicted
        tree = Tree.grow(learned, errors[learns], DEPTH, FEWEST_LEAF_ROWS)
        predicted += LEARNING_RATE * group_means(tree.leaves(bins), errors, learns)
    return predicted
