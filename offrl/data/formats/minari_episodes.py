"""Reads the episodes of a Minari dataset: groups in one HDF5 file, or a folder each of Arrow or Parquet."""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space

from offrl.data.formats.arrays import hdf5, lazy, parts
from offrl.data.ingest.incoming import Reading
from offrl.data.schema import limits, spaces
from offrl.data.schema.schema import Schema
from offrl.errors import OffrlError

MAIN_FILE = "main_data.hdf5"
# Names in the infos, where each value stands beside the observation that was acted on.
MASK = "action_mask"
PROPENSITY = "offrl_propensity"
_STEP_NAMES = {"reward": "rewards", "terminated": "terminations", "truncated": "truncations"}
_PARQUET_BUFFER_BYTES = 1 << 20
_MOST_PARQUET_BATCH_ROWS = 1 << 16


def layout(schema: Schema, index_prefix: str = "_index_") -> dict[str, parts.Place]:
    """Return where each column lies in an episode. HDF5 and Arrow name the parts of a Tuple differently."""

    def under(root: str, space: Space, field: str) -> dict[str, parts.Place]:
        within = [(root, *place) for place in parts.places(space, index_prefix)]
        return dict(zip(spaces.leaves(space, field), within, strict=True))

    places = under("observations", schema.observation_space, "obs") | under("actions", schema.action_space, "action")
    places |= {name: (stored,) for name, stored in _STEP_NAMES.items()}
    if schema.has_mask:
        places["action_mask"] = ("infos", MASK)
    if schema.has_propensity:
        places["propensity"] = ("infos", PROPENSITY)
    return places


class Hdf5Episodes:
    """Episodes that are groups in one HDF5 file. Only observations and infos have a row for the final state."""

    def __init__(self, folder: Path, reading: Reading) -> None:
        self.file = hdf5.File(folder / MAIN_FILE, reading)
        self._reading = reading

    def infos(self) -> dict[str, int | None]:
        """List the first episode's infos, and for those that offrl can use how many values each observation has."""
        widths: dict[str, int | None] = dict.fromkeys(self.file.names("episode_0/infos"))
        for name in widths.keys() & {MASK, PROPENSITY}:
            array = self.file.array(f"episode_0/infos/{name}")
            if len(array) == len(self.file.array("episode_0/rewards")) + 1:
                widths[name] = math.prod(array.shape[1:])
        return widths

    def segments(self, schema: Schema, count: int) -> Iterator[lazy.Segment]:
        places = layout(schema)
        leaves = schema.observed() | schema.actions()
        for index in range(count):
            arrays = {
                name: self._array("/".join([f"episode_{index}", *place]), leaves.get(name))
                for name, place in places.items()
            }
            states = {name: arrays.pop(name) for name in [*schema.observed(), "propensity"] if name in arrays}
            yield lazy.episode(states, arrays)

    def _array(self, name: str, leaf: spaces.Leaf | None) -> lazy.Array:
        # By the stored shape and not by `jpeg_encoding`, which older datasets lack whether or not they use JPEG.
        if leaf is None or not spaces.is_image(leaf):
            return self.file.array(name)
        array = self.file.byte_strings(name)
        if len(array.shape) > 2:
            return array
        return _decoded_jpegs(array, spaces.shape_of(leaf), self._reading)


