"""Gymnasium spaces as named flat arrays, and as JSON."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from offrl.data.schema import limits
from offrl.errors import OffrlError

Leaf: TypeAlias = Box | Discrete | MultiDiscrete | MultiBinary
"""A space whose value is one array, and so one column of a store."""
Columns: TypeAlias = dict[str, np.ndarray]
"""Arrays by column name, with rows along the first axis."""

_SHORTEST_IMAGE_SIDE = 8


def _children(space: Dict | Tuple, name: str) -> Iterator[tuple[Any, Space, str]]:
    """Yield each child's key, space and column name. Odd characters are escaped: a key must not become a path."""
    children = space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces)
    for key, child in children:
        if isinstance(space, Dict) and not isinstance(key, str):
            raise OffrlError(f"{name} has the key {key!r}. The keys of a Dict space must be text.")
        escaped = re.sub(r"^_|[^A-Za-z0-9_-]", _percent_encoded, str(key))
        yield key, child, f"{name}/{escaped or '%'}"


def _percent_encoded(character: re.Match[str]) -> str:
    return "%" + character[0].encode().hex("%").upper()


def leaves(space: Space, name: str) -> dict[str, Leaf]:
    """List the array-valued parts of `space` by column name: `obs`, or `obs/key` and `obs/0` when nested."""
    if isinstance(space, Leaf):
        return {name: space}
    if isinstance(space, Dict | Tuple) and len(space) > 0:
        if name.count("/") >= limits.MOST_DEPTH:
            raise _too_deep(name.partition("/")[0])
        found: dict[str, Leaf] = {}
        for _, child, path in _children(space, name):
            found |= leaves(child, path)
        return found
    raise OffrlError(
        f"{name} is in {space}, which offrl cannot store. Wrap the environment so that it uses Box, "
        "Discrete, MultiDiscrete, MultiBinary, or a Dict or Tuple of those."
    )


def _too_deep(name: str) -> OffrlError:
    return OffrlError(f"{name} is nested more than {limits.MOST_DEPTH} levels deep, which is all that offrl takes.")


def check_size(name: str, shapes: Sequence[Sequence[int]]) -> None:
    """Refuse a space whose leaves have these shapes, if it is past the limits."""
    limits.within(len(shapes), limits.MOST_LEAVES, name, "arrays")
    limits.within(max(map(len, shapes), default=0), limits.MOST_AXES, name, "axes")
    limits.within(sum(map(math.prod, shapes)), limits.MOST_VALUES, name, "values")


def flatten(space: Space, value: Any, name: str) -> dict[str, Any]:
    """Split a value of `space`, or a batch of them, into its leaves by column name."""
    if not isinstance(space, Dict | Tuple):
        return {name: value}
    parts = {}
    for key, child, path in _children(space, name):
        try:
            part = value[key]
        except (KeyError, IndexError, TypeError):
            raise OffrlError(f"{name} has no part {key!r}, which its space requires.") from None
        parts.update(flatten(child, part, path))
    return parts


def unflatten(space: Space, parts: Mapping[str, Any], name: str) -> Any:
    """Put the leaves that `flatten` gave together again, as a value of `space`."""
    if name in parts:
        return parts[name]
    assert isinstance(space, Dict | Tuple)
    values = {key: unflatten(child, parts, path) for key, child, path in _children(space, name)}
    return values if isinstance(space, Dict) else tuple(values.values())


def shape_of(leaf: Leaf) -> tuple[int, ...]:
    return tuple(int(size) for size in leaf.shape or ())


def is_image(leaf: Space) -> bool:
    """Say whether a space is a uint8 or bool Box of at least 8x8: (H, W), (H, W, C) or (C, H, W)."""
    if not isinstance(leaf, Box) or leaf.dtype not in (np.uint8, np.bool_) or len(leaf.shape) not in (2, 3):
        return False
    return min(leaf.shape[:2]) >= _SHORTEST_IMAGE_SIDE or min(leaf.shape[-2:]) >= _SHORTEST_IMAGE_SIDE


def is_stack_of_images(leaf: Space) -> bool:
    """Say whether a space is that of several colour images, as Gymnasium's frame stacking makes."""
    if not isinstance(leaf, Box) or len(leaf.shape) != 4:
        return False
    return is_image(Box(0, 1, leaf.shape[1:], leaf.dtype.type))


