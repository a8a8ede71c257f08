"""Arrays with a row for each transition, under their usual names, in HDF5 or `.npz`."""

from collections.abc import Callable, Sequence

from offrl.data.formats.arrays import lazy, parts, streaming
from offrl.data.ingest.episodes import UnclearEndingError
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.schema import limits, spaces
from offrl.errors import OffrlError

NAMES = {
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
REQUIRED = ("obs", "action", "reward")


def roles(reading: Reading, names: Sequence[str]) -> dict[str, str]:
    """The name of the array that plays each role."""
    found = {role: name for role, usual in NAMES.items() if (name := next((n for n in usual if n in names), None))}
    if missing := [NAMES[role][0] for role in REQUIRED if role not in found]:
        raise OffrlError(
            f"{reading.name} is not a dataset that offrl knows: it has no {' or '.join(missing)}. It holds "
            f"{', '.join(lazy.listed(names)) or 'nothing'}. Rename its arrays, or pass them to `offrl.from_arrays`."
        )
    if "terminated" in found and "truncated" in found:
        found.pop("done", None)
    if not {"action_mask", "next_obs"} <= found.keys():
        found.pop("next_action_mask", None)
    return found


def unused(names: Sequence[str], *used: str) -> list[str]:
    return lazy.listed(name for name in names if name not in used)


def read(reading: Reading, format: str, names: Sequence[str], open_array: Callable[[str], lazy.Array]) -> Incoming:
    found = _columns(reading, names)
    arrays = {column: open_array(name) for column, name in found.items()}
    rows = len(arrays["reward"])
    for array in arrays.values():
        array.expect_rows(rows, f'as many as "{found["reward"]}"')
    if found.get("truncated") == "episode_terminals" and "terminated" in arrays:  # d3rlpy 1: set at every ending
        arrays["truncated"] = _without(arrays["truncated"], arrays["terminated"])
    if "terminated" in arrays and "done" in arrays:
        arrays["truncated"] = _without(arrays.pop("done"), arrays["terminated"])
    if rows and "truncated" not in arrays:
        _without_timeouts(reading, arrays, found.get("terminated"))
    return streaming.incoming(reading, format, lambda: [arrays], rows, unused(names, *found.values()))


def _columns(reading: Reading, names: Sequence[str]) -> dict[str, str]:
    """`roles`, where observations may be a group of arrays. Each is then a column, such as `obs/goal`."""
    group = _group(names, "obs")
    if group is None or any(name in names for name in NAMES["obs"]):
        return roles(reading, names)
    next_group = _group(names, "next_obs")
    found = roles(reading, [*names, *filter(None, [group, next_group])])
    places = _in_order_of_space(reading, group, _places(names, group))
    if "next_obs" in found and set(_places(names, found["next_obs"])) != set(places):
        raise OffrlError(
            f'{reading.name}: "{found["next_obs"]}" must have the same parts as "{group}", which has '
            f"{_spelled(places)}. Save it so, or leave it out."
        )
    groups = {role: found.pop(role) for role in ("obs", "next_obs") if role in found}
    columns = {"/".join((role, *place)): "/".join((name, *place)) for role, name in groups.items() for place in places}
    return columns | found


def _group(names: Sequence[str], role: str) -> str | None:
    return next((usual for usual in NAMES[role] if _places(names, usual)), None)


def _places(names: Sequence[str], group: str) -> list[parts.Place]:
    return [tuple(name.split("/")[1:]) for name in names if name.startswith(f"{group}/")]


def _in_order_of_space(reading: Reading, group: str, places: list[parts.Place]) -> list[parts.Place]:
    """The parts of an environment's space are matched by key."""
    owner, known = f'{reading.name}: "{group}"', set(places)
    limits.within(len(places), limits.MOST_LEAVES, owner, "parts")
    limits.within(max(map(len, places)), limits.MOST_DEPTH, owner, "levels of nesting")
    if both := [place[:depth] for place in places for depth in range(len(place)) if place[:depth] in known]:
        raise OffrlError(f"{owner} has both an array and a group named {_spelled(both[:1])}. Rename one.")
    if reading.env is None:
        return parts.in_order(places)
    space = reading.env.schema.observation_space
    if set(wanted := parts.places(space)) != known:
        raise OffrlError(
            f"{owner} has the parts {_spelled(places)}, and the environment's observations are "
            f"{spaces.describe(space)}. Pass the --env that the data came from, or none."
        )
    return wanted


def _spelled(places: Sequence[parts.Place]) -> str:
    return ", ".join(lazy.listed("/".join(place) for place in sorted(places)))


def _without(flag: lazy.Array, other: lazy.Array) -> lazy.Array:
    """`flag`, cleared where `other` is set."""
    if flag.row_bytes != flag.dtype.itemsize or other.row_bytes != other.dtype.itemsize:
        return flag  # refused later, for its shape
    return lazy.Array(
        flag.label, (len(flag),), flag.dtype, lambda *span: flag.read(*span).ravel() * (other.read(*span).ravel() == 0)
    )


def _without_timeouts(reading: Reading, arrays: lazy.Segment, terminals: str | None) -> None:
    """Terminals stand, as in D4RL's own reader. The danger is a reset at a time limit that nothing marks."""
    meaning, limit = reading.options.episode_end, reading.limit
    flags = [arrays[role] for role in ("terminated", "done") if role in arrays]
    shows_resets = bool(limit or {"first", "next_obs"} & arrays.keys())
    if not (shows_resets or meaning or any(block.any() for flag in flags for block in flag.blocks())):
        raise UnclearEndingError(
            f"{reading.name} does not say where episodes end: no flag is set. Pass --time-limit N or --env ENV to "
            "`offrl convert`, or --episode-end truncated if all rows are one episode."
        )
    if terminals and meaning:
        arrays["done"] = arrays.pop("terminated")
    elif terminals:
        unseen = "If episodes also end at a time limit, pass --time-limit N or --env ENV."
        cut = f"Episodes are cut off at {limit} steps." if limit else unseen
        reading.note(f'There are no timeouts, and each of "{terminals}" is taken as a termination. {cut}')
