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
Columns: TypeAlias = dict[str, np.ndarray]
"""Arrays by column name, with rows along the first axis."""


def _children(space: Dict | Tuple, name: str) -> Iterator[tuple[Any, Space, str]]:
    """Each child's key, space and column name. Odd characters are escaped: a key must not become a path."""
    for key, child in space.spaces.items() if isinstance(space, Dict) else enumerate(space.spaces):
        if isinstance(space, Dict) and not isinstance(key, str):
            raise OffrlError(f"{name} has the key {key!r}. The keys of a Dict space must be text.")
        escaped = re.sub(r"^_|[^A-Za-z0-9_-]", lambda odd: "%" + odd[0].encode().hex("%").upper(), str(key))
        yield key, child, f"{name}/{escaped or '%'}"


def leaves(space: Space, name: str) -> dict[str, Leaf]:
    """The array-valued parts of `space` by column name: `obs`, or `obs/key` and `obs/0` when nested."""
    if isinstance(space, Leaf):
        return {name: space}
    if isinstance(space, Dict | Tuple) and len(space) > 0:
        if name.count("/") >= limits.MOST_DEPTH:
            raise _too_deep(name.partition("/")[0])
        nested = (leaves(child, path) for _, child, path in _children(space, name))
        return {path: leaf for part in nested for path, leaf in part.items()}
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
    """The inverse of `flatten`."""
    if name in parts:
        return parts[name]
    assert isinstance(space, Dict | Tuple)
    values = {key: unflatten(child, parts, path) for key, child, path in _children(space, name)}
    return values if isinstance(space, Dict) else tuple(values.values())


def shape_of(leaf: Leaf) -> tuple[int, ...]:
    return tuple(int(size) for size in leaf.shape or ())


def is_image(leaf: Space) -> bool:
    """A uint8 or bool Box of at least 8x8: (H, W), (H, W, C) or (C, H, W)."""
    if not isinstance(leaf, Box) or leaf.dtype not in (np.uint8, np.bool_) or len(leaf.shape) not in (2, 3):
        return False
    return min(leaf.shape[:2]) >= 8 or min(leaf.shape[-2:]) >= 8


def id_range(leaf: Leaf) -> tuple[np.ndarray, np.ndarray] | None:
    """The lowest and highest value of a leaf that holds ids. A Box has none: its bounds are not enforced."""
    if isinstance(leaf, Box):
        return None
    if isinstance(leaf, MultiBinary):
        return np.array(0), np.array(1)
    count = leaf.n if isinstance(leaf, Discrete) else leaf.nvec
    start = np.asarray(leaf.start, np.int64)
    return start, start + np.asarray(count, np.int64) - 1


def describe(space: Space) -> str:
    """A short one-line name for messages."""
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
        nvec, start = space.nvec.tolist(), space.start.tolist()
        return {"type": "MultiDiscrete", "nvec": nvec, "start": start, "dtype": dtype}
    assert isinstance(space, Box)
    low, high = _bound_to_json(space.low), _bound_to_json(space.high)
    return {"type": "Box", "shape": list(shape_of(space)), "dtype": dtype, "low": low, "high": high}


def from_json(spec: Mapping[str, Any], name: str = "The space") -> Space:
    """Sizes are checked first, because a Box allocates its bounds."""
    check_size(name, list(_declared_shapes(spec, name)))
    return _built(spec)


def _declared_shapes(spec: Mapping[str, Any], name: str, depth: int = 0) -> Iterator[Sequence[int]]:
    if spec["type"] in ("Dict", "Tuple"):
        if depth >= limits.MOST_DEPTH:
            raise _too_deep(name)
        for child in spec["spaces"]:
            yield from _declared_shapes(child[1] if spec["type"] == "Dict" else child, name, depth + 1)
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


def _built(spec: Mapping[str, Any]) -> Space:
    match spec["type"]:
        case "Dict":
            return Dict([(key, _built(child)) for key, child in spec["spaces"]])
        case "Tuple":
            return Tuple([_built(child) for child in spec["spaces"]])
        case "MultiBinary":
            return MultiBinary(spec["n"])
        case "Discrete":
            return Discrete(spec["n"], start=spec["start"], dtype=spec["dtype"])
        case "MultiDiscrete":
            return MultiDiscrete(spec["nvec"], start=spec["start"], dtype=spec["dtype"])
        case "Box":
            shape, dtype = tuple(spec["shape"]), np.dtype(spec["dtype"])
            low, high = (np.resize(np.array(spec[side], dtype), shape) for side in ("low", "high"))
            return Box(low, high, shape, dtype.type)
    raise ValueError(f"unknown space type {spec['type']!r}")


def _bound_to_json(bound: np.ndarray) -> list[Any]:
    """Flat, with a single entry when all are equal. JSON has no infinity, so that is written as text."""
    flat = bound.ravel()
    values = (flat[:1] if (flat == flat[:1]).all() else flat).tolist()
    return [str(value) if value in (np.inf, -np.inf) else value for value in values]
