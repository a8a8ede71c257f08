"""Arrays with a row for each transition, under their usual names, in HDF5 or `.npz`."""

from collections.abc import Callable, Sequence

from offrl.data.episodes import UnclearEndingError
from offrl.data.formats import lazy, streaming
from offrl.data.incoming import Incoming, Reading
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
    found = roles(reading, names)
    arrays = {role: open_array(name) for role, name in found.items()}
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
