"""Which column has which role: as the caller says, or else by its name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from offrl.data.ingest.incoming import MisleadingSampleError, Reading
from offrl.data.schema.encoding import name_key
from offrl.data.tables.columns.names import (
    OWNERS,
    USUAL,
    counts_steps,
    feature_key,
    find_columns,
    flag_key,
    is_glob,
    is_negated,
    listed,
    numbered_in_order,
    predecessor_key,
    quoted,
)
from offrl.data.tables.columns.sample import Sample
from offrl.errors import OffrlError

END_FLAGS = ("terminated", "truncated")
_SINGLE = ("reward", *END_FLAGS, "propensity")  # roles of one column
_NOT_FOR_ONE_STEP = ("episode", "order", *END_FLAGS, "next_obs", "next_mask")
_REWARD_NAMES = set(USUAL["reward"]) - {"r"}  # which may be a radius
_NEVER_FEATURES = (
    r"unnamed_\d+|index|index_level_\d+|episode_name|(\w+_)?returns?|(total|cumulative|episode)_rewards?|discount"
)


@dataclass(frozen=True)
class Roles:
    """The names of each role's columns, as in `roles["obs"]`. A role that the table lacks has none."""

    columns: dict[str, list[str]]
    inverted: set[str]  # of "terminated" and "truncated"
    categorical: set[str]
    ignored: set[str]
    unused: list[str]

    def __getitem__(self, role: str) -> list[str]:
        return self.columns[role]

    def as_options(self) -> dict[str, Any]:
        """Return the options that would give another table's columns these roles."""
        columns = self.columns | {role: [f"not:{name}" for name in self[role]] for role in self.inverted}
        return {role: columns[role] or "none" for role in USUAL}


def assign_roles(sample: Sample, reading: Reading) -> Roles:
    """Give columns the roles that the caller named, then those that their names suggest, and find the features."""
    options = reading.options
    owner = reading.name
    columns, inverted = _asked_roles(sample, reading)
    ignored = find_columns(listed(options.ignore) or [], sample.names, owner)
    categorical = find_columns(listed(options.categorical) or [], sample.names, owner)
    if options.one_step:
        for role in _NOT_FOR_ONE_STEP:
            ignored += columns.get(role, [])
            columns[role] = []

    # What a glob in --obs matched may still have another role, unlike what --obs names outright.
    matched_obs = columns.pop("obs", None)
    outright = [name for name in listed(options.obs) or () if name in sample.names or not is_glob(name)]
    named_obs = find_columns(outright, sample.names, owner)

    taken = set(ignored).union(*columns.values())
    free = [name for name in sample.names if name not in taken]
    for role in USUAL:
        if role not in columns and role not in ("obs", "next_obs"):
            candidates = [name for name in free if name not in named_obs or _may_also_be(role, name)]
            columns[role] = _by_usual_name(role, candidates, sample, owner)
            free = [name for name in free if name not in columns[role]]
    if not columns["action"]:
        raise OffrlError(
            f"{owner} has no column named like the action. Pass --action with one of {quoted(sample.names)}."
        )
    inverted |= {role for role in END_FLAGS if columns[role] and is_negated(columns[role][0])}

    if not columns["reward"]:  # one that --reward none has set aside would give away the outcome
        free = [name for name in free if name_key(name) not in _REWARD_NAMES]
    if matched_obs is None:
        columns["obs"] = _default_features(free, sample, reading)
    else:
        kept = _without_successors([name for name in matched_obs if name in free])
        columns["obs"] = [name for name in dict.fromkeys(matched_obs) if name in named_obs or name in kept]
    if not columns["obs"]:
        if not sample.is_surveyed and any(sample.kind(name) == "empty" for name in free):
            raise MisleadingSampleError
        raise OffrlError(f"{owner} has no column left to be the observation. Pass --obs.")
    columns["next_obs"] = _successors(columns["obs"], columns.get("next_obs"), free, owner)

    if not columns["reward"] and options.reward is None:
        reading.notes.add(
            "No column is named like a reward, so this data has NO REWARD and serves only to imitate its actions. "
            f"If one of {quoted(free or columns['obs'])} is the reward, name it with --reward, or it may be taken for "
            "a feature. --reward none says that there is none."
        )

    used = {name for names in columns.values() for name in names}
    unused = [name for name in sample.names if name not in used]
    return Roles(columns, inverted, set(categorical), set(ignored), unused)


