"""Reads arrays that have a row for each transition, under their usual names, in HDF5 or `.npz`."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from offrl.data.formats.arrays import lazy, parts, streaming
from offrl.data.ingest.episodes import UnclearEndingError
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.schema import limits, spaces
from offrl.errors import OffrlError

NAMES = {  # that an array may have, for each role; the first is D4RL's, and an earlier one wins
    "obs": ("observations", "obs", "observation", "states", "state"),
    "action": ("actions", "action", "acts"),
    "reward": ("rewards", "reward", "rews"),
    "next_obs": ("next_observations", "next_obs", "next_observation", "next_states", "next_state"),
    "terminated": ("terminals", "terminated", "terminations", "terminal"),
    "truncated": ("timeouts", "truncated", "truncations", "timeout", "episode_terminals"),
    "done": ("dones", "done"),
    "first": ("episode_starts",),
    "action_mask": ("action_mask", "action_masks", "infos/action_mask"),
    "next_action_mask": ("next_action_mask", "next_action_masks", "infos/next_action_mask"),
    "propensity": ("propensity", "propensities", "infos/propensity"),
}
REQUIRED = ("obs", "action")


def usual_name(role: str) -> str:
    return NAMES[role][0]


def name_for(role: str, names: Sequence[str]) -> str | None:
    """Return the one of `names` that plays a role, if any does."""
    return next((name for name in NAMES[role] if name in names), None)


def usual_among(role: str, names: Sequence[str]) -> list[str]:
    """Return `name_for` as a list, which may be empty."""
    name = name_for(role, names)
    return [name] if name else []


def check_layout(reading: Reading, names: Sequence[str], held: Iterable[str]) -> None:
    """Raise unless `names` has one for each required role. The message lists what the file has `held`."""
    missing = [usual_name(role) for role in REQUIRED if not name_for(role, names)]
    if missing:
        raise OffrlError(
            f"{reading.name} is not a dataset that offrl knows: it has no {' or '.join(missing)}. It holds "
            f"{', '.join(lazy.listed(held)) or 'nothing'}. offrl needs arrays at the top level with a row for each "
            "step: observations, actions, and if there are any, rewards, terminals and timeouts. "
            "Save them so, or pass them to `offrl.from_arrays`."
        )


def roles(reading: Reading, names: Sequence[str]) -> dict[str, str]:
    """Return the name of the array that plays each role."""
    check_layout(reading, names, names)
    found = {role: name for role in NAMES if (name := name_for(role, names))}
    if "terminated" in found and "truncated" in found:
        found.pop("done", None)
    if "action_mask" not in found or "next_obs" not in found:
        found.pop("next_action_mask", None)
    return found


def unused(names: Sequence[str], *used: str) -> list[str]:
    is_used = set(used)
    return lazy.listed(name for name in names if name not in is_used)


def read(reading: Reading, format: str, names: Sequence[str], open_array: Callable[[str], lazy.Array]) -> Incoming:
    """Read a file that holds arrays of these `names`. Only those that play a role are opened."""
    found = _columns(reading, names)
    arrays = {column: open_array(name) for column, name in found.items()}
    counted = lazy.counted_by(arrays)
    rows = len(arrays[counted])
    for array in arrays.values():
        array.expect_rows(rows, f'as many as "{found[counted]}"')

    if found.get("truncated") == "episode_terminals" and "terminated" in arrays:  # d3rlpy 1: set at every ending
        arrays["truncated"] = _cleared_where(arrays["truncated"], arrays["terminated"])
    if "terminated" in arrays and "done" in arrays:
        arrays["truncated"] = _cleared_where(arrays.pop("done"), arrays["terminated"])
    if rows and "truncated" not in arrays:
        _check_resets_show(reading, arrays)
        if "terminated" in arrays and reading.options.episode_end:
            arrays["done"] = arrays.pop("terminated")  # the option says what the flags mean
        elif "terminated" in arrays:
            _note_no_timeouts(reading, found["terminated"])
    return streaming.incoming(reading, format, lambda: [arrays], rows, unused(names, *found.values()))


def _columns(reading: Reading, names: Sequence[str]) -> dict[str, str]:
    """Return the name of the array for each column.

    That is `roles`, except that observations may be a group of arrays. Each is then a column, such as `obs/goal`.
    """
    group = _group_for("obs", names)
    if group is None or name_for("obs", names):
        return roles(reading, names)

    with_groups = [*names, group]
    if next_group := _group_for("next_obs", names):
        with_groups.append(next_group)
    found = roles(reading, with_groups)
    places = ordered_places(reading, group, _places_in(group, names))
    if "next_obs" in found and set(_places_in(found["next_obs"], names)) != set(places):
        raise OffrlError(
            f'{reading.name}: "{found["next_obs"]}" must have the same parts as "{group}", which has '
            f"{_describe_places(places)}. Save it so, or leave it out."
        )

    groups = {role: name for role, name in found.items() if role in ("obs", "next_obs")}
    others = {role: name for role, name in found.items() if role not in groups}
    columns = {"/".join((role, *place)): "/".join((name, *place)) for role, name in groups.items() for place in places}
    return columns | others


def _group_for(role: str, names: Sequence[str]) -> str | None:
    """Return the group of arrays that plays a role, if any does."""
    return next((group for group in NAMES[role] if _places_in(group, names)), None)


def _places_in(group: str, names: Sequence[str]) -> list[parts.Place]:
    return [tuple(name.split("/")[1:]) for name in names if name.startswith(f"{group}/")]


def ordered_places(reading: Reading, group: str, places: list[parts.Place]) -> list[parts.Place]:
    """Check the parts of a group, and put them in the order of their space. An environment's are matched by key."""
    owner = f'{reading.name}: "{group}"'
    limits.within(len(places), limits.MOST_LEAVES, owner, "parts")
    limits.within(max(map(len, places)), limits.MOST_DEPTH, owner, "levels of nesting")
    known = set(places)
    for place in places:
        for depth in range(len(place)):
            if place[:depth] in known:
                raise OffrlError(f"{owner} has both an array and a group named {'/'.join(place[:depth])}. Rename one.")

    if reading.env is None:
        return parts.in_order(places)
    space = reading.env.schema.observation_space
    wanted = parts.places(space)
    if set(wanted) != known:
        raise OffrlError(
            f"{owner} has the parts {_describe_places(places)}, and the environment's observations are "
            f"{spaces.describe(space)}. Pass the --env that the data came from, or none."
        )
    return wanted


