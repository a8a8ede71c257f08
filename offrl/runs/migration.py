"""The one step that brings the run.json of an earlier release up to date.

A new field of `Record`, or a new setting, gets an entry here with the value that describes runs from before it
existed. Its default for new runs is then free to be a better one. tests/promises/ fails until the entry is made.
"""

from collections.abc import Iterable
from typing import Any

ADDED_FIELDS: dict[str, Any] = {
    "ranks": 1,
    "algo_import": None,
    "requested_engine": None,
    "holdout_seed": None,
    "data_fraction": 1.0,
    "fraction_seed": None,
}
ADDED_SETTINGS: dict[str, dict[str, Any]] = {
    "LearnerSettings": {"embed_over": 0},
    "LoopSettings": {"holdout_seed": None, "data_fraction": 1.0, "precision": "fp32"},
    "BuiltInSettings": {"dropout": 0.0, "weight_decay": 0.0, "random_shift": 0},
    "ActorSettings": {"chunk": 1, "average_over": 0},
    "ActorCriticSettings": {"shared_encoder": False},
    "DQNSettings": {"anchor_weight": 0.0, "anchor_half_life": 10_000},
    "TD3Settings": {"anchor_weight": 0.0, "anchor_half_life": 20_000, "limit_reward_offset": False},
    "IQLSettings": {"relative_beta": 3.0},
    "ReplaySettings": {"reward_scale": 1.0, "reward_shift": 0.0},
}
"""By the class that declares them, as in `"TD3Settings": {"critics": 2}`. Its subclasses have them too."""


def earlier_settings(groups: Iterable[type]) -> dict[str, Any]:
    """Return the added settings of these classes, with the values that runs had before they were added."""
    earlier: dict[str, Any] = {}
    for group in groups:
        for ancestor in reversed(group.__mro__):
            if ancestor.__module__.startswith("offrl."):  # a user's copy of a learner has the name, and not the setting
                earlier |= ADDED_SETTINGS.get(ancestor.__name__, {})
    return earlier
