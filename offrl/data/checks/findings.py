"""Warnings about data that is sound but may not be what its owner meant."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Discrete

from offrl.data.checks.jumps import find_jumps
from offrl.data.schema import limits, spaces
from offrl.data.schema.naming import Names
from offrl.data.schema.schema import Schema
from offrl.data.schema.spaces import Columns
from offrl.data.schema.wild import WILD_REWARD_WIDTHS, WILD_WIDTHS, UsualRange
from offrl.data.store.reader import Store

MOST_LISTED = 1000  # rows, features or actions in a warning's fields
MOST_SHOWN = 8  # in its message
MOST_ROWS_OFF = 3  # a jump further than this from any flag has lost its own
MOST_SAMPLED_CHUNKS = 16  # of a column, to learn its usual values from
MOST_WATCHED_FEATURES = 4096  # in a column

Finding: TypeAlias = dict[str, Any]


def finding(code: str, message: str, remedy: str, count: int = 1, **subjects: Any) -> Finding:
    """Make a warning. It is a `Caution`, with the `subjects` that it is about, and its code also as its `kind`."""
    return {"code": code, "kind": code, "message": message, "remedy": remedy, "count": count, **subjects}


class _Detector(Protocol):
    """Looks for one kind of likely mistake, a block of rows at a time."""

    def scan(self, start: int, rows: Columns) -> None:
        """Take in the next block, whose first row has the number `start`."""

    def findings(self) -> Iterator[Finding]:
        """Yield the warning about all rows so far, if there is one."""


def find_warnings(store: Store, blocks: Iterable[tuple[int, Columns]]) -> list[Finding]:
    """List the warnings about a store. `blocks` are all of its rows, each block after its first row's number."""
    schema = store.header.schema
    detectors: list[_Detector] = [_ActionsOutOfBounds(schema), _MaskedActionsTaken(schema), _WildValues(store)]
    if store.header.rows > 1:  # one row is constant and takes one action, whatever it holds
        detectors += [_ConstantFeatures(schema), _ActionsNeverTaken(schema)]
    for start, rows in blocks:
        for detector in detectors:
            detector.scan(start, rows)

    findings = list(_misplaced_flags(store))
    for detector in detectors:
        findings.extend(detector.findings())
    return findings


def _listed(items: Sequence[Any], count: int) -> str:
    """Show the first few of `count` items, and how many more there are."""
    shown = ", ".join(map(str, items[:MOST_SHOWN]))
    if count > MOST_SHOWN:
        return f"{shown} and {count - MOST_SHOWN:,} more"
    return shown


