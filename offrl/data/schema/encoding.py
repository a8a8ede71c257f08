"""How a log's columns and labels became a store's arrays. Stores and runs keep it, so policies speak in those terms."""

import math
import re
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, MultiDiscrete

from offrl.data.schema import spaces


def name_key(name: str) -> str:
    """Equal for spellings of a column's name that differ in case, spaces and punctuation."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).casefold()
    return re.sub(r"[\W_]+", "_", words).strip("_") or name.strip()


@dataclass(frozen=True)
class Field:
    """A column of a log: a number, a list of `width` numbers, or text with these `labels`."""

    name: str
    width: int | None = None
    labels: tuple[str, ...] | None = None

    @property
    def size(self) -> int:
        """How many numbers it holds."""
        return 0 if self.labels is not None else self.width or 1


@dataclass(frozen=True)
class Encoding:
    features: tuple[Field, ...]
    actions: tuple[Field, ...]
    choices: tuple[tuple[Any, ...], ...] | None = None
    """What each discrete action stands for: a value for each action column. None if actions are stored as logged."""
    masks: tuple[Field, ...] = ()

    @property
    def texts(self) -> list[Field]:
        return [field for field in self.features if field.labels is not None]

    def labels(self) -> list[Any]:
        """All that gives stored ids their meaning. Empty if there are none, as with data from an environment."""
        return [field.labels for field in self.texts] + ([self.choices] if self.choices else [])

    def layout(self) -> list[tuple[str, int]]:
        """Equal for logs with the same features in the same order."""
        return [(name_key(field.name), field.size) for field in self.features]

    def observation_space(self, dtype: type[np.floating]) -> Space:
        size = sum(field.size for field in self.features)
        numbers = {"numbers": Box(-np.inf, np.inf, (size,), dtype)} if size else {}
        if not self.texts:
            return numbers["numbers"]
        return Dict({"labels": self.label_space(), **numbers})

    def label_space(self) -> Space:
        return MultiDiscrete([len(field.labels or ()) for field in self.texts], dtype=np.int16)

    def observations(self, space: Space, numbers: np.ndarray, ids: np.ndarray, name: str = "obs") -> spaces.Columns:
        """The leaves of `space`, from a matrix of the numeric features and one of the text features' ids."""
        if not self.texts:
            return spread(space, numbers, name)
        return {f"{name}/labels": ids} | ({f"{name}/numbers": numbers} if numbers.shape[1] else {})

    def logged_actions(self, actions: np.ndarray) -> np.ndarray:
        """Stored actions as the log would have them. Several columns lie along the last axis."""
        if self.choices is None:
            return actions
        is_text = any(isinstance(value, str) for value in self.choices[0])
        table = np.array(self.choices, object if is_text else None)
        return (table[:, 0] if table.shape[1] == 1 else table)[actions]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Encoding":
        def fields(entries: list[dict[str, Any]]) -> tuple[Field, ...]:
            return tuple(
                Field(e["name"], e["width"], None if e["labels"] is None else tuple(e["labels"])) for e in entries
            )

        choices = None if content["choices"] is None else tuple(map(tuple, content["choices"]))
        return Encoding(fields(content["features"]), fields(content["actions"]), choices, fields(content["masks"]))


def size_of(space: Space) -> int:
    return sum(math.prod(spaces.shape_of(leaf)) for leaf in spaces.leaves(space, "obs").values())


def spread(space: Space, numbers: np.ndarray, name: str) -> spaces.Columns:
    """Deal a matrix's columns out to the leaves of `space`, in order."""
    columns, start = {}, 0
    for path, leaf in spaces.leaves(space, name).items():
        shape = spaces.shape_of(leaf)
        columns[path] = numbers[:, start : start + math.prod(shape)].reshape(len(numbers), *shape)
        start += math.prod(shape)
    return columns
