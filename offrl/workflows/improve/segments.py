"""Divides a log's rows by their features, into segments within which a policy departs from the log in one way."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from offrl.data.checks.trees import BINS, Binned, Tree
from offrl.data.checks.variables import Variable, variables_of
from offrl.estimators.decisions import Decisions
from offrl.estimators.logged import Logged
from offrl.reports.decision import Segment
from offrl.reports.markup import number

MOST_ROWS = 50_000
DEPTH = 3
SMALLEST = 0.03  # of the rows
LEAST_GAIN = 0.02  # of the variance, that a split must explain
MOST_ACTIONS = 16  # that segments are made to tell apart
SHOWN_ACTIONS = 3
NEAR = 0.5  # standard deviations of the logged actions


def find_segments(logged: Logged, decisions: Decisions) -> list[Segment]:
    """Return the segments, largest first."""
    assert decisions.action is not None
    rows = np.arange(len(logged))[:: len(logged) // MOST_ROWS + 1]
    states = [state for _, state in logged.states(rows, origins={})]
    columns = {name: np.concatenate([state[name] for state in states]) for name in states[0]}
    values, variables = variables_of(logged.schema, "obs", columns)
    old = logged.action[rows]
    new = decisions.action[rows]
    if logged.action_count:
        targets = new[:, None] == np.argsort(-np.bincount(new))[:MOST_ACTIONS]
        agrees = old == new
    else:
        targets = (new - old) / np.maximum(old.std(axis=0), 1e-9)
        agrees = np.sqrt(np.square(targets).mean(axis=1)) <= NEAR

    binned = Binned.of(values)
    least_gain = LEAST_GAIN * len(rows) * targets.var(axis=0).sum() + 1e-9
    tree = Tree.grow(binned.bins, targets * 1.0, DEPTH if variables else 0, int(SMALLEST * len(rows)) + 1, least_gain)
    leaves = tree.leaves(binned.bins)
    segments = []
    for leaf in np.unique(leaves):
        inside = leaves == leaf
        conditions = dict.fromkeys(_conditions(tree, leaf, binned, variables, values[inside]))
        segments.append(
            Segment(
                who=" and ".join(conditions) or "everyone",
                share=float(inside.mean()),
                today=_describe_actions(logged, old[inside]),
                new=_describe_actions(logged, new[inside]),
                changed=float(1 - agrees[inside].mean()),
                examples=round(agrees[inside].sum() * len(logged) / len(rows)),
            )
        )
    return sorted(segments, key=lambda segment: -segment.share)


def _conditions(tree: Tree, leaf: int, binned: Binned, variables: list[Variable], inside: np.ndarray) -> Iterator[str]:
    """Yield a condition for each variable on the way to a leaf. `inside` has the values of the leaf's rows."""
    spans: dict[int, tuple[int, int]] = {}  # the bins that are above the first, and up to the second
    for level in reversed(range(tree.depth)):
        node, is_above = divmod(leaf >> level, 2)
        if tree.bin[node] < BINS:
            low, high = spans.get(tree.feature[node], (-1, BINS))
            spans[tree.feature[node]] = (tree.bin[node], high) if is_above else (low, tree.bin[node])

    for place, (low, high) in spans.items():
        name, label = variables[place]
        edges = binned.edges[place]
        if label is not None:
            held = [
                other.label for other, has in zip(variables, inside.T, strict=True) if other.name == name and has.all()
            ]
            yield f"{name} is {held[0]}" if held else f"{name} is not {label}"
        elif high == 0:
            yield f"{name} is missing"
        else:
            known = np.unique(inside[:, place][~np.isnan(inside[:, place])])
            bounds = [f"above {number(edges[low - 1])}"] if low > 0 else []
            bounds += [f"at most {number(edges[high - 1])}"] if high < BINS else []
            extent = number(known[0]) if len(known) == 1 else " and ".join(bounds) or "known"
            yield f"{name} is {extent}{' or missing' if np.isnan(inside[:, place]).any() else ''}"


def _describe_actions(logged: Logged, actions: np.ndarray) -> str:
    """Give the commonest actions with their shares, or the means of continuous ones, as the log has them."""
    schema = logged.schema
    columns = logged.codec.to_env(actions)
    if not logged.action_count:
        means, variables = variables_of(schema, "action", columns)
        parts = zip(variables[:SHOWN_ACTIONS], means.mean(axis=0), strict=False)
        return ", ".join(f"{variable.name} {number(mean)}" for variable, mean in parts)

    stored = np.hstack([part.reshape(len(actions), -1) for part in columns.values()])
    if schema.encoding:
        stored = schema.encoding.logged_actions(columns["action"]).reshape(len(actions), -1)
    counts = Counter(" + ".join(map(str, row)) for row in stored.tolist())
    shares = [(label, count / len(actions)) for label, count in counts.most_common(SHOWN_ACTIONS)]
    return ", ".join(f"{label} {share:.0%}" for label, share in shares if share >= 0.005 or label == shares[0][0])
