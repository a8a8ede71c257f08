"""Reads the columns of a Parquet file as arrays, one at a time: numbers, lists of numbers, or encoded images."""

import io
import math
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from PIL import Image

from offrl.data.formats.arrays import lazy
from offrl.data.ingest.arrow import LIST_TYPES
from offrl.data.schema import limits
from offrl.errors import OffrlError

_BUFFER_BYTES = 1 << 20
_MOST_BATCH_ROWS = 1 << 16
_WIDE_IMAGE_MODES = ("I", "F")  # how Pillow's modes of more than 8 bits begin

_explained = partial(lazy.explained, faults=(pa.ArrowException, OSError, UnicodeError))


class File:
    """A Parquet file. Its arrays take memory for a batch of rows, however large its row groups are."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _explained(path):
            self._file = pq.ParquetFile(
                path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            limits.within(self._file.metadata.num_columns, limits.MOST_COLUMNS, path, "columns")
            self._schema = self._file.schema_arrow
        self.rows: int = self._file.metadata.num_rows

    def label(self, name: str) -> str:
        return f'{self.path}: "{name}"'

    def _type(self, name: str) -> pa.DataType:
        if self._schema.get_field_index(name) < 0:
            raise OffrlError(f"{self.label(name)} is missing. Copy or download the dataset again.")
        return self._schema.field(name).type

    def _cursor(self, name: str, row_bytes: int) -> "_Cursor":
        return _Cursor(self._file, self.label(name), name, min(limits.block_rows(row_bytes), _MOST_BATCH_ROWS))

    def array(self, name: str, shape: tuple[int, ...] = ()) -> lazy.Array:
        """Open a column of numbers, or of lists of them, whose rows have this shape."""
        label = self.label(name)
        item = _item_type(self._type(name))
        if not (pa.types.is_integer(item) or pa.types.is_floating(item) or pa.types.is_boolean(item)):
            raise OffrlError(f"{label} holds values of type {item}. Save it as numbers.")
        dtype = np.dtype(item.to_pandas_dtype())
        cursor = self._cursor(name, math.prod(shape) * dtype.itemsize)

        def read(start: int, stop: int) -> np.ndarray:
            return _as_numbers(label, cursor.read(start, stop), shape, start)

        return lazy.Array(label, (self.rows, *shape), dtype, read)

    def images(self, name: str) -> lazy.Array:
        """Open a column of PNG or JPEG files, as Hugging Face's `datasets` embeds them. All must be of one size."""
        label = self.label(name)
        column_type = self._type(name)
        parts = {part.name: part.type for part in column_type} if pa.types.is_struct(column_type) else {}
        if parts.get("bytes") not in (pa.binary(), pa.large_binary()):
            raise OffrlError(f"{label} holds {column_type}, and not images. Leave it out with --obs.")

        def decode(cursor: _Cursor, start: int, stop: int) -> Iterator[np.ndarray]:
            for row, content in enumerate(pc.struct_field(cursor.read(start, stop), "bytes"), start):
                yield _decoded_image(f"{label} row {row}", content.as_py())

        first = next(decode(_Cursor(self._file, label, name, batch_rows=1), 0, 1))
        cursor = self._cursor(name, first.nbytes)

        def read(start: int, stop: int) -> np.ndarray:
            pixels = np.empty((stop - start, *first.shape), np.uint8)
            for offset, image in enumerate(decode(cursor, start, stop)):
                if image.shape != first.shape:
                    raise OffrlError(
                        f"{label} row {start + offset} has the shape {image.shape}, and row 0 has {first.shape}. "
                        "Save all at one size, or leave it out with --obs."
                    )
                pixels[offset] = image
            return pixels

        return lazy.Array(label, (self.rows, *first.shape), first.dtype, read)


class _Cursor:
    """Reads rows of one column. Parquet decodes only forwards, so going back starts again at the top."""

    def __init__(self, file: pq.ParquetFile, label: str, name: str, batch_rows: int) -> None:
        self._label = label
        self._name = name
        self._open_batches = partial(file.iter_batches, batch_rows, columns=[name], use_threads=False)
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._batch: pa.Array = pa.array([])
        self._first_row = 0  # of the batch

    def read(self, start: int, stop: int) -> pa.Array:
        pieces = []
        with _explained(self._label):
            if self._batches is None or start < self._first_row:
                self._batches = self._open_batches()
                self._batch = pa.array([])
                self._first_row = 0
            while start < stop:
                while start >= self._first_row + len(self._batch):
                    self._advance(self._batches)
                pieces.append(self._batch.slice(start - self._first_row, stop - start))
                start += len(pieces[-1])
            return pa.concat_arrays(pieces)

    def _advance(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._first_row += len(self._batch)
        batch = next(batches, None)
        if batch is None:
            raise OffrlError(f"{self._label} ends after {self._first_row:,} rows. Copy or download the file again.")
        self._batch = batch.column(self._name)


def _item_type(data_type: pa.DataType) -> pa.DataType:
    """Return the type of the values inside lists of any depth."""
    if isinstance(data_type, pa.BaseExtensionType):
        return _item_type(data_type.storage_type)
    return _item_type(data_type.value_type) if isinstance(data_type, LIST_TYPES) else data_type


def _as_numbers(label: str, column: pa.Array, shape: tuple[int, ...], start: int) -> np.ndarray:
    """Turn the rows that were read from row `start` of a column into an array, with rows of this shape."""
    rows = len(column)
    values = column.storage if isinstance(column, pa.ExtensionArray) else column
    while True:
        if values.null_count:
            row = start + pc.index(values.is_null(), True).as_py() * rows // len(values)
            raise OffrlError(f"{label} row {row} has an empty value. Fill it, or leave its episode out.")
        if not isinstance(values.type, LIST_TYPES):
            break
        if len(pc.unique(pc.list_value_length(values))) > 1:
            raise OffrlError(f"{label} has rows of different lengths, and its metadata says the shape {shape}.")
        values = values.flatten()

    if len(values) != rows * math.prod(shape):
        raise OffrlError(f"{label} has {len(values) // rows:,} values a row, and its metadata says the shape {shape}.")
    return values.to_numpy(zero_copy_only=False).reshape(rows, *shape)


def _decoded_image(label: str, content: object) -> np.ndarray:
    """Return the RGB pixels of a PNG or JPEG file."""
    if not isinstance(content, bytes):
        raise OffrlError(f"{label} does not hold its image itself. Embed the images, or leave them out with --obs.")
    with (
        lazy.explained(label, (OSError, ValueError, SyntaxError, Image.DecompressionBombError)),
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
        Image.open(io.BytesIO(content), formats=["PNG", "JPEG"]) as image,
    ):
        limits.within(image.height * image.width * 3, limits.MOST_VALUES, label, "values")
        if image.mode.startswith(_WIDE_IMAGE_MODES):
            raise OffrlError(f"{label} has more than 8 bits a value. Leave it out with --obs.")
        return np.asarray(image.convert("RGB"))
