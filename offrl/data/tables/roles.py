"""Which column plays which part: as the caller says, or else by its name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from offrl.data.ingest.incoming import Names, Reading
from offrl.data.schema.encoding import name_key
from offrl.data.tables.sample import Sample
from offrl.errors import OffrlError, unknown

COUNTERS = "sequence_number transition_number timestep time_step step_id step_index step_number frame_index step t"
TERMINATIONS = "terminated terminateds termination terminations"
_WORDS = {
    "action": "action actions act acts action_id action_taken decision treatment arm a",
    "reward": "reward rewards rew rews r",
    "episode": "episode episode_id episodes eps_id ep ep_id episode_index episode_number episode_no mdp_id "
    "trajectory trajectory_id traj traj_id session session_id",
    "order": f"{COUNTERS} timestamp datetime date_time event_time created_at ts time date",
    "terminated": f"{TERMINATIONS} terminal terminals done dones",
    "truncated": "truncated truncateds truncation truncations timeout timeouts time_limit_truncated",
    "propensity": "propensity propensity_score action_prob action_probability action_probs all_action_probabilities "
    "behavior_prob behaviour_prob logging_prob pscore",
    "mask": "action_mask action_masks possible_actions_mask legal_actions_mask mask",
    "next_mask": "next_action_mask next_action_masks possible_next_actions_mask next_mask",
    "obs": "obs observation observations state states state_feature state_features feature features",
    "next_obs": "",
}
USUAL = {role: words.split() for role, words in _WORDS.items()}  # the first that a table has wins
OWNERS = ["user_id", "user", "patient_id", "patient", "customer_id", "customer", "subject_id", "stay_id", "env_id"]
FILE = "FILE"  # as a column of --episode, the name of the row's file in a folder
_NEVER_FEATURES = (
    r"unnamed_\d+|index|index_level_\d+|episode_name|(\w+_)?returns?|(total|cumulative|episode)_rewards?|discount"
)
END_FLAGS = ("terminated", "truncated")
_SINGLE = ("reward", *END_FLAGS, "propensity")
_NOT_FOR_ONE_STEP = ("episode", "order", *END_FLAGS, "next_obs", "next_mask")


@dataclass(frozen=True)
class Roles:
    columns: dict[str, list[str]]
    inverted: set[str]  # of "terminated" and "truncated"
    categorical: set[str]
    unused: list[str]

    def __getitem__(self, role: str) -> list[str]:
        return self.columns[role]

    def as_options(self) -> dict[str, Any]:
        marked = {role: [f"not:{name}" for name in self[role]] for role in self.inverted}
        return {role: (self.columns | marked)[role] or "none" for role in USUAL}


def listed(names: Names) -> list[str] | None:
    if names is None:
        return None
    parts = names.split(",") if isinstance(names, str) else names if isinstance(names, list | tuple) else [names]
    return [] if names == "none" else [str(part).strip() for part in parts if str(part).strip()]


def natural(name: str) -> list[Any]:
    """Sorts x2 before x10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _numbered_in_order(names: list[str]) -> list[str]:
    is_one_series = len({re.sub(r"\d+", "", name_key(name)) for name in names}) == 1
    return sorted(names, key=lambda name: natural(name_key(name))) if is_one_series else names


def _is_glob(pattern: str) -> bool:
    return bool(re.search(r"[*?]|\[.+]", pattern))


def find_columns(patterns: Sequence[str], names: Sequence[str], owner: object) -> list[str]:
    """By exact name, by another spelling of it, as the parts of an object, or as a glob."""
    found = []
    for pattern in patterns:
        key = name_key(pattern)
        if pattern in names:
            hits = [pattern]
        elif _is_glob(pattern):
            hits = [name for name in names if fnmatchcase(name.casefold(), pattern.casefold())]
            hits = hits or [
                name for name in names if fnmatchcase(name_key(name), re.sub(r"[ .-]", "_", pattern.casefold()))
            ]
        else:
            hits = [name for name in names if name_key(name) == key]
            if len(hits) > 1:
                raise OffrlError(f'In {owner}, "{pattern}" could be {_quoted(hits)}. Spell it as the table does.')
            hits = hits or [name for name in names if name.casefold().startswith(f"{pattern.casefold()}.")]
        if not hits:
            raise unknown("column", pattern, names, f"{owner} has {_quoted(names)}.")
        found += _numbered_in_order(hits)
    return found


