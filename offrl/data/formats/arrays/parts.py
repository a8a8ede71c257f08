"""Names the parts of Dict and Tuple values, which a file keeps as an array each, such as `observations/goal`."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from gymnasium import Space
from gymnasium.spaces import Dict, Tuple

Place: TypeAlias = tuple[str, ...]
"""The keys that lead to a part. Those of a Tuple are "0", "1" and so on."""


def places(space: Space, index_prefix: str = "") -> list[Place]:
    """Return the place of each leaf of `space`, in their order."""
    if isinstance(space, Dict):
        children = list(space.items())
    elif isinstance(space, Tuple):
        children = [(f"{index_prefix}{index}", child) for index, child in enumerate(space)]
    else:
        return [()]
    return [(key, *rest) for key, child in children for rest in places(child, index_prefix)]


def in_order(found: Iterable[Place]) -> list[Place]:
    """Sort places by their keys as Gymnasium does, but numbers by their value."""

    def rank(key: str) -> tuple[int, str]:
        digits = len(key) if key.isdecimal() else 0
        return digits, key

    return sorted(found, key=lambda place: [rank(key) for key in place])


def nested(leaves: Mapping[Place, Space]) -> Space:
    """Build the space that has these leaves, in this order. Keys that count up from "0" make a Tuple."""
    if () in leaves:
        return leaves[()]

    by_key: dict[str, dict[Place, Space]] = {}
    for place, leaf in leaves.items():
        by_key.setdefault(place[0], {})[place[1:]] = leaf
    children = {key: nested(inner) for key, inner in by_key.items()}

    if list(children) == [str(index) for index in range(len(children))]:
        return Tuple(list(children.values()))
    return Dict(list(children.items()))
