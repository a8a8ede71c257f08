"""A log's action space, from all the actions that it took."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from offrl.data.ingest.actions import FEW_LEVELS, is_discrete
from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.schema.encoding import name_key
from offrl.data.tables.contents.cells import Vocabulary
from offrl.data.tables.parsing import Parser
from offrl.errors import OffrlError

Parsed: TypeAlias = tuple[float, ...]
"""An action as the parser gives it: a number for each column, with labels as their ids."""

Choice: TypeAlias = tuple[Any, ...]
"""An action as the log has it: a number or a label for each column."""


def _distinct(actions: np.ndarray) -> tuple[list[Parsed], np.ndarray]:
    """Return the different rows, and which of them each row is."""
    if actions.shape[1] == 1:
        values, which = np.unique(actions[:, 0], return_inverse=True)
        return [(value,) for value in values.tolist()], which
    values, which = np.unique(actions, axis=0, return_inverse=True)
    return list(map(tuple, values.tolist())), which.ravel()


def _as_logged(value: float, texts: list[str] | None) -> Any:
    if texts is not None:
        return texts[int(value)]
    return int(value) if value.is_integer() else value


def _plain_ids(count: int) -> list[Choice]:
    return [(index,) for index in range(count)]


class Actions:
    """Finds a log's action space, and puts its actions into it: `add` them all, `settle` the space, then `encode`."""

    levels = None  # as `MultiActions` has them

    def __init__(self, parser: Parser, reading: Reading) -> None:
        self._reading = reading
        self._name = ", ".join(name for name, _ in parser.readers["action"])
        self._readers = [reader for _, reader in parser.readers["action"] for _ in range(reader.size)]  # one a value
        self._columns = [name for name, reader in parser.readers["action"] for _ in range(reader.size)]
        self._are_text = any(isinstance(reader, Vocabulary) for reader in self._readers)
        self._mask_names = [name for name, _ in parser.readers["mask"]]
        self._mask_size = parser.sizes.get("mask", 0)
        self._propensity_size = parser.sizes.get("propensity", 0)

        # What `add` gathers.
        self._seen: set[Parsed] | None = set()  # None once they are too many
        self._low = np.full(len(self._readers), np.inf)
        self._high = np.full(len(self._readers), -np.inf)
        self._are_whole = True
        self._count = 0

        # What `settle` decides. The last two stay None if the log's actions need no ids.
        self._is_discrete = False
        self._ids: dict[Parsed, int] | None = None
        self.choices: tuple[Choice, ...] | None = None

    def distinct(self) -> int | None:
        """Return how many different actions there were, if the space that was settled depends on that."""
        return len(self._seen or ()) if self._is_discrete else None

    def add(self, actions: np.ndarray) -> None:
        self._low = np.minimum(self._low, actions.min(axis=0, initial=np.inf))
        self._high = np.maximum(self._high, actions.max(axis=0, initial=-np.inf))
        self._are_whole &= bool((actions == actions.round()).all())
        self._count += len(actions)
        if self._seen is not None:
            distinct, _ = _distinct(actions)
            self._seen.update(distinct)
            if len(self._seen) > limits.MOST_CHOICES:
                self._seen = None

    def settle(self, dtype: type[np.floating]) -> Space:
        """Choose the space for the actions so far: a `Box` of `dtype` around them, or an id for each."""
        owner = self._reading.name
        if not self._count:
            raise OffrlError(f'{owner} has no complete row with an action in "{self._name}".')
        must_be_choices = self._are_text or self._mask_size > 0
        if self._reading.options.actions == "continuous" and must_be_choices:
            cause = "holds text" if self._are_text else "has a mask"
            raise OffrlError(f'{owner}: "{self._name}" {cause}, so its actions cannot be continuous.')

        seen = None if self._seen is None else sorted(self._seen)
        if not (must_be_choices or is_discrete(self._reading, self._name, seen, self._are_whole, self._count)):
            return Box(self._low.astype(dtype), self._high.astype(dtype), dtype=dtype)
        if seen is None:
            raise OffrlError(
                f'{owner}: "{self._name}" takes over {limits.MOST_CHOICES:,} values, too many to be choices.'
            )
        self._is_discrete = True
        return self._numbered(seen)

    def report(self) -> None:
        """Note a column of amounts that became choices only because another column of the action holds labels."""
        if not self._are_text or self._seen is None:
            return
        for name, reader, values in zip(self._columns, self._readers, zip(*self._seen, strict=True), strict=True):
            count = len(set(values))
            if count > FEW_LEVELS and not isinstance(reader, Vocabulary):
                self._reading.notes.add(
                    f'The action has labels, so each of the {count:,} values of "{name}" is taken as a label too. That '
                    f"makes {len(self._seen):,} unrelated choices in {self._count:,} rows. If it is an amount, round "
                    "it to a few levels, or give --action only the labels or only the amounts."
                )

    def _numbered(self, seen: Sequence[Parsed]) -> Discrete:
        """Give each choice its id, unless the log's actions are those ids already."""
        texts = [list(reader.ids) if isinstance(reader, Vocabulary) else None for reader in self._readers]
        logged = {action: tuple(map(_as_logged, action, texts)) for action in seen}
        with_propensity = _plain_ids(self._propensity_size)
        if self._mask_size:
            choices = self._in_mask_order(list(logged.values()))
        elif set(logged.values()) <= set(with_propensity):  # a list of probabilities shows actions never taken
            choices = with_propensity
        else:
            choices = sorted(logged.values())

        if choices != _plain_ids(len(choices)):
            places = {choice: index for index, choice in enumerate(choices)}
            self.choices = tuple(choices)
            self._ids = {action: places[choice] for action, choice in logged.items()}
        return Discrete(len(choices))

    def _in_mask_order(self, taken: Sequence[Choice]) -> list[Choice]:
        """List the actions that the mask has entries for: as its columns are named, or else ids from 0."""
        keys = [name_key(name) for name in self._mask_names]
        stem = _common_start(keys)
        names = [key.removeprefix(stem) for key in keys]
        by_name = {name_key(str(action[0])): action for action in taken if len(action) == 1}
        if len(by_name) == len(taken) and by_name.keys() <= set(names) and len(names) == self._mask_size:
            never_taken = {name: (int(name) if name.isdecimal() and not self._are_text else name,) for name in names}
            return [by_name.get(name, never_taken[name]) for name in names]

        ids = _plain_ids(self._mask_size)
        if stray := [action for action in taken if action not in ids]:
            raise OffrlError(
                f"{self._reading.name}: no entry of the mask is for the action {', '.join(map(str, stray[0]))}. "
                "Number the actions from 0, or end each mask column's name in its action, as in mask_left."
            )
        return ids

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """Replace actions by their ids, if they have any. Rows that have no action get an arbitrary one."""
        if self._ids is None:
            return np.nan_to_num(actions)
        distinct, which = _distinct(np.nan_to_num(actions))
        return np.array([self._ids.get(action, 0) for action in distinct])[which, None]


