"""Translates spaces and environments from and to the JSON in Minari's metadata."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from offrl.data.schema import limits, spaces
from offrl.data.schema.schema import EnvRecord
from offrl.errors import OffrlError

# What JSON of the wrong form raises, here and in NumPy and Gymnasium.
_MALFORMED = (ValueError, TypeError, KeyError, AttributeError, AssertionError, OverflowError, RecursionError)
_NO_LIMIT = -1  # for `gymnasium.make`, where None means the registered limit


def parse_space(text: str, owner: str) -> Space:
    """Build the space that a JSON text describes. `owner` is what to call it in messages."""
    try:
        return _SpaceParser(owner).parse(json.loads(text), depth=0)
    except OffrlError:
        raise
    except _MALFORMED as error:
        raise OffrlError(f"{owner} cannot be read ({error!r:.200}). Copy or download the dataset again.") from error


class _SpaceParser:
    """Builds one space, and counts its parts and values so as to refuse a huge one before it is allocated."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._leaves = 0
        self._values = 0

    def parse(self, spec: Mapping[str, Any], depth: int) -> Space:
        limits.within(depth, limits.MOST_DEPTH, self._owner, "levels of nesting or more")
        match spec["type"]:
            case "Dict":
                return Dict([(key, self.parse(child, depth + 1)) for key, child in spec["subspaces"].items()])
            case "Tuple":
                return Tuple([self.parse(child, depth + 1) for child in spec["subspaces"]])
            case "Box":
                self._count_leaf(spec["shape"])
                shape = tuple(spec["shape"])
                dtype = np.dtype(spec["dtype"])
                low = np.broadcast_to(np.array(spec["low"], dtype), shape).copy()
                high = np.broadcast_to(np.array(spec["high"], dtype), shape).copy()
                return Box(low, high, shape, dtype.type)
            case "Discrete":
                self._count_leaf([])
                return Discrete(spec["n"], start=spec.get("start", 0), dtype=spec.get("dtype", "int64"))
            case "MultiDiscrete":
                self._count_leaf(list(np.shape(spec["nvec"])))
                return MultiDiscrete(spec["nvec"], spec.get("dtype", "int64"), start=spec.get("start"))
            case "MultiBinary":
                self._count_leaf(np.atleast_1d(spec["n"]).tolist())
                return MultiBinary(spec["n"])
        raise OffrlError(
            f"{self._owner} has a {spec['type']} part, and offrl stores only numbers. "
            "Load the dataset with Minari, and pass the other parts to `offrl.from_arrays`."
        )

    def _count_leaf(self, shape: list[int]) -> None:
        if any(type(size) is not int or size < 1 for size in shape):
            raise ValueError(f"{shape} is not a shape")
        self._leaves += 1
        self._values += math.prod(shape)
        limits.within(self._leaves, limits.MOST_LEAVES, self._owner, "parts or more")
        limits.within(self._values, limits.MOST_VALUES, self._owner, "values")


def space_to_json(space: Space) -> dict[str, Any]:
    """Describe a space as Minari does, with a bound for every value of a Box."""
    if isinstance(space, Dict):
        return {"type": "Dict", "subspaces": {key: space_to_json(child) for key, child in space.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "subspaces": [space_to_json(child) for child in space]}
    if isinstance(space, Box):
        return spaces.to_json(space) | {"low": space.low.tolist(), "high": space.high.tolist()}
    return spaces.to_json(space)


def parse_env(text: str) -> EnvRecord | None:
    """Return the record of an `env_spec`, or None unless its id and arguments alone give the same environment.

    Its entry point is only compared, and never imported.
    """
    try:
        return _env_record(json.loads(text))
    except _MALFORMED:
        return None


def _env_record(spec: Mapping[str, Any]) -> EnvRecord | None:
    name = spec["id"]
    args = {"max_episode_steps": spec.get("max_episode_steps") or _NO_LIMIT, **spec["kwargs"]}
    if not isinstance(name, str) or ":" in name or spec.get("additional_wrappers"):
        return None

    defaults: dict[str, Any] = {}
    if registered := gym.registry.get(name):
        if registered.entry_point != spec.get("entry_point"):
            return None
        defaults = {"max_episode_steps": registered.max_episode_steps or _NO_LIMIT} | registered.kwargs

    changed = {key: value for key, value in args.items() if key not in defaults or repr(defaults[key]) != repr(value)}
    changed.pop("render_mode", None)
    return EnvRecord(name, json.loads(json.dumps(changed, allow_nan=False)))


def env_spec(record: EnvRecord) -> str | None:
    """Return an environment's `env_spec`. Return None if it is not registered, or not in a way that JSON can hold."""
    registered = gym.registry.get(record.id)
    if registered is None:
        return None
    args = registered.kwargs | record.args
    limit = args.pop("max_episode_steps", None) or registered.max_episode_steps
    if limit == _NO_LIMIT:
        limit = None
    try:
        return replace(registered, kwargs=args, max_episode_steps=limit).to_json()
    except (TypeError, ValueError):
        return None
