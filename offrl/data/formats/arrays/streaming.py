"""From a source's arrays to the blocks of an `Incoming`."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from offrl.data.formats.arrays import fitting
from offrl.data.formats.arrays.lazy import Array, Segment
from offrl.data.ingest import episodes
from offrl.data.ingest.incoming import Incoming, Reading
from offrl.data.schema import limits, spaces
from offrl.data.schema.schema import Schema
from offrl.errors import OffrlError

_FLAGS = (*episodes.FLAGS, "first", "obs_only")


def incoming(reading: Reading, name: str, segments: fitting.Segments, rows: int, unused: Sequence[str]) -> Incoming:
    """For a source that has no spaces of its own."""
    schema, inferred = fitting.schema_for(reading, segments)
    renamed = (_as_in(schema, segment) for segment in segments())
    return Incoming(name, schema, blocks(reading, schema, renamed), rows, inferred=inferred, unused=unused)


def _as_in(schema: Schema, segment: Segment) -> Segment:
    """The parts of an environment's Dict or Tuple space are matched by position."""
    names: dict[str, str] = {}
    for field, space in [
        ("obs", schema.observation_space),
        ("next_obs", schema.observation_space),
        ("action", schema.action_space),
    ]:
        given = [name for name in segment if name.partition("/")[0] == field]
        names.update(zip(given, spaces.leaves(space, field), strict=False))
    return {names.get(name, name): array for name, array in segment.items()}


def blocks(reading: Reading, schema: Schema, segments: Iterable[Segment]) -> Iterator[spaces.Columns]:
    """Rows are numbered from 0 through the whole source. A final observation has the number of its step."""
    shapes = {name: shape for name, (_, shape) in schema.row_types().items()} | dict.fromkeys(_FLAGS, ())
    count = 0
    for segment in segments:
        rows = len(segment["reward"])
        wanted = {name: shapes[name.removeprefix("next_")] for name in segment}
        for name, array in segment.items():
            array.expect_rows(rows, "one for each reward")
            if not fitting.fits(array.shape[1:], wanted[name]):
                raise OffrlError(f"{array.label} has rows of the shape {array.shape[1:]}, and needs {wanted[name]}.")
        size = limits.block_rows(sum(array.row_bytes for array in segment.values()))
        for start in range(0, rows, size):
            stop = min(start + size, rows)
            block = {name: array.read(start, stop).reshape(-1, *wanted[name]) for name, array in segment.items()}
            is_step = ~block.get("obs_only", np.zeros(stop - start, bool))
            block["row"], count = count + np.cumsum(is_step) - 1, count + int(is_step.sum())
            for name, values in block.items():
                if name in _FLAGS:
                    block[name] = _flag(segment[name], values, start)
                elif name.startswith("next_") and values.dtype.kind == block[name[5:]].dtype.kind == "f":
                    # At another precision, no successor would equal the following row.
                    block[name] = values.astype(block[name[5:]].dtype, copy=False)
            yield block


def _flag(array: Array, values: np.ndarray, start: int) -> np.ndarray:
    if values.dtype != bool and (bad := (values != 0) & (values != 1)).any():
        row = int(bad.argmax())
        raise OffrlError(f"{array.label} is {values[row]} in row {start + row}, and must be 0 or 1. Correct it.")
    return values.astype(bool, copy=False)