class _RowTally:
    """Counts rows, and keeps the numbers of the first."""

    def __init__(self) -> None:
        self.count = 0
        self.rows: list[int] = []

    def add(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        self.rows += rows[: MOST_LISTED - len(self.rows)].tolist()

    def __str__(self) -> str:
        return f"row {self.rows[0]}" if self.count == 1 else f"{self.count:,} rows ({_listed(self.rows, self.count)})"

    def finding(self, code: str, message: str, remedy: str, **subjects: Any) -> Finding:
        return finding(code, message, remedy, self.count, rows=self.rows, **subjects)


class _ConstantFeatures:
    """Finds the values of the observation that are the same in every row."""

    def __init__(self, schema: Schema) -> None:
        self._names = Names(schema, "obs")
        # Both flat, for each leaf.
        self._first: Columns = {}
        self._varies: Columns = {}

    def scan(self, start: int, rows: Columns) -> None:
        for name in self._names.leaves:
            values = rows[name].reshape(len(rows[name]), -1)
            first = self._first.setdefault(name, values[0].copy())
            differs = values != first
            if values.dtype.kind == "f" and np.isnan(first).any():
                differs &= ~(np.isnan(values) & np.isnan(first))
            self._varies[name] = self._varies.get(name, False) | differs.any(axis=0)

    def findings(self) -> Iterator[Finding]:
        count = 0
        constant: list[tuple[str, str]] = []  # name and value
        for name, varies in self._varies.items():
            room = MOST_LISTED - len(constant)
            if not spaces.is_image(self._names.leaves[name]):
                count += int((~varies).sum())
                for index in np.flatnonzero(~varies)[:room].tolist():
                    value = self._names.value(name, index, self._first[name][index])
                    constant.append((self._names.name(name, index), value))
            elif not varies.any():  # most images have pixels that never change
                count += 1
                if room:
                    constant.append((name, "the same image"))
        if count:
            shown = _listed([f"{name} (always {value})" for name, value in constant], count)
            subject = "A feature never changes" if count == 1 else f"{count:,} features never change"
            message = f"{subject}: {shown}. Nothing can be learned from that."
            features = [name for name, _ in constant]
            yield finding("constant_features", message, "Check that it was logged properly.", count, features=features)


class _WildValues:
    """Finds the rows with a feature, an action or a reward that lies very far from its usual values."""

    def __init__(self, store: Store) -> None:
        parts = [Names(store.header.schema, part) for part in ("obs", "action")]
        self._names = {name: part for part in parts for name, leaf in part.leaves.items() if _holds_few_amounts(leaf)}
        columns = [*self._names, "reward"] if store.header.rows else []
        self._usual = {name: UsualRange.of(_sample(store, name)) for name in columns}
        self._wild = _RowTally()
        self._examples: dict[str, str] = {}  # by feature

    def scan(self, start: int, rows: Columns) -> None:
        marked = np.zeros(len(rows["reward"]), bool)
        for name, usual in self._usual.items():
            values = rows[name].reshape(len(marked), -1)
            is_wild = usual.is_wild(values, WILD_REWARD_WIDTHS if name == "reward" else WILD_WIDTHS)
            marked |= is_wild.any(axis=1)
            for index in np.flatnonzero(is_wild.any(axis=0)).tolist():
                row = int(is_wild[:, index].argmax())
                feature = name if name == "reward" else self._names[name].name(name, index)
                example = f"{values[row, index]:.6g} in row {start + row}"
                mostly = f"mostly {usual.low[index]:.6g} to {usual.high[index]:.6g}"
                self._examples.setdefault(feature, f"{feature} ({example}, and {mostly})")
        self._wild.add(start + np.flatnonzero(marked))

    def findings(self) -> Iterator[Finding]:
        if self._wild.count:
            message = (
                f"A value is far from all usual ones in {self._wild}: "
                f"{_listed(list(self._examples.values()), len(self._examples))}."
            )
            remedy = (
                'If that is an error, or a code for "unknown", correct it. '
                "Training with normalize_obs tames a wild feature, but never a wild reward."
            )
            yield self._wild.finding("wild_values", message, remedy, features=list(self._examples)[:MOST_LISTED])


def _holds_few_amounts(leaf: spaces.Leaf) -> bool:
    return isinstance(leaf, Box) and not spaces.is_image(leaf) and 0 < math.prod(leaf.shape) <= MOST_WATCHED_FEATURES


def _sample(store: Store, name: str) -> np.ndarray:
    """Read flat rows from all over a column."""
    count = store.chunk_count(name)
    most_values = limits.block_rows(8)  # as float64
    parts = []
    for index in range(0, count, math.ceil(count / MOST_SAMPLED_CHUNKS)):
        rows = store.chunk(name, index)
        stride = math.ceil(rows.size * min(count, MOST_SAMPLED_CHUNKS) / most_values)
        parts.append(rows.reshape(len(rows), -1)[::stride].astype(np.float64))
    return np.concatenate(parts)


class _ActionsOutOfBounds:
    """Finds the rows whose action lies outside the bounds of its Box."""

    def __init__(self, schema: Schema) -> None:
        self._names = Names(schema, "action")
        self._outside = _RowTally()
        self._example = ""
        self._boxes = {name: leaf for name, leaf in self._names.leaves.items() if isinstance(leaf, Box)}

    def scan(self, start: int, rows: Columns) -> None:
        marked = np.zeros(len(rows["reward"]), bool)
        for name, box in self._boxes.items():
            values = rows[name].reshape(len(marked), -1)
            low = box.low.ravel()
            high = box.high.ravel()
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
            message = f"The action is out of bounds in {self._outside}: {self._example}."
            remedy = "A policy keeps to the bounds, so clip the actions if the environment did, or widen the space."
            yield self._outside.finding("actions_out_of_bounds", message, remedy)


class _TakenIds(NamedTuple):
    """Which ids have occurred in one leaf of the action, which may hold several values."""

    lowest: np.ndarray  # the lowest id of each value
    offsets: np.ndarray  # where that id has its flag in `taken`
    taken: np.ndarray  # a flag for each id of each value


class _ActionsNeverTaken:
    """Finds the discrete actions that no row has."""

    def __init__(self, schema: Schema) -> None:
        self._names = Names(schema, "action")
        self._choices = schema.encoding.choices if schema.encoding else None
        self._levels = schema.encoding.levels if schema.encoding else None
        self._ids: dict[str, _TakenIds] = {}
        most_flags = limits.MOST_VALUES // len(self._names.leaves)
        for name, leaf in self._names.leaves.items():
            if id_range := spaces.id_range(leaf):
                lowest, highest = (np.broadcast_to(side, spaces.shape_of(leaf)).ravel() for side in id_range)
                counts = highest - lowest + 1
                if counts.sum(dtype=float) <= most_flags:
                    self._ids[name] = _TakenIds(lowest, counts.cumsum() - counts, np.zeros(counts.sum(), bool))

    def scan(self, start: int, rows: Columns) -> None:
        for name, ids in self._ids.items():
            values = rows[name].reshape(-1, len(ids.lowest)).astype(np.int64)
            ids.taken[values - ids.lowest + ids.offsets] = True

    def _describe(self, name: str, index: int, value: int) -> Any:
        """Name an action as the user knows it: by the log's label, by its id, or like `action[1] = 3`."""
        if self._choices and value < len(self._choices):
            choice = self._choices[value]
            return choice[0] if len(choice) == 1 else list(choice)
        if self._levels:
            return f"{self._names.name(name, index)} = {self._levels[index][value]}"
        is_one_id = isinstance(self._names.leaves.get("action"), Discrete)
        return value if is_one_id else f"{self._names.name(name, index)} = {value}"

    def findings(self) -> Iterator[Finding]:
        count = 0
        actions: list[Any] = []
        for name, ids in self._ids.items():
            count += len(ids.taken) - int(np.count_nonzero(ids.taken))
            for place in np.flatnonzero(~ids.taken)[: MOST_LISTED - len(actions)].tolist():
                index = int(np.searchsorted(ids.offsets, place, side="right")) - 1
                value = int(ids.lowest[index] + place - ids.offsets[index])
                actions.append(self._describe(name, index, value))
        if count:
            subject = "An action is" if count == 1 else f"{count:,} actions are"
            message = f"{subject} never taken: {_listed(actions, count)}. The data cannot tell what that would bring."
            remedy = "Use a learner that keeps to the data, such as cql or bcq."
            yield finding("actions_never_taken", message, remedy, count, actions=actions)


class _MaskedActionsTaken:
    """Finds the rows whose action is one that their own mask forbids."""

    def __init__(self, schema: Schema) -> None:
        self._space = schema.action_space
        self._forbidden = _RowTally()

    def scan(self, start: int, rows: Columns) -> None:
        if "action_mask" in rows and isinstance(self._space, Discrete):
            index = rows["action"].astype(np.int64) - int(self._space.start)
            is_forbidden = rows["action_mask"][np.arange(len(index)), index] == 0
            self._forbidden.add(start + np.flatnonzero(is_forbidden))

    def findings(self) -> Iterator[Finding]:
        if self._forbidden.count:
            message = f"The action taken is one that its own mask forbids in {self._forbidden}."
            remedy = "Check that 1 means legal, and that each mask belongs to its row's observation, not to the next."
            yield self._forbidden.finding("masked_actions_taken", message, remedy)


def _misplaced_flags(store: Store) -> Iterator[Finding]:
    """Yield a warning if the observation jumps inside episodes, with a guess at what is wrong with their flags."""
    jumps = _RowTally()
    for found in find_jumps(store):
        jumps.add(found)
    if not jumps.count:
        return

    rows = np.array(jumps.rows)
    episodes, starts, ends = episodes_of(store, rows)
    # How far the flag before a jump is early, and the one after it late. No flag comes before the first episode.
    early = np.where(starts > 0, rows + 1 - starts, store.header.rows)
    late = np.maximum(ends - 1 - rows, 1)
    cause, guess = _likeliest_cause(early, late)
    message = (
        f"The observation jumps inside an episode after {jumps}, first in episode "
        f"{episodes[0]} after step {rows[0] - starts[0]}. {guess}."
    )
    remedy = "Check the flags, or ignore this if the state can truly jump, as an angle that wraps does."
    yield jumps.finding("jumps", message, remedy, flags=cause)


def episodes_of(store: Store, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the number, the first row and the after-last row of the episode that each of `rows` is in.

    It reads the episodes' ends a chunk at a time, so that memory does not grow with the store.
    """
    episodes = np.zeros_like(rows)
    starts = np.zeros_like(rows)
    ends = np.full_like(rows, store.header.rows)
    for chunk in store.chunks("episode_end"):
        before = np.searchsorted(chunk, rows, side="right")
        episodes += before
        starts = np.where(before > 0, chunk[before - 1], starts)
        ends = np.where(before < len(chunk), np.minimum(ends, chunk[before % len(chunk)]), ends)
    return episodes, starts, ends


def _likeliest_cause(early: np.ndarray, late: np.ndarray) -> tuple[str, str]:
    """Decide whether the flags of most jumps are "missing", "early" or "late", and also say so in a sentence."""
    rows_off = np.minimum(early, late)
    causes = np.where(early <= late, "early", "late")
    causes = np.where(rows_off > MOST_ROWS_OFF, "missing", causes)
    cause = max(("missing", "early", "late"), key=lambda name: int((causes == name).sum()))
    if cause == "missing":
        return cause, "An episode may end there without a flag"
    usual = int(np.median(rows_off[causes == cause]))
    return cause, f"The terminated or truncated flags may be {usual} {'row' if usual == 1 else 'rows'} {cause}"
