"""Spaces and environments as Minari's metadata spells them."""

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

FAULTS = (ValueError, TypeError, KeyError, AttributeError, AssertionError, OverflowError, RecursionError)
_NO_LIMIT = -1  # for `gymnasium.make`, where None means the registered limit


def parse_space(text: str, owner: str) -> Space:
    leaves = values = 0

    def leaf(shape: list[int]) -> tuple[int, ...]:
        nonlocal leaves, values
        if any(type(size) is not int or size < 1 for size in shape):
            raise ValueError(f"{shape} is not a shape")
        leaves, values = leaves + 1, values + math.prod(shape)
        limits.within(leaves, limits.MOST_LEAVES, owner, "parts or more")
        limits.within(values, limits.MOST_VALUES, owner, "values")
        return tuple(shape)

    def parse(spec: Mapping[str, Any], depth: int) -> Space:
        limits.within(depth, limits.MOST_DEPTH, owner, "levels of nesting or more")
        match spec["type"]:
            case "Dict":
                return Dict([(key, parse(child, depth + 1)) for key, child in spec["subspaces"].items()])
            case "Tuple":
                return Tuple([parse(child, depth + 1) for child in spec["subspaces"]])
            case "Box":
                shape, dtype = leaf(spec["shape"]), np.dtype(spec["dtype"])
                low, high = (np.broadcast_to(np.array(spec[side], dtype), shape).copy() for side in ("low", "high"))
                return Box(low, high, shape, dtype.type)
            case "Discrete":
                leaf([])
                return Discrete(spec["n"], start=spec.get("start", 0), dtype=spec.get("dtype", "int64"))
            case "MultiDiscrete":
                leaf([*np.shape(spec["nvec"])])
                return MultiDiscrete(spec["nvec"], spec.get("dtype", "int64"), start=spec.get("start"))
            case "MultiBinary":
                leaf(np.atleast_1d(spec["n"]).tolist())
                return MultiBinary(spec["n"])
        raise OffrlError(
            f"{owner} has a {spec['type']} part, and offrl stores only numbers. "
            "Load the dataset with Minari, and pass the other parts to `offrl.from_arrays`."
        )

    try:
        return parse(json.loads(text), 0)
    except OffrlError:
        raise
    except FAULTS as error:
        raise OffrlError(f"{owner} cannot be read ({error!r:.200}). Copy or download the dataset again.") from error


def spell_space(space: Space) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "subspaces": {key: spell_space(child) for key, child in space.items()}}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "subspaces": [spell_space(child) for child in space]}
    if isinstance(space, Box):
        return spaces.to_json(space) | {"low": space.low.tolist(), "high": space.high.tolist()}
    return spaces.to_json(space)


def parse_env(text: str) -> EnvRecord | None:
    """None unless the id and arguments alone give the same environment. The entry point is only compared."""
    try:
        spec = json.loads(text)
        name, args = spec["id"], {"max_episode_steps": spec.get("max_episode_steps") or _NO_LIMIT, **spec["kwargs"]}
        if not isinstance(name, str) or ":" in name or spec.get("additional_wrappers"):
            return None
        usual: dict[str, Any] = {}
        if plain := gym.registry.get(name):
            if plain.entry_point != spec.get("entry_point"):
                return None
            usual = {"max_episode_steps": plain.max_episode_steps or _NO_LIMIT} | plain.kwargs
        changed = {key: value for key, value in args.items() if key not in usual or repr(usual[key]) != repr(value)}
        changed.pop("render_mode", None)
        return EnvRecord(name, json.loads(json.dumps(changed, allow_nan=False)))
    except FAULTS:
        return None


def spell_env(record: EnvRecord) -> str | None:
    """None if the environment is not registered, or not in a way that JSON can hold."""
    if (plain := gym.registry.get(record.id)) is None:
        return None
    args = plain.kwargs | record.args
    limit = args.pop("max_episode_steps", None) or plain.max_episode_steps
    try:
        return replace(plain, kwargs=args, max_episode_steps=None if limit == _NO_LIMIT else limit).to_json()
    except (TypeError, ValueError):
        return None
