"""How a log's columns and labels became a store's arrays. Stores and runs keep it, so policies speak in those terms."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiDiscrete

from offrl.data.schema import spaces

LABELS = "obs/labels"  # the column of a log's text features
NO_LABEL = -1  # the id of a label that is missing, or that the log never had


@lru_cache(maxsize=4096)  # every batch of a table asks again
def name_key(name: str) -> str:
    """Reduce a column's name to a key that ignores case, spaces and punctuation."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()
    return re.sub(r"[\W_]+", "_", words).strip("_") or name.strip()


@dataclass(frozen=True)
class Field:
    """A column of a log: a number, a list of `width` numbers, or text with these `labels`.

    With `has_gaps`, some of its cells were empty. Those are stored as NaN, or for text as the id `NO_LABEL`.
    """

    name: str
    width: int | None = None
    labels: tuple[str, ...] | None = None
    has_gaps: bool = False
    has_decimal_comma: bool = False  # whether its numbers were text with one
    is_flag: bool = False  # whether its numbers were true and false
    unseen: tuple[int, ...] = ()  # only in a run: the ids of the labels that were in none of its training rows

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        if self.labels is not None:
            return 0
        return self.width or 1

    def seen_labels(self) -> dict[str, int]:
        """Return the id of each label that is not `unseen`."""
        unseen = set(self.unseen)
        return {label: index for index, label in enumerate(self.labels or ()) if index not in unseen}

    def to_json(self) -> dict[str, Any]:
        content = {"name": self.name, "width": self.width, "labels": self.labels}
        optional = {"has_gaps": self.has_gaps, "has_decimal_comma": self.has_decimal_comma, "unseen": self.unseen}
        optional["is_flag"] = self.is_flag
        return content | {key: value for key, value in optional.items() if value}

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Field":
        return Field(
            name=content["name"],
            width=content["width"],
            labels=None if content["labels"] is None else tuple(content["labels"]),
            has_gaps=content.get("has_gaps", False),
            has_decimal_comma=content.get("has_decimal_comma", False),
            is_flag=content.get("is_flag", False),
            unseen=tuple(content.get("unseen", ())),
        )


@dataclass(frozen=True)
class Encoding:
    """The columns of a log that make up the observation, the action and the action mask."""

    features: tuple[Field, ...]
    actions: tuple[Field, ...]
    choices: tuple[tuple[Any, ...], ...] | None = None
    """What each discrete action stands for: a value for each action column. None if actions are stored as logged."""
    masks: tuple[Field, ...] = ()
    levels: tuple[tuple[Any, ...], ...] | None = None
    """For each part of a MultiDiscrete action, what its ids stand for. None for other actions."""

    @property
    def renumbers_levels(self) -> bool:
        """Whether some id of a MultiDiscrete action stands for anything but itself."""
        return any(values != tuple(range(len(values))) for values in self.levels or ())

    @property
    def texts(self) -> list[Field]:
        """The features that hold text."""
        return [field for field in self.features if field.labels is not None]

    def with_texts(self, texts: Iterable[Field]) -> "Encoding":
        """Return the encoding with these in place of its `texts`."""
        remaining = iter(texts)
        features = tuple(field if field.labels is None else next(remaining) for field in self.features)
        return replace(self, features=features)

    def labels(self) -> list[Any]:
        """List all that gives stored ids their meaning: the labels of each text feature, and then of the actions."""
        labels: list[Any] = [field.labels for field in self.texts]
        if self.choices:
            labels.append(self.choices)
        if self.renumbers_levels:
            labels.append(self.levels)
        return labels

    def layout(self) -> list[tuple[str, int]]:
        """List the features' keys and sizes, which are equal for logs with the same features in the same order."""
        return [(name_key(field.name), field.size) for field in self.features]

    def observation_space(self, dtype: type[np.floating]) -> Space:
        """Make the space of the features: a Box of numbers, or with text features a Dict of `labels` and `numbers`."""
        size = sum(field.size for field in self.features)
        numbers = {"numbers": Box(-np.inf, np.inf, (size,), dtype)} if size else {}
        if not self.texts:
            return numbers["numbers"]
        return Dict({"labels": self.label_space(), **numbers})

    def label_space(self) -> Space:
        sizes = [len(field.labels or ()) + field.has_gaps for field in self.texts]
        starts = [NO_LABEL if field.has_gaps else 0 for field in self.texts]
        return MultiDiscrete(sizes, dtype=np.int16, start=starts)

    def observations(self, space: Space, numbers: np.ndarray, ids: np.ndarray, name: str = "obs") -> spaces.Columns:
        """Make the columns of `space` from a matrix of the numeric features and one of the text features' ids."""
        if not self.texts:
            return spread(space, numbers, name)
        columns = {f"{name}/labels": ids}
        if numbers.shape[1]:
            columns[f"{name}/numbers"] = numbers
        return columns

    def gaps(self, space: Space) -> spaces.Columns:
        """Mark the values that may be missing, in each leaf of the observation `space` that has any."""
        numbers = np.repeat([field.has_gaps for field in self.features], [field.size for field in self.features])
        labels = np.array([field.has_gaps for field in self.texts], bool)
        if not (numbers.any() or labels.any()):
            return {}
        leaves = self.observations(space, numbers[None], labels[None])
        return {name: marks[0] for name, marks in leaves.items() if marks.any()}

    def logged_actions(self, actions: np.ndarray) -> np.ndarray:
        """Turn stored actions into what the log would have. Several columns lie along the last axis."""
        if self.levels:
            dtype = object if any(isinstance(values[0], str) for values in self.levels) else None
            parts = [np.array(values, dtype)[actions[..., [part]]] for part, values in enumerate(self.levels)]
            return np.concatenate(parts, axis=-1)
        if self.choices is None:
            return actions
        is_text = any(isinstance(value, str) for value in self.choices[0])
        table = np.array(self.choices, object if is_text else None)
        if table.shape[1] == 1:
            table = table[:, 0]
        return table[actions]

    def to_json(self) -> dict[str, Any]:
        content = {
            "features": [field.to_json() for field in self.features],
            "actions": [field.to_json() for field in self.actions],
            "choices": self.choices,
            "masks": [field.to_json() for field in self.masks],
        }
        return content | {"levels": self.levels} if self.levels else content

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Encoding":
        choices = None if content["choices"] is None else tuple(map(tuple, content["choices"]))
        return Encoding(
            features=tuple(map(Field.from_json, content["features"])),
            actions=tuple(map(Field.from_json, content["actions"])),
            choices=choices,
            masks=tuple(map(Field.from_json, content["masks"])),
            levels=tuple(map(tuple, content["levels"])) if "levels" in content else None,
        )


def size_of(space: Space) -> int:
    """Count the numbers in one value of `space`."""
    return sum(math.prod(spaces.shape_of(leaf)) for leaf in spaces.leaves(space, "obs").values())


def spread(space: Space, numbers: np.ndarray, name: str) -> spaces.Columns:
    """Divide a matrix's columns among the leaves of `space`, in order."""
    columns = {}
    start = 0
    for path, leaf in spaces.leaves(space, name).items():
        shape = spaces.shape_of(leaf)
        stop = start + math.prod(shape)
        columns[path] = numbers[:, start:stop].reshape(numbers.shape[0], *shape)
        start = stop
    return columns