def _asked_roles(sample: Sample, reading: Reading) -> tuple[dict[str, list[str]], set[str]]:
    """Return the columns of the roles that the caller named, and the flags that were given with `not:`."""
    columns = {}
    inverted = set()
    for role in USUAL:
        patterns = listed(getattr(reading.options, role))
        if patterns is None:
            continue
        if role in END_FLAGS and patterns and patterns[0].startswith("not:"):
            inverted.add(role)
            patterns[0] = patterns[0].removeprefix("not:")
        columns[role] = find_columns(patterns, sample.names, reading.name)
        if role in _SINGLE and len(columns[role]) > 1:
            raise OffrlError(f"--{role} takes one column, and this names {quoted(columns[role])}.")
    return columns, inverted


def _may_also_be(role: str, feature: str) -> bool:
    """Say whether a feature may have this role as well.

    A step's number may well be a feature and give the order too.
    """
    return role == "order" and counts_steps(feature) and name_key(feature) != "t"


def _by_usual_name(role: str, names: list[str], sample: Sample, owner: str) -> list[str]:
    """Return those of `names` that are named like a role."""
    keys = {name: flag_key(name) if role in END_FLAGS else name_key(name) for name in names}
    is_mask = role in ("mask", "next_mask")

    def parts_of(word: str) -> list[str]:
        """Find columns such as action_0, mask_left or mask.left."""
        pattern = rf"{word}_?\d+|{word}_.+" if is_mask else rf"{word}_?\d+"
        return [name for name in names if re.fullmatch(pattern, keys[name]) or name.casefold().startswith(f"{word}.")]

    def first_of(words: Sequence[str]) -> list[str]:
        for word in words:
            hits = [name for name in names if keys[name] == word]
            if len(hits) > 1:
                raise OffrlError(f"In {owner}, {quoted(hits)} could each be the {role}. Pass --{role}.")
            if not hits and (role == "action" or is_mask) and len(word) > 1:
                hits = parts_of(word)
            if not hits:
                continue
            if is_mask and sum(sample.width(name) or 1 for name in hits) < 2:  # it has an entry for each action
                continue
            if word == "t" and not _holds_counts_or_times(sample, hits[0]):  # it may be a temperature
                continue
            return numbered_in_order(hits)
        return []

    found = first_of(USUAL[role])
    if role == "episode":  # each user may count sessions from 1
        return first_of(OWNERS) + found
    if role == "order" and found and keys[found[0]] == "time":
        return first_of(["date"]) + found
    return found


def _holds_counts_or_times(sample: Sample, name: str) -> bool:
    values = sample.values(name).to_pylist()
    return sample.kind(name) == "time" or all(re.fullmatch(r"\s*\d+([.,]0*)?\s*", str(value)) for value in values)


def _without_successors(names: list[str]) -> list[str]:
    keys = {feature_key(name) for name in names}
    return [name for name in names if predecessor_key(name) not in keys]


def _default_features(free: list[str], sample: Sample, reading: Reading) -> list[str]:
    """Choose the features if --obs does not: columns that are named like them, or else all that may be one."""
    with_successor = {predecessor_key(name) for name in free}
    free = [name for name in _without_successors(free) if "next" not in name_key(name).split("_")]
    for word in USUAL["obs"]:
        series = [name for name in free if re.fullmatch(rf"{word}(_.+|\d+)?", name_key(name))]
        if lists := [name for name in series if name_key(name) in USUAL["obs"] and sample.kind(name) == "list"]:
            return lists
        if len(series) > 1 or (series and feature_key(series[0]) in with_successor):
            if not all(name[-1].isdigit() for name in series) and len(series) < len(free):
                reading.notes.add(
                    f'The features are the columns that begin with "{word}". To choose others, pass --obs.'
                )
            return numbered_in_order(series)

    reserved = {word for role in ("episode", "order", *END_FLAGS, "propensity") for word in USUAL[role]}
    reserved.update(OWNERS)
    reserved.remove("t")
    rest = [
        name
        for name in free
        if name_key(name) not in reserved
        and not re.fullmatch(_NEVER_FEATURES, name_key(name))
        and sample.kind(name) not in ("time", "empty")
    ]
    if len(rest) > 1 and not reading.env:
        reading.notes.add(
            "The features are the columns that have no other role. Each must have been known before the action: "
            "if not, pass --obs or --ignore."
        )
    return numbered_in_order(rest)


def _successors(features: list[str], asked: list[str] | None, free: list[str], owner: str) -> list[str]:
    """Return the columns of the next observation: one for each feature, or none."""
    candidates = free if asked is None else asked
    by_key = {predecessor_key(name): name for name in candidates if name not in features}
    paired = [by_key.get(feature_key(name)) for name in features]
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