class MultiActions:
    """Makes a MultiDiscrete action of a log's action columns, with a part for each. It is used like `Actions`."""

    choices = None  # as `Actions` has them

    def __init__(self, parser: Parser, reading: Reading) -> None:
        if "mask" in parser.sizes:
            raise OffrlError(
                f"{reading.name}: a mask is for one discrete action. Pass --mask none, or other --actions."
            )
        self._owner = reading.name
        self._columns = [(name, reader) for name, reader in parser.readers["action"] for _ in range(reader.size)]
        self._seen = [np.zeros(0) for _ in self._columns]  # each part's values as the parser gives them, sorted
        self._ids: list[np.ndarray] = []  # of those values
        self.levels: tuple[tuple[Any, ...], ...] | None = None

    def distinct(self) -> int:
        return sum(map(len, self._seen))

    def add(self, actions: np.ndarray) -> None:
        self._seen = [np.union1d(seen, values) for seen, values in zip(self._seen, actions.T, strict=True)]
        for (name, _), seen in zip(self._columns, self._seen, strict=True):
            if len(seen) > limits.MOST_CHOICES:
                raise OffrlError(
                    f'{self._owner}: "{name}" takes over {limits.MOST_CHOICES:,} values, too many to be choices.'
                )

    def settle(self, dtype: type[np.floating]) -> Space:
        """Give ids to each part's values so far, in sorted order."""
        if not self.distinct():
            raise OffrlError(f'{self._owner} has no complete row with an action in "{self._columns[0][0]}".')
        logged = []
        for (_, reader), seen in zip(self._columns, self._seen, strict=True):
            texts = list(reader.ids) if isinstance(reader, Vocabulary) else None
            logged.append([_as_logged(value, texts) for value in seen.tolist()])
        self.levels = tuple(tuple(sorted(values)) for values in logged)
        self._ids = [np.argsort(np.argsort(np.array(values, object))) for values in logged]
        return MultiDiscrete([len(values) for values in logged])

    def report(self) -> None:
        """Note nothing, as the caller asked for each column to be choices."""

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """Replace each part's values by their ids. Rows that have no action get an arbitrary one."""
        parts = zip(self._seen, self._ids, actions.T, strict=True)
        return np.stack([ids.take(seen.searchsorted(values), mode="clip") for seen, ids, values in parts], axis=1)


def _common_start(names: Sequence[str]) -> str:
    """Return the words that all names begin with, such as "mask_". A number is not part of them."""
    start = os.path.commonprefix(names)  # noqa: RUF071 (these are no paths)
    while start and (start[-1].isdigit() or ("_" in start and not start.endswith("_"))):
        start = start[:-1]
    return start