def _describe_places(places: Sequence[parts.Place]) -> str:
    return ", ".join(lazy.listed("/".join(place) for place in sorted(places)))


def _cleared_where(flag: lazy.Array, other: lazy.Array) -> lazy.Array:
    """Return `flag`, cleared where `other` is set."""
    if flag.row_bytes != flag.dtype.itemsize or other.row_bytes != other.dtype.itemsize:
        return flag  # refused later, for its shape

    def read_rows(start: int, stop: int) -> np.ndarray:
        # A product keeps a bad value bad, even a NaN where `other` is set, so that it is refused later.
        return flag.read(start, stop).ravel() * (other.read(start, stop).ravel() == 0)

    return lazy.Array(flag.label, (len(flag),), flag.dtype, read_rows)


def _check_resets_show(reading: Reading, arrays: lazy.Segment) -> None:
    """Raise if nothing ends any episode of a file without timeouts: it may hold resets at an unmarked time limit."""
    if reading.limit or reading.options.episode_end or "first" in arrays or "next_obs" in arrays:
        return
    flags = [arrays[role] for role in ("terminated", "done") if role in arrays]
    if not any(block.any() for flag in flags for block in flag.blocks()):
        raise UnclearEndingError(
            f"{reading.name} does not say where episodes end: no flag is set. Pass --time-limit N or --env ENV to "
            "`offrl convert`, or --episode-end truncated if all rows are one episode."
        )


def _note_no_timeouts(reading: Reading, terminals: str) -> None:
    """Say that the terminals stand, as they do in D4RL's own reader."""
    if reading.limit:
        about_limit = f"Episodes are cut off at {reading.limit} steps."
    else:
        about_limit = "If episodes also end at a time limit, pass --time-limit N or --env ENV."
    reading.notes.add(f'There are no timeouts, and each of "{terminals}" is taken as a termination. {about_limit}')
