"""Which of a log's columns a store keeps as tags, and their values in each row."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa

from offrl.data.ingest.incoming import Reading
from offrl.data.schema.encoding import name_key
from offrl.data.schema.spaces import Columns
from offrl.data.store.tags import Tag
from offrl.data.tables.columns.names import USUAL, counts_steps, find_columns, listed
from offrl.data.tables.columns.roles import Roles
from offrl.data.tables.columns.sample import Sample
from offrl.data.tables.contents import cells
from offrl.data.tables.contents.batches import Rows, is_text
from offrl.data.tables.contents.times import Times, is_time_of_day
from offrl.data.tables.parsing import Keys, OrderReader, number_reader, order_kind, read_column
from offrl.errors import OffrlError

_TIME_NAMES = [word for word in USUAL["order"] if not counts_steps(word)]
_TIME_AS_NUMBER = r"^\d{6,}(\.\d+)?$"  # Unix time, or a date such as 20240109


class Tagger:
    """Chooses a log's `tags`, and reads them.

    The columns of the episode and of the order are among the keys already. Any other needs one of `fields` in the
    records, which `fill` fills.
    """

    def __init__(self, sample: Sample, roles: Roles, reading: Reading) -> None:
        self._sample = sample
        self._roles = roles
        self._reading = reading
        self._keys: dict[Tag, str] = {}
        self._readers: dict[Tag, Callable[[pa.Array], pa.Array]] = {}
        self._choose_times(listed(reading.options.time))
        self._choose_groups(listed(reading.options.group))
        self.tags = (*self._keys, *self._readers)
        self.fields = [(tag.array, tag.dtype) for tag in self._readers]

    def _choose_groups(self, asked: list[str] | None) -> None:
        if asked == []:
            return
        for index, name in enumerate(self._roles["episode"]):
            self._keys[Tag(name, "group")] = f"episode_{index}"
        for name in find_columns(asked or [], self._sample.names, self._reading.name):
            if name not in self._roles["episode"]:
                self._readers[Tag(name, "group")] = lambda column: _hashes(cells.labels(column))

    def _choose_times(self, asked: list[str] | None) -> None:
        if asked == []:
            return
        sample = self._sample
        names = find_columns(asked or [], sample.names, self._reading.name)
        for index, name in enumerate(self._roles["order"]):
            kind = order_kind(sample, name, self._reading.options)
            is_step = kind != "time" and counts_steps(name) and name not in names
            if not is_step and not is_time_of_day(sample.values(name)):
                self._keys[Tag(name, kind)] = f"order_{index}"

        kept = {tag.name for tag in self._keys}
        for name in names:
            if name not in kept:
                self._add_named_time(name)
        if not kept and not names:
            self._add_usual_time()

    def _add_named_time(self, name: str) -> None:
        sample = self._sample
        options = self._reading.options
        if is_time_of_day(sample.values(name)):
            raise OffrlError(f'{self._reading.name}: "{name}" has times with no date. Give --time a column of dates.')
        tag = Tag(name, order_kind(sample, name, options))
        if tag.kind == "time":
            self._readers[tag] = Times.like(sample.values(name), options.date_format)
        else:
            self._readers[tag] = number_reader(tag.kind, sample.number_readers([name])[name], "--time")

    def _add_usual_time(self) -> None:
        """Keep a column that is named like a time and has no role, if it is spelled in a way that is quick to read."""
        ignored = find_columns(listed(self._reading.options.ignore) or [], self._sample.names, self._reading.name)
        spare = {name_key(name): name for name in self._roles.unused if name not in ignored}
        for name in (spare[word] for word in _TIME_NAMES if word in spare):
            with suppress(pa.ArrowException):
                tag = Tag(name, order_kind(self._sample, name, self._reading.options))
                if reader := self._quick_reader(tag):
                    self._readers[tag] = partial(_leniently, reader, tag)
                    return

    def _quick_reader(self, tag: Tag) -> OrderReader | None:
        """Make a reader for times that are typed as such, in ISO 8601, or counted from long ago."""
        values = self._sample.values(tag.name)
        if not len(values) or self._reading.options.date_format:
            return None
        if tag.kind != "time":
            is_large = cells.matches(values.cast(pa.string()), _TIME_AS_NUMBER).all()
            return number_reader(tag.kind, cells.Numbers(), "--time") if is_large else None
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                _iso_times(zone, values)
                return partial(_iso_times, zone)
        return None

    def fill(self, records: np.ndarray, rows: Rows) -> None:
        """Write the tags that are not among the keys into the records of these rows."""
        for tag, reader in self._readers.items():
            values = read_column(reader, rows, tag.name, self._reading)
            records[tag.array] = values.fill_null(tag.missing).to_numpy()

    def columns(self, records: np.ndarray, keys: Keys) -> Columns:
        """Return every tag's value in each of these records."""
        columns = {tag.array: records[tag.array] for tag in self._readers}
        for tag, name in self._keys.items():
            values = _hashes(keys[name].dictionary_encode()) if tag.kind == "group" else keys[name]
            columns[tag.array] = values.to_numpy()
        return columns


def _hashes(labels: pa.DictionaryArray) -> pa.Array:
    """Hash labels to int64, alike in every process and on every machine."""
    from pandas.util import hash_array

    distinct = labels.dictionary.to_numpy(zero_copy_only=False)
    return pa.array(hash_array(distinct, categorize=False).view(np.int64)).take(labels.indices)


def _iso_times(zone: str | None, column: pa.Array) -> pa.Array:
    if not (is_text(column) or pa.types.is_temporal(column.type)):
        column = column.cast(pa.string())  # Arrow would take a number for nanoseconds
    return column.cast(pa.timestamp("ns", zone)).cast(pa.int64())


def _leniently(reader: OrderReader, tag: Tag, column: pa.Array) -> pa.Array:
    """Read a column that nobody asked for. A bad cell must not stop the conversion, so it only marks its batch."""
    try:
        return reader(column)
    except (cells.CellError, pa.ArrowException):
        return pa.array(np.full(len(column), tag.unreadable, tag.dtype))
