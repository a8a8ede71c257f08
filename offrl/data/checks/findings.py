"""Warnings about data that is sound but may not be what its owner meant."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Discrete

from offrl.data.checks.jumps import find_jumps
from offrl.data.schema import limits, spaces
from offrl.data.schema.naming import Names
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.store.reader import Store

MOST_LISTED = 1000  # rows, features or actions in a warning's fields
MOST_SHOWN = 8  # in its message
MOST_ROWS_OFF = 3  # a jump further than this from any flag has lost its own

Finding: TypeAlias = dict[str, Any]


def suspicions(store: Store, blocks: Iterable[tuple[int, Columns]]) -> list[Finding]:
    """`blocks` are all of the store's rows, each after its first row's number."""
    schema = store.header.schema
    watchers: list[_Bounds | _Forbidden | _Constants | _Untaken] = [_Bounds(schema), _Forbidden(schema)]
    if store.header.rows > 1:  # one row is constant and takes one action, whatever it holds
        watchers += [_Constants(schema), _Untaken(schema)]
    for start, rows in blocks:
        for watcher in watchers:
            watcher.see(start, rows)
    return [*_misplaced_flags(store), *(finding for watcher in watchers for finding in watcher.findings())]


def _listed(items: Sequence[Any], count: int) -> str:
    shown = ", ".join(map(str, items[:MOST_SHOWN]))
    return shown + (f" and {count - MOST_SHOWN:,} more" if count > MOST_SHOWN else "")


class _Rows:
    """Counts rows, and keeps the numbers of the first."""

    def __init__(self) -> None:
        self.count = 0
        self.rows: list[int] = []

    def add(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        self.rows += rows[: MOST_LISTED - len(self.rows)].tolist()

    def __str__(self) -> str:
        return f"row {self.rows[0]}" if self.count == 1 else f"{self.count:,} rows ({_listed(self.rows, self.count)})"

    def finding(self, kind: str, message: str) -> Finding:
        return {"kind": kind, "message": message, "count": self.count, "rows": self.rows}


class _Constants:
    def __init__(self, schema: Schema) -> None:
        self._names = Names(schema, "obs")
        self._first: Columns = {}
        self._varies: Columns = {}

    def see(self, start: int, rows: Columns) -> None:
        for name in self._names.leaves:
            values = rows[name].reshape(len(rows[name]), -1)
            first = self._first.setdefault(name, values[0].copy())
            self._varies[name] = self._varies.get(name, False) | (values != first).any(axis=0)

    def findings(self) -> Iterator[Finding]:
        count, constant = 0, list[tuple[str, str]]()
        for name, varies in self._varies.items():
            if not spaces.is_image(self._names.leaves[name]):
                count += int((~varies).sum())
                for index in np.flatnonzero(~varies)[: MOST_LISTED - len(constant)].tolist():
                    value = self._names.value(name, index, self._first[name][index])
                    constant.append((self._names.name(name, index), value))
            elif not varies.any():  # most images have pixels that never change
                count += 1
                constant += [(name, "the same image")][: MOST_LISTED - len(constant)]
        if count:
            shown = _listed([f"{name} (always {value})" for name, value in constant], count)
            subject = "A feature never changes" if count == 1 else f"{count:,} features never change"
            message = f"{subject}: {shown}. Nothing can be learned from that; check that it was logged properly."
            features = [name for name, _ in constant]
            yield {"kind": "constant_features", "message": message, "count": count, "features": features}


class _Bounds:
    def __init__(self, schema: Schema) -> None:
        self._names, self._outside, self._example = Names(schema, "action"), _Rows(), ""
        self._boxes = {name: leaf for name, leaf in self._names.leaves.items() if isinstance(leaf, Box)}

    def see(self, start: int, rows: Columns) -> None:
        marked = np.zeros(len(rows["reward"]), bool)
        for name, box in self._boxes.items():
            values, low, high = rows[name].reshape(len(marked), -1), box.low.ravel(), box.high.ravel()
            outside = (values < low) | (values > high)
            marked |= outside.any(axis=1)
            if not self._example and outside.any():
                row, index = divmod(int(outside.argmax()), len(low))
                self._example = (
                    f"{self._names.name(name, index)} is {values[row, index]!s} in row {start + row}, "
                    f"and must lie between {low[index]!s} and {high[index]!s}"
                )
        self._outside.add(start + np.flatnonzero(marked))

    def findings(self) -> Iterator[Finding]:
        if self._outside.count:
            message = (
                f"The action is out of bounds in {self._outside}: {self._example}. "
                "A policy keeps to the bounds, so clip the actions if the environment did, or widen the space."
            )
            yield self._outside.finding("actions_out_of_bounds", message)


class _Untaken:
    def __init__(self, schema: Schema) -> None:
        self._names, self._choices = Names(schema, "action"), schema.encoding and schema.encoding.choices
        # For each leaf: the lowest id of each of its values, where that has its place in `taken`, and `taken`.
        self._ids: dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]] = {}
        for name, leaf in self._names.leaves.items():
            if ids := spaces.id_range(leaf):
                low, high = (np.broadcast_to(side, spaces.shape_of(leaf)).ravel() for side in ids)
                if (counts := high - low + 1).sum(dtype=float) <= limits.MOST_VALUES // len(self._names.leaves):
                    self._ids[name] = low, counts.cumsum() - counts, np.zeros(counts.sum(), bool)

    def see(self, start: int, rows: Columns) -> None:
        for name, (low, places, taken) in self._ids.items():
            taken[rows[name].reshape(-1, len(low)).astype(np.int64) - low + places] = True

    def _action(self, name: str, index: int, value: int) -> Any:
        if self._choices and value < len(self._choices):
            choice = self._choices[value]
            return choice[0] if len(choice) == 1 else list(choice)
        is_one_id = isinstance(self._names.leaves.get("action"), Discrete)
        return value if is_one_id else f"{self._names.name(name, index)} = {value}"

    def findings(self) -> Iterator[Finding]:
        count, actions = 0, list[Any]()
        for name, (low, places, taken) in self._ids.items():
            count += len(taken) - int(np.count_nonzero(taken))
            for place in np.flatnonzero(~taken)[: MOST_LISTED - len(actions)].tolist():
                index = int(np.searchsorted(places, place, side="right")) - 1
                actions.append(self._action(name, index, int(low[index] + place - places[index])))
        if count:
            subject = "An action is" if count == 1 else f"{count:,} actions are"
            message = (
                f"{subject} never taken: {_listed(actions, count)}. The data cannot tell what that would bring, "
                "so use a learner that keeps to the data, such as cql or bcq."
            )
            yield {"kind": "actions_never_taken", "message": message, "count": count, "actions": actions}


class _Forbidden:
    def __init__(self, schema: Schema) -> None:
        self._space, self._forbidden = schema.action_space, _Rows()

    def see(self, start: int, rows: Columns) -> None:
        if "action_mask" in rows and isinstance(self._space, Discrete):
            index = rows["action"].astype(np.int64) - int(self._space.start)
            self._forbidden.add(start + np.flatnonzero(rows["action_mask"][np.arange(len(index)), index] == 0))

    def findings(self) -> Iterator[Finding]:
        if self._forbidden.count:
            message = (
                f"The action taken is one that its own mask forbids in {self._forbidden}. "
                "Check that 1 means legal, and that each mask belongs to its row's observation, not to the next."
            )
            yield self._forbidden.finding("masked_actions_taken", message)


def _misplaced_flags(store: Store) -> Iterator[Finding]:
    jumps = _Rows()
    for found in find_jumps(store):
        jumps.add(found)
    if not jumps.count:
        return
    rows = np.array(jumps.rows)
    episodes, starts, ends = np.zeros_like(rows), np.zeros_like(rows), np.full_like(rows, store.header.rows)
    for chunk in store.chunks("episode_end"):
        before = np.searchsorted(chunk, rows, side="right")
        episodes += before
        starts = np.where(before > 0, chunk[before - 1], starts)
        ends = np.where(before < len(chunk), np.minimum(ends, chunk[before % len(chunk)]), ends)
    # How far the flag before a jump is early, and the one after it late. No flag comes before the first episode.
    early, late = np.where(starts > 0, rows + 1 - starts, store.header.rows), np.maximum(ends - 1 - rows, 1)
    causes = np.where(np.minimum(early, late) > MOST_ROWS_OFF, "missing", np.where(early <= late, "early", "late"))
    cause = max(("missing", "early", "late"), key=lambda name: int((causes == name).sum()))
    if cause == "missing":
        guess = "An episode may end there without a flag"
    else:
        off = int(np.median((early if cause == "early" else late)[causes == cause]))
        guess = f"The terminated or truncated flags may be {off} {'row' if off == 1 else 'rows'} {cause}"
    message = (
        f"The observation jumps inside an episode after {jumps}, first in episode "
        f"{episodes[0]} after step {rows[0] - starts[0]}. {guess}. Ignore this if the state can truly jump, as an "
        "angle that wraps does."
    )
    yield jumps.finding("jumps", message) | {"flags": cause}