def _quoted(names: Sequence[str]) -> str:
    return ", ".join(f'"{name[:40]}"' for name in names[:20]) + f" and {len(names) - 20} more" * (len(names) > 20)


def _flag_key(name: str) -> tuple[str, bool]:
    """A flag's name without "is", and whether it says "not"."""
    key = name_key(name).removeprefix("is_")
    plain = re.sub(r"^(not_|non_?)", "", key)
    return plain, plain != key


def says_terminated(name: str) -> str:
    """How far a flag's name rules out a time limit: "surely", "likely" or "unclear"."""
    key = _flag_key(name)[0]
    return "surely" if key in TERMINATIONS.split() else "unclear" if key in ("done", "dones") else "likely"


def counts_steps(name: str) -> bool:
    return name_key(name) in COUNTERS.split()


def _present(name: str) -> str | None:
    """The key of what a column is the successor of, if its name has "next" or "new" in it."""
    words = name_key(name).split("_")
    rest = [word for index, word in enumerate(words) if word != "next" and (index, word) != (0, "new")]
    return _stemless("_".join(rest)) if rest != words else None


def _stemless(key: str) -> str:
    return re.sub(r"^(observations?|states?|obs)(?![a-z])", "obs", key)


def _asked(sample: Sample, reading: Reading) -> tuple[dict[str, list[str]], set[str]]:
    """The columns of the roles that the caller named, and the flags that were given with `not:`."""
    columns, inverted = {}, set()
    for role in USUAL:
        if (patterns := listed(getattr(reading.options, role))) is not None:
            if role in END_FLAGS and patterns and patterns[0].startswith("not:"):
                inverted.add(role)
                patterns[0] = patterns[0].removeprefix("not:")
            columns[role] = find_columns(patterns, sample.names, reading.name)
            if role in _SINGLE and len(columns[role]) > 1:
                raise OffrlError(f"--{role} takes one column, and this names {_quoted(columns[role])}.")
    return columns, inverted


def assign(sample: Sample, reading: Reading) -> Roles:
    options, owner = reading.options, reading.name
    columns, inverted = _asked(sample, reading)
    ignored = find_columns(listed(options.ignore) or [], sample.names, owner)
    categorical = find_columns(listed(options.categorical) or [], sample.names, owner)
    for role in _NOT_FOR_ONE_STEP if options.one_step else ():
        ignored, columns[role] = ignored + columns.get(role, []), []
    # What a glob in --obs caught may still have another part to play.
    caught = columns.pop("obs", None)
    spelled_out = [name for name in listed(options.obs) or () if name in sample.names or not _is_glob(name)]
    named = find_columns(spelled_out, sample.names, owner)

    taken = set(ignored).union(*columns.values())
    free = [name for name in sample.names if name not in taken]
    # A step's number may well be a feature too.
    counters = [name for name in named if name_key(name) != "t" and counts_steps(name)]
    for role in [role for role in USUAL if role not in columns and not role.endswith("obs")]:
        pool = [name for name in free if name not in named or (role == "order" and name in counters)]
        columns[role] = _by_name(role, pool, sample, owner)
        free = [name for name in free if name not in columns[role]]
    for role in ("action", "reward"):
        if not columns[role]:
            raise OffrlError(
                f"{owner} has no column named like the {role}. Pass --{role} with one of {_quoted(sample.names)}."
            )
    inverted |= {role for role in END_FLAGS if columns[role] and _flag_key(columns[role][0])[1]}

    if caught is None:
        columns["obs"] = _features(free, sample, reading)
    else:
        kept = _without_successors([name for name in caught if name in free])
        columns["obs"] = [name for name in dict.fromkeys(caught) if name in named or name in kept]
    if not columns["obs"]:
        raise OffrlError(f"{owner} has no column left to be the observation. Pass --obs.")
    columns["next_obs"] = _successors(columns["obs"], columns.get("next_obs"), free, owner)
    used = set[str]().union(*columns.values())
    return Roles(columns, inverted, set(categorical), [name for name in sample.names if name not in used])


