"""Whether logged actions are choices or amounts. Where the values could be either, the caller has to say."""

from collections.abc import Sequence

from gymnasium import Space
from gymnasium.spaces import Discrete

from offrl.data.ingest.incoming import Reading
from offrl.errors import OffrlError

MOST_EVIDENT_IDS = 64  # more distinct whole numbers than this may well be a percentage or a count
FEW_LEVELS = 16


def action_kind(space: Space) -> str:
    """What `--actions` is for a table with this action space."""
    return "discrete" if isinstance(space, Discrete) else "continuous"


def is_discrete(
    reading: Reading, name: str, distinct: Sequence[tuple[float, ...]] | None, whole: bool, rows: int
) -> bool:
    """For numeric actions. `distinct` has every action that was taken, or is None if they are too many to list."""
    if reading.options.actions:
        return reading.options.actions == "discrete"
    has_few_levels = distinct is not None and len(distinct) <= min(FEW_LEVELS, rows // 4)
    if not whole and not has_few_levels:
        return False
    if whole and distinct and len(distinct[0]) == 1 and len(distinct) <= MOST_EVIDENT_IDS:
        (low,), (high,) = min(distinct), max(distinct)
        if low >= -1 and high <= 2 * len(distinct):
            return True
    values = [" ".join(f"{part:g}" for part in action) for action in sorted(distinct or ())]
    shown = (
        f"takes the values {', '.join(values[:5])}{', ...' * (len(values) > 5)}" if values else "holds whole numbers"
    )
    raise OffrlError(
        f'{reading.name}: "{name}" {shown}, which may be choices or amounts. '
        "Pass --actions discrete or --actions continuous to `offrl convert`."
    )
