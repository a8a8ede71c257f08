"""Decides whether logged actions are choices or amounts. Where the values could be either, the caller has to say."""

from collections.abc import Sequence

from gymnasium import Space
from gymnasium.spaces import Discrete, MultiDiscrete

from offrl.data.ingest.incoming import Reading
from offrl.errors import OffrlError

MOST_EVIDENT_IDS = 64  # more distinct whole numbers than this may well be a percentage or a count
FEW_LEVELS = 16  # fractions that take no more values than this may be choices, such as doses
_LEAST_ROWS_PER_LEVEL = 4
_MOST_SHOWN_VALUES = 5


def action_kind(space: Space) -> str:
    """Return what `--actions` is for a table with this action space."""
    if isinstance(space, MultiDiscrete):
        return "multi-discrete"
    return "discrete" if isinstance(space, Discrete) else "continuous"


def is_discrete(
    reading: Reading, name: str, distinct: Sequence[tuple[float, ...]] | None, whole: bool, rows: int
) -> bool:
    """Say whether numeric actions are choices, or raise if they could be either.

    `distinct` has every action that was taken, or is None if they are too many to list. `whole` is whether all are
    whole numbers.
    """
    if reading.options.actions:
        return reading.options.actions != "continuous"
    has_few_levels = distinct is not None and len(distinct) <= min(FEW_LEVELS, rows // _LEAST_ROWS_PER_LEVEL)
    if not whole and not has_few_levels:
        return False
    if whole and distinct and _are_evident_ids(distinct):
        return True
    raise OffrlError(
        f'{reading.name}: "{name}" {_describe_values(distinct)}, which may be choices or amounts. '
        "Pass --actions discrete or --actions continuous to `offrl convert`."
    )


def _are_evident_ids(distinct: Sequence[tuple[float, ...]]) -> bool:
    """Say whether these are a few single whole numbers, which count up from about 0 with few gaps."""
    if len(distinct[0]) != 1 or len(distinct) > MOST_EVIDENT_IDS:
        return False
    values = [value for (value,) in distinct]
    return min(values) >= -1 and max(values) <= 2 * len(values)


def _describe_values(distinct: Sequence[tuple[float, ...]] | None) -> str:
    if not distinct:
        return "holds whole numbers"
    shown = [" ".join(f"{part:g}" for part in action) for action in sorted(distinct)[:_MOST_SHOWN_VALUES]]
    if len(distinct) > _MOST_SHOWN_VALUES:
        shown.append("...")
    return f"takes the values {', '.join(shown)}"
