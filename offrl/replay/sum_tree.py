"""A binary tree of priorities in one array, for drawing rows in proportion to them.

The root is at 1, and node `n` is the sum of nodes `2n` and `2n + 1`. The array's second half holds the leaves, one
for each position of a table.
"""

import numpy as np

from offrl.pointers import as_float64, compiled, prefetch
from offrl.replay.counter_random import HASH_TO_FRACTION, hash_counter

PAIR_BYTES = 16  # of a node's two children


def new_tree(capacity: int) -> np.ndarray:
    """Make a tree of zeros, with at least `capacity` leaves."""
    leaves = 1 << (capacity - 1).bit_length()
    return np.zeros(2 * leaves)


def leaves_of(tree: np.ndarray) -> np.ndarray:
    return tree[len(tree) // 2 :]


@compiled()
def set_leaves(tree: np.ndarray, index: np.ndarray, priority: np.ndarray) -> None:
    """Set some leaves. Their parents are summed afresh and not adjusted, so rounding errors cannot build up."""
    first_leaf = len(tree) >> 1
    sums = as_float64(np.int64(tree.ctypes.data))
    for i in range(len(index)):
        tree[first_leaf + index[i]] = priority[i]

    level = 1
    while first_leaf >> level > len(index):
        for i in range(len(index)):
            node = (first_leaf + index[i]) >> level
            sums[node] = sums[2 * node] + sums[2 * node + 1]
        level += 1
    for node in range(2 * (first_leaf >> level) - 1, 0, -1):  # near the root there are fewer nodes than paths
        sums[node] = sums[2 * node] + sums[2 * node + 1]


@compiled()
def draw_leaves(tree: np.ndarray, key: int, start: int, beta: float, nodes: np.ndarray, weight: np.ndarray) -> None:
    """Draw one leaf from each of `len(nodes)` equal shares of the total, beginning at the counter `start`.

    It fills `nodes` with the leaves' positions, and `weight` with importance weights whose largest is 1.
    """
    first_leaf = len(tree) >> 1
    mass = np.empty(len(nodes))  # how far into its node's sum each draw falls
    for i in range(len(nodes)):
        nodes[i] = 1
        mass[i] = (i + hash_counter(key, start + i) * HASH_TO_FRACTION) / len(nodes) * tree[1]

    # All draws descend a level at a time, so that their reads overlap.
    address = np.int64(tree.ctypes.data)
    while nodes[0] < first_leaf:
        for i in range(len(nodes)):
            children = as_float64(address + PAIR_BYTES * nodes[i])
            goes_right = (mass[i] >= children[0]) & (children[1] > 0)
            # Arithmetic and not an `if`, which the processor would mispredict half of the time.
            child = 2 * nodes[i] + goes_right
            mass[i] -= children[0] * goes_right
            nodes[i] = child
            prefetch(address + PAIR_BYTES * child)

    least = np.inf
    for i in range(len(nodes)):
        least = min(least, tree[nodes[i]])
    for i in range(len(nodes)):
        weight[i] = np.float32(least / tree[nodes[i]]) ** np.float32(beta)
        nodes[i] -= first_leaf
