"""The one step that brings the run.json of an earlier release up to date.

A new field of `Record`, or a new setting, gets an entry here with the value that describes runs from before it
existed. Its default for new runs is then free to be a better one. tests/promises/ fails until the entry is made.
"""

from typing import Any, NamedTuple


class AddedSetting(NamedTuple):
    name: str
    earlier_value: Any
    algos: tuple[str, ...] | None = None
    """The algorithms that have it. None: every learner, users' own included."""


ADDED_FIELDS: dict[str, Any] = {"ranks": 1}
ADDED_SETTINGS: list[AddedSetting] = []


def migrate(content: dict[str, Any]) -> dict[str, Any]:
    """Fill in whatever `content` lacks because it was written before that existed."""
    lacking = {
        added.name: added.earlier_value
        for added in ADDED_SETTINGS
        if added.name not in content["settings"] and (added.algos is None or content["algo"] in added.algos)
    }
    return ADDED_FIELDS | content | {"settings": content["settings"] | lacking}
