"""Turns a source's arrays into the blocks of an `Incoming`."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from offrl.data.formats.arrays import fitting, lazy
from offrl.data.formats.arrays.lazy import Array, Segment
from offrl.data.ingest import episodes
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.schema import limits, spaces
from offrl.data.schema.schema import Schema
from offrl.errors import OffrlError

_FLAGS = (*episodes.FLAGS, "first", "obs_only")


def incoming(reading: Reading, format: str, segments: fitting.Segments, rows: int, unused: Sequence[str]) -> Incoming:
    """Make the `Incoming` of a source that has no spaces of its own."""
    schema, inferred = fitting.schema_for(reading, segments)
    if not schema.has_reward:
        reading.notes.add("There are no rewards, so these are demonstrations: `bc` can learn from them.")
    renamed = (_with_schema_names(schema, segment) for segment in segments())
    return Incoming(format, schema, blocks(schema, renamed), rows, inferred=inferred, unused=unused)


def _with_schema_names(schema: Schema, segment: Segment) -> Segment:
    """Rename the parts of observations and actions to those of a Dict or Tuple space, matched by position."""
    by_field = {"obs": schema.observation_space, "next_obs": schema.observation_space, "action": schema.action_space}
    new_names: dict[str, str] = {}
    for field, space in by_field.items():
        given = [name for name in segment if name.partition("/")[0] == field]
        new_names.update(zip(given, spaces.leaves(space, field), strict=False))
    return {new_names.get(name, name): array for name, array in segment.items()}


def blocks(schema: Schema, segments: Iterable[Segment]) -> Iterator[spaces.Columns]:
    """Read the segments a block at a time.

    Rows are numbered from 0 through the whole source. A final observation has the number of its step.
    """
    row_shapes = {name: shape for name, (_, shape) in schema.row_types().items()} | dict.fromkeys(_FLAGS, ())
    steps = 0
    for segment in segments:
        shapes = {name: row_shapes[name.removeprefix("next_")] for name in segment}
        _check_shapes(segment, shapes)

        rows = len(segment[lazy.counted_by(segment)])
        size = limits.block_rows(sum(array.row_bytes for array in segment.values()))
        for start in range(0, rows, size):
            stop = min(start + size, rows)
            block = _read_block(segment, shapes, start, stop)
            is_step = ~block.get("obs_only", np.zeros(stop - start, bool))
            block["row"] = steps + np.cumsum(is_step) - 1
            steps += int(is_step.sum())
            yield block


def _check_shapes(segment: Segment, shapes: dict[str, tuple[int, ...]]) -> None:
    counted = lazy.counted_by(segment)
    rows = len(segment[counted])
    for name, array in segment.items():
        array.expect_rows(rows, f"one for each {counted}")
        if not fitting.fits(array.shape[1:], shapes[name]):
            raise OffrlError(f"{array.label} has rows of the shape {array.shape[1:]}, and needs {shapes[name]}.")


def _read_block(segment: Segment, shapes: dict[str, tuple[int, ...]], start: int, stop: int) -> spaces.Columns:
    block = {name: array.read(start, stop).reshape(-1, *shapes[name]) for name, array in segment.items()}
    for name, values in block.items():
        if name in _FLAGS:
            block[name] = _as_flags(segment[name], values, start)
        elif name.startswith("next_"):
            dtype = block[name.removeprefix("next_")].dtype
            if values.dtype.kind == "f" and dtype.kind == "f":
                # At another precision, no successor would equal the following row.
                block[name] = values.astype(dtype, copy=False)
    return block


def _as_flags(array: Array, values: np.ndarray, start: int) -> np.ndarray:
    """Return as bool the `values` that were read from row `start` of an array. They must be 0 or 1."""
    if values.dtype == bool:
        return values
    bad = (values != 0) & (values != 1)
    if bad.any():
        row = int(bad.argmax())
        raise OffrlError(f"{array.label} is {values[row]} in row {start + row}, and must be 0 or 1. Correct it.")
    return values.astype(bool)
