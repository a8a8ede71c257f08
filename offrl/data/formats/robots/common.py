"""What the readers of robot datasets share: choosing arrays by name, ending episodes, and shrinking frames."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from offrl.data.formats import flat
from offrl.data.formats.arrays import fitting, frames, lazy, streaming
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.errors import OffrlError, unknown

OPTIONS = ("obs", "action", "image_size")  # that they take, beside those for every format
_LARGE_FRAME_BYTES = 256 * 256 * 3


def choose(reading: Reading, option: str, names: Sequence[str], default: Sequence[str]) -> list[str]:
    """Return those of `names` that `--obs` or `--action` asks for, by name or by glob, or else the `default`."""
    given = getattr(reading.options, option)
    held = f"{reading.name} has {', '.join(lazy.listed(names)) or 'nothing'}."
    if given is None:
        if not default:
            raise OffrlError(f"No array has a usual name for --{option}, so pass one. {held}")
        return list(default)

    patterns = [pattern.strip() for pattern in given.split(",")] if isinstance(given, str) else given
    if not isinstance(patterns, list | tuple) or not patterns or not all(isinstance(name, str) for name in patterns):
        raise OffrlError(f"{option} must be one or more names or globs, not {given!r}.")
    chosen = []
    for pattern in patterns:
        hits = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not hits:
            raise unknown(f"--{option}", pattern, names, held)
        chosen += hits
    return list(dict.fromkeys(chosen))


def obs_columns(reading: Reading, chosen: Sequence[str]) -> dict[str, str]:
    """Return the name of the array for each observation column. Several are the parts of a Dict, and one is itself."""
    if len(chosen) == 1:
        return {"obs": chosen[0]}
    places = flat.ordered_places(reading, "obs", [tuple(name.split("/")) for name in chosen])
    return {"/".join(("obs", *place)): "/".join(place) for place in places}


def episode_marks(reading: Reading, rows: int, terminated: bool) -> lazy.Segment:
    """Return the flags that make `rows` one episode. An option on how episodes end overrules `terminated`."""
    marks = {"first": lazy.marker(rows, 0)}
    if not ends_by_option(reading):
        marks["terminated"] = lazy.marker(rows, rows - 1 if terminated else None)
    return marks


def ends_by_option(reading: Reading) -> bool:
    return bool(reading.options.episode_end or reading.limit)


def last_flag(flags: lazy.Array, rows: int) -> bool:
    """Say whether a flag is set in the last of an episode's rows."""
    flags.expect_rows(rows, "one for each action")
    values = flags.read(rows - 1, rows).ravel().tolist()
    if values not in ([0], [1]):
        raise OffrlError(f"{flags.label} is {values} in an episode's last row, and must be 0 or 1. Correct it.")
    return bool(values[0])


def incoming(
    reading: Reading,
    format: str,
    segments: fitting.Segments,
    rows: int,
    chosen: dict[str, list[str]],
    unused: Sequence[str],
) -> Incoming:
    """Make the `Incoming` of a robot dataset. `chosen` has the names that `choose` gave for each option."""
    sample = next(iter(segments()), None)
    if sample is None:
        raise OffrlError(f"{reading.name} gives no transitions: it has no rows.")
    if sample["action"].dtype.kind == "f" and not reading.options.actions and not reading.env:
        # A robot's commands are amounts, even if a keyboard gave only a few different ones.
        reading = replace(reading, options=replace(reading.options, actions="continuous"))
    if reading.options.image_size is not None:
        segments = _with_shrunk_frames(reading, segments, sample, frames.parse_size(reading.options.image_size))
    elif any(sample[name].row_bytes > _LARGE_FRAME_BYTES for name in _cameras(sample)):
        reading.notes.add("The frames are large, which makes training slow. Convert with --image-size 96, say.")
    return replace(streaming.incoming(reading, format, segments, rows, unused), mapping=chosen)


def _cameras(segment: lazy.Segment) -> list[str]:
    return [name for name, array in segment.items() if name != "action" and frames.are_frames(array)]


def _with_shrunk_frames(
    reading: Reading, segments: fitting.Segments, sample: lazy.Segment, size: tuple[int, int]
) -> fitting.Segments:
    def shrunk_segments() -> Iterator[lazy.Segment]:
        for segment in segments():
            yield segment | {name: frames.shrunk(segment[name], size) for name in _cameras(segment)}

    if not _cameras(sample):
        raise OffrlError(f"The observations of {reading.name} have no uint8 frames to shrink. Leave out --image-size.")
    return shrunk_segments