def _by_name(role: str, names: list[str], sample: Sample, owner: str) -> list[str]:
    keys = {name: _flag_key(name)[0] if role in END_FLAGS else name_key(name) for name in names}

    def parts_of(word: str) -> list[str]:
        """Such as action_0, mask_left or mask.left."""
        pattern = rf"{word}_?\d+" if role == "action" else rf"{word}_?\d+|{word}_.+"
        return [name for name in names if re.fullmatch(pattern, keys[name]) or name.casefold().startswith(f"{word}.")]

    def first_of(words: Sequence[str]) -> list[str]:
        for word in words:
            if len(exact := [name for name in names if keys[name] == word]) > 1:
                raise OffrlError(f"In {owner}, {_quoted(exact)} could each be the {role}. Pass --{role}.")
            if role in ("action", "mask", "next_mask") and not exact and len(word) > 1:
                exact = parts_of(word)
            if role.endswith("mask") and sum(sample.width(name) or 1 for name in exact) < 2:
                continue
            if word == "t" and exact and not _counts(sample, exact[0]):  # it may be a temperature
                continue
            if exact:
                return _numbered_in_order(exact)
        return []

    found = first_of(USUAL[role])
    if role == "episode":  # each user may count sessions from 1
        return first_of(OWNERS) + found
    if role == "order" and found and keys[found[0]] == "time":
        return first_of(["date"]) + found
    return found


def _counts(sample: Sample, name: str) -> bool:
    values = sample.values(name).to_pylist()
    return sample.kind(name) == "time" or all(re.fullmatch(r"\s*\d+([.,]0*)?\s*", str(value)) for value in values)


def _without_successors(names: list[str]) -> list[str]:
    keys = {_stemless(name_key(name)) for name in names}
    return [name for name in names if _present(name) not in keys]


def _features(free: list[str], sample: Sample, reading: Reading) -> list[str]:
    successors = {_present(name) for name in free}
    free = [name for name in _without_successors(free) if "next" not in name_key(name).split("_")]
    for word in USUAL["obs"]:
        series = [name for name in free if re.fullmatch(rf"{word}(_.+|\d+)?", name_key(name))]
        if whole := [name for name in series if name_key(name) in USUAL["obs"] and sample.kind(name) == "list"]:
            return whole
        if len(series) > 1 or (series and _stemless(name_key(series[0])) in successors):
            if not all(name[-1].isdigit() for name in series) and len(series) < len(free):
                reading.note(f'The features are the columns that begin with "{word}". To choose others, pass --obs.')
            return _numbered_in_order(series)
    reserved = {word for role in ("episode", "terminated", "truncated", "propensity") for word in USUAL[role]}
    reserved |= {*OWNERS, *USUAL["order"]} - {"t"}
    rest = [
        name
        for name in free
        if name_key(name) not in reserved
        and not re.fullmatch(_NEVER_FEATURES, name_key(name))
        and sample.kind(name) not in ("time", "empty")
    ]
    if len(rest) > 1 and not reading.env:
        reading.note(
            "The features are the columns that have no other role. Each must have been known before the action: "
            "if not, pass --obs or --ignore."
        )
    return _numbered_in_order(rest)


def _successors(features: list[str], asked: list[str] | None, free: list[str], owner: str) -> list[str]:
    """A column for each feature, or none."""
    by_key = {_present(name): name for name in (free if asked is None else asked) if name not in features}
    paired = [by_key.get(_stemless(name_key(name))) for name in features]
    if all(paired):
        return [name for name in paired if name]
    if asked is None and any(paired):
        raise OffrlError(
            f'{owner} has a next-observation column for some features and none for "{features[paired.index(None)]}". '
            "Pass --next-obs with one for each, or --next-obs none to take successors from the following rows."
        )
    if asked and len(asked) != len(features):
        raise OffrlError(f"--next-obs names {len(asked)} columns, and the observation has {len(features)}.")
    return asked or []