class ArrowEpisodes:
    """Episodes that are a folder each of Arrow or Parquet files. Every column has a row for the final state."""

    def __init__(self, folder: Path, suffix: str, reading: Reading) -> None:
        self._folder = folder
        self._suffix = suffix
        self._reading = reading

    def infos(self) -> dict[str, int | None]:
        """List the first episode's infos, with how many values each has for an observation."""
        first = next(self._batches(0, columns=None, size=1), None)
        if first is None:
            return {}
        _, batch = first
        types = dict(zip(batch.schema.names, batch.schema.types, strict=True))
        fields = getattr(types.get("infos"), "fields", [])
        return {field.name: getattr(field.type, "list_size", 1) for field in fields}

    def segments(self, schema: Schema, count: int) -> Iterator[lazy.Segment]:
        places = layout(schema, index_prefix="")
        types = schema.row_types()
        shapes = {name: shape for name, (_, shape) in types.items()}
        size = limits.block_rows(sum(dtype.itemsize * math.prod(shape) for dtype, shape in types.values()))
        wanted = (".".join(place) if place[0] == "infos" else place[0] for place in places.values())
        columns = list(dict.fromkeys(wanted))

        for index in range(count):
            waiting: lazy.Segment | None = None  # only the next batch shows that this one is not the last
            for file, batch in self._batches(index, columns, size):
                segment = {name: self._array(file, batch, place, shapes[name]) for name, place in places.items()}
                segment["first"] = lazy.marker(len(batch), 0 if waiting is None else None)
                segment["obs_only"] = lazy.marker(len(batch), None)
                if waiting:
                    yield waiting
                waiting = segment
            if waiting is None:
                raise OffrlError(f"{self._folder / str(index)} has no rows. Copy or download the dataset again.")
            rows = len(waiting["reward"])
            yield waiting | {"obs_only": lazy.marker(rows, rows - 1)}

    def _batches(self, index: int, columns: list[str] | None, size: int) -> Iterator[tuple[Path, Any]]:
        """Yield the record batches of one episode, each with its file."""
        folder = self._folder / str(index)
        files = sorted(folder.glob(f"[!._]*.{self._suffix}"), key=lambda file: (len(file.name), file.name))
        if not files:
            raise OffrlError(
                f"{folder} is missing, or has no .{self._suffix} file. Copy or download the dataset again."
            )
        for file in files:
            with _explained(file):
                for batch in self._open(file, columns, size):
                    batch.validate(full=True)  # Arrow trusts a file's offsets otherwise
                    if len(batch):
                        yield file, batch

    def _open(self, file: Path, columns: list[str] | None, size: int) -> Iterator[Any]:
        """Return a file's record batches. Only Parquet heeds `columns` and `size`; an Arrow file is mapped whole."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        if self._suffix == "arrow":
            stream = pa.ipc.open_file(pa.memory_map(str(file)))
            return map(stream.get_batch, range(stream.num_record_batches))
        table = pq.ParquetFile(
            file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        )
        limits.within(table.metadata.num_columns, limits.MOST_COLUMNS, file, "columns")
        return table.iter_batches(min(size, _MOST_PARQUET_BATCH_ROWS), columns=columns, use_threads=False)

    def _array(self, file: Path, batch: Any, place: parts.Place, shape: tuple[int, ...]) -> lazy.Array:
        """Return the column of a batch that lies at `place`, with rows of this shape."""
        import pyarrow as pa

        label = f'{file}: "{"/".join(place)}"'
        rows = len(batch)
        values = batch.to_struct_array()
        for key in place:
            if not pa.types.is_struct(values.type) or values.type.get_field_index(key) < 0:
                raise OffrlError(f"{label} is missing. Copy or download the dataset again.")
            values = values.flatten()[values.type.get_field_index(key)]

        if pa.types.is_binary(values.type) and len(shape) in (2, 3):
            frames = lazy.Array(label, (rows,), np.dtype(np.uint8), lambda start, stop: values[start:stop].to_pylist())
            return _decoded_jpegs(frames, shape, self._reading)

        flat = values.flatten() if pa.types.is_fixed_size_list(values.type) else values
        if values.null_count or flat.null_count:
            raise OffrlError(f"{label} has empty values. Copy or download the dataset again.")
        if len(flat) != rows * math.prod(shape) or not pa.types.is_primitive(flat.type):
            raise OffrlError(f"{label} holds {values.type}, and the dataset's metadata says the shape {shape}.")
        return lazy.from_numpy(label, flat.to_numpy(zero_copy_only=False).reshape(rows, *shape))


@contextmanager
def _explained(file: Path) -> Iterator[None]:
    """Turn the errors by which Arrow reports a damaged file into a message."""
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise OffrlError(f"{file} is damaged or cut short: {error}. Copy or download it again.") from error


def _decoded_jpegs(frames: lazy.Array, shape: tuple[int, ...], reading: Reading) -> lazy.Array:
    """Return an array of images of this shape, for one whose rows are JPEG files."""
    from PIL import Image

    def decode(frame: Any) -> np.ndarray:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(io.BytesIO(bytes(frame)), formats=["JPEG"]) as image,
        ):
            if (image.height, image.width) != shape[:2]:
                raise ValueError(f"it has {image.height} by {image.width} pixels")
            return np.asarray(image).reshape(shape)

    def read(start: int, stop: int) -> np.ndarray:
        pixels = np.empty((stop - start, *shape), np.uint8)
        for offset, frame in enumerate(frames.read(start, stop)):
            try:
                pixels[offset] = decode(frame)
            except (OSError, ValueError, TypeError, Image.DecompressionBombError) as error:
                cause = "it is not a JPEG" if isinstance(error, Image.UnidentifiedImageError) else error
                raise OffrlError(
                    f"{frames.label} row {start + offset} is no frame of the shape {shape}: {cause}. "
                    "Copy or download the dataset again."
                ) from error
        return pixels

    reading.notes.add("Minari saved the frames as JPEG, so they differ a little from what the environment showed.")
    return lazy.Array(frames.label, (len(frames), *shape), np.dtype(np.uint8), read)