def id_range(leaf: Leaf) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the lowest and highest value of a leaf that holds ids. A Box has none: its bounds are not enforced."""
    if isinstance(leaf, Box):
        return None
    if isinstance(leaf, MultiBinary):
        return np.array(0), np.array(1)
    count = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
    start = np.asarray(leaf.start, np.int64)
    return start, start + np.asarray(count, np.int64) - 1


def describe(space: Space) -> str:
    """Name a space in one short line, for messages."""
    if isinstance(space, Dict):
        return "Dict(" + ", ".join(f"{key}: {describe(child)}" for key, child in space.items()) + ")"
    if isinstance(space, Tuple):
        return "Tuple(" + ", ".join(describe(child) for child in space) + ")"
    if isinstance(space, Box):
        return f"Box({space.shape}, {space.dtype})"
    return " ".join(str(space).split())


def to_json(space: Space) -> dict[str, Any]:
    if isinstance(space, Dict):
        return {"type": "Dict", "spaces": [[key, to_json(child)] for key, child in space.items()]}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": [to_json(child) for child in space]}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    dtype = str(space.dtype)
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), "dtype": dtype}
    if isinstance(space, MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist(), "dtype": dtype}
    assert isinstance(space, Box)
    low = _bound_to_json(space.low)
    high = _bound_to_json(space.high)
    return {"type": "Box", "shape": list(shape_of(space)), "dtype": dtype, "low": low, "high": high}


def from_json(spec: Mapping[str, Any], name: str = "The space") -> Space:
    """Build the space that `to_json` described. Sizes are checked first, because a Box allocates its bounds."""
    check_size(name, list(_declared_shapes(spec, name)))
    return _build(spec)


def _declared_shapes(spec: Mapping[str, Any], name: str, depth: int = 0) -> Iterator[Sequence[int]]:
    """Yield the shape of each leaf that `spec` describes, without building it."""
    if spec["type"] in ("Dict", "Tuple"):
        if depth >= limits.MOST_DEPTH:
            raise _too_deep(name)
        for child in spec["spaces"]:
            if spec["type"] == "Dict":
                child = child[1]  # after its key
            yield from _declared_shapes(child, name, depth + 1)
        return
    dtype = spec.get("dtype", "int8")
    if not isinstance(dtype, str) or np.dtype(dtype).kind not in "biuf":
        raise OffrlError(f"{name} has values of type {dtype}, and offrl takes only numbers.")
    match spec["type"]:
        case "Box":
            shape = spec["shape"]
        case "MultiBinary":
            shape = spec["n"] if isinstance(spec["n"], list) else [spec["n"]]
        case _:
            shape = np.array(spec.get("nvec", 1), np.int64).shape
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        raise OffrlError(f"{name} has a shape that is not a list of sizes.")
    yield shape


def _build(spec: Mapping[str, Any]) -> Space:
    match spec["type"]:
        case "Dict":
            return Dict([(key, _build(child)) for key, child in spec["spaces"]])
        case "Tuple":
            return Tuple([_build(child) for child in spec["spaces"]])
        case "MultiBinary":
            return MultiBinary(spec["n"])
        case "Discrete":
            return Discrete(spec["n"], start=spec["start"], dtype=spec["dtype"])
        case "MultiDiscrete":
            return MultiDiscrete(spec["nvec"], start=spec["start"], dtype=spec["dtype"])
        case "Box":
            shape = tuple(spec["shape"])
            dtype = np.dtype(spec["dtype"])
            low = np.resize(np.array(spec["low"], dtype), shape)
            high = np.resize(np.array(spec["high"], dtype), shape)
            return Box(low, high, shape, dtype.type)
    raise ValueError(f"unknown space type {spec['type']!r}")


def _bound_to_json(bound: np.ndarray) -> list[Any]:
    """Write a bound as a flat list, with a single entry when all are equal. JSON has no infinity, so that is text."""
    flat = bound.ravel()
    if (flat == flat[:1]).all():
        flat = flat[:1]
    return [str(value) if value in (np.inf, -np.inf) else value for value in flat.tolist()]
