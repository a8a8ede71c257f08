"""Column names: those that are usual for each role, and finding the ones that a caller asks for."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from offrl.data.ingest.incoming import Names
from offrl.data.schema.encoding import name_key
from offrl.data.tables.contents.values import composed
from offrl.errors import OffrlError, unknown

_COUNTERS = "sequence_number transition_number timestep time_step step_id step_index step_number frame_index step t"
_TERMINATIONS = "terminated terminateds termination terminations"
_WORDS = {
    "action": "action actions act acts action_id action_taken decision treatment arm a",
    "reward": "reward rewards rew rews r",
    "episode": "episode episode_id episodes eps_id ep ep_id episode_index episode_number episode_no mdp_id "
    "trajectory trajectory_id traj traj_id session session_id",
    "order": f"{_COUNTERS} timestamp datetime date_time event_time created_at ts time date",
    "terminated": f"{_TERMINATIONS} terminal terminals done dones",
    "truncated": "truncated truncateds truncation truncations timeout timeouts time_limit_truncated",
    "propensity": "propensity propensity_score action_prob action_probability action_probs all_action_probabilities "
    "behavior_prob behaviour_prob logging_prob pscore",
    "mask": "action_mask action_masks possible_actions_mask legal_actions_mask mask",
    "next_mask": "next_action_mask next_action_masks possible_next_actions_mask next_mask",
    "obs": "obs observation observations state states state_feature state_features feature features",
    "next_obs": "",
}
USUAL = {role: words.split() for role, words in _WORDS.items()}  # the first that a table has wins
# Whom an episode is about.
OWNERS = ["user_id", "user", "patient_id", "patient", "customer_id", "customer", "subject_id", "stay_id", "env_id"]
FILE = "FILE"  # as a column of --episode, the name of the row's file in a folder

_MOST_QUOTED_NAMES = 20
_MOST_QUOTED_LETTERS = 40


def listed(names: Names) -> list[str] | None:
    """Return an option's names as a list, which is empty for "none"; or None if the option was not given."""
    if names is None:
        return None
    if names == "none":
        return []
    if isinstance(names, str):
        names = names.split(",")
    parts = names if isinstance(names, list | tuple) else [names]
    return [composed(str(part).strip()) for part in parts if str(part).strip()]


def quoted(names: Sequence[str]) -> str:
    """List names for a message."""
    shown = ", ".join(f'"{name[:_MOST_QUOTED_LETTERS]}"' for name in names[:_MOST_QUOTED_NAMES])
    if len(names) > _MOST_QUOTED_NAMES:
        shown += f" and {len(names) - _MOST_QUOTED_NAMES} more"
    return shown


def natural_key(name: str) -> list[int | str]:
    """Return a key that sorts x2 before x10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def numbered_in_order(names: list[str]) -> list[str]:
    """Sort names by their numbers if they differ in nothing else. Other names keep their order."""
    is_one_series = len({re.sub(r"\d+", "", name_key(name)) for name in names}) == 1
    return sorted(names, key=lambda name: natural_key(name_key(name))) if is_one_series else names


def is_glob(pattern: str) -> bool:
    return bool(re.search(r"[*?]|\[.+]", pattern))


def find_columns(patterns: Sequence[str], names: Sequence[str], owner: object) -> list[str]:
    """Find columns by exact name, by glob, by another spelling of a name, or as the parts of an object."""
    found = []
    for pattern in patterns:
        if pattern in names:
            hits = [pattern]
        elif is_glob(pattern):
            hits = _by_glob(pattern, names)
        else:
            hits = _by_spelling(pattern, names, owner)
        if not hits:
            raise unknown("column", pattern, names, f"{owner} has {quoted(names)}.")
        found += numbered_in_order(hits)
    return found


def _by_glob(pattern: str, names: Sequence[str]) -> list[str]:
    glob = pattern.casefold()
    if hits := [name for name in names if fnmatchcase(name.casefold(), glob)]:
        return hits
    glob_of_keys = re.sub(r"[ .-]", "_", glob)
    return [name for name in names if fnmatchcase(name_key(name), glob_of_keys)]


def _by_spelling(pattern: str, names: Sequence[str], owner: object) -> list[str]:
    key = name_key(pattern)
    hits = [name for name in names if name_key(name) == key]
    if len(hits) > 1:
        raise OffrlError(f'In {owner}, "{pattern}" could be {quoted(hits)}. Spell it as the table does.')
    return hits or [name for name in names if name.casefold().startswith(f"{pattern.casefold()}.")]


def flag_key(name: str) -> str:
    """Return the `name_key` of a flag, without "is" or "not" before it."""
    return re.sub(r"^(is_)?(not_|non_?)?", "", name_key(name))


def is_negated(name: str) -> bool:
    """Say whether a flag's name says "not", as in `not_terminal`."""
    return flag_key(name) != name_key(name).removeprefix("is_")


def says_terminated(name: str) -> bool:
    """Say whether a flag's name rules out a time limit."""
    return flag_key(name) in _TERMINATIONS.split()


def says_done(name: str) -> bool:
    """Say whether a flag's name leaves open how the episode ended."""
    return flag_key(name) in ("done", "dones")


def counts_steps(name: str) -> bool:
    """Say whether a column is named like a step's number, and not like a time."""
    return name_key(name) in _COUNTERS.split()


def feature_key(name: str) -> str:
    """Return a `name_key` that is the same for obs_1, state_1 and observation_1."""
    return _with_obs_stem(name_key(name))


def predecessor_key(name: str) -> str | None:
    """Return the `feature_key` of what a column is the successor of, if its name has "next" or "new" in it."""
    words = name_key(name).split("_")
    rest = words[1:] if words[0] == "new" else words
    rest = [word for word in rest if word != "next"]
    return _with_obs_stem("_".join(rest)) if rest != words else None


def _with_obs_stem(key: str) -> str:
    return re.sub(r"^(observations?|states?|obs)(?![a-z])", "obs", key)
