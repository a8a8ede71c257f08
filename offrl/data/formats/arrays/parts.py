"""Dict and Tuple values that a file keeps as an array for each part, under names such as `observations/goal`."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from gymnasium import Space
from gymnasium.spaces import Dict, Tuple

Place: TypeAlias = tuple[str, ...]
"""The keys that lead to a part. Those of a Tuple are "0", "1" and so on."""


def places(space: Space, index_prefix: str = "") -> list[Place]:
    """Of the leaves of `space`, in their order."""
    if isinstance(space, Dict):
        children = list(space.items())
    elif isinstance(space, Tuple):
        children = [(f"{index_prefix}{index}", child) for index, child in enumerate(space)]
    else:
        return [()]
    return [(key, *rest) for key, child in children for rest in places(child, index_prefix)]


def in_order(found: Iterable[Place]) -> list[Place]:
    """Keys as Gymnasium sorts them, but numbers by their value."""
    return sorted(found, key=lambda place: [(len(key) if key.isdecimal() else 0, key) for key in place])


def nested(leaves: Mapping[Place, Space]) -> Space:
    """The space that has these leaves, in this order."""
    if () in leaves:
        return leaves[()]
    keys = list(dict.fromkeys(place[0] for place in leaves))
    children = [nested({place[1:]: leaf for place, leaf in leaves.items() if place[0] == key}) for key in keys]
    is_numbered = keys == [str(index) for index in range(len(keys))]
    return Tuple(children) if is_numbered else Dict(list(zip(keys, children, strict=True)))
