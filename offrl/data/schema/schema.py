"""What one transition consists of, and the record of the environment that it came from."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete, MultiBinary

from offrl.data.schema import limits, spaces
from offrl.data.schema.encoding import LABELS, NO_LABEL, Encoding
from offrl.errors import OffrlError

_MOST_LABELS_OF_VERSION_1 = 4096


@dataclass(frozen=True)
class EnvRecord:
    """What it takes to make an environment again. `module` and `wrappers` are only names: they are never imported."""

    id: str
    args: dict[str, Any] = field(default_factory=dict)
    module: str | None = None
    wrappers: tuple[str, ...] = ()  # each as module:Name, innermost first
    obs_keys: tuple[str, ...] = ()  # the parts of a Dict observation that are kept, if not all

    @property
    def is_wrapped(self) -> bool:
        """Whether the id and its arguments alone would make another environment."""
        return bool(self.wrappers or self.obs_keys)

    def format_version(self) -> int:
        """Return the lowest format version whose readers understand this record."""
        return 2 if self.is_wrapped else 1

    def to_json(self) -> dict[str, Any]:
        content: dict[str, Any] = {"id": self.id, "args": self.args, "module": self.module}
        if self.is_wrapped:
            content |= {"wrappers": list(self.wrappers), "obs_keys": list(self.obs_keys)}
        return content

    @staticmethod
    def from_json(content: dict[str, Any]) -> "EnvRecord":
        names: dict[str, Any] = {
            key: tuple(map(str, content[key])) for key in ("wrappers", "obs_keys") if key in content
        }
        return EnvRecord(**content | names)


@dataclass(frozen=True)
class Schema:
    """What one transition consists of."""

    observation_space: Space
    action_space: Space
    has_mask: bool = False
    has_propensity: bool = False
    encoding: Encoding | None = None  # if it came from a log
    has_reward: bool = True  # if not, the reward column holds zeros

    def format_version(self) -> int:
        """Return the lowest format version, of stores and of runs, whose readers understand this schema."""
        encoding = self.encoding or Encoding((), ())
        has_gaps = any(field.has_gaps for field in encoding.features)
        has_many_labels = any(len(field.labels or ()) > _MOST_LABELS_OF_VERSION_1 for field in encoding.features)
        return 2 if has_gaps or has_many_labels or encoding.renumbers_levels or not self.has_reward else 1

    @cached_property
    def gaps(self) -> spaces.Columns:
        """For each column of the observation in which values may be missing, a mask of those in one row."""
        return self.encoding.gaps(self.observation_space) if self.encoding else {}

    def is_missing(self, name: str, values: np.ndarray) -> np.ndarray:
        """Mark the gaps in rows of the observed column `name`. NaN is no gap in a feature that may have none."""
        if name not in self.gaps:
            return np.zeros(values.shape, bool)
        return self.gaps[name] & (values == NO_LABEL if name == LABELS else np.isnan(values))

    def space(self, part: str) -> Space:
        """Return the space of "obs" or of "action"."""
        return self.observation_space if part == "obs" else self.action_space

    def observed(self) -> dict[str, spaces.Leaf]:
        """List the columns that describe a state, and so have one more entry at the end of each episode."""
        columns = spaces.leaves(self.observation_space, "obs")
        if self.has_mask:
            assert isinstance(self.action_space, Discrete)
            columns["action_mask"] = MultiBinary(int(self.action_space.n))
        return columns

    def actions(self) -> dict[str, spaces.Leaf]:
        """List the columns that make up an action."""
        return spaces.leaves(self.action_space, "action")

    def row_types(self) -> dict[str, tuple[np.dtype, tuple[int, ...]]]:
        """List the dtype and shape of one row of each per-transition column, as callers see it."""
        parts = self.observed() | self.actions()
        types = {name: (np.dtype(leaf.dtype), spaces.shape_of(leaf)) for name, leaf in parts.items()}
        scalars = {"reward": "float64", "terminated": "bool", "truncated": "bool"}
        if self.has_propensity:
            scalars["propensity"] = "float64"
        return types | {name: (np.dtype(dtype), ()) for name, dtype in scalars.items()}

    def choices(self) -> list[tuple[Any, ...]]:
        """List what each discrete action stands for: a log's labels, or else its id."""
        if self.encoding and self.encoding.choices:
            return list(self.encoding.choices)
        space = self.action_space
        assert isinstance(space, Discrete)
        return [(int(space.start) + index,) for index in range(space.n)]

    def labels(self) -> list[Any]:
        """List what gives the stored ids their meaning. It is empty unless they stand for a log's labels."""
        return self.encoding.labels() if self.encoding else []

    def check_limits(self) -> None:
        """Refuse a schema that is past one of the `limits`, or that has masks for actions that are not discrete."""
        for name in ("obs", "action"):
            leaves = spaces.leaves(self.space(name), name)
            spaces.check_size(name, [spaces.shape_of(leaf) for leaf in leaves.values()])
        if self.has_mask:
            if not isinstance(self.action_space, Discrete):
                raise OffrlError("action_mask needs a Discrete action space.")
            spaces.check_size("action_mask", [[int(self.action_space.n)]])
        if self.encoding:
            fields = self.encoding.features + self.encoding.actions + self.encoding.masks
            limits.within(len(fields), limits.MOST_COLUMNS, "The log", "columns")
            for choices in (self.encoding.choices or (), *(self.encoding.levels or ())):
                limits.within(len(choices), limits.MOST_CHOICES, "action", "labels")
            for part in fields:
                limits.within(part.size, limits.MOST_VALUES, f'"{part.name}"', "values")
                limits.within(len(part.labels or ()), limits.MOST_LABELS, f'"{part.name}"', "labels")

    def to_json(self) -> dict[str, Any]:
        content = {
            "observation_space": spaces.to_json(self.observation_space),
            "action_space": spaces.to_json(self.action_space),
            "has_mask": self.has_mask,
            "has_propensity": self.has_propensity,
        }
        if self.encoding:
            content["encoding"] = self.encoding.to_json()
        if not self.has_reward:
            content["has_reward"] = False
        return content

    @staticmethod
    def from_json(content: dict[str, Any]) -> "Schema":
        return Schema(
            spaces.from_json(content["observation_space"], "obs"),
            spaces.from_json(content["action_space"], "action"),
            content["has_mask"],
            content["has_propensity"],
            Encoding.from_json(content["encoding"]) if "encoding" in content else None,
            content.get("has_reward", True),
        )
