"""A log's action space, from all the actions that it took."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Discrete

from offrl.data.ingest.actions import is_discrete
from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits
from offrl.data.schema.encoding import name_key
from offrl.data.tables.cells import Vocabulary
from offrl.data.tables.parsing import Parser
from offrl.errors import OffrlError


def _distinct(actions: np.ndarray) -> tuple[list[tuple[float, ...]], np.ndarray]:
    """The different rows, and which of them each row is."""
    if actions.shape[1] == 1:
        values, which = np.unique(actions[:, 0], return_inverse=True)
        return [(value,) for value in values.tolist()], which
    values, which = np.unique(actions, axis=0, return_inverse=True)
    return list(map(tuple, values.tolist())), which.ravel()


def _label(value: float, texts: list[str] | None) -> Any:
    if texts is not None:
        return texts[int(value)]
    return int(value) if value.is_integer() else value


def _plain_ids(count: int) -> list[tuple[Any, ...]]:
    return [(index,) for index in range(count)]


class Actions:
    """`add` every action, then `settle` the space, then `encode`."""

    def __init__(self, parser: Parser, reading: Reading) -> None:
        self._reading, self._name = reading, ", ".join(name for name, _ in parser.readers["action"])
        self._masks, self._mask_size = [name for name, _ in parser.readers["mask"]], parser.sizes.get("mask")
        self._readers = [reader for _, reader in parser.readers["action"] for _ in range(reader.size)]
        self._are_text = any(isinstance(reader, Vocabulary) for reader in self._readers)
        self._listed = parser.sizes.get("propensity", 0)
        self._seen: set[tuple[float, ...]] | None = set()
        self._low, self._high = np.full(len(self._readers), np.inf), np.full(len(self._readers), -np.inf)
        self._are_whole, self._count = True, 0
        self._is_discrete = False
        self._ids: dict[tuple[float, ...], int] | None = None
        self.choices: tuple[tuple[Any, ...], ...] | None = None

    def distinct(self) -> int | None:
        """How many different actions there were, if the space that was settled depends on that."""
        return len(self._seen or ()) if self._is_discrete else None

    def add(self, actions: np.ndarray) -> None:
        self._low = np.minimum(self._low, actions.min(axis=0, initial=np.inf))
        self._high = np.maximum(self._high, actions.max(axis=0, initial=-np.inf))
        self._are_whole &= bool((actions == actions.round()).all())
        self._count += len(actions)
        if self._seen is not None:
            self._seen.update(_distinct(actions)[0])
            self._seen = self._seen if len(self._seen) <= limits.MOST_LABELS else None

    def settle(self, dtype: type[np.floating]) -> Space:
        owner = self._reading.name
        if not self._count:
            raise OffrlError(f'{owner} has no complete row with an action in "{self._name}".')
        must_be_choices = self._are_text or self._mask_size
        if self._reading.options.actions == "continuous" and must_be_choices:
            cause = "holds text" if self._are_text else "has a mask"
            raise OffrlError(f'{owner}: "{self._name}" {cause}, so its actions cannot be continuous.')
        seen = None if self._seen is None else sorted(self._seen)
        if not (must_be_choices or is_discrete(self._reading, self._name, seen, self._are_whole, self._count)):
            return Box(self._low.astype(dtype), self._high.astype(dtype), dtype=dtype)
        if seen is None:
            raise OffrlError(
                f'{owner}: "{self._name}" takes over {limits.MOST_LABELS:,} values, too many to be choices.'
            )
        self._is_discrete = True
        return self._numbered(seen)

    def _numbered(self, seen: Sequence[tuple[float, ...]]) -> Discrete:
        """Give each choice its id, unless the log's actions are those ids already."""
        texts = [list(reader.ids) if isinstance(reader, Vocabulary) else None for reader in self._readers]
        logged = {action: tuple(map(_label, action, texts)) for action in seen}
        if self._mask_size:
            choices = self._masked(list(logged.values()))
        elif set(logged.values()) <= set(_plain_ids(self._listed)):  # a list of probabilities shows actions never taken
            choices = _plain_ids(self._listed)
        else:
            choices = sorted(logged.values())
        if choices != _plain_ids(len(choices)):
            places = {choice: index for index, choice in enumerate(choices)}
            self.choices, self._ids = tuple(choices), {action: places[label] for action, label in logged.items()}
        return Discrete(len(choices))

    def _masked(self, taken: Sequence[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        """The actions in the mask's order: as its columns are named, or else ids from 0."""
        stem = len(_common_start([name_key(name) for name in self._masks]))
        names = [name_key(name)[stem:] for name in self._masks]
        by_name = {name_key(str(action[0])): action for action in taken if len(action) == 1}
        if len(by_name) == len(taken) and by_name.keys() <= set(names) and len(names) == self._mask_size:
            return [
                by_name.get(name, (name if self._are_text or not name.isdecimal() else int(name),)) for name in names
            ]
        ids = _plain_ids(self._mask_size or 0)
        if stray := [action for action in taken if action not in ids]:
            raise OffrlError(
                f"{self._reading.name}: no entry of the mask is for the action {', '.join(map(str, stray[0]))}. "
                "Number the actions from 0, or end each mask column's name in its action, as in mask_left."
            )
        return ids

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """Rows that have no action get any."""
        if self._ids is None:
            return np.nan_to_num(actions)
        distinct, which = _distinct(np.nan_to_num(actions))
        return np.array([self._ids.get(action, 0) for action in distinct])[which, None]


def _common_start(names: Sequence[str]) -> str:
    """Up to a whole word."""
    start = names[0]
    while not all(name.startswith(start) for name in names) or (
        start and (start[-1].isdigit() or (start[-1] != "_" and "_" in start))
    ):
        start = start[:-1]
    return start
